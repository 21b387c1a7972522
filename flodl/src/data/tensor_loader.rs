//! Batches from tensors that are already in memory.

use std::rc::Rc;

use super::plan::{Plan, planning};
use super::position::Progress;
use super::subset::checked_indices;
use crate::error::{ErrorKind, Site};
use crate::raw::observe::{self, Event};
use crate::resume::{Ledger, Resumable};
use crate::{Device, Result, Tensor, TensorGroup};

/// Cuts tensors along their first axis into batches, each a copy on its tensor's device.
///
/// ```
/// # use flodl::{Tensor, data::TensorLoader};
/// let images = Tensor::zeros(&[10, 8, 8], Default::default())?;
/// let labels = Tensor::zeros(&[10], Default::default())?;
/// let mut loader = TensorLoader::new((images, labels), 4)?.shuffle(7);
/// let mut sizes = Vec::new();
/// for batch in loader.epoch() {
///     let (images, _labels) = batch?;
///     sizes.push(images.size(0)?);
/// }
/// assert_eq!(sizes, [4, 4, 2]);
/// # Ok::<(), flodl::Error>(())
/// ```
#[derive(Debug)]
pub struct TensorLoader<G> {
    data: Rc<G>,
    /// For a subset, the row of each sample. `None` if every row is a sample.
    rows: Option<Rc<[usize]>>,
    plan: Plan,
}

impl<G: TensorGroup> TensorLoader<G> {
    /// A loader that keeps the samples' order. The tensors must be equally long.
    #[track_caller]
    pub fn new(data: G, batch_size: usize) -> Result<Self> {
        Self::of_rows(data, None::<[usize; 0]>, batch_size, Site::here("TensorLoader::new"))
    }

    /// A loader of the samples at `indices` alone, such as those of
    /// [`split_indices`](super::split_indices). The tensors are not copied. Weights and lengths are
    /// then given for each of the indices.
    #[track_caller]
    pub fn subset(
        data: G,
        indices: impl IntoIterator<Item = usize>,
        batch_size: usize,
    ) -> Result<Self> {
        Self::of_rows(data, Some(indices), batch_size, Site::here("TensorLoader::subset"))
    }

    fn of_rows(
        data: G,
        rows: Option<impl IntoIterator<Item = usize>>,
        batch_size: usize,
        site: Site,
    ) -> Result<Self> {
        let shapes: Vec<_> = data.tensors().iter().map(Tensor::shape).collect();
        let samples = shapes.first().and_then(|shape| shape.first().copied());
        let Some(samples) = samples.filter(|n| shapes.iter().all(|shape| shape.first() == Some(n)))
        else {
            let message =
                format!("expected tensors whose first axes are equally long; got {shapes:?}");
            return Err(site.error(ErrorKind::Shape, message));
        };
        let rows = rows.map(|rows| checked_indices(rows, samples, site)).transpose()?;
        let plan = Plan::new(rows.as_ref().map_or(samples, Vec::len), batch_size, site)?;
        Ok(Self { data: Rc::new(data), rows: rows.map(Rc::from), plan })
    }

    planning!();

    /// The batches of the next epoch.
    #[track_caller]
    pub fn epoch(&mut self) -> TensorEpoch<G> {
        let (plan, remaining, progress) = self.plan.take_epoch();
        let (data, rows) = (self.data.clone(), self.rows.clone());
        TensorEpoch { data, rows, plan, remaining, progress, orders: Vec::new() }
    }
}

/// Its seed and its position.
impl<G> Resumable for TensorLoader<G> {
    fn exchange(&mut self, ledger: &mut Ledger) -> Result<()> {
        self.plan.exchange(ledger)
    }
}

/// One epoch of a [`TensorLoader`].
#[derive(Debug)]
#[must_use = "dropping it skips the epoch"]
pub struct TensorEpoch<G> {
    data: Rc<G>,
    rows: Option<Rc<[usize]>>,
    plan: Plan,
    remaining: std::ops::Range<usize>,
    progress: Progress,
    /// The samples' order, uploaded once to each device that has data.
    orders: Vec<Tensor>,
}

impl<G: TensorGroup> TensorEpoch<G> {
    fn order_on(&mut self, device: Device) -> Result<Tensor> {
        if let Some(order) = self.orders.iter().find(|order| order.device() == device) {
            return Ok(order.clone());
        }
        let mut order = self.plan.order(Site::here("TensorLoader::epoch"))?;
        if let Some(rows) = &self.rows {
            order.iter_mut().for_each(|index| *index = rows[*index as usize] as i64);
        }
        let order = Tensor::from_slice(&order, &[order.len()])?.to(device)?;
        self.orders.push(order.clone());
        Ok(order)
    }
}

impl<G: TensorGroup> Iterator for TensorEpoch<G> {
    type Item = Result<G>;

    #[track_caller]
    fn next(&mut self) -> Option<Result<G>> {
        observe::mention(Event::HostWork("takes a batch from a loader"));
        let batch = self.remaining.next();
        self.progress.deliver(batch);
        let places = self.plan.places(batch?);
        Some(self.data.clone().map_tensors(&mut |tensor| {
            let order = self.order_on(tensor.device())?;
            tensor.index_select(0, &order.narrow(0, places.start as isize, places.len())?)
        }))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        observe::mention(Event::HostWork("reads a loader's position"));
        self.remaining.size_hint()
    }
}

impl<G: TensorGroup> ExactSizeIterator for TensorEpoch<G> {}
