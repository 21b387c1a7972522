//! When a step that is being replayed has its closure recorded again, to be compared.
//!
//! A check costs the host about as much as an eager step, and the GPU nothing.

use crate::raw::observe::state_epoch;

/// Replays before the first check. The interval then doubles, and is kept odd so that checks do
/// not stay in phase with a step that changes every 2ⁿ calls.
const FIRST_INTERVAL: u32 = 8;
const LONGEST_INTERVAL: u32 = 1000;
/// A hash in `Guards` that has had this many values with no change in the step is treated as noise and ignored.
const MOST_VALUES: usize = 16;

/// Schedules checks by the number of replays. `history` also schedules them by elapsed time.
pub(super) struct Checks {
    interval: u32,
    /// Since the last check.
    pub replays: u32,
}

impl Checks {
    /// Among many shapes, the early checks of each would take too large a share of the run.
    pub fn new(has_many_shapes: bool) -> Self {
        Self {
            interval: if has_many_shapes { LONGEST_INTERVAL } else { FIRST_INTERVAL },
            replays: 0,
        }
    }

    pub fn is_due(&self) -> bool {
        self.replays >= self.interval
    }

    pub fn passed(&mut self) {
        if self.is_due() {
            self.interval = LONGEST_INTERVAL.min(2 * self.interval + 1);
        }
        self.replays = 0;
    }
}

/// Cheap hashes whose change suggests that the closure now does something else, so that it is checked before any replay.
#[derive(Clone, Copy, Debug)]
pub(super) struct Guards {
    /// A hash of the closure's captures.
    pub captures: u64,
    /// A hash of the reference counts of the tensors that the step uses. `None` until a recording has found them.
    pub holders: Option<u64>,
}

/// Which of the guards are new.
#[derive(Clone, Copy)]
pub(super) struct News {
    pub captures: bool,
    pub holders: bool,
    /// A layer or an optimizer has been made or moved.
    pub parameters: bool,
}

/// The guards under which a variant has been seen to be the same.
#[derive(Default)]
pub(super) struct KnownGuards {
    captures: Vec<u64>,
    holders: Vec<u64>,
    epoch: u64,
}

impl KnownGuards {
    pub fn has_captures(&self, captures: u64) -> bool {
        self.captures.contains(&captures)
    }

    pub fn news(&self, guards: Guards) -> News {
        let is_new = |known: &[u64], value| known.len() < MOST_VALUES && !known.contains(&value);
        News {
            captures: is_new(&self.captures, guards.captures),
            holders: guards.holders.is_some_and(|holders| is_new(&self.holders, holders)),
            parameters: self.epoch != state_epoch(),
        }
    }

    pub fn add(&mut self, guards: Guards) {
        let news = self.news(guards);
        self.captures.extend(news.captures.then_some(guards.captures));
        self.holders.extend(guards.holders.filter(|_| news.holders));
        self.epoch = state_epoch();
    }
}

impl News {
    pub fn any(self) -> bool {
        self.captures || self.holders || self.parameters
    }
}
