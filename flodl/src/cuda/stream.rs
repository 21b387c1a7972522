//! A queue of work for a GPU.

use crate::raw::hook;
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use super::order::{wait_for_event, wait_for_stream};
use super::pool::{self, Lease};
use super::{Completion, CudaEvent};
use crate::device::Device;
use crate::error::{Result, Site};
use crate::raw::cuda::{Gpu, StreamId};
use crate::raw::observe::{self, Event, StreamEvent};

/// Decides which stream's waiting kernels a GPU starts first. A kernel that is running is not interrupted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StreamPriority {
    /// The device's lowest priority, which the default stream has.
    #[default]
    Normal,
    /// The device's highest priority.
    High,
}

/// A queue of work for a GPU, which runs in order and independently of other streams. See CUDA's
/// [stream management](https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__STREAM.html).
///
/// Clones are the same stream. Streams from separate calls to [`new`](Self::new) are distinct for
/// as long as they live. Dropping the last clone neither waits for the work nor cancels it.
#[derive(Clone)]
pub struct CudaStream {
    pub(crate) id: StreamId,
    lease: Option<Arc<Lease>>,
}

impl CudaStream {
    /// A stream on `device`, with no implicit order with the default stream.
    #[track_caller]
    pub fn new(device: Device) -> Result<Self> {
        Self::with_priority(device, StreamPriority::Normal)
    }

    /// Like [`new`](Self::new), with a priority.
    #[track_caller]
    pub fn with_priority(device: Device, priority: StreamPriority) -> Result<Self> {
        let site = Site::here("CudaStream::new");
        let (id, lease) = pool::borrow(Gpu::new(device, site)?, priority, site)?;
        observe::report(site, Event::Stream(StreamEvent::Made(id)))?;
        Ok(Self { id, lease: Some(lease) })
    }

    /// The stream that every thread starts with on `device`.
    #[track_caller]
    pub fn default_of(device: Device) -> Result<Self> {
        let gpu = Gpu::new(device, Site::here("CudaStream::default_of"))?;
        Ok(Self { id: StreamId::default_of(gpu), lease: None })
    }

    /// The stream to which this thread's work on `device` goes.
    #[track_caller]
    pub fn current(device: Device) -> Result<Self> {
        let site = Site::here("CudaStream::current");
        StreamId::current(Gpu::new(device, site)?, site).map(Self::sharing)
    }

    /// Another handle to a stream that is in use.
    pub(crate) fn sharing(id: StreamId) -> Self {
        Self { id, lease: pool::share(id) }
    }

    /// The GPU that runs its work.
    pub fn device(&self) -> Device {
        self.id.gpu().device()
    }

    /// Its priority.
    pub fn priority(&self) -> StreamPriority {
        self.lease.as_ref().map_or(StreamPriority::Normal, |lease| lease.priority)
    }

    /// The `cudaStream_t`, for another library. It is null for the default stream, and is never
    /// destroyed; but once this stream is dropped, a new one may have the same handle. A compiled step
    /// that asks for it runs eagerly.
    pub fn as_raw(&self) -> *mut c_void {
        observe::mention(Event::ForeignWork);
        self.id.as_raw()
    }

    /// Runs `body` with this as the thread's current stream on its device, and does nothing else.
    ///
    /// **It adds no synchronisation**: use [`fork`](Self::fork), or add the waits yourself. Freed memory is still never
    /// reused until each stream that used it has finished that work.
    #[track_caller]
    pub fn scope<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        self.enter(Site::here("CudaStream::scope"), body)?
    }

    pub(super) fn enter<R>(&self, site: Site, body: impl FnOnce() -> R) -> Result<R> {
        observe::report(site, Event::Stream(StreamEvent::Entered(self.id)))?;
        hook::track_streams();
        self.id.scope(site, body)
    }

    /// Makes later work on this stream wait for what `other` has been given so far. The host does
    /// not wait.
    #[track_caller]
    pub fn wait_stream(&self, other: &Self) -> Result<()> {
        wait_for_stream(self.id, other.id, Site::here("CudaStream::wait_stream"))
    }

    /// Makes later work on this stream wait for the event's latest record. The host does not wait.
    ///
    /// The event may be of another device. One that was never recorded holds up nothing.
    #[track_caller]
    pub fn wait_event(&self, event: &CudaEvent) -> Result<()> {
        wait_for_event(self.id, &event.handle, Site::here("CudaStream::wait_event"))
    }

    /// Whether all of its work has finished. A device fault is an error.
    #[track_caller]
    pub fn query(&self) -> Result<bool> {
        self.id.query(Site::here("CudaStream::query"))
    }

    /// Whether nothing is pending. That includes a faulted device, so a polling loop always ends;
    /// [`query`](Self::query) tells the two apart.
    #[track_caller]
    pub fn is_complete(&self) -> bool {
        self.query().unwrap_or(true)
    }

    /// Waits until all of its work has finished.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.id.synchronize(Site::here("CudaStream::synchronize"))
    }

    /// A future for the end of the work that it has been given so far.
    #[track_caller]
    pub fn completion(&self) -> Completion {
        let site = Site::here("CudaStream::completion");
        Completion::new(self.id.new_event(site).map(|end| Some(Arc::new(end))), site)
    }
}

impl PartialEq for CudaStream {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for CudaStream {}

impl fmt::Debug for CudaStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaStream({})", self.id)
    }
}
