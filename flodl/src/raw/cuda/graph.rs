//! An owned CUDA graph.

use std::cell::Cell;
use std::ptr;
use std::sync::Arc;

use flodl_sys::flodl_graph;
use parking_lot::Mutex;

use super::{EventHandle, Gpu, StreamId, exclude_captures, exclude_draws};
use crate::error::{Result, Site, ensure};
use crate::on_drop::OnDrop;
use crate::raw::GeneratorHandle;
use crate::raw::status::check;

/// Runs `body`, which queues work on `stream` that uses a generator's state on the device.
///
/// All of a GPU's graphs keep their seed and offset in one place, which each capture and each
/// random replay sets. So those must take turns on the GPU too.
fn with_generators<R>(stream: StreamId, site: Site, body: impl FnOnce() -> Result<R>) -> Result<R> {
    static LAST_TURNS: Mutex<Vec<Arc<EventHandle>>> = Mutex::new(Vec::new());

    let _alone = exclude_draws();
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

/// Notes this point of the current stream in this thread's capture, so that a replay can record an event there.
pub fn mark_capture(site: Site) -> Result<()> {
    let Some((gpu, graph, marks)) = CAPTURING.get() else { return Ok(()) };
    // SAFETY: the graph is alive for as long as it is being captured.
    unsafe { check((gpu.api.graph_mark)(graph), site) }?;
    CAPTURING.set(Some((gpu, graph, marks + 1)));
    Ok(())
}

/// Runs `body`, and none of the work that it queues on `stream`, which is then current. That fails if a graph
/// could not hold the work. `generators` is none unless it draws, and is then as for [`GraphHandle::capture`].
pub fn try_out<R>(
    stream: StreamId,
    generators: Option<&[GeneratorHandle]>,
    site: Site,
    body: impl FnOnce() -> Result<R>,
) -> Result<R> {
    if let Some(generators) = generators {
        return GraphHandle::record(stream, generators, true, site, body).map(|(_, result)| result);
    }
    let (gpu, _alone) = (stream.gpu(), exclude_captures());
    let capture = || {
        // SAFETY: CUDA has started.
        unsafe { check((gpu.api.trial_begin)(), site) }?;
        // SAFETY: it is called once, on the thread and the stream that began.
        let end = || unsafe { check((gpu.api.trial_end)(), site) };
        let abandon = OnDrop(|| drop(end()));
        let result = body()?;
        abandon.cancel();
        end().map(|()| result)
    };
    gpu.scope(site, || stream.scope(site, capture)?)?
}

pub struct GraphHandle {
    gpu: Gpu,
    pointer: *mut flodl_graph,
    marks: usize,
}

impl GraphHandle {
    /// Records the work that `body` queues on `stream`, which is then current, and runs none of it.
    /// `generators` are those that it uses besides the default one. CUDA is usable afterwards, whatever
    /// `body` does.
    pub fn capture(
        stream: StreamId,
        generators: &[GeneratorHandle],
        site: Site,
        body: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let (graph, ()) = Self::record(stream, generators, false, site, body)?;
        // SAFETY: the capture ended well.
        unsafe { check((graph.gpu.api.graph_instantiate)(graph.pointer), site) }.map(|()| graph)
    }

    fn record<R>(
        stream: StreamId,
        generators: &[GeneratorHandle],
        is_trial: bool,
        site: Site,
        body: impl FnOnce() -> Result<R>,
    ) -> Result<(Self, R)> {
        let (gpu, _alone) = (stream.gpu(), exclude_captures());
        let capture = || {
            let (begin, mut pointer) = (gpu.api.graph_begin, ptr::null_mut());
            let (first, count) = (generators.as_ptr().cast(), generators.len());
            // SAFETY: the generators are alive, and their handle is a transparent wrapper.
            unsafe { check(begin(first, count, is_trial, &mut pointer), site) }?;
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
        // SAFETY: `record` calls this once, on the thread and the stream that began.
        unsafe { check((self.gpu.api.graph_end)(self.pointer), site) }.map(|()| marks)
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
        let _alone = (exclude_captures(), exclude_draws());
        // SAFETY: this owns the graph.
        unsafe { (self.gpu.api.graph_free)(self.pointer) };
    }
}
