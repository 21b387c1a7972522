//! A `cudaStream_t`.

use std::ffi::c_void;
use std::time::Duration;
use std::{fmt, ptr};

use flodl_sys::flodl_stream;

use super::Gpu;
use crate::error::{Result, Site, ensure};
use crate::on_drop::OnDrop;
use crate::raw::status::check;

/// A stream. None is ever destroyed, because libtorch's allocators record on the streams that they
/// have seen; so this is a plain value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamId {
    gpu: Gpu,
    pointer: *mut flodl_stream,
}

// SAFETY: a stream belongs to no thread.
unsafe impl Send for StreamId {}
// SAFETY: the CUDA runtime takes calls on one stream from several threads at once.
unsafe impl Sync for StreamId {}

impl StreamId {
    /// A non-blocking stream, which has no implicit order with the default one.
    pub fn create(gpu: Gpu, high_priority: bool, site: Site) -> Result<Self> {
        let mut pointer = ptr::null_mut();
        // SAFETY: the device exists.
        unsafe { check((gpu.api.stream_new)(gpu.index, high_priority, &mut pointer), site) }?;
        Ok(Self { gpu, pointer })
    }

    /// # Safety
    ///
    /// It must be a stream that is never destroyed, or null for the default one.
    pub unsafe fn adopt(gpu: Gpu, stream: *mut c_void, site: Site) -> Result<Self> {
        const LEGACY: usize = 1;
        const PER_THREAD: usize = 2;
        ensure!(
            stream.addr() != PER_THREAD,
            site,
            Unsupported,
            "a per-thread default stream cannot be used from other threads"
        );
        if stream.is_null() || stream.addr() == LEGACY {
            return Ok(Self::default_of(gpu));
        }
        let mut index = 0;
        // SAFETY: as the caller promises.
        unsafe { check((gpu.api.stream_device)(stream.cast(), &mut index), site) }?;
        ensure!(index == gpu.index, site, Device, "the stream is of cuda:{index}, not of {gpu:?}");
        Ok(Self { gpu, pointer: stream.cast() })
    }

    pub fn default_of(gpu: Gpu) -> Self {
        Self { gpu, pointer: ptr::null_mut() }
    }

    /// The stream to which this thread's work on `gpu` goes.
    #[inline]
    pub fn current(gpu: Gpu, site: Site) -> Result<Self> {
        let mut pointer = ptr::null_mut();
        // SAFETY: the device exists.
        unsafe { check((gpu.api.stream_current)(gpu.index, &mut pointer), site) }?;
        Ok(Self { gpu, pointer })
    }

    pub fn gpu(self) -> Gpu {
        self.gpu
    }

    /// The `cudaStream_t`.
    pub fn as_raw(self) -> *mut c_void {
        self.pointer.cast()
    }

    /// Runs `body` with this stream current on its device, and puts the other back even on a panic.
    ///
    /// Tensors are not tracked across streams unless the caller asks for that.
    pub fn scope<R>(self, site: Site, body: impl FnOnce() -> R) -> Result<R> {
        let before = Self::current(self.gpu, site)?;
        let _restore = OnDrop(|| drop(before.make_current(site)));
        self.make_current(site)?;
        Ok(body())
    }

    fn make_current(self, site: Site) -> Result<()> {
        // SAFETY: streams are never destroyed.
        unsafe { check((self.gpu.api.stream_set_current)(self.gpu.index, self.pointer), site) }
    }

    /// A query for flodl's own ends, from which the race check must not learn an order.
    pub fn peek(self, site: Site) -> Result<bool> {
        let (Self { gpu, pointer }, mut complete) = (self, false);
        // SAFETY: streams are never destroyed.
        unsafe { check((gpu.api.stream_query)(gpu.index, pointer, &mut complete), site) }?;
        Ok(complete)
    }

    /// A wait for flodl's own ends, from which the race check must not learn an order.
    pub fn drain(self, site: Site) -> Result<()> {
        // SAFETY: streams are never destroyed.
        unsafe { check((self.gpu.api.stream_synchronize)(self.gpu.index, self.pointer), site) }
    }

    /// Queues a kernel that does nothing for about that long.
    pub fn stall(self, duration: Duration, site: Site) -> Result<()> {
        let seconds = duration.as_secs_f64().min(3600.0);
        // SAFETY: streams are never destroyed.
        unsafe { check((self.gpu.api.stream_stall)(self.gpu.index, self.pointer, seconds), site) }
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.pointer.is_null() {
            write!(f, "the default stream of {:?}", self.gpu)
        } else {
            write!(f, "stream {:p} of {:?}", self.pointer, self.gpu)
        }
    }
}
