//! How far a loader has got, which it shares with its present epoch.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::raw::observe::{self, Event};

/// How far a loader has got: an epoch, and a batch within it. Both count from zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Position {
    /// The epoch that is under way, or else the next.
    pub epoch: u64,
    /// How many of its batches have been delivered.
    pub batch: usize,
}

/// All that a loader needs to go on from a place.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Bookmark {
    pub position: Position,
    /// How many of an iterable dataset's records went into the delivered batches, on all ranks.
    pub records: usize,
}

impl Bookmark {
    pub fn at(epoch: u64, batch: usize) -> Self {
        Self { position: Position { epoch, batch }, records: 0 }
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Cursor(Arc<Mutex<Places>>);

#[derive(Debug, Default)]
struct Places {
    /// Where the next epoch starts.
    next: Bookmark,
    /// The bookmark of the latest epoch, while that epoch lasts.
    present: Weak<Mutex<Option<Bookmark>>>,
}

impl Cursor {
    #[track_caller]
    pub fn position(&self) -> Position {
        self.bookmark().position
    }

    #[track_caller]
    pub fn bookmark(&self) -> Bookmark {
        observe::mention(Event::HostWork("reads a loader's position"));
        let places = self.0.lock();
        places.present.upgrade().and_then(|present| *present.lock()).unwrap_or(places.next)
    }

    pub fn move_to(&self, next: Bookmark) {
        *self.0.lock() = Places { next, present: Weak::new() };
    }

    /// A restored place in that same epoch stays, so that a loop may name each epoch as it starts.
    #[track_caller]
    pub fn choose(&self, epoch: u64) {
        observe::mention(Event::HostWork("sets a loader's epoch"));
        let next = self.0.lock().next;
        self.move_to(if next.position.epoch == epoch { next } else { Bookmark::at(epoch, 0) });
    }

    #[track_caller]
    pub fn begin(&self) -> (Bookmark, Progress) {
        observe::mention(Event::HostWork("begins a loader's epoch"));
        let mut places = self.0.lock();
        let (start, progress) = (places.next, Arc::new(Mutex::new(Some(places.next))));
        let next = Bookmark::at(start.position.epoch.wrapping_add(1), 0);
        *places = Places { next, present: Arc::downgrade(&progress) };
        (start, Progress(progress))
    }
}

/// An epoch's side of the cursor. Dropping it ends the epoch.
#[derive(Debug)]
pub(super) struct Progress(Arc<Mutex<Option<Bookmark>>>);

impl Progress {
    /// Notes that this batch is delivered, or that there are no more.
    pub fn deliver(&self, batch: Option<usize>) {
        let mut present = self.0.lock();
        let epoch = present.map(|present| present.position.epoch);
        *present = epoch.zip(batch).map(|(epoch, batch)| Bookmark::at(epoch, batch + 1));
    }

    /// Notes that one more batch is delivered, which makes this many records.
    pub fn deliver_records(&self, records: usize) {
        if let Some(present) = &mut *self.0.lock() {
            present.position.batch = present.position.batch.saturating_add(1);
            present.records = records;
        }
    }
}
