//! How a step's use of streams and events reaches beyond it.
//!
//! Within a program, the order of work follows from the data, so the user's waits need no nodes. What is
//! left is to wait for earlier work before a run, and to make the step's streams wait for it afterwards.

use std::sync::{Arc, Weak};

use crate::error::{Result, Site};
use crate::raw::cuda::{EventHandle, StreamId};

#[derive(Default)]
pub(super) struct StreamUse {
    /// Streams from before the step, each with whether the step gives it work or waits.
    pub streams: Vec<(StreamId, bool)>,
    /// Events that it waits for without having recorded them.
    pub awaited: Vec<Weak<EventHandle>>,
    /// By the numbers that the program has for them. Those that do not outlive the step are dangling.
    pub recorded: Vec<Weak<EventHandle>>,
    /// How many events of `recorded` were alive when the recording ended.
    pub living: usize,
}

impl StreamUse {
    pub fn before(&self, current: StreamId, site: Site) -> Result<()> {
        self.streams.iter().try_for_each(|&(stream, _)| current.wait_stream(stream, site))?;
        self.awaited
            .iter()
            .filter_map(Weak::upgrade)
            .try_for_each(|event| current.wait_event(&event, site))
    }

    pub fn after(&self, current: StreamId, site: Site) -> Result<()> {
        self.recorded.iter().filter_map(Weak::upgrade).for_each(|event| event.note_record(current));
        let mut used = self.streams.iter().filter(|(_, is_used)| *is_used);
        used.try_for_each(|(stream, _)| stream.wait_stream(current, site))
    }

    /// Whether all its events are still alive.
    pub fn is_intact(&self) -> bool {
        let living =
            |events: &[Weak<_>]| events.iter().filter(|event| event.strong_count() > 0).count();
        living(&self.awaited) == self.awaited.len() && living(&self.recorded) == self.living
    }

    /// Whether both use the same streams and events from outside the step.
    pub fn is_like(&self, other: &Self) -> bool {
        let identities = |events: &[Weak<_>]| {
            Vec::from_iter(events.iter().map(|event| event.upgrade().as_ref().map(Arc::as_ptr)))
        };
        let events = |own: &Self| (identities(&own.awaited), identities(&own.recorded), own.living);
        self.streams == other.streams && events(self) == events(other)
    }
}
