//! One state on all ranks: a model's, or a whole run's from one file.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::time::SystemTime;

use serde_json::json;

use super::Group;
use crate::checkpoint::parts::{Listing, Ranges};
use crate::checkpoint::{Resumable, Saver, StopSignal};
use crate::error::{ErrorKind, Result, Site};
use crate::resume::{self, Entries, Weights};
use crate::{DType, Device, Module, Reduce, Tensor, manual_seed, no_grad};

/// Key prefixes: for one process's default generators, and for the generators of all ranks stacked together.
const GENERATORS: [&str; 2] = ["flodl.generator.", "flodl.generator.ranks."];

/// # Models and checkpoints
///
/// All ranks call these. Unless a run has shards, only rank 0 uses the saver's files, so the machines need share
/// no disk. An error on one rank is an error on all.
impl Group {
    /// Gives every rank the values of rank 0's parameters and buffers. If the models' keys, dtypes or
    /// shapes differ, the error names the first difference.
    #[track_caller]
    pub fn broadcast_module(&self, model: &(impl Module + ?Sized)) -> Result<()> {
        let site = Site::here("broadcast_module");
        let state = self.share(model.state_dict(), site)?;
        self.compare_models(&state, site)?;
        let mut shared = state.iter().filter(|_| self.links.is_some());
        shared.try_for_each(|(_, tensor)| no_grad(|| tensor.copy_(&self.broadcast(tensor, 0)?)))
    }

    pub(super) fn compare_models(&self, state: &[(String, Tensor)], site: Site) -> Result<()> {
        let lines = state
            .iter()
            .map(|(key, tensor)| format!("`{key}` as {}{:?}\n", tensor.dtype(), tensor.shape()));
        let models = self.gather_texts(site.op, &String::from_iter(lines), site)?;
        if let Some(other) = models.iter().position(|model| *model != models[0]) {
            let lines = |rank: usize| models[rank].lines().chain(["nothing more"]);
            let (ours, theirs) =
                lines(0).zip(lines(other)).find(|(a, b)| a != b).unwrap_or_default();
            let message =
                format!("the models differ: rank 0 has {ours} where rank {other} has {theirs}");
            return Err(site.error(ErrorKind::Distributed, message));
        }
        Ok(())
    }

    /// Like [`Saver::save`], for rank 0's state, and every rank's default generators and shards.
    #[track_caller]
    pub fn save(&self, saver: &mut Saver, state: &mut (impl Resumable + ?Sized)) -> Result<()> {
        let site = Site::here("Group::save");
        self.store(saver, state, true, site).map_err(|error| error.at(site))
    }

    /// Like `save`, in the manner of [`Saver::save_in_background`]. A run with shards is saved before this returns.
    #[track_caller]
    pub fn save_in_background(
        &self,
        saver: &mut Saver,
        state: &mut (impl Resumable + ?Sized),
    ) -> Result<()> {
        let site = Site::here("Group::save_in_background");
        self.store(saver, state, false, site).map_err(|error| error.at(site))
    }

    fn store(
        &self,
        saver: &mut Saver,
        state: &mut (impl Resumable + ?Sized),
        waits: bool,
        site: Site,
    ) -> Result<()> {
        // A failed rank aborts the other ranks' kernels midway, and their partial results must not be saved.
        self.barrier()?;
        let own = Tensor::zeros(&[], self.device.into())
            .and_then(|mut anchor| resume::snapshot(&mut anchor, site));
        let mut generators = Entries::new();
        for (key, state) in self.share(own, site)? {
            if let Some(name) = key.strip_prefix(GENERATORS[0]) {
                generators.insert(format!("{}{name}", GENERATORS[1]), self.all_gather(&state)?);
            }
        }
        let weights =
            self.share(saver.wait().and_then(|()| resume::weights_of(state, site)), site)?;
        let has_shards = !weights.cuts.is_empty();
        let listed = has_shards
            .then(|| self.store_shards(saver.path(), state, &weights, site))
            .transpose()?;
        let write = || {
            let mut entries = listed.map_or_else(|| resume::snapshot(state, site), Ok)?;
            entries.append(&mut generators);
            saver.start_writing(entries, weights, site)?;
            if waits || has_shards { saver.wait() } else { Ok(()) }
        };
        self.share(if self.rank() == 0 { write() } else { Ok(()) }, site)
    }

