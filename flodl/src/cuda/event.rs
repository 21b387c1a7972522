//! A marker in a stream's work.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use super::block_on::block_on;
use super::{Completion, CudaStream, order};
use crate::device::Device;
use crate::error::{Result, Site, ensure};
use crate::raw::cuda::{EventHandle, Gpu, StreamId};
use crate::raw::observe::{self, Event};
use crate::raw::profiler;
use crate::setters::setters;

/// The two common kinds of event. [`CudaEvent::builder`] offers the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CudaEventFlags {
    /// It keeps the time at which the GPU reached it.
    #[default]
    Default,
    /// It only orders work, and is cheaper to record.
    DisableTiming,
}

/// A marker in a stream's work, to wait for or to take the time of. See CUDA's
/// [event management](https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__EVENT.html).
///
/// ```no_run
/// # use flodl::{CudaEvent, CudaEventFlags, Device, Tensor};
/// let a = Tensor::randn(&[4096, 4096], Device::Cuda(0).into())?;
/// let start = CudaEvent::new(CudaEventFlags::Default)?;
/// let end = CudaEvent::new(CudaEventFlags::Default)?;
/// start.record()?;
/// let product = a.matmul(&a)?;
/// end.record()?;
/// end.synchronize()?;
/// println!("{} ms", CudaEvent::elapsed_time(&start, &end)?);
/// # Ok::<(), flodl::Error>(())
/// ```
///
/// An event that was never recorded counts as complete. Dropping a pending one does not wait.
#[derive(Debug)]
pub struct CudaEvent {
    pub(super) handle: Arc<EventHandle>,
    timed: bool,
}

impl CudaEvent {
    /// An event on the current device.
    #[track_caller]
    pub fn new(flags: CudaEventFlags) -> Result<Self> {
        Self::builder().timing(flags == CudaEventFlags::Default).build()
    }

    pub(crate) fn of(handle: EventHandle, timed: bool) -> Self {
        Self { handle: Arc::new(handle), timed }
    }

    /// Starts from a timed event on the current device.
    pub fn builder() -> CudaEventBuilder {
        CudaEventBuilder { device: None, timing: true, blocking: false }
    }

    /// The GPU on whose streams it can be recorded.
    pub fn device(&self) -> Device {
        self.handle.gpu().device()
    }

    /// Places the event after the work so far on the current stream of its device.
    ///
    /// That replaces an earlier record, but not for waits that are already queued.
    #[track_caller]
    pub fn record(&self) -> Result<()> {
        let site = Site::here("CudaEvent::record");
        order::record(StreamId::current(self.handle.gpu(), site)?, &self.handle, site)
    }

    /// Places the event after the work so far on `stream`, which must be of its device.
    #[track_caller]
    pub fn record_on(&self, stream: &CudaStream) -> Result<()> {
        order::record(stream.id, &self.handle, Site::here("CudaEvent::record_on"))
    }

    /// Whether the work queued before the event has finished. A device fault is an error.
    #[track_caller]
    pub fn query(&self) -> Result<bool> {
        self.handle.query(Site::here("CudaEvent::query"))
    }

    /// Whether nothing is pending. That includes a faulted device, so a polling loop always ends;
    /// [`query`](Self::query), [`synchronize`](Self::synchronize) and any read report the fault.
    #[track_caller]
    pub fn is_complete(&self) -> bool {
        self.query().unwrap_or(true)
    }

    /// Waits until the work before it has finished. That keeps a core busy, unless the event was
    /// built as [`blocking`](CudaEventBuilder::blocking).
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.handle.synchronize(Site::here("CudaEvent::synchronize"))
    }

    /// Sleeps until the work before it has finished, or gives
    /// [`NotReady`](crate::ErrorKind::NotReady) after `timeout`. The work goes on either way.
    #[track_caller]
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        let (site, mut completion) =
            (Site::here("CudaEvent::synchronize_timeout"), self.completion());
        profiler::waiting(site, || block_on(&mut completion, timeout, site))
    }

    /// A future for the end of the work before it. If the event is recorded again meanwhile, the
    /// future follows the new record.
    #[track_caller]
    pub fn completion(&self) -> Completion {
        observe::mention(Event::HostWork("awaits an event"));
        Completion::new(Ok(Some(self.handle.clone())), Site::here("CudaEvent::completion"))
    }

    /// The `cudaEvent_t`, for another library. It is valid while the event lives.
    pub fn as_raw(&self) -> *mut c_void {
        observe::mention(Event::ForeignWork);
        self.handle.as_raw()
    }

    /// The milliseconds from `start` to `end` on the GPU, to about half a microsecond.
    ///
    /// Both must be timed, recorded and complete, on one device. The error says which is not, and
    /// is [`NotReady`](crate::ErrorKind::NotReady) if waiting would help.
    #[track_caller]
    pub fn elapsed_time(start: &Self, end: &Self) -> Result<f32> {
        let site = Site::here("CudaEvent::elapsed_time");
        observe::report(site, Event::HostWork("reads the time of an event"))?;
        let both = [("start", start), ("end", end)];
        for (name, event) in both {
            let recorded = event.handle.was_recorded();
            ensure!(
                event.timed,
                site,
                InvalidArgument,
                "the {name} event was made with timing disabled"
            );
            ensure!(recorded, site, InvalidArgument, "the {name} event was never recorded");
        }
        let (from, to) = (start.device(), end.device());
        ensure!(from == to, site, Device, "the start event is on {from} and the end event on {to}");
        for (name, event) in both {
            let finished = event.handle.query(site)?;
            ensure!(
                finished,
                site,
                NotReady,
                "the {name} event has not finished; synchronize it first"
            );
        }
        start.handle.milliseconds_until(&end.handle, site)
    }
}

/// The settings of a new [`CudaEvent`].
#[derive(Clone, Copy, Debug)]
pub struct CudaEventBuilder {
    device: Option<Device>,
    timing: bool,
    blocking: bool,
}

impl CudaEventBuilder {
    setters! {
        /// The GPU on whose streams it can be recorded; the current one unless set.
        device: Device => device = Some(device);
        /// Whether it keeps a time; true unless set.
        timing: bool;
        /// Whether [`CudaEvent::synchronize`] sleeps, which frees the core and wakes later than
        /// spinning does; false unless set.
        blocking: bool;
    }

    /// Makes the event.
    #[track_caller]
    pub fn build(self) -> Result<CudaEvent> {
        let site = Site::here("CudaEvent::new");
        let gpu =
            self.device.map_or_else(|| Gpu::current(site), |device| Gpu::new(device, site))?;
        let handle = EventHandle::new(gpu, self.timing, self.blocking, site)?;
        Ok(CudaEvent::of(handle, self.timing))
    }
}
