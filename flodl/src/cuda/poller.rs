//! The one thread that wakes tasks when their events finish.
//!
//! It polls. CUDA's host callbacks never run after a device fault, a blocking wait can watch only one event,
//! and on an H100 in a virtual machine both woke 200 to 500 µs late. `pace` says how long it naps between rounds.
//! With nothing to watch it sleeps.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Waker;
use std::thread;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::pace::Paces;
use crate::error::{ErrorKind, Result, Site};
use crate::raw::cuda::EventHandle;
use crate::raw::{exit, sleep_precisely};

/// How many events each polling round queries, besides the oldest event of each stream.
const SWEEP: usize = 4;
const SITE: Site = Site::here("poll");

/// A place in the queue: by stream, then in the order in which the events should finish.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket {
    stream: usize,
    record: u64,
    serial: u64,
}

struct Queue {
    waiting: BTreeMap<Ticket, (Arc<EventHandle>, Waker)>,
    paces: Paces,
    issued: u64,
    has_thread: bool,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    waiting: BTreeMap::new(),
    paces: Paces::new(),
    issued: 0,
    has_thread: false,
});
/// Signalled when a stream that had no watched events gets one.
static NEWS: Condvar = Condvar::new();

impl Queue {
    /// The first ticket of the first stream, from this one on, that has something to watch.
    fn first_from(&self, stream: usize) -> Option<Ticket> {
        self.waiting.range(Ticket { stream, ..Ticket::default() }..).next().map(|(own, _)| *own)
    }

    fn is_imminent(&self, ticket: Ticket, now: Instant) -> bool {
        self.paces.is_imminent(ticket.stream, now) && self.first_from(ticket.stream) == Some(ticket)
    }

    /// The first ticket of each stream.
    fn firsts(&self) -> impl Iterator<Item = Ticket> {
        std::iter::successors(self.first_from(0), |first| self.first_from(first.stream + 1))
    }
}

/// Has `waker` woken when the event is finished or fails, and maybe just before.
pub(super) fn watch(event: Arc<EventHandle>, waker: Waker, site: Site) -> Result<Ticket> {
    let mut queue = QUEUE.lock();
    if !queue.has_thread {
        thread::Builder::new().name("flodl-poller".to_owned()).spawn(serve).map_err(|error| {
            site.error(ErrorKind::Other, format!("cannot start a thread: {error}"))
        })?;
        queue.has_thread = true;
        exit::guard_present_state();
    }
    queue.issued += 1;
    let (stream, record) = event.place();
    let ticket = Ticket { stream, record, serial: queue.issued };
    if queue.first_from(stream).is_none_or(|first| first.stream != stream) {
        queue.paces.begin(stream, Instant::now());
        NEWS.notify_one();
    }
    queue.waiting.insert(ticket, (event, waker));
    Ok(ticket)
}

/// Gives an event that is still watched another waker, and says whether the task should look again at once.
pub(super) fn renew(ticket: Ticket, waker: &Waker) -> Option<bool> {
    let (mut waker, mut queue) = (waker.clone(), QUEUE.lock());
    let is_imminent = queue.is_imminent(ticket, Instant::now());
    let (event, old) = queue.waiting.get_mut(&ticket)?;
    // An event that has been recorded again belongs elsewhere in the queue.
    (event.place() == (ticket.stream, ticket.record)).then_some(())?;
    std::mem::swap(old, &mut waker);
    // As in `cancel`, no waker is dropped under the lock.
    drop(queue);
    Some(is_imminent)
}

/// The task has seen for itself that its event is finished.
pub(super) fn finish(ticket: Ticket) {
    let mut queue = QUEUE.lock();
    if queue.waiting.contains_key(&ticket) {
        queue.paces.finish(ticket.stream, Instant::now());
    }
}

pub(super) fn cancel(ticket: Ticket) {
    // Dropping a waker can drop other futures, which cancel too; so the lock is released first.
    let entry = QUEUE.lock().waiting.remove(&ticket);
    drop(entry);
}

fn serve() {
    sleep_precisely();
    let mut poller = Poller { swept: Ticket::default() };
    loop {
        let (mut queue, now) = (QUEUE.lock(), Instant::now());
        match queue.firsts().map(|first| queue.paces.nap(first.stream, now)).min() {
            Some(nap) => drop(NEWS.wait_for(&mut queue, nap)),
            None => NEWS.wait(&mut queue),
        }
        drop(queue);
        let running = exit::postpone();
        let (mut queue, now) = (QUEUE.lock(), Instant::now());
        let mut due = poller.round(&mut queue);
        let imminent = queue.firsts().filter(|&first| queue.is_imminent(first, now));
        due.extend(imminent.map(|first| queue.waiting[&first].clone()));
        drop(queue);
        for (_event, waker) in due {
            // One executor's panic must not strand every other task.
            let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
        }
        drop(running);
    }
}

struct Poller {
    /// Where the sweep has got to.
    swept: Ticket,
}

impl Poller {
    /// Takes out finished events. A round costs the same for ten thousand events as for ten.
    fn round(&mut self, queue: &mut Queue) -> Vec<(Arc<EventHandle>, Waker)> {
        let mut finished = Vec::new();
        let mut after = Ticket::default();
        while let Some((&ticket, (event, _))) =
            queue.waiting.range((Excluded(after), Unbounded)).next()
        {
            if is_finished(event) {
                queue.paces.finish(ticket.stream, Instant::now());
                finished.extend(queue.waiting.remove(&ticket));
            } else {
                after = Ticket { record: u64::MAX, serial: u64::MAX, ..ticket };
            }
        }
        // An event that was recorded again is out of order, and would hide those behind it.
        for _ in 0..SWEEP {
            let Some((&ticket, (event, _))) =
                queue.waiting.range((Excluded(self.swept), Unbounded)).next()
            else {
                self.swept = Ticket::default();
                break;
            };
            self.swept = ticket;
            if is_finished(event) {
                finished.extend(queue.waiting.remove(&ticket));
            }
        }
        finished
    }
}

/// A failure counts: the woken task asks again, and gets the error.
fn is_finished(event: &EventHandle) -> bool {
    event.peek(SITE).unwrap_or(true)
}
