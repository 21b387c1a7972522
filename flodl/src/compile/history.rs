//! What a step's calls so far say about what is worth recording, compiling, capturing and checking.

use std::time::{Duration, Instant};

/// After this many changes of input shape, `has_many_shapes` is set, however rare the changes were.
const MANY_SHAPES: u64 = 8;
/// Once the first two recordings have agreed for this many shapes in a row, a new shape needs only one recording.
const TRUSTED_SHAPES: u64 = 8;
/// A shape that returns within this many calls does not wait for another thread to fuse it. Counting calls, and not
/// time, keeps runs repeatable.
const CALLS_TO_BUILD: u64 = 64;
/// Among many shapes, a capture takes about as long as this many direct launches.
const REPLAYS_BEFORE_CAPTURE: u64 = 8;
/// Beyond this many keys, new ones are recorded only if at least one call in so many has been a repeat.
const UNQUESTIONED_KEYS: u64 = 256;
const CALLS_PER_REPEAT: u64 = 16;
/// A key that has had this many eager calls is recorded in any case.
const MOST_PLAIN_CALLS: u64 = 2;
/// A check is due once the time since the last recording is this many times what that recording took.
const CHECK_SHARE: u32 = 200;

#[derive(Default)]
pub(super) struct History {
    pub calls: u64,
    keys: u64,
    /// How many keys differed from an earlier one only in their inputs.
    reshapes: u64,
    pub has_many_shapes: bool,
    /// An eager call might not fit.
    pub is_short_of_memory: bool,
    agreements: u64,
    next_check: Option<Instant>,
}

impl History {
    pub fn note_key(&mut self, is_reshaped: bool) {
        self.keys += 1;
        self.reshapes += u64::from(is_reshaped);
        self.has_many_shapes |= self.reshapes >= MANY_SHAPES || 3 * self.reshapes >= self.calls;
    }

    /// Whether a variant's second recording was like its first.
    pub fn note_second_call(&mut self, agrees: bool) {
        self.agreements = if agrees { self.agreements + 1 } else { 0 };
    }

    /// A call has ended, of which recording took this long.
    pub fn note_recording(&mut self, cost: Duration) {
        self.next_check = Some(Instant::now() + CHECK_SHARE * cost);
    }

    pub fn is_time_to_check(&self) -> bool {
        self.next_check.is_some_and(|next| Instant::now() >= next)
    }

    pub fn trusts_one_recording(&self) -> bool {
        self.has_many_shapes && self.agreements >= TRUSTED_SHAPES
    }

    pub fn has_had_time_to_build(&self, since: u64) -> bool {
        self.calls - since >= CALLS_TO_BUILD
    }

    /// Whether a variant that has had this many calls is likely to have enough more to repay compiling.
    pub fn is_worth_recording(&self, calls: u64) -> bool {
        self.is_short_of_memory
            || self.keys <= UNQUESTIONED_KEYS
            || CALLS_PER_REPEAT * (self.calls - self.keys) >= self.calls
            || calls >= MOST_PLAIN_CALLS
    }

    /// Whether a program that has been replayed this often is likely to repay capturing it.
    pub fn is_worth_capturing(&self, replays: u64) -> bool {
        !self.has_many_shapes || replays >= REPLAYS_BEFORE_CAPTURE
    }
}
