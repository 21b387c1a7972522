//! Finds work that a benchmark leaves on a stream which it does not time.
//!
//! Each other stream is stalled as the work enters it. If the timed stream ends while one of them is still busy, it has
//! not waited for that one.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use super::clock::Work;
use crate::error::{Result, Site};
use crate::raw::cuda::StreamId;
use crate::raw::observe::{Event, Observer, StreamEvent, Watch};

/// Beyond the time that the host takes to queue the work.
const STALL: Duration = Duration::from_millis(20);

struct Staller {
    timed: StreamId,
    stall: Duration,
    others: Vec<StreamId>,
}

impl Observer for Staller {
    fn see(&mut self, site: Site, event: Event<'_>) -> Result<()> {
        match event {
            Event::Stream(StreamEvent::Entered(stream))
                if stream != self.timed && !self.others.contains(&stream) =>
            {
                self.others.push(stream);
                stream.stall(self.stall, site)
            }
            _ => Ok(()),
        }
    }

    fn is_passive(&self) -> bool {
        true
    }
}

pub(super) fn are_left(
    timed: StreamId,
    time_to_queue: Duration,
    site: Site,
    work: Work<'_>,
) -> Result<bool> {
    let staller =
        Rc::new(RefCell::new(Staller { timed, stall: time_to_queue + STALL, others: Vec::new() }));
    let watch = Watch::new(staller.clone(), site)?;
    work()?;
    drop(watch);
    let others = std::mem::take(&mut staller.borrow_mut().others);
    let ends = others.iter().map(|stream| stream.new_event(site)).collect::<Result<Vec<_>>>()?;
    timed.synchronize(site)?;
    // An event behind work that was waited for takes a moment more.
    if !ends.is_empty() {
        std::thread::sleep(STALL / 10);
    }
    let are_finished = ends.iter().map(|end| end.peek(site)).collect::<Result<Vec<_>>>()?;
    ends.iter().try_for_each(|end| end.synchronize(site))?;
    Ok(are_finished.contains(&false))
}
