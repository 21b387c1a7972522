//! A future for a point in a stream's work.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::poller::{self, Ticket};
use crate::error::{Result, Site};
use crate::raw::cuda::EventHandle;
use crate::raw::observe::{self, Event};

/// Resolves when the GPU has reached some point, or with an error after a device fault.
///
/// It is `Send` and works on any executor. Dropping it stops only the waiting.
#[derive(Debug)]
#[must_use = "a future does nothing unless it is awaited"]
pub struct Completion {
    /// None if there is nothing to wait for.
    event: Result<Option<Arc<EventHandle>>>,
    ticket: Option<Ticket>,
    site: Site,
}

impl Completion {
    pub(super) fn new(event: Result<Option<Arc<EventHandle>>>, site: Site) -> Self {
        Self { event, ticket: None, site }
    }

    pub(super) fn query(&self) -> Result<bool> {
        observe::report(self.site, Event::HostWork("asks whether the GPU has finished"))?;
        let event = self.event.as_ref().map_err(Clone::clone)?;
        event.as_ref().map_or(Ok(true), |event| event.query(self.site))
    }

    fn stop_watching(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            poller::cancel(ticket);
        }
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let outcome = self.query();
        let (Ok(false), Ok(Some(event))) = (&outcome, self.event.clone()) else {
            self.ticket.into_iter().for_each(poller::finish);
            self.stop_watching();
            return Poll::Ready(outcome.map(drop));
        };
        match self.ticket.and_then(|ticket| poller::renew(ticket, context.waker())) {
            Some(true) => context.waker().wake_by_ref(),
            Some(false) => {}
            None => {
                self.stop_watching();
                self.ticket = Some(poller::watch(event, context.waker().clone(), self.site)?);
            }
        }
        Poll::Pending
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        self.stop_watching();
    }
}
