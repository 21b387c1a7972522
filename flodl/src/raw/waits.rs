//! Records, waits and queries: what orders work, and so concerns observers and the race check.

use super::gpu::race::{self, Awaited};
use super::gpu::{EventHandle, Gpu, StreamId, exclude_captures};
use super::observe::{self, Event};
use super::status::check;
use crate::error::{Result, Site};

impl Gpu {
    pub fn synchronize(self, site: Site) -> Result<()> {
        observe::report(site, Event::HostWork("waits for the GPU"))?;
        let _no_capture = exclude_captures();
        let awaited = Awaited::streams(|stream| stream.gpu() == self);
        // SAFETY: the device exists.
        unsafe { check((self.api.synchronize)(self.index), site) }?;
        awaited.finished();
        Ok(())
    }
}

impl StreamId {
    pub fn query(self, site: Site) -> Result<bool> {
        observe::report(site, Event::HostWork("polls a stream"))?;
        let awaited = Awaited::streams(|stream| stream == self);
        let complete = self.peek(site)?;
        if complete {
            awaited.finished();
        }
        Ok(complete)
    }

    pub fn synchronize(self, site: Site) -> Result<()> {
        observe::report(site, Event::HostWork("waits for a stream"))?;
        let awaited = Awaited::streams(|stream| stream == self);
        self.drain(site).map(|()| awaited.finished())
    }

    pub fn wait_event(self, event: &EventHandle, site: Site) -> Result<()> {
        observe::report(site, Event::HostWork("makes a stream wait for an event"))?;
        let (gpu, pointer) = (self.gpu(), self.as_raw().cast());
        // SAFETY: the event is alive, and streams are never destroyed.
        unsafe { check((gpu.api.stream_wait)(gpu.index, pointer, event.as_raw().cast()), site) }?;
        race::event_awaited(event.as_raw().addr(), self);
        Ok(())
    }

    /// A new untimed event, after the work so far.
    pub fn new_event(self, site: Site) -> Result<EventHandle> {
        let event = EventHandle::new(self.gpu(), false, false, site)?;
        event.record(self, site)?;
        Ok(event)
    }

    /// Orders this stream's later work after what `other` has been given so far.
    pub fn wait_stream(self, other: Self, site: Site) -> Result<()> {
        if self == other { Ok(()) } else { self.wait_event(&other.new_event(site)?, site) }
    }
}

impl EventHandle {
    #[inline]
    pub fn record(&self, stream: StreamId, site: Site) -> Result<()> {
        observe::report(site, Event::HostWork("records an event"))?;
        self.stamp(stream, site)?;
        self.note_record(stream);
        Ok(())
    }

    #[inline]
    pub fn query(&self, site: Site) -> Result<bool> {
        observe::report(site, Event::HostWork("polls an event"))?;
        let awaited = Awaited::event(self.as_raw().addr());
        let complete = self.peek(site)?;
        if complete {
            awaited.finished();
        }
        Ok(complete)
    }

    pub fn synchronize(&self, site: Site) -> Result<()> {
        observe::report(site, Event::HostWork("waits for an event"))?;
        let awaited = Awaited::event(self.as_raw().addr());
        // SAFETY: the event is alive.
        unsafe {
            check((self.gpu().api.event_synchronize)(self.as_raw().cast(), self.gpu().index), site)
        }?;
        awaited.finished();
        Ok(())
    }

    /// Like `synchronize`, but a profiler shows no wait if there is none.
    pub fn await_if_pending(&self, site: Site) -> Result<()> {
        if self.query(site)? { Ok(()) } else { self.synchronize(site) }
    }
}
