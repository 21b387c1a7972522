//! The files in which ranks keep their shards of a checkpoint.
//!
//! Each save writes new ones, and is complete only once the checkpoint's own file names them.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::format;
use crate::error::{ErrorKind, Result, Site, ensure};
use crate::io::{self, not_written};
use crate::module::Cut;
use crate::resume::{Entries, Weights, shard_key};
use crate::{DType, Tensor};

/// The entry that holds the listing, and the note that holds the save's token.
pub(super) const LISTING: &str = "flodl.shards";
const TOKEN_DIGITS: usize = 16;

/// For each parameter of which a rank has any elements, where they start and end.
pub(crate) type Ranges = BTreeMap<String, (usize, usize)>;

/// Where the sharded tensors of one checkpoint are.
pub(crate) struct Listing {
    /// The name of the folder of shard files, which is beside the checkpoint's file.
    folder: String,
    /// The prefix of the names of this save's files.
    token: String,
    /// For each key, the parameter whose sharding it follows, and the unsharded shape.
    tensors: BTreeMap<String, (String, Vec<usize>)>,
    ranks: Vec<Ranges>,
}

fn folder_of(checkpoint: &Path) -> PathBuf {
    let mut name = OsString::from(checkpoint);
    name.push(".shards");
    name.into()
}

impl Listing {
    /// `cut_as` gives the parameter for each sharded key.
    pub fn new(
        checkpoint: &Path,
        token: u64,
        cut_as: BTreeMap<String, String>,
        weights: &Weights,
        ranks: Vec<Ranges>,
    ) -> Self {
        let described = cut_as.into_iter().filter_map(|(key, parameter)| {
            let shape = weights.cuts.get(&parameter)?.shape.clone();
            Some((key, (parameter, shape)))
        });
        Self {
            folder: folder_of(checkpoint).file_name().unwrap_or_default().to_string_lossy().into(),
            token: format!("{token:0TOKEN_DIGITS$x}"),
            tensors: described.collect(),
            ranks,
        }
    }

    fn part_name(&self, rank: usize) -> String {
        format!("{}-{rank}.safetensors", self.token)
    }

    /// The checkpoint may have been renamed with its folder or without, or be reached through a link.
    fn find_part(&self, checkpoint: &Path, rank: usize) -> PathBuf {
        let target = fs::canonicalize(checkpoint).unwrap_or_else(|_| checkpoint.to_owned());
        let folders = [
            checkpoint.with_file_name(&self.folder),
            folder_of(checkpoint),
            target.with_file_name(&self.folder),
        ];
        let paths = folders.map(|folder| folder.join(self.part_name(rank)));
        paths.iter().find(|path| path.exists()).unwrap_or(&paths[0]).clone()
    }

    /// Moves this rank's shards from `entries` to its file.
    pub fn write_part(
        &self,
        checkpoint: &Path,
        rank: usize,
        entries: &mut Entries,
        site: Site,
    ) -> Result<()> {
        let take = |key: &String| Some((key.clone(), entries.remove(&shard_key(key))?));
        let (own, folder) = (self.tensors.keys().filter_map(take).collect(), folder_of(checkpoint));
        fs::create_dir_all(&folder).map_err(|error| not_written(error.into(), &folder, site))?;
        format::draft(&folder.join(self.part_name(rank)), &own, site)?.publish()
    }

    /// Adds this listing to the entries of the checkpoint's own file.
    pub fn add_to(&self, entries: &mut Entries, site: Site) -> Result<()> {
        let Self { folder, token, tensors, ranks } = self;
        let text = json!({ "folder": folder, "token": token, "tensors": tensors, "ranks": ranks })
            .to_string();
        entries.insert(LISTING.to_owned(), Tensor::from_slice(text.as_bytes(), &[text.len()])?);
        ensure!(
            token_of(entries).is_some(),
            site,
            InvalidArgument,
            "these ranks do not have each element once; save with the group that the model is sharded over"
        );
        Ok(())
    }

    fn parse(entry: &Tensor) -> Option<Self> {
        let mut all: serde_json::Value =
            serde_json::from_slice(&entry.to_vec::<u8>().ok()?).ok()?;
        let all = all.as_object_mut()?;
        let listing = Self {
            folder: serde_json::from_value(all.remove("folder")?).ok()?,
            token: serde_json::from_value(all.remove("token")?).ok()?,
            tensors: serde_json::from_value(all.remove("tensors")?).ok()?,
            ranks: serde_json::from_value(all.remove("ranks")?).ok()?,
        };
        let is_name = |name: &str| Path::new(name).file_name().is_some_and(|own| own == name);
        let is_whole = |(parameter, shape): &(String, Vec<usize>)| {
            let mut ranges = listing.ranks.iter().filter_map(|ranges| ranges.get(parameter));
            let end = ranges
                .try_fold(0, |last, &(start, end)| (start == last && start < end).then_some(end));
            end.is_some()
                && end == shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size))
        };
        (is_name(&listing.folder)
            && is_name(&listing.token)
            && listing.tensors.values().all(is_whole))
        .then_some(listing)
    }
}

