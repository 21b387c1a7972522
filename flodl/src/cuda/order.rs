//! The user's stream waits and event records. While a step is being recorded they are deferred until it runs.

use std::sync::Arc;

use crate::error::{Result, Site, ensure};
use crate::raw::cuda::{EventHandle, StreamId};
use crate::raw::observe::{self, Event, StreamEvent};

#[inline]
fn unless_deferred(
    event: StreamEvent<'_>,
    site: Site,
    act: impl FnOnce() -> Result<()>,
) -> Result<()> {
    observe::report(site, Event::Stream(event))?;
    if observe::is_deferring() { Ok(()) } else { act() }
}

pub(super) fn wait_for_stream(stream: StreamId, other: StreamId, site: Site) -> Result<()> {
    unless_deferred(StreamEvent::WaitsForStream(stream, other), site, || {
        stream.wait_stream(other, site)
    })
}

pub(super) fn wait_for_event(stream: StreamId, event: &Arc<EventHandle>, site: Site) -> Result<()> {
    unless_deferred(StreamEvent::WaitsForEvent(stream, event), site, || {
        stream.wait_event(event, site)
    })
}

#[inline]
pub(super) fn record(stream: StreamId, event: &Arc<EventHandle>, site: Site) -> Result<()> {
    let (ours, theirs) = (event.gpu(), stream.gpu());
    ensure!(ours == theirs, site, Device, "the event is on {ours:?}, the stream on {theirs:?}");
    unless_deferred(StreamEvent::Records(stream, event), site, || event.record(stream, site))
}
