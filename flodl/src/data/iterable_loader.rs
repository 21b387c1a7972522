//! Batches of a dataset that can only be read in order.

use std::fmt;
use std::sync::Arc;

use async_channel::Receiver;

use super::position::{Bookmark, Cursor, Position, Progress};
use super::reader::{Batching, Ordered, Reader};
use super::shard::Shard;
use super::workers::{Collator, Recipe, Settings, Workers, worker_setters};
use super::{Batch, Collate, IterableDataset};
use crate::Result;
use crate::error::{Site, ensure};
use crate::raw::observe::{self, Event};
use crate::resume::{Ledger, Resumable};
use crate::setters::setters;

/// A fixed cap on workers, since an iterable dataset has no batch count to limit them by.
const MOST_WORKERS: usize = 256;

/// Delivers an [`IterableDataset`]'s samples in batches, as [`Loader`](super::Loader) does for an indexed dataset.
///
/// ```
/// # use flodl::data::{IterableLoader, from_records};
/// let lines = |_epoch| Ok("a\nbb\nccc".lines().map(Ok));
/// let lengths = from_records(lines, |line: &str| Ok(line.len()));
/// let mut loader = IterableLoader::new(lengths, 2)?;
/// let batches: Vec<Vec<i64>> = loader.epoch().map(|x| x?.to_vec()).collect::<Result<_, _>>()?;
/// assert_eq!(batches, [vec![1, 2], vec![3]]);
/// # Ok::<(), flodl::Error>(())
/// ```
pub struct IterableLoader<D: IterableDataset, B> {
    dataset: Arc<D>,
    collate: Collator<D::Sample, B>,
    batching: Batching,
    cursor: Cursor,
    settings: Settings,
}

impl<D: IterableDataset<Sample: Collate<Batch = B>>, B: Batch> IterableLoader<D, B> {
    /// A loader that keeps the records' order, and makes batches as [`Collate`] does.
    #[track_caller]
    pub fn new(dataset: D, batch_size: usize) -> Result<Self> {
        Self::with_collate(dataset, batch_size, Collate::collate)
    }
}

impl<D: IterableDataset, B: Batch> IterableLoader<D, B> {
    /// Like [`new`](Self::new), with a function that makes the batches, on the workers' threads.
    #[track_caller]
    pub fn with_collate(
        dataset: D,
        batch_size: usize,
        collate: impl Fn(Vec<D::Sample>) -> Result<B> + Send + Sync + 'static,
    ) -> Result<Self> {
        let site = Site::here("IterableLoader::new");
        ensure!(batch_size > 0, site, InvalidArgument, "the batch size is zero");
        Ok(Self {
            dataset: Arc::new(dataset),
            collate: Arc::new(collate),
            batching: Batching {
                batch_size,
                shard: Shard::WHOLE,
                seed: 0,
                buffer: 1,
                drop_last: false,
            },
            cursor: Cursor::default(),
            settings: Settings::new(),
        })
    }

    /// Holds `buffer` records in memory, and takes a random one of them each time. The order depends only on `seed`,
    /// `buffer` and the epoch's number. A `buffer` of 0 or 1 keeps the order.
    #[must_use]
    pub fn shuffle(mut self, seed: u64, buffer: usize) -> Self {
        (self.batching.seed, self.batching.buffer) = (seed, buffer.max(1));
        self
    }

    /// Gives only this rank's part of each batch, as [`Loader::shard`](super::Loader::shard) does. All
    /// ranks get as many batches.
    #[track_caller]
    pub fn shard(mut self, rank: usize, ranks: usize) -> Result<Self> {
        let (site, batch_size) = (Site::here("shard"), self.batching.batch_size);
        self.batching.shard = Shard::new(rank, ranks, site)?;
        ensure!(
            ranks <= batch_size,
            site,
            InvalidArgument,
            "{ranks} ranks cannot each have a part of batches of {batch_size}"
        );
        Ok(self)
    }

    setters! {
        /// Whether to leave out a last batch that is short; false unless set.
        drop_last: bool => batching.drop_last = drop_last;
        /// The seed of the samples' random numbers, which [`shuffle`](Self::shuffle) sets too; 0
        /// unless set.
        seed: u64 => batching.seed = seed;
    }

    worker_setters!();

    /// The dataset.
    pub fn dataset(&self) -> &D {
        &self.dataset
    }