/// The token of a checkpoint with these entries, if it has parts.
pub(super) fn token_of(entries: &Entries) -> Option<String> {
    Some(Listing::parse(entries.get(LISTING)?)?.token)
}

/// Fails unless all parts that these entries list are there.
pub(super) fn check_present(entries: &Entries, checkpoint: &Path, site: Site) -> Result<()> {
    let Some(listing) = entries.get(LISTING).and_then(Listing::parse) else { return Ok(()) };
    for path in (0..listing.ranks.len()).map(|rank| listing.find_part(checkpoint, rank)) {
        let causes =
            "shards need a disk that all ranks share, and a path that no other run saves to";
        ensure!(path.exists(), site, Io, "{} is not there; {causes}", path.display());
    }
    Ok(())
}

/// Replaces any listing by the tensors that it lists. A tensor whose parameter is in `cuts` becomes that shard, and any
/// other is joined whole. Shard files are read one at a time, and only if they are needed.
pub(crate) fn assemble(
    entries: &mut Entries,
    checkpoint: &Path,
    cuts: &BTreeMap<String, Cut>,
    site: Site,
) -> Result<()> {
    let Some(entry) = entries.remove(LISTING) else { return Ok(()) };
    let damaged = |path: &Path| {
        site.error(
            ErrorKind::Format,
            format!("{} does not fit its checkpoint's shards", path.display()),
        )
    };
    let listing = Listing::parse(&entry).ok_or_else(|| damaged(checkpoint))?;
    Weights::remove_marks(entries);
    let cut_of =
        |parameter, shape: &Vec<usize>| cuts.get(parameter).filter(|cut| cut.shape == *shape);
    let mut pieces = BTreeMap::<_, Vec<_>>::new();
    for (rank, ranges) in listing.ranks.iter().enumerate() {
        let (path, mut part) = (listing.find_part(checkpoint, rank), None);
        for (key, (parameter, shape)) in &listing.tensors {
            let Some(&(start, end)) = ranges.get(parameter) else { continue };
            let wanted = cut_of(parameter, shape).map_or(start..end, |cut| cut.range.clone());
            let shared = wanted.start.max(start)..wanted.end.min(end);
            if shared.is_empty() {
                continue;
            }
            let part = match &mut part {
                Some(part) => part,
                None => part.insert(format::read(&path, site)?),
            };
            let stored = part.remove(key).filter(|own| own.numel() == end - start);
            let stored = stored.ok_or_else(|| damaged(&path))?.reshape(&[end - start])?;
            pieces
                .entry(key)
                .or_default()
                .push(stored.narrow(0, (shared.start - start) as isize, shared.len())?.copy()?);
        }
    }
    for (key, (parameter, shape)) in &listing.tensors {
        let flat = match pieces.remove(key) {
            Some(pieces) => Tensor::cat(&pieces, 0)?,
            None => Tensor::zeros(&[0], DType::F32.into())?,
        };
        match cut_of(parameter, shape) {
            Some(cut) => entries.insert(shard_key(key), flat.reshape(&cut.shard_shape())?),
            None => entries.insert(key.clone(), flat.reshape(shape)?),
        };
    }
    Ok(())
}

/// Deletes the parts that neither this checkpoint nor an earlier one beside it names. In doubt it deletes nothing.
pub(super) fn sweep(checkpoint: &Path, site: Site) -> Option<()> {
    let (parts, own) =
        (fs::read_dir(folder_of(checkpoint)).ok()?, checkpoint.file_name()?.to_str()?);
    let mut tokens = HashSet::new();
    for sibling in fs::read_dir(super::files::folder_of(checkpoint)).ok()? {
        let path = sibling.ok()?.path();
        let is_age =
            |rest: &str| rest.strip_prefix('.').is_some_and(|age| age.parse::<usize>().is_ok());
        let rest = path.file_name()?.to_str().and_then(|name| name.strip_prefix(own));
        if rest.is_some_and(|rest| rest.is_empty() || is_age(rest)) {
            tokens.extend(io::read_notes(&path, site).ok()?.remove(LISTING));
        }
    }
    for part in parts.flatten() {
        let name = part.file_name().to_string_lossy().into_owned();
        // The draft of a killed save starts with a dot.
        let token = name.trim_start_matches('.').split('-').next().unwrap_or_default();
        let is_ours = token.len() == TOKEN_DIGITS && u64::from_str_radix(token, 16).is_ok();
        if is_ours && !tokens.contains(token) {
            let _ = fs::remove_file(part.path());
        }
    }
    Some(())
}
