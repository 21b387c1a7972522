//! The stream race check: tells [`Ordering`] of every operator and every wait in the process.
//!
//! It is on this floor because it must see the first tensor that is made on a GPU.

use crate::raw::runtime::CHECKS_STREAMS;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::{Gpu, StreamId};
use crate::error::{ErrorKind, Result, Site};
use crate::ordering::{Access, Clock, Ordering, Region};
use crate::raw::{Handle, Layout, OpInfo, Use, Value};

static CHECK: Mutex<Option<Check>> = Mutex::new(None);

thread_local! {
    /// The operator that is running: its name, its arguments' buffers, and the stream that it
    /// makes the host wait for.
    static RUNNING: RefCell<(&'static str, Vec<usize>, Option<StreamId>)> =
        const { RefCell::new(("", Vec::new(), None)) };
    /// In a backward pass, the stream of the latest operator.
    static BACKWARD: Cell<Option<StreamId>> = const { Cell::new(None) };
}

#[inline]
pub fn is_on() -> bool {
    CHECKS_STREAMS.load(Relaxed)
}

/// Switching on starts from no knowledge, since waits were missed while it was off.
pub fn set(on: bool) {
    let mut check = CHECK.lock();
    if !on {
        *check = None;
    }
    CHECKS_STREAMS.store(on, Relaxed);
}

struct Check {
    ordering: Ordering<(&'static str, Site)>,
    /// A stream's number is its position here.
    streams: Vec<StreamId>,
    /// Each event's latest record, by its address.
    events: HashMap<usize, Clock>,
}

#[inline]
fn with<R>(action: impl FnOnce(&mut Check) -> R) -> Option<R> {
    let mut check = is_on().then(|| CHECK.lock()).filter(|_| is_on())?;
    let new = || Check { ordering: Ordering::new(), streams: Vec::new(), events: HashMap::new() };
    Some(action(check.get_or_insert_with(new)))
}

impl Check {
    fn number(&mut self, stream: StreamId) -> usize {
        self.streams.iter().position(|&known| known == stream).unwrap_or_else(|| {
            self.streams.push(stream);
            self.streams.len() - 1
        })
    }

    fn now(&mut self, stream: StreamId) -> Clock {
        let number = self.number(stream);
        self.ordering.now(number)
    }

    fn wait(&mut self, stream: StreamId, moment: &Clock) {
        let number = self.number(stream);
        self.ordering.wait(number, moment);
    }

    /// Autograd's engine synchronises a backward pass's streams with events that we cannot see. Treating the pass as
    /// one sequence orders at least what those events do, so it raises no false alarm.
    fn continue_backward(&mut self, stream: StreamId) {
        if let Some(latest) = BACKWARD.get().filter(|&latest| latest != stream) {
            let moment = self.now(latest);
            self.wait(stream, &moment);
            BACKWARD.set(Some(stream));
        }
    }
}

#[inline]
pub(super) fn event_recorded(event: usize, stream: StreamId) {
    with(|check| {
        let moment = check.now(stream);
        check.events.insert(event, moment)
    });
}

pub(in crate::raw) fn event_awaited(event: usize, stream: StreamId) {
    with(|check| check.events.get(&event).cloned().map(|moment| check.wait(stream, &moment)));
}

pub(super) fn event_dropped(event: usize) {
    with(|check| check.events.remove(&event));
}

/// The work that the host is about to query or wait for. It is noted beforehand, since other threads may add more.
#[must_use]
pub(in crate::raw) struct Awaited(Vec<Clock>);

impl Awaited {
    #[inline]
    pub fn event(event: usize) -> Self {
        Self(with(|check| Vec::from_iter(check.events.get(&event).cloned())).unwrap_or_default())
    }

    pub fn streams(chosen: impl Fn(StreamId) -> bool) -> Self {
        let clocks = |check: &mut Check| {
            check
                .streams
                .clone()
                .into_iter()
                .filter(|&id| chosen(id))
                .map(|id| check.now(id))
                .collect()
        };
        Self(with(clocks).unwrap_or_default())
    }

    #[inline]
    pub fn finished(self) {
        with(|check| self.0.iter().for_each(|moment| check.ordering.reach(moment)));
    }
}

/// Checks one operation's use of tensors, each on the current stream of its device.
pub fn touch(name: &'static str, tensors: &[(&Handle, Use)], site: Site) -> Result<()> {
    let mut by_stream: Vec<(StreamId, Vec<Access>, Vec<&Handle>)> = Vec::new();
    for &(tensor, usage) in tensors {
        let Some(access) = access(tensor, usage) else { continue };
        let stream = StreamId::current(Gpu::new(tensor.device(), site)?, site)?;
        match by_stream.iter_mut().find(|group| group.0 == stream) {
            Some((_, accesses, tensors)) => {
                accesses.push(access);
                tensors.push(tensor);
            }
            None => by_stream.push((stream, vec![access], vec![tensor])),
        }
    }
    for (stream, accesses, tensors) in by_stream {
        let race = with(|check| {
            check.continue_backward(stream);
            let number = check.number(stream);
            let (at, rival) = check.ordering.run(number, &(name, site), &accesses).err()?;
            Some((at, check.streams[rival.stream], rival))
        });
        if let Some((at, other, rival)) = race.flatten() {
            let (rival_name, rival_site) = rival.label;
            let message = format!(
                "a race between streams: \"{name}\" in {site} {} {}, on {stream}, while \
                 \"{rival_name}\" in {rival_site} may still be {} it, on {other}. Order them with \
                 `fork` and `join`, or with `wait_stream`",
                if accesses[at].writes { "writes" } else { "reads" },
                tensors[at].summary(),
                if rival.access.writes { "writing" } else { "reading" },
            );
            return Err(site.error(ErrorKind::StreamRace, message));
        }
    }
    Ok(())
}

fn access(tensor: &Handle, usage: Use) -> Option<Access> {
    let metadata = tensor.metadata();
    if usage == Use::Shape || !metadata.device.is_cuda() || metadata.address == 0 {
        return None;
    }
    let Layout { sizes, strides, offset } = tensor.layout();
    let region = Region::new(offset, &sizes, &strides, metadata.dtype?.size())?;
    Some(Access { buffer: metadata.address, region, writes: usage == Use::Write })
}

pub(in crate::raw) fn before_operator(
    op: &'static OpInfo,
    args: &[Value<'_>],
    site: Site,
) -> Result<()> {
    let mut tensors = Vec::new();
    op.each_use(args, |tensor, usage| tensors.push((tensor, usage)));
    touch(op.name(), &tensors, site)?;
    let awaited = match Value::first_gpu(args).filter(|_| op.waits_for_the_gpu(args)) {
        Some(gpu) => Some(StreamId::current(Gpu::new(gpu, site)?, site)?),
        None => None,
    };
    let buffers = tensors.iter().map(|(tensor, _)| tensor.metadata().address).collect();
    let _ = RUNNING.try_with(|running| running.replace((op.name(), buffers, awaited)));
    Ok(())
}

/// A result in new memory counts as written, even by `empty`: that memory may be in use by work
/// that is still queued on this stream.
pub(in crate::raw) fn after_operator(results: &[Value<'_>], site: Site) -> Result<()> {
    let Ok((name, buffers, awaited)) = RUNNING.try_with(RefCell::take) else { return Ok(()) };
    let mut fresh = Vec::new();
    Value::each_tensor(results, &mut |tensor| {
        let buffer = tensor.metadata().address;
        if !buffers.contains(&buffer) {
            with(|check| check.ordering.forget(buffer));
            fresh.push((tensor, Use::Write));
        }
    });
    touch(name, &fresh, site)?;
    Awaited::streams(|stream| Some(stream) == awaited).finished();
    Ok(())
}

/// Runs a backward pass from `root`. The engine starts after the caller's stream, and leaves that
/// stream waiting for the pass.
pub(in crate::raw) fn around_backward<R>(
    root: &Handle,
    site: Site,
    pass: impl FnOnce() -> R,
) -> Result<R> {
    if !is_on() || !root.device().is_cuda() {
        return Ok(pass());
    }
    let caller = StreamId::current(Gpu::new(root.device(), site)?, site)?;
    let outer = BACKWARD.replace(Some(caller));
    let result = pass();
    with(|check| check.continue_backward(caller));
    BACKWARD.set(outer);
    Ok(result)
}
