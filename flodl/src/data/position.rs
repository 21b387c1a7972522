//! How far a loader has got, which it shares with its present epoch.

use std::sync::Arc;

use parking_lot::Mutex;

/// A place in a loader's endless run of batches. Both count from zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Position {
    /// The epoch that is under way, or else the next.
    pub epoch: u64,
    /// How many of its batches have been delivered.
    pub batch: usize,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Cursor(Arc<Mutex<Places>>);

#[derive(Debug, Default)]
struct Places {
    /// Where the next epoch starts.
    next: Position,
    /// That of the epoch that has begun and not run out.
    present: Option<Position>,
}

impl Cursor {
    pub fn position(&self) -> Position {
        let places = self.0.lock();
        places.present.unwrap_or(places.next)
    }

    pub fn move_to(&self, next: Position) {
        *self.0.lock() = Places { next, present: None };
    }

    /// A restored place in that same epoch stays, so that a loop may name each epoch as it starts.
    pub fn choose(&self, epoch: u64) {
        let next = self.0.lock().next;
        self.move_to(if next.epoch == epoch { next } else { Position { epoch, batch: 0 } });
    }

    pub fn begin(&self) -> Position {
        let mut places = self.0.lock();
        let start = places.next;
        let next = Position { epoch: start.epoch.wrapping_add(1), batch: 0 };
        *places = Places { next, present: Some(start) };
        start
    }

    /// Notes that `epoch` has delivered this batch, or has run out.
    pub fn deliver(&self, epoch: u64, batch: Option<usize>) {
        let present = &mut self.0.lock().present;
        if present.is_some_and(|present| present.epoch == epoch) {
            *present = batch.map(|batch| Position { epoch, batch: batch + 1 });
        }
    }
}
