//! The thread that reads one epoch of an iterable dataset, and orders its batches from the workers.

use std::iter;
use std::sync::Arc;
use std::thread;

use async_channel::{Receiver, Sender};
use parking_lot::RwLockReadGuard;

use super::position::Bookmark;
use super::shard::Shard;
use super::shuffle::{Drawer, Draws};
use super::workers::{Job, Pending, Queue, Request, attempt};
use super::{Batch, IterableDataset};
use crate::Result;
use crate::error::{Site, ensure};
use crate::raw::{exit, threads};

/// A cap on the channel's capacity, since a channel allocates all its slots at once.
const MOST_AHEAD: usize = 1 << 12;
/// How many records are skipped between two looks at whether the epoch was dropped.
const SKIPPED_AT_ONCE: usize = 1 << 16;

/// How records become batches.
#[derive(Clone, Copy, Debug)]
pub(super) struct Batching {
    pub batch_size: usize,
    pub shard: Shard,
    pub seed: u64,
    /// The size of the shuffle buffer. A size of 1 keeps the records' order.
    pub buffer: usize,
    pub drop_last: bool,
}

/// A batch, and how many of the epoch's records are used up with it. An error ends the epoch.
pub(super) type Ordered<B> = Result<(Pending<B>, usize)>;

/// A record, after its place in the dataset.
type Numbered<R> = (usize, Result<R>);

pub(super) struct Reader<D: IterableDataset, B: Batch> {
    pub dataset: Arc<D>,
    pub batching: Batching,
    pub start: Bookmark,
    pub queue: Queue<Result<D::Record>, B>,
    pub site: Site,
}

impl<D: IterableDataset, B: Batch> Reader<D, B> {
    /// The thread is never joined, since a read may wait for ever. It ends at the first record after
    /// the receiver is dropped.
    pub fn spawn(self, ahead: usize) -> Result<Receiver<Ordered<B>>> {
        let (sender, receiver) = async_channel::bounded(ahead.min(MOST_AHEAD));
        thread::Builder::new().name("flodl-reader".into()).spawn(move || {
            let mut running = exit::postpone();
            let seed = Drawer::Reader.seed(self.batching.seed, self.start.position.epoch);
            let outcome = threads::work_alone(self.site).and_then(|()| {
                attempt(seed, "the loader's reader", self.site, || self.read(&sender, &mut running))
            });
            drop((self, running));
            if let Err(error) = outcome {
                let _ = sender.send_blocking(Err(error));
            }
        })?;
        Ok(receiver)
    }

    fn read(&self, sender: &Sender<Ordered<B>>, running: &mut RwLockReadGuard<()>) -> Result<()> {
        let Batching { batch_size, shard, drop_last, .. } = self.batching;
        let (mut number, mut used) = (self.start.position.batch, self.start.records);
        let mut records = self.remaining_records(|| !sender.is_closed())?;
        // A remainder with fewer records than ranks joins the previous batch, so read `ranks` records ahead.
        let beyond = if drop_last || shard.ranks == 1 { 0 } else { shard.ranks };
        let mut held = Vec::new();
        loop {
            let wanted = batch_size.saturating_add(beyond);
            held.extend(records.by_ref().take(wanted - held.len()));
            let count = if held.len() == wanted { batch_size } else { held.len() };
            if count < if drop_last { batch_size } else { shard.ranks } {
                let ranks = shard.ranks;
                ensure!(
                    drop_last || count == 0 || used > 0,
                    self.site,
                    InvalidArgument,
                    "{ranks} ranks cannot each have a part of {count} records"
                );
                // The leftover records are dropped, but an error among them is reported: it may be why they ended.
                return held.into_iter().try_for_each(|(index, record)| {
                    record.map(drop).map_err(|error| error.within(format_args!("sample {index}")))
                });
            }
            // Every rank fails on a record that cannot be read, so that they stay in step.
            let failed = held[..count].iter().position(|(_, record)| record.is_err());
            let part = failed.map_or(shard.part_of(count), |place| place..place + 1);
            let job = self.job(number, held.drain(..count).skip(part.start).take(part.len()));
            (number, used) = (number.saturating_add(1), used + count);
            let ordered = Ok((self.queue.order(job), used));
            if RwLockReadGuard::unlocked(running, || sender.send_blocking(ordered)).is_err() {
                return Ok(());
            }
        }
    }

    /// The epoch's records that were not delivered before it was resumed, in their final order.
    fn remaining_records(
        &self,
        is_wanted: impl Fn() -> bool + Copy,
    ) -> Result<impl Iterator<Item = Numbered<D::Record>>> {
        let Batching { seed, buffer, .. } = self.batching;
        let (epoch, delivered) = (self.start.position.epoch, self.start.records);
        // What a shuffle's buffer held is found by shuffling again from the start.
        let unread = if buffer == 1 { delivered } else { 0 };
        let mut records = self.dataset.records(epoch)?;
        let mut is_complete = skip(&mut records, unread, is_wanted);
        let numbered = (unread..usize::MAX).zip(records).take_while(move |_| is_wanted());
        let mut records = shuffled(numbered, buffer, Draws::for_epoch(seed, epoch));
        is_complete &= skip(&mut records, delivered - unread, is_wanted);
        ensure!(
            is_complete,
            self.site,
            StateMismatch,
            "epoch {epoch} was stopped after {delivered} records, and now has fewer"
        );
        Ok(records)
    }

    fn job(
        &self,
        number: usize,
        records: impl Iterator<Item = Numbered<D::Record>>,
    ) -> Job<Result<D::Record>> {
        let seed = |drawer: Drawer| drawer.seed(self.batching.seed, self.start.position.epoch);
        let request = |(index, input)| Request { index, seed: seed(Drawer::Sample(index)), input };
        Job { requests: records.map(request).collect(), seed: seed(Drawer::Batch(number)) }
    }
}

/// Skips `count` items, and returns whether there were that many.
fn skip(items: &mut impl Iterator, mut count: usize, is_wanted: impl Fn() -> bool) -> bool {
    while count > 0 {
        let step = count.min(SKIPPED_AT_ONCE);
        if !is_wanted() || items.nth(step - 1).is_none() {
            return false;
        }
        count -= step;
    }
    true
}

/// Gives a random one of the next `buffer` items each time. Resuming a run depends on the order, so
/// it must never change.
fn shuffled<T>(
    items: impl Iterator<Item = T>,
    buffer: usize,
    mut random: Draws,
) -> impl Iterator<Item = T> {
    let (mut items, mut held) = (items.fuse(), Vec::new());
    iter::from_fn(move || {
        held.extend(items.by_ref().take(buffer - held.len()));
        (!held.is_empty()).then(|| held.swap_remove(random.below(held.len())))
    })
}