    /// Chooses the number of the next epoch. They count from zero.
    #[track_caller]
    pub fn set_epoch(&mut self, epoch: u64) {
        self.cursor.choose(epoch);
    }

    /// Where a checkpoint made now would resume, as for [`Loader::position`](super::Loader::position).
    #[track_caller]
    pub fn position(&self) -> Position {
        self.cursor.position()
    }

    /// The batches of the next epoch. Reading starts at once.
    #[track_caller]
    pub fn epoch(&mut self) -> IterableEpoch<D, B> {
        let (site, (start, progress)) = (Site::here("IterableLoader::epoch"), self.cursor.begin());
        IterableEpoch { threads: Some(self.spawn(start, site)), progress }
    }

    #[track_caller]
    fn spawn(&mut self, start: Bookmark, site: Site) -> Result<Threads<D, B>> {
        let dataset = self.dataset.clone();
        let recipe = Recipe {
            make_sample: move |record: Result<D::Record>| dataset.sample(record?),
            collate: self.collate.clone(),
            packer: self.settings.packer(site)?,
        };
        let workers = Workers::spawn(recipe, self.settings.workers.min(MOST_WORKERS))?;
        let (dataset, queue) = (self.dataset.clone(), workers.queue.clone());
        let reader = Reader { dataset, batching: self.batching, start, queue, site };
        // Minus one, since the reader holds one more batch while it waits for room in the channel.
        Ok(Threads { ordered: reader.spawn((self.settings.ahead() - 1).max(1))?, workers })
    }
}

/// Its seed and its position.
impl<D: IterableDataset, B> Resumable for IterableLoader<D, B> {
    fn exchange(&mut self, ledger: &mut Ledger) -> Result<()> {
        let (mut stored, ours) = (self.cursor.bookmark(), self.batching.buffer);
        let mut buffer = ours;
        ledger.field("seed", &mut self.batching.seed)?;
        ledger.field("epoch", &mut stored.position.epoch)?;
        ledger.field("batch", &mut stored.position.batch)?;
        ledger.field("records", &mut stored.records)?;
        ledger.field("buffer", &mut buffer)?;
        if ledger.is_restoring() {
            if stored.records > 0 && buffer != ours {
                ledger.fault(format_args!(
                    "stopped in an epoch that was shuffled with a buffer of {buffer}, and has {ours} here"
                ));
            }
            let cursor = self.cursor.clone();
            ledger.on_success(move || cursor.move_to(stored));
        }
        Ok(())
    }
}

impl<D: IterableDataset, B> fmt::Debug for IterableLoader<D, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("IterableLoader");
        fields.field("batching", &self.batching).field("settings", &self.settings);
        fields.finish_non_exhaustive()
    }
}

struct Threads<D: IterableDataset, B: Batch> {
    /// The batches that are being made, in order.
    ordered: Receiver<Ordered<B>>,
    workers: Workers<Result<D::Record>, B>,
}

/// One epoch of an [`IterableLoader`]. It goes on after a batch that failed, and dropping it stops the
/// threads.
#[must_use = "dropping it skips the epoch"]
pub struct IterableEpoch<D: IterableDataset, B: Batch> {
    /// None once there is no more to deliver.
    threads: Option<Result<Threads<D, B>>>,
    progress: Progress,
}

impl<D: IterableDataset, B: Batch> Iterator for IterableEpoch<D, B> {
    type Item = Result<B>;

    #[track_caller]
    fn next(&mut self) -> Option<Result<B>> {
        observe::mention(Event::HostWork("takes a batch from a loader"));
        let last = match &mut self.threads {
            Some(Ok(Threads { ordered, workers })) => match ordered.recv_blocking() {
                Ok(Ok((batch, records))) => {
                    self.progress.deliver_records(records);
                    return Some(workers.receive(&batch));
                }
                Ok(Err(error)) => Some(error),
                Err(_closed) => None,
            },
            Some(Err(error)) => Some(error.clone()),
            None => None,
        };
        self.threads = None;
        if last.is_none() {
            self.progress.deliver(None);
        }
        last.map(Err)
    }
}

impl<D: IterableDataset, B: Batch> fmt::Debug for IterableEpoch<D, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IterableEpoch").field("progress", &self.progress).finish_non_exhaustive()
    }
}
