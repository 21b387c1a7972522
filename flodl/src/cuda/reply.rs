//! A worker's answer to one job.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use parking_lot::Mutex;

use super::Completion;
use super::block_on::block_on;
use crate::error::{ErrorKind, Result, Site};
use crate::raw::observe::{self, Event};

/// The job's result, and the end of its GPU work.
type Answer<R> = (Result<R>, Completion);

enum Mailbox<R> {
    Empty(Option<Waker>),
    Full(Answer<R>),
    Taken,
}

/// A job's result, which comes once its GPU work is complete: wait for it or await it.
///
/// Dropping it cancels the job only if the worker was [built to](super::WorkerBuilder::cancel_on_drop).
#[must_use = "the job's result, or its error, is lost unless it is waited for"]
pub struct Reply<R> {
    mailbox: Arc<Mutex<Mailbox<R>>>,
    site: Site,
}

/// The worker's end of a [`Reply`].
pub(super) struct Responder<R>(Arc<Mutex<Mailbox<R>>>);

pub(super) fn reply<R>(site: Site) -> (Responder<R>, Reply<R>) {
    let mailbox = Arc::new(Mutex::new(Mailbox::Empty(None)));
    (Responder(mailbox.clone()), Reply { mailbox, site })
}

impl<R> Responder<R> {
    /// Whether the reply has been dropped.
    pub fn is_abandoned(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    pub fn send(self, result: Result<R>, finished: Completion) {
        let before = std::mem::replace(&mut *self.0.lock(), Mailbox::Full((result, finished)));
        if let Mailbox::Empty(Some(waker)) = before {
            waker.wake();
        }
    }
}

impl<R> Reply<R> {
    /// Whether a wait would return at once.
    #[track_caller]
    pub fn is_complete(&self) -> bool {
        observe::mention(Event::HostWork("polls a worker's reply"));
        match &*self.mailbox.lock() {
            Mailbox::Empty(_) => false,
            Mailbox::Full((_, finished)) => finished.query().unwrap_or(true),
            Mailbox::Taken => true,
        }
    }

    /// Sleeps until the result is there.
    #[track_caller]
    pub fn wait(mut self) -> Result<R> {
        self.wait_timeout(Duration::MAX)
    }

    /// Like [`wait`](Self::wait), but gives [`NotReady`](ErrorKind::NotReady) after `timeout`, and
    /// can then be tried again.
    #[track_caller]
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<R> {
        block_on(self, timeout, Site::here("Reply::wait_timeout"))
    }
}

impl<R> Future for Reply<R> {
    type Output = Result<R>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<R>> {
        observe::report(self.site, Event::HostWork("waits for a worker's reply"))?;
        let mut mailbox = self.mailbox.lock();
        let finished = match &mut *mailbox {
            Mailbox::Empty(waker) => {
                *waker = Some(context.waker().clone());
                return Poll::Pending;
            }
            Mailbox::Full((_, finished)) => ready!(Pin::new(finished).poll(context)),
            Mailbox::Taken => Ok(()),
        };
        Poll::Ready(match std::mem::replace(&mut *mailbox, Mailbox::Taken) {
            // A fault explains whatever else went wrong, so it comes first.
            Mailbox::Full((result, _)) => finished.and(result),
            _ => Err(self.site.error(ErrorKind::InvalidArgument, "the result was already taken")),
        })
    }
}

impl<R> fmt::Debug for Reply<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").finish_non_exhaustive()
    }
}
