//! Batches that threads prepare ahead of the training loop.

use std::collections::VecDeque;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use super::plan::{Plan, planning};
use super::position::Progress;
use super::shuffle::Drawer;
use super::workers::{Collator, Job, Pending, Recipe, Request, Settings, Workers, worker_setters};
use super::{Batch, Collate, Dataset};
use crate::Result;
use crate::error::Site;
use crate::raw::observe::{self, Event};
use crate::resume::{Ledger, Resumable};
use crate::setters::setters;

/// Fetches a [`Dataset`]'s samples on worker threads, and delivers them in batches.
///
/// ```
/// # use flodl::data::{Loader, from_fn};
/// # use flodl::{Device, Tensor};
/// let noise = from_fn(10, |index| Ok((Tensor::randn(&[8], Default::default())?, index % 2)));
/// let mut loader = Loader::new(noise, 4)?.shuffle(7).device(Device::best());
/// let (inputs, labels) = loader.epoch().next().unwrap()?;
/// assert_eq!((inputs.shape(), labels.shape()), (vec![4, 8], vec![4]));
/// # Ok::<(), flodl::Error>(())
/// ```
pub struct Loader<D: Dataset, B> {
    dataset: Arc<D>,
    collate: Collator<D::Sample, B>,
    plan: Plan,
    settings: Settings,
}

impl<D: Dataset<Sample: Collate<Batch = B>>, B: Batch> Loader<D, B> {
    /// A loader that keeps the samples' order, and makes batches as [`Collate`] does.
    #[track_caller]
    pub fn new(dataset: D, batch_size: usize) -> Result<Self> {
        Self::with_collate(dataset, batch_size, Collate::collate)
    }
}

impl<D: Dataset, B: Batch> Loader<D, B> {
    /// Like [`new`](Self::new), with a function that makes the batches, on the workers' threads.
    #[track_caller]
    pub fn with_collate(
        dataset: D,
        batch_size: usize,
        collate: impl Fn(Vec<D::Sample>) -> Result<B> + Send + Sync + 'static,
    ) -> Result<Self> {
        Ok(Self {
            plan: Plan::new(dataset.len(), batch_size, Site::here("Loader::new"))?,
            dataset: Arc::new(dataset),
            collate: Arc::new(collate),
            settings: Settings::new(),
        })
    }

    planning!();

    setters! {
        /// The seed of the samples' random numbers, which [`shuffle`](Self::shuffle) sets too; 0
        /// unless set.
        seed: u64 => plan.seed = seed;
    }

    worker_setters!();

    /// The dataset.
    pub fn dataset(&self) -> &D {
        &self.dataset
    }

    /// The batches of the next epoch. The workers start at once.
    #[track_caller]
    pub fn epoch(&mut self) -> Epoch<D, B> {
        let (site, (plan, batches, progress)) =
            (Site::here("Loader::epoch"), self.plan.take_epoch());
        let mut epoch = Epoch {
            ordered: VecDeque::new(),
            making: self.start(plan, batches.len(), site),
            unordered: batches,
            progress,
            dataset: PhantomData,
        };
        if epoch.making.is_ok() {
            (0..self.settings.ahead().min(epoch.unordered.len())).for_each(|_| epoch.order_next());
        }
        epoch
    }

    #[track_caller]
    fn start(&mut self, plan: Plan, batches: usize, site: Site) -> Result<Making<B>> {
        let dataset = self.dataset.clone();
        let recipe = Recipe {
            make_sample: move |index| D::get(&dataset, index),
            collate: self.collate.clone(),
            packer: self.settings.packer(site)?,
        };
        let order = plan.order(site)?;
        let workers = Workers::spawn(recipe, self.settings.workers.min(batches))?;
        Ok(Making { workers, plan, order })
    }
}

/// Its seed and its position.
impl<D: Dataset, B> Resumable for Loader<D, B> {
    fn exchange(&mut self, ledger: &mut Ledger) -> Result<()> {
        self.plan.exchange(ledger)
    }
}

impl<D: Dataset, B> fmt::Debug for Loader<D, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { plan, settings: Settings { workers, device, .. }, .. } = self;
        let mut fields = f.debug_struct("Loader");
        fields.field("plan", plan).field("workers", workers).field("device", device);
        fields.finish_non_exhaustive()
    }
}

/// The workers of an epoch, and what they are to make.
struct Making<B: Batch> {
    workers: Workers<usize, B>,
    plan: Plan,
    order: Vec<i64>,
}

impl<B: Batch> Making<B> {
    fn order(&self, batch: usize) -> Pending<B> {
        let seed = |drawer: Drawer| drawer.seed(self.plan.seed, self.plan.epoch);
        let requests = self.plan.places(batch).map(|place| {
            let index = self.order[place] as usize;
            // A sample that is drawn twice must not be augmented alike both times.
            let drawer = Drawer::Sample(if self.plan.repeats() { place } else { index });
            Request { index, seed: seed(drawer), input: index }
        });
        let job = Job { requests: requests.collect(), seed: seed(Drawer::Batch(batch)) };
        self.workers.queue.order(job)
    }
}

/// One epoch of a [`Loader`]. It goes on after a batch that failed, and dropping it stops the workers.
#[must_use = "dropping it skips the epoch"]
pub struct Epoch<D: Dataset, B: Batch> {
    /// The batches that are being made, in order.
    ordered: VecDeque<Pending<B>>,
    making: Result<Making<B>>,
    unordered: Range<usize>,
    progress: Progress,
    /// The workers hold the dataset itself.
    dataset: PhantomData<Arc<D>>,
}

impl<D: Dataset, B: Batch> Epoch<D, B> {
    fn order_next(&mut self) {
        if let Ok(making) = &self.making {
            self.ordered.extend(self.unordered.next().map(|batch| making.order(batch)));
        }
    }
}

impl<D: Dataset, B: Batch> Iterator for Epoch<D, B> {
    type Item = Result<B>;

    #[track_caller]
    fn next(&mut self) -> Option<Result<B>> {
        observe::mention(Event::HostWork("takes a batch from a loader"));
        let workers = match &mut self.making {
            Ok(making) => &mut making.workers,
            // One error stands for the whole epoch.
            Err(error) => {
                return std::mem::take(&mut self.unordered).next().map(|_| Err(error.clone()));
            }
        };
        let waiting = self.ordered.len();
        self.progress.deliver((waiting > 0).then(|| self.unordered.start - waiting));
        let batch = workers.receive(&self.ordered.pop_front()?);
        self.order_next();
        Some(batch)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        observe::mention(Event::HostWork("reads a loader's position"));
        let most = if self.making.is_ok() { usize::MAX } else { 1 };
        let left = most.min(self.ordered.len() + self.unordered.len());
        (left, Some(left))
    }
}

impl<D: Dataset, B: Batch> ExactSizeIterator for Epoch<D, B> {}

impl<D: Dataset, B: Batch> fmt::Debug for Epoch<D, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Epoch").field("left", &self.len()).finish_non_exhaustive()
    }
}
