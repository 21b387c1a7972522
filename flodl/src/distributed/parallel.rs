//! One model on every rank, each with its own part of the batch.

use std::fmt;

use super::Group;
use super::bucket::Bucket;
use super::links::Links;
use super::round::Round;
use crate::error::{Result, Site};
use crate::on_drop::OnDrop;
use crate::setters::setters;
use crate::{DType, Module, Parameter, Reduce, Tensor};

/// Averages a model's gradients over a group's ranks, so that their optimizers take the same step.
pub struct DataParallel {
    group: Group,
    parameters: Vec<Parameter>,
    bucket_bytes: usize,
}

impl DataParallel {
    /// Starts every rank from rank 0's parameters and buffers, by [`Group::broadcast_module`].
    #[track_caller]
    pub fn new(model: &(impl Module + ?Sized), group: &Group) -> Result<Self> {
        group.broadcast_module(model)?;
        Ok(Self { group: group.clone(), parameters: model.parameters(), bucket_bytes: 25 << 20 })
    }

    setters! {
        /// Gradients are sent once this many bytes of them are ready; 25 MiB unless set.
        bucket_bytes: usize;
    }

    /// In place of `loss.backward()`. Afterwards each gradient is the mean over the samples of all ranks.
    /// They travel while the pass is still running.
    ///
    /// `loss` is a mean over this rank's `samples`. With none, the loss is not used.
    ///
    /// What the gradients held before is averaged too. So to accumulate without communication, call
    /// `loss.backward()` for all parts of a batch but the last, and count all their samples here.
    ///
    /// A parameter that only some ranks used counts as zero on the others. One that none used keeps having
    /// no gradient.
    #[track_caller]
    pub fn backward(&self, loss: &Tensor, samples: usize) -> Result<()> {
        let site = Site::here("DataParallel::backward");
        self.average(Some(loss).filter(|_| samples > 0), samples, None, site)
    }

    /// Like `backward`, for gradients that are already computed, such as by [`accumulate`](crate::optim::accumulate).
    #[track_caller]
    pub fn average_gradients(&self, samples: usize) -> Result<()> {
        self.average(None, samples, None, Site::here("DataParallel::average_gradients"))
    }

    /// Like `average_gradients`, but this rank's weight is a one-element tensor on the model's device, such as a count
    /// of tokens. Unlike `samples`, the weight may change between the replays of a compiled step.
    #[track_caller]
    pub fn average_gradients_by(&self, weight: &Tensor) -> Result<()> {
        let weight = weight.detach().and_then(|own| own.to_dtype(DType::F64)?.reshape(&[]))?;
        let total = self.group.all_reduce(&weight, Reduce::Sum)?;
        let share = (weight / total.masked_fill(&total.eq(0)?, 1)?)?;
        self.average(None, 1, Some(share), Site::here("DataParallel::average_gradients_by"))
    }

    #[track_caller]
    fn average(
        &self,
        loss: Option<&Tensor>,
        samples: usize,
        share: Option<Tensor>,
        site: Site,
    ) -> Result<()> {
        let Some(links) = &self.group.links else { return loss.map_or(Ok(()), Tensor::backward) };
        let buckets = Bucket::plan(&self.parameters, self.bucket_bytes);
        let on_nccl = buckets.iter().all(|bucket| links.has_nccl_for(bucket.options.device));
        let share = share.unwrap_or(self.group.share_of(
            describe(&buckets, links),
            samples,
            on_nccl,
            site,
        )?);

        // From here on, the other ranks wait for this rank's buckets, so a failure must end the group.
        let on_panic = OnDrop(|| links.give_up("its backward pass panicked"));
        let outcome = Round::run(links.clone(), buckets, share, loss, site);
        on_panic.cancel();
        outcome.inspect_err(|error| links.give_up(error.message()))
    }
}

/// A description for the ranks to compare, with a checksum of the buckets' layout.
fn describe(buckets: &[Bucket], links: &Links) -> String {
    let (mut sum, mut count) = (flate2::Crc::new(), 0);
    for bucket in buckets {
        sum.update(&[
            bucket.options.dtype.code() as u8,
            links.has_nccl_for(bucket.options.device).into(),
        ]);
        for slot in &bucket.slots {
            let numbers = slot.layout.sizes.iter().chain(&slot.layout.strides).chain([&slot.index]);
            numbers.for_each(|number| sum.update(&number.to_le_bytes()));
            count += 1;
        }
    }
    format!(
        "a backward pass for {count} unfrozen parameters in {} buckets (layout {:08x})",
        buckets.len(),
        sum.sum()
    )
}

impl fmt::Debug for DataParallel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataParallel").field("group", &self.group).finish_non_exhaustive()
    }
}
