//! A thread that finds out which rank has failed, and tells all the others.
//!
//! Each rank writes a `Heartbeat` to the store: how many beats it has sent, and how many collectives it has
//! begun. The first rank to detect a failure writes its cause there (the verdict), which ends the group.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use super::named;
use super::rendezvous::Rendezvous;
use crate::error::Result;
use crate::raw::exit;

const BEAT: Duration = Duration::from_millis(200);
/// How many heartbeat intervals a rank may miss before it counts as silent.
const HEARING: u32 = 5;
/// How long to wait for the monitor thread's answer before concluding that the store is unresponsive.
const PATIENCE: Duration = Duration::from_secs(4);
/// Written in place of the heartbeat count by a rank that has left the group.
const LEFT: &str = "left";

enum Request {
    /// Find the cause of an error of c10d's.
    Diagnose(String),
    Announce(String),
    Leave,
}

#[derive(Default)]
struct Shared {
    begun: AtomicU64,
    verdict: OnceLock<String>,
    all_have_left: AtomicBool,
}

pub(super) struct Monitor {
    shared: Arc<Shared>,
    requests: Sender<Request>,
    /// Carries no messages. It disconnects once the monitor thread has a verdict, or has left the group.
    finished: Receiver<()>,
    holder: String,
}

impl Monitor {
    /// `abort` runs on the thread after a verdict.
    pub fn start(rendezvous: Rendezvous, abort: impl FnOnce() + Send + 'static) -> Result<Self> {
        let ((requests, inbox), (finishing, finished)) = (mpsc::channel(), mpsc::channel());
        let (shared, holder) = (Arc::<Shared>::default(), rendezvous.place.holder());
        let mut watcher = Watcher { rendezvous, shared: shared.clone(), beats: 0 };
        let watch = move || {
            let verdict = watcher.watch(&inbox);
            let gone = || {
                format!("{} has exited, or cannot be reached", watcher.rendezvous.place.holder())
            };
            let verdict = verdict.unwrap_or_else(|_| Some(gone()));
            let Watcher { rendezvous, shared, .. } = watcher;
            if let Some(verdict) = verdict {
                if rendezvous.place.holds_store() {
                    // Keeps the store alive so that the other ranks can read the verdict before this process exits.
                    thread::sleep(3 * BEAT);
                }
                let _running = exit::postpone();
                shared.verdict.get_or_init(|| verdict);
                drop(finishing);
                abort();
            } else {
                drop((rendezvous, abort));
            }
        };
        exit::guard_present_state();
        thread::Builder::new().name("flodl-monitor".to_owned()).spawn(watch)?;
        Ok(Self { shared, requests, finished, holder })
    }

    pub fn count_collective(&self) {
        self.shared.begun.fetch_add(1, Relaxed);
    }

    pub fn verdict(&self) -> Option<&str> {
        self.shared.verdict.get().map(String::as_str)
    }

    /// The verdict, after c10d has failed with this message.
    pub fn diagnose(&self, message: &str) -> &str {
        self.conclude(Request::Diagnose(message.to_owned()))
    }

    /// Ends the group for this reason, unless it has ended for another.
    pub fn announce(&self, reason: String) -> &str {
        self.conclude(Request::Announce(reason))
    }

    fn conclude(&self, request: Request) -> &str {
        self.ask(request);
        self.shared
            .verdict
            .get_or_init(|| format!("{} does not answer: it is frozen or cut off", self.holder))
    }

    /// Waits a moment for the others, which may not have read all that this rank has sent. Returns
    /// whether they have left too.
    pub fn leave(&self) -> bool {
        self.ask(Request::Leave);
        self.shared.all_have_left.load(Relaxed)
    }

    fn ask(&self, request: Request) {
        if self.verdict().is_none() && self.requests.send(request).is_ok() {
            let _ = self.finished.recv_timeout(PATIENCE);
        }
    }
}

struct Watcher {
    rendezvous: Rendezvous,
    shared: Arc<Shared>,
    beats: u64,
}

#[derive(Clone, PartialEq)]
struct Heartbeat {
    beats: String,
    begun: u64,
}

