//! libtorch's cache of cuFFT plans.

use parking_lot::Mutex;

use crate::error::{Result, Site, ensure};
use crate::raw::aten;
use crate::raw::cuda::Gpu;
use crate::raw::observe::{self, Event};
use crate::{Device, Scalar};

/// For each [`PlanHold`], its GPU's cache and the capacity to restore once that GPU has no holds left.
static HOLDS: Mutex<Vec<(FftPlans, usize)>> = Mutex::new(Vec::new());

/// One GPU's plans for Fourier transforms: one for each shape, layout and dtype. When the cache is full,
/// the one that was used longest ago goes.
///
/// A CUDA graph refers to its plans. So while a [`CompiledStep`](crate::CompiledStep) holds a graph with a Fourier
/// transform, no plan is evicted, whatever the capacity, and the cache cannot be changed.
///
/// ```no_run
/// # use flodl::{Device, cuda::FftPlans};
/// let plans = FftPlans::of(Device::Cuda(0))?;
/// plans.set_capacity(16)?;
/// assert!(plans.size()? <= 16);
/// # Ok::<(), flodl::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FftPlans {
    index: usize,
}

impl FftPlans {
    /// The cache of a GPU.
    #[track_caller]
    pub fn of(device: Device) -> Result<Self> {
        Gpu::new(device, Site::here("FftPlans::of")).map(|gpu| Self { index: gpu.index() })
    }

    /// How many plans it holds.
    #[track_caller]
    pub fn size(self) -> Result<usize> {
        let site = Site::here("FftPlans::size");
        observe::report(site, Event::HostWork("reads the cache of FFT plans"))?;
        aten!(site => "_cufft_get_plan_cache_size", self.index).map(count)
    }

    /// How many it may hold; 4096 unless set.
    #[track_caller]
    pub fn capacity(self) -> Result<usize> {
        let site = Site::here("FftPlans::capacity");
        observe::report(site, Event::HostWork("reads the cache of FFT plans"))?;
        self.capacity_under(&HOLDS.lock(), site)
    }

    /// Sets the capacity, and drops the plans beyond it. With zero, each transform plans anew.
    #[track_caller]
    pub fn set_capacity(self, capacity: usize) -> Result<()> {
        let site = Site::here("FftPlans::set_capacity");
        self.unless_held(site, || self.limit(capacity, site))
    }

    /// Drops all plans.
    #[track_caller]
    pub fn clear(self) -> Result<()> {
        let site = Site::here("FftPlans::clear");
        self.unless_held(site, || aten!(site => "_cufft_clear_plan_cache", self.index))
    }

    fn unless_held(self, site: Site, change: impl FnOnce() -> Result<()>) -> Result<()> {
        observe::report(site, Event::HostWork("changes the cache of FFT plans"))?;
        let holds = HOLDS.lock();
        let is_free = holds.iter().all(|(plans, _)| *plans != self);
        ensure!(is_free, site, InvalidArgument, "a compiled step uses the plans; drop it first");
        change()
    }

    fn capacity_under(self, holds: &[(Self, usize)], site: Site) -> Result<usize> {
        match holds.iter().find(|(plans, _)| *plans == self) {
            Some(&(_, capacity)) => Ok(capacity),
            None => aten!(site => "_cufft_get_plan_cache_max_size", self.index).map(count),
        }
    }

    fn limit(self, capacity: usize, site: Site) -> Result<()> {
        aten!(site => "_cufft_set_plan_cache_max_size", self.index, capacity)
    }
}

fn count(number: Scalar) -> usize {
    if let Scalar::Int(count) = number { count as usize } else { 0 }
}

/// Keeps every plan of a GPU until it is dropped.
pub(crate) struct PlanHold(FftPlans, Site);

impl PlanHold {
    pub fn new(device: Device, site: Site) -> Result<Self> {
        let (plans, mut holds) = (FftPlans::of(device)?, HOLDS.lock());
        let capacity = plans.capacity_under(&holds, site)?;
        plans.limit(i32::MAX as usize, site)?;
        holds.push((plans, capacity));
        Ok(Self(plans, site))
    }
}

impl Drop for PlanHold {
    fn drop(&mut self) {
        let mut holds = HOLDS.lock();
        let find =
            |holds: &[(FftPlans, usize)]| holds.iter().position(|(plans, _)| *plans == self.0);
        if let Some((plans, capacity)) = find(&holds).map(|at| holds.remove(at))
            && find(&holds).is_none()
        {
            let _ = plans.limit(capacity, self.1);
        }
    }
}

/// These operators have no tensor to dispatch on, so the boxed call must still reach libtorch past the shim's lock.
#[cfg(not(feature = "cuda"))]
#[test]
fn a_call_gets_past_the_lock_to_libtorch() {
    let cleared: Result<()> = aten!("_cufft_clear_plan_cache", 0_i64);
    assert!(cleared.unwrap_err().message().starts_with("Cannot access cuFFT plan cache"));
}
