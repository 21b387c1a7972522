//! An owned CUDA graph, with the memory pool of the tensors made in it.

use std::cell::Cell;
use std::ptr;
use std::sync::Arc;

use flodl_sys::flodl_graph;
use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};

use super::{EventHandle, Gpu, StreamId};
use crate::error::{Result, Site, ensure};
use crate::on_drop::OnDrop;
use crate::raw::GeneratorHandle;
use crate::raw::observe::{self, Event};
use crate::raw::status::check;

/// Waits for any capture on another thread, and holds off the next.
///
/// A capture puts the device's generator, which all threads share, into a state in which other
/// draws fail; and libtorch changes that state without a lock. A device-wide wait breaks a capture.
pub fn exclude_captures() -> ReentrantMutexGuard<'static, ()> {
    static LOCK: ReentrantMutex<()> = ReentrantMutex::new(());
    LOCK.lock()
}

/// Runs `body`, which queues work on `stream` that uses a generator's state on the device.
///
/// All of a GPU's graphs keep their seed and offset in one place, which each capture and each
/// random replay sets. So those must take turns on the GPU too.
fn with_generators<R>(stream: StreamId, site: Site, body: impl FnOnce() -> Result<R>) -> Result<R> {
    static LAST_TURNS: Mutex<Vec<Arc<EventHandle>>> = Mutex::new(Vec::new());

    let _alone = exclude_captures();
    let mut turns = LAST_TURNS.lock();
    if !turns.iter().any(|turn| turn.gpu() == stream.gpu()) {
        turns.push(Arc::new(EventHandle::new(stream.gpu(), false, false, site)?));
    }
    let turn =
        turns.iter().find(|turn| turn.gpu() == stream.gpu()).expect("it was just added").clone();
    drop(turns);
    stream.wait_event(&turn, site)?;
    let _done = OnDrop(|| drop(turn.record(stream, site)));
    body()
}

thread_local! {
    /// The graph that this thread is capturing, and how many marks it has.
    static CAPTURING: Cell<Option<(Gpu, *mut flodl_graph, usize)>> = const { Cell::new(None) };
}

pub fn is_capturing() -> bool {
    CAPTURING.get().is_some()
}

/// Notes this point of this thread's capture, so that a replay can record an event there. Marks
/// count from zero, and those with no work between them are one.
pub fn mark_capture(site: Site) -> Result<Option<usize>> {
    let (Some((gpu, graph, known)), mut mark) = (CAPTURING.get(), 0) else { return Ok(None) };
    // SAFETY: the graph is alive for as long as it is being captured.
    unsafe { check((gpu.api.graph_mark)(graph, &mut mark), site) }?;
    CAPTURING.set(Some((gpu, graph, mark + 1)));
    if mark == known {
        observe::report(site, Event::Mark)?;
    }
    Ok(Some(mark))
}

pub struct GraphHandle {
    gpu: Gpu,
    pointer: *mut flodl_graph,
    marks: usize,
}

impl GraphHandle {
    /// Records the work that `body` queues, and runs none of it. `generators` are those that it
    /// uses besides the default one. CUDA is usable afterwards, whatever `body` does.
    pub fn capture<R>(
        stream: StreamId,
        generators: &[GeneratorHandle],
        site: Site,
        body: impl FnOnce() -> Result<R>,
    ) -> Result<(Self, R)> {
        let gpu = stream.gpu();
        let capture = || {
            let (begin, mut pointer) = (gpu.api.graph_begin, ptr::null_mut());
            // SAFETY: the generators are alive, and their handle is a transparent wrapper.
            unsafe {
                check(begin(generators.as_ptr().cast(), generators.len(), &mut pointer), site)
            }?;
            let mut graph = Self { gpu, pointer, marks: 0 };
            CAPTURING.set(Some((gpu, pointer, 0)));
            let abandon = OnDrop(|| drop(graph.end(site)));
            let result = body()?;
            abandon.cancel();
            graph.marks = graph.end(site)?;
            Ok((graph, result))
        };
        with_generators(stream, site, || gpu.scope(site, || stream.scope(site, capture)?)?)
    }

    /// Returns the number of marks.
    fn end(&self, site: Site) -> Result<usize> {
        let marks = CAPTURING.take().map_or(0, |(.., marks)| marks);
        // SAFETY: `capture` calls this once, on the thread and the stream that began.
        unsafe { check((self.gpu.api.graph_end)(self.pointer), site) }.map(|()| marks)
    }

    pub fn marks(&self) -> usize {
        self.marks
    }

    /// Queues the recorded work on the current stream. All memory that it touches must be alive.
    /// `events` is empty, or has one to record at each mark.
    pub fn replay(&self, is_random: bool, events: &[&EventHandle], site: Site) -> Result<()> {
        let whole = events.is_empty() || events.len() == self.marks;
        ensure!(whole, site, Other, "{} events for {} marks", events.len(), self.marks);
        let events: Vec<_> = events.iter().map(|event| event.as_raw().cast()).collect();
        let events = if events.is_empty() { ptr::null() } else { events.as_ptr() };
        // SAFETY: the capture ended well, the owner keeps the graph's tensors, and the list is whole.
        let launch =
            || unsafe { check((self.gpu.api.graph_replay)(self.pointer, is_random, events), site) };
        if is_random {
            with_generators(StreamId::current(self.gpu, site)?, site, launch)
        } else {
            launch()
        }
    }
}

impl Drop for GraphHandle {
    fn drop(&mut self) {
        let _alone = exclude_captures();
        // SAFETY: this owns the graph.
        unsafe { (self.gpu.api.graph_free)(self.pointer) };
    }
}
