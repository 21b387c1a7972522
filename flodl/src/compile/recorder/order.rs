//! Follows the user's streams, waits and events while a step is recorded.

use std::sync::Arc;

use super::Recorder;
use super::calls::ON_OTHER_GPUS;
use crate::compile::streams::StreamUse;
use crate::device::Device;
use crate::error::{Result, Site};
use crate::fusion::program::{Arg, Call};
use crate::raw::cuda::{EventHandle, Gpu, StreamId};
use crate::raw::find_op;
use crate::raw::observe::StreamEvent;

/// A set of streams is a `u64` with a bit for each. Streams beyond this many share the last bit.
const MOST_STREAMS: usize = u64::BITS as usize;

#[derive(Default)]
pub(super) struct Order {
    /// The first is the one on which the step was called. There are none on the CPU.
    streams: Vec<Stream>,
    awaited: Vec<Arc<EventHandle>>,
    /// Each with the streams that its latest record follows.
    pub recorded: Vec<(Arc<EventHandle>, u64)>,
}

struct Stream {
    id: StreamId,
    /// The set of this stream and the streams that it has waited for.
    follows: u64,
    /// The step made it, so nothing earlier is on it.
    is_new: bool,
    /// The user's code names it. Autograd may also visit a stream on its own.
    is_named: bool,
    /// It gets work or waits, and is not only waited for.
    is_used: bool,
}

impl Order {
    pub fn on(device: Device, site: Site) -> Result<Self> {
        let mut order = Self::default();
        if device.is_cuda() {
            order.number(StreamId::current(Gpu::new(device, site)?, site)?);
        }
        Ok(order)
    }

    pub fn home(&self) -> Option<StreamId> {
        Some(self.streams.first()?.id)
    }

    /// The number of the current stream.
    pub fn current(&mut self, site: Site) -> Result<usize> {
        let Some(home) = self.home() else { return Ok(0) };
        Ok(self.number(StreamId::current(home.gpu(), site)?).min(MOST_STREAMS - 1))
    }

    fn number(&mut self, id: StreamId) -> usize {
        self.streams.iter().position(|known| known.id == id).unwrap_or_else(|| {
            let follows = 1 << self.streams.len().min(MOST_STREAMS - 1);
            self.streams.push(Stream {
                id,
                follows,
                is_new: false,
                is_named: false,
                is_used: false,
            });
            self.streams.len() - 1
        })
    }

    fn name(&mut self, id: StreamId, is_used: bool) -> &mut Stream {
        let number = self.number(id);
        let stream = &mut self.streams[number];
        (stream.is_named, stream.is_used) = (true, stream.is_used || is_used);
        stream
    }

    /// For a run of the pending work, after which the closure goes on with its streams.
    pub fn for_flush(&self) -> StreamUse {
        let streams = self.streams.iter().map(|stream| (stream.id, true)).collect();
        StreamUse {
            streams,
            awaited: self.awaited.iter().map(Arc::downgrade).collect(),
            ..StreamUse::default()
        }
    }

    pub fn drops_an_awaited_event(&self) -> bool {
        let ours =
            |event| 1 + usize::from(self.recorded.iter().any(|(own, _)| Arc::ptr_eq(own, event)));
        self.awaited.iter().any(|event| Arc::strong_count(event) == ours(event))
    }

    /// For replays.
    pub fn finish(self) -> StreamUse {
        let lasting =
            self.streams.iter().skip(1).filter(|stream| stream.is_named && !stream.is_new);
        let streams = lasting.map(|stream| (stream.id, stream.is_used)).collect();
        let awaited = self.awaited.into_iter().map(|event| Arc::downgrade(&event)).collect();
        let recorded: Vec<_> =
            self.recorded.into_iter().map(|(event, _)| Arc::downgrade(&event)).collect();
        let living = recorded.iter().filter(|event| event.strong_count() > 0).count();
        StreamUse { streams, awaited, recorded, living }
    }
}

impl Recorder {
    pub(super) fn follow(&mut self, event: StreamEvent<'_>, site: Site) -> Result<()> {
        use StreamEvent::{Entered, Made, Records, WaitsForEvent, WaitsForStream};
        let (Made(id)
        | Entered(id)
        | WaitsForStream(id, _)
        | WaitsForEvent(id, _)
        | Records(id, _)) = event;
        let crosses = matches!(event, WaitsForStream(_, other) if other.gpu() != id.gpu());
        if !self.settle_on(id.gpu().device(), site)? || crosses {
            return self.stop(ON_OTHER_GPUS, site);
        }
        let order = &mut self.order;
        let place = |order: &Order, event| {
            order.recorded.iter().position(|(own, _)| Arc::ptr_eq(own, event))
        };
        match event {
            Made(_) => order.name(id, false).is_new = true,
            Entered(_) => drop(order.name(id, true)),
            WaitsForStream(_, other) => {
                order.name(id, true).follows |= order.name(other, false).follows
            }
            WaitsForEvent(_, event) => {
                let follows = place(order, event).map(|place| order.recorded[place].1);
                let is_new =
                    follows.is_none() && !order.awaited.iter().any(|own| Arc::ptr_eq(own, event));
                order.awaited.extend(is_new.then(|| event.clone()));
                order.name(id, true).follows |= follows.unwrap_or(0);
            }
            Records(_, event) => {
                let number = place(order, event).unwrap_or_else(|| {
                    order.recorded.push((event.clone(), 0));
                    order.recorded.len() - 1
                });
                let follows = order.name(id, true).follows;
                order.recorded[number].1 = follows;
                let args = [number as i64, follows as i64].map(|number| Arg::Number(number.into()));
                let call = Call::new(find_op("flodl::record_event", site)?, args.into());
                self.writer.add(call, &[], order.number(id).min(MOST_STREAMS - 1), site);
            }
        }
        Ok(())
    }
}
