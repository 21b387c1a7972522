//! Picks the fastest of some candidates, once.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Debug;

use parking_lot::Mutex;

use super::{Bench, Variants};
use crate::cuda::CacheEntry;
use crate::error::{ErrorKind, Result, Site, ensure, notice};
use crate::profile::device_name;
use crate::raw::cache_folder;

/// The index of each chosen candidate, keyed by everything that the choice depends on.
static CHOSEN: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());

impl Bench {
    /// The candidate with which `work` is fastest. The choice is kept in flodl's cache folder, so later calls and
    /// later processes run nothing.
    ///
    /// The choice is made again for another kind of device, other candidates or another `key`. Put everything else that
    /// matters in `key`, such as the kernel's source and the shapes. A candidate that does not compile or cannot be
    /// launched is left out with a notice. The candidates' outputs are not compared.
    ///
    /// ```
    /// # use flodl::{Device, Tensor, profile::Bench};
    /// let x = Tensor::randn(&[64, 256], Device::best().into())?;
    /// let sum_in = |parts: &usize| x.reshape(&[*parts, x.numel() / parts])?.sum(1)?.sum(..);
    /// let parts = Bench::new(x.device()).tune(("sum", x.shape()), &[1, 16, 256], sum_in)?;
    /// sum_in(parts)?;
    /// # Ok::<(), flodl::Error>(())
    /// ```
    #[track_caller]
    pub fn tune<C: Debug, T>(
        self,
        key: impl Debug,
        candidates: &[C],
        work: impl FnMut(&C) -> Result<T>,
    ) -> Result<&C> {
        let site = Site::here("Bench::tune");
        let description =
            format!("{:?}", (device_name(self.device)?, self.flush_l2, key, candidates));
        if let Some(chosen) =
            CHOSEN.lock().get(&description).and_then(|&place| candidates.get(place))
        {
            return Ok(chosen);
        }
        let entry =
            cache_folder().map(|folder| CacheEntry::new(&folder.join("tuning"), &description));
        let saved = entry.as_ref().and_then(|entry| entry.read()?.1.first()?.parse().ok());
        let place = match saved.filter(|&place| place < candidates.len()) {
            Some(place) => place,
            None => {
                let place = self.fastest(candidates, work, site)?;
                let _ = entry.map(|entry| entry.write(&(Vec::new(), vec![place.to_string()])));
                place
            }
        };
        CHOSEN.lock().insert(description, place);
        Ok(&candidates[place])
    }

    #[track_caller]
    fn fastest<C: Debug, T>(
        self,
        candidates: &[C],
        work: impl FnMut(&C) -> Result<T>,
        site: Site,
    ) -> Result<usize> {
        use ErrorKind::{Compile, Cuda, InvalidArgument, OutOfMemory};
        let (work, mut places, mut refusals) = (&RefCell::new(work), Vec::new(), Vec::new());
        let mut variants = Variants::new(self);
        for (place, candidate) in candidates.iter().enumerate() {
            let run = move || work.borrow_mut()(candidate);
            match run() {
                Ok(_) => {
                    variants = variants.variant("", run);
                    places.push(place);
                }
                Err(error)
                    if matches!(error.kind(), Compile | Cuda | InvalidArgument | OutOfMemory) =>
                {
                    refusals.push((candidate, error))
                }
                Err(error) => return Err(error),
            }
        }
        if places.is_empty() {
            let first = refusals.into_iter().next().map(|(_, error)| error);
            return Err(
                first.unwrap_or_else(|| site.error(InvalidArgument, "there are no candidates"))
            );
        }
        for (candidate, error) in refusals {
            notice(format_args!(
                "tuning leaves out {candidate:?}: {}",
                error.message().lines().next().unwrap_or_default()
            ));
        }
        let timings =
            Vec::from_iter(variants.compare()?.variants.into_iter().map(|own| own.timing));
        for (timing, &place) in timings.iter().zip(&places) {
            ensure!(
                timing.saw_work && !timing.leaves_work_behind,
                site,
                InvalidArgument,
                "{:?} cannot be timed: {timing}",
                candidates[place]
            );
        }
        Ok(timings
            .iter()
            .zip(places)
            .min_by_key(|(timing, _)| timing.median())
            .map_or(0, |(_, place)| place))
    }
}