impl Watcher {
    /// Returns the verdict, or `None` when this rank leaves. Each rank watches the next rank's heartbeat, since a host
    /// that is waiting for its GPU is in no collective that could report a failure.
    fn watch(&mut self, inbox: &Receiver<Request>) -> Result<Option<String>> {
        let (place, timeout) = (&self.rendezvous.place, self.rendezvous.timeout);
        let next = (place.rank + 1) % place.size;
        let (mut heard, mut when) = (self.heartbeat_of(next)?, Instant::now());
        let reason = loop {
            if let Some(verdict) = self.beat()? {
                return Ok(Some(verdict));
            }
            let heartbeat = self.heartbeat_of(next)?;
            if heartbeat.beats == LEFT && heartbeat.begun < self.shared.begun.load(Relaxed) {
                break left_early(&[next]);
            } else if heartbeat != heard || heartbeat.beats == LEFT {
                (heard, when) = (heartbeat, Instant::now());
            } else if when.elapsed() > timeout.max(HEARING * BEAT) {
                break silent(&[next]);
            }
            match inbox.recv_timeout(BEAT) {
                Ok(Request::Diagnose(message)) => break self.diagnose(&message)?,
                Ok(Request::Announce(reason)) => break reason,
                Ok(Request::Leave) | Err(RecvTimeoutError::Disconnected) => {
                    // The store going away is the usual sign that the others are done.
                    self.shared.all_have_left.store(self.leave().unwrap_or(true), Relaxed);
                    return Ok(None);
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
        };
        let _running = exit::postpone();
        Ok(Some(self.rendezvous.claim("verdict", &reason).unwrap_or(reason)))
    }

    fn write_pulse(&self, beats: &str) -> Result<()> {
        let (rank, begun) = (self.rendezvous.place.rank, self.shared.begun.load(Relaxed));
        self.rendezvous.set(&format!("pulse/{rank}"), &format!("{beats} {begun}"))
    }

    fn heartbeat_of(&self, rank: usize) -> Result<Heartbeat> {
        let _running = exit::postpone();
        let text = self.rendezvous.get(&format!("pulse/{rank}"))?;
        let (beats, begun) = text.split_once(' ').unwrap_or_default();
        Ok(Heartbeat { beats: beats.to_owned(), begun: begun.parse().unwrap_or(0) })
    }

    fn heartbeats(&self) -> Result<Vec<Heartbeat>> {
        (0..self.rendezvous.place.size).map(|rank| self.heartbeat_of(rank)).collect()
    }

    /// Writes a heartbeat, and returns the verdict if any rank has written one.
    fn beat(&mut self) -> Result<Option<String>> {
        let _running = exit::postpone();
        self.beats += 1;
        self.write_pulse(&self.beats.to_string())?;
        Ok(Some(self.rendezvous.get("verdict")?).filter(|verdict| !verdict.is_empty()))
    }

    fn diagnose(&mut self, message: &str) -> Result<String> {
        let before = self.heartbeats()?;
        for _ in 0..HEARING {
            thread::sleep(BEAT);
            if let Some(verdict) = self.beat()? {
                return Ok(verdict);
            }
        }
        let (after, begun) = (self.heartbeats()?, self.shared.begun.load(Relaxed));
        let those = |test: &dyn Fn(usize) -> bool| {
            Some(Vec::from_iter((0..after.len()).filter(|&rank| test(rank))))
                .filter(|ranks| !ranks.is_empty())
        };
        let least = after.iter().map(|heartbeat| heartbeat.begun).min().unwrap_or(0);
        let is_behind = |rank: usize| after[rank].begun == least && least < begun;
        Ok(
            if let Some(ranks) =
                those(&|rank| after[rank] == before[rank] && after[rank].beats != LEFT)
            {
                silent(&ranks)
            } else if let Some(ranks) = those(&|rank| is_behind(rank) && after[rank].beats == LEFT)
            {
                left_early(&ranks)
            } else if let Some(ranks) = those(&is_behind) {
                format!(
                    "{} stalled, and did not reach this collective within {:?}",
                    named(&ranks),
                    self.rendezvous.timeout
                )
            } else {
                format!(
                    "all ranks are alive, and rank {} cannot reach some: {message}",
                    self.rendezvous.place.rank
                )
            },
        )
    }

    fn leave(&self) -> Result<bool> {
        self.write_pulse(LEFT)?;
        let start = Instant::now();
        while self.heartbeats()?.iter().any(|heartbeat| heartbeat.beats != LEFT) {
            // Long enough for the others to find out, if they still expected this rank.
            if start.elapsed() > 2 * HEARING * BEAT {
                return Ok(false);
            }
            thread::sleep(BEAT / 20);
        }
        Ok(true)
    }
}

fn silent(ranks: &[usize]) -> String {
    format!("no sign of life from {}: killed, frozen or cut off", named(ranks))
}

fn left_early(ranks: &[usize]) -> String {
    format!("{} left the group without calling this collective", named(ranks))
}