    /// Writes this rank's shards to its own file. Returns the unsharded entries, plus a listing of all ranks' files.
    fn store_shards(
        &self,
        path: &Path,
        state: &mut (impl Resumable + ?Sized),
        weights: &Weights,
        site: Site,
    ) -> Result<Entries> {
        let snapshot = resume::sharded_snapshot(state, site);
        let snapshot = snapshot
            .and_then(|(entries, cut_as)| Ok((weights.non_finite(&entries)?, entries, cut_as)));
        let (non_finite, mut entries, cut_as) = self.share(snapshot, site)?;
        let kept = weights.cuts.iter().filter(|(_, cut)| !cut.range.is_empty());
        let ranges = Ranges::from_iter(
            kept.map(|(key, cut)| (key.clone(), (cut.range.start, cut.range.end))),
        );
        let own =
            json!([RandomState::new().hash_one(SystemTime::now()), ranges, non_finite]).to_string();

        let (mut token, mut ranks) = (0, Vec::new());
        for text in self.gather_texts(site.op, &own, site)? {
            let (random, ranges, non_finite): (u64, Ranges, Vec<String>) =
                serde_json::from_str(&text)
                    .map_err(|error| site.error(ErrorKind::Distributed, error.to_string()))?;
            token ^= random;
            ranks.push(ranges);
            let mut sharded = non_finite.iter().filter(|key| weights.cuts.contains_key(*key));
            sharded.try_for_each(|key| Weights::mark(&mut entries, key))?;
        }
        let listing = Listing::new(path, token, cut_as, weights, ranks);
        listing.add_to(&mut entries, site)?;
        self.share(listing.write_part(path, self.rank(), &mut entries, site), site)
            .map(|()| entries)
    }

    /// Like [`Saver::resume`], with any number of ranks. Each rank gets back its own default generators; a rank that
    /// the saved run did not have gets a new seed.
    #[track_caller]
    pub fn resume(&self, saver: &mut Saver, state: &mut (impl Resumable + ?Sized)) -> Result<bool> {
        let site = Site::here("Group::resume");
        self.restore(saver, state, site).map_err(|error| error.at(site))
    }

    fn restore(
        &self,
        saver: &mut Saver,
        state: &mut (impl Resumable + ?Sized),
        site: Site,
    ) -> Result<bool> {
        let read = self.share(if self.rank() == 0 { saver.read(site) } else { Ok(None) }, site)?;
        let mut entries = self.broadcast_entries(read.unwrap_or_default(), site)?;
        if entries.is_empty() {
            return Ok(false);
        }
        let mut restore = || {
            let mut is_new = self.rank() > 0;
            for (key, states) in entries.clone() {
                if let Some(name) = key
                    .strip_prefix(GENERATORS[1])
                    .filter(|_| states.size(0).is_ok_and(|ranks| self.rank() < ranks))
                {
                    entries.insert(
                        format!("{}{name}", GENERATORS[0]),
                        states.select(0, self.rank() as isize)?.copy()?,
                    );
                    is_new = false;
                }
            }
            saver.restore(std::mem::take(&mut entries), state, site)?;
            if is_new {
                let draws = Tensor::randint(0, i64::MAX, &[self.rank()], Device::Cpu)?;
                manual_seed(draws.select(0, -1)?.item::<i64>()? as u64)?;
            }
            Ok(true)
        };
        self.share(restore(), site)
    }

    /// Whether any rank has been asked to stop. All get the same answer, and so stop at one step.
    #[track_caller]
    pub fn should_stop(&self, signal: &StopSignal) -> Result<bool> {
        let own = Tensor::from_slice(&[i32::from(signal.is_requested())], &[1])?;
        Ok(self.all_reduce(&own, Reduce::Sum)?.item::<i32>()? > 0)
    }

    /// Gives every rank the entries of rank 0.
    fn broadcast_entries(&self, mut own: Entries, site: Site) -> Result<Entries> {
        type Contents = Vec<(String, i32, Vec<usize>)>;
        if self.links.is_none() {
            return Ok(own);
        }
        let unreadable = || {
            site.error(ErrorKind::Distributed, "rank 0 lists tensors that this rank cannot make")
        };
        let listing = Contents::from_iter(
            own.iter().map(|(key, tensor)| (key.clone(), tensor.dtype().code(), tensor.shape())),
        );
        let listings = self.gather_texts(site.op, &json!(listing).to_string(), site)?;
        let mut entries = Entries::new();
        for (key, code, shape) in
            serde_json::from_str::<Contents>(&listings[0]).map_err(|_| unreadable())?
        {
            let dtype = DType::from_code(code).ok_or_else(unreadable)?;
            let tensor =
                own.remove(&key).map_or_else(|| Tensor::zeros(&shape, dtype.into()), Ok)?;
            entries.insert(key, self.broadcast(&tensor, 0)?);
        }
        Ok(entries)
    }
}
