//! An owned `cudaEvent_t`.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use flodl_sys::flodl_event;

use super::race::{self};
use super::{Gpu, StreamId};
use crate::error::{Result, Site, ensure};
use crate::raw::status::check;

static RECORDS: AtomicU64 = AtomicU64::new(0);

#[derive(Debug)]
pub struct EventHandle {
    gpu: Gpu,
    pointer: *mut flodl_event,
    /// The stream of the latest record, and that record's number among all. Zero is none.
    stream: AtomicUsize,
    record: AtomicU64,
    /// What keeps it alive, if another library made it.
    owner: Option<Owner>,
}

/// Something of another library's that is only ever dropped.
pub struct Owner(#[expect(dead_code)] pub Box<dyn Send>);

impl std::fmt::Debug for Owner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Owner")
    }
}

// Nothing can be seen of it, before a panic or after.
impl std::panic::UnwindSafe for Owner {}
impl std::panic::RefUnwindSafe for Owner {}

// SAFETY: an event belongs to no thread.
unsafe impl Send for EventHandle {}
// SAFETY: the CUDA runtime takes calls on one event from several threads at once.
unsafe impl Sync for EventHandle {}

impl EventHandle {
    pub fn new(gpu: Gpu, timed: bool, blocking: bool, site: Site) -> Result<Self> {
        let mut pointer = ptr::null_mut();
        // SAFETY: the device exists.
        unsafe { check((gpu.api.event_new)(gpu.index, timed, blocking, &mut pointer), site) }?;
        // SAFETY: the event is new.
        Ok(unsafe { Self::adopt(gpu, pointer.cast(), None) })
    }

    /// # Safety
    ///
    /// It must be an event of that GPU, which lives as long as `owner`. With none, this destroys it.
    pub unsafe fn adopt(gpu: Gpu, event: *mut c_void, owner: Option<Owner>) -> Self {
        Self { gpu, pointer: event.cast(), stream: 0.into(), record: 0.into(), owner }
    }

    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    pub fn as_raw(&self) -> *mut c_void {
        self.pointer.cast()
    }

    /// An event from another library counts as recorded, since that library may have recorded it.
    pub fn was_recorded(&self) -> bool {
        self.record.load(Relaxed) != 0 || self.owner.is_some()
    }

    /// Its stream's address, and a number that is lower for events that finish sooner there. That
    /// is only a hint: threads that record at once may get their numbers in another order.
    pub fn place(&self) -> (usize, u64) {
        (self.stream.load(Relaxed), self.record.load(Relaxed))
    }

    /// Notes that it has been recorded in the latest work of `stream`, such as a graph.
    #[inline]
    pub fn note_record(&self, stream: StreamId) {
        self.stream.store(stream.as_raw().addr(), Relaxed);
        self.record.store(RECORDS.fetch_add(1, Relaxed) + 1, Relaxed);
        race::event_recorded(self.pointer.addr(), stream);
    }

    /// Has each launch of the graph that `stream` is capturing record it. It must outlive those launches.
    pub fn record_in_graph(&self, stream: StreamId, site: Site) -> Result<()> {
        let record = self.gpu.api.event_record_in_graph;
        // SAFETY: the event is alive, and streams are never destroyed.
        unsafe { check(record(self.pointer, stream.as_raw().cast()), site) }
    }

    /// A record that only tells the time, and of which no observer knows.
    #[inline]
    pub fn stamp(&self, stream: StreamId, site: Site) -> Result<()> {
        let (Self { gpu, pointer, .. }, theirs) = (self, stream.gpu());
        ensure!(theirs == *gpu, site, Device, "the event is on {gpu:?}, the stream on {theirs:?}");
        // SAFETY: the event is alive, and streams are never destroyed.
        unsafe { check((gpu.api.event_record)(*pointer, gpu.index, stream.as_raw().cast()), site) }
    }

    /// A query for flodl's own ends, from which the race check must not learn an order.
    #[inline]
    pub fn peek(&self, site: Site) -> Result<bool> {
        let mut complete = false;
        // SAFETY: the event is alive.
        unsafe {
            check((self.gpu.api.event_query)(self.pointer, self.gpu.index, &mut complete), site)
        }?;
        Ok(complete)
    }

    pub fn milliseconds_until(&self, end: &Self, site: Site) -> Result<f32> {
        let (measure, mut elapsed) = (self.gpu.api.event_elapsed, 0.0);
        // SAFETY: both events are alive.
        unsafe { check(measure(self.pointer, end.pointer, self.gpu.index, &mut elapsed), site) }?;
        Ok(elapsed)
    }
}

impl Drop for EventHandle {
    fn drop(&mut self) {
        race::event_dropped(self.pointer.addr());
        if self.owner.is_none() {
            // SAFETY: this owns the event. CUDA lets a pending one be destroyed.
            unsafe { (self.gpu.api.event_free)(self.pointer, self.gpu.index) };
        }
    }
}
