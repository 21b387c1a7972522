//! Which samples make up each batch of each epoch.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::position::{Bookmark, Cursor, Position, Progress};
use super::shard::Shard;
use super::shuffle::Draws;
use super::{Sampler, grouping};
use crate::Result;
use crate::error::{Site, ensure};
use crate::resume::{Ledger, Resumable};
use crate::tensor::reserve;

#[derive(Clone)]
pub(super) struct Plan {
    dataset_len: usize,
    batch_size: usize,
    shard: Shard,
    sampler: Option<Sampler>,
    /// The length of each of the dataset's samples, if batches are grouped by length.
    lengths: Option<Arc<[usize]>>,
    /// A checksum of the sampler and the lengths, if there are any. A checkpoint holds it.
    checksum: Option<u32>,
    pub seed: u64,
    pub shuffles: bool,
    pub drop_last: bool,
    /// In the plan of one epoch, its number.
    pub epoch: u64,
    pub cursor: Cursor,
}

impl Plan {
    pub fn new(dataset_len: usize, batch_size: usize, site: Site) -> Result<Self> {
        ensure!(batch_size > 0, site, InvalidArgument, "the batch size is zero");
        Ok(Self {
            dataset_len,
            batch_size,
            shard: Shard::WHOLE,
            sampler: None,
            lengths: None,
            checksum: None,
            seed: 0,
            shuffles: false,
            drop_last: false,
            epoch: 0,
            cursor: Cursor::default(),
        })
    }

    pub fn set_shard(&mut self, rank: usize, ranks: usize, site: Site) -> Result<()> {
        self.shard = Shard::new(rank, ranks, site)?;
        self.check_shard(site)
    }

    fn check_shard(&self, site: Site) -> Result<()> {
        let (samples, batch_size, ranks) = (self.samples(), self.batch_size, self.shard.ranks);
        ensure!(
            ranks <= batch_size && (ranks <= samples || samples == 0),
            site,
            InvalidArgument,
            "{ranks} ranks cannot each have a part of batches of {batch_size}, from {samples} samples"
        );
        Ok(())
    }

    pub fn set_sampler(&mut self, sampler: Sampler, site: Site) -> Result<()> {
        sampler.check(self.dataset_len, site)?;
        self.sampler = Some(sampler);
        self.renew_checksum();
        self.check_shard(site)
    }

    pub fn set_lengths(&mut self, lengths: &[usize], site: Site) -> Result<()> {
        let (count, samples) = (lengths.len(), self.dataset_len);
        ensure!(count == samples, site, Shape, "there are {count} lengths for {samples} samples");
        self.lengths = Some(lengths.into());
        self.renew_checksum();
        Ok(())
    }

    fn renew_checksum(&mut self) {
        let weights = self.sampler.as_ref().and_then(Sampler::weights).unwrap_or_default();
        let lengths = self.lengths.as_deref().unwrap_or_default();
        let kinds = [self.sampler.is_some(), self.repeats(), self.lengths.is_some()];
        let words = kinds.map(u64::from).into_iter().chain([self.dataset_len as u64]);
        let words = words.chain(weights.iter().map(|weight| weight.to_bits()));
        let mut crc = flate2::Crc::new();
        words
            .chain(lengths.iter().map(|&length| length as u64))
            .for_each(|word| crc.update(&word.to_le_bytes()));
        self.checksum = Some(crc.sum());
    }

    /// How many samples an epoch has.
    fn samples(&self) -> usize {
        self.sampler.as_ref().map_or(self.dataset_len, |sampler| sampler.draws)
    }

    /// Whether a sample may come twice in an epoch.
    pub fn repeats(&self) -> bool {
        self.sampler.as_ref().is_some_and(Sampler::replaces)
    }

    /// The number of batches in an epoch. A remainder with fewer samples than ranks joins the previous batch.
    pub fn batches(&self) -> usize {
        let has_rest = !self.drop_last && self.samples() % self.batch_size >= self.shard.ranks;
        self.samples() / self.batch_size + usize::from(has_rest)
    }

    /// The next epoch's plan, and those of its batches that are still to come.
    #[track_caller]
    pub fn take_epoch(&mut self) -> (Self, Range<usize>, Progress) {
        let ((start, progress), batches) = (self.cursor.begin(), self.batches());
        let Position { epoch, batch } = start.position;
        (Self { epoch, ..self.clone() }, batch.min(batches)..batches, progress)
    }

    /// The indices of this epoch's samples, in their order. It is the same on all ranks, however many.
    pub fn order(&self, site: Site) -> Result<Vec<i64>> {
        let Self { dataset_len, seed, epoch, .. } = *self;
        let mut random = Draws::for_epoch(seed, epoch);
        let mut order = match &self.sampler {
            Some(sampler) => sampler.draw(dataset_len, random, site)?,
            None => {
                let mut order = reserve(dataset_len, site)?;
                order.extend(0..dataset_len as i64);
                if self.shuffles {
                    random.shuffle(&mut order);
                }
                order
            }
        };
        match &self.lengths {
            Some(lengths) if self.shuffles || self.sampler.is_some() => {
                let random = Draws::for_batches(seed, epoch);
                grouping::group(&mut order, lengths, self.batch_size, random);
            }
            Some(lengths) => grouping::sort_longest_first(&mut order, lengths),
            None => {}
        }
        Ok(order)
    }

    /// The positions in `order` of this rank's part of a batch.
    pub fn places(&self, batch: usize) -> Range<usize> {
        let start = batch * self.batch_size;
        let takes_rest = !self.drop_last && batch + 1 == self.batches();
        let count = if takes_rest { self.samples() - start } else { self.batch_size };
        let part = self.shard.part_of(count);
        start + part.start..start + part.end
    }

    /// Why an epoch saved with these settings cannot be resumed under this plan, or `None` if it can.
    fn misfit(&self, samples: usize, batch_size: usize, checksum: Option<u32>) -> Option<String> {
        let (our_samples, our_size) = (self.samples(), self.batch_size);
        Some(if samples != our_samples {
            format!("stopped among {samples} samples, and has {our_samples} here")
        } else if checksum != self.checksum {
            "stopped in an epoch with another sampler, other weights or other lengths".into()
        } else if self.lengths.is_some() && batch_size != our_size {
            format!(
                "stopped among batches of {batch_size} grouped by length, and has {our_size} here"
            )
        } else {
            return None;
        })
    }
}

impl Resumable for Plan {
    fn exchange(&mut self, ledger: &mut Ledger) -> Result<()> {
        let Position { mut epoch, mut batch } = self.cursor.position();
        let (mut samples, mut batch_size) = (self.samples(), self.batch_size);
        ledger.field("seed", &mut self.seed)?;
        ledger.field("epoch", &mut epoch)?;
        ledger.field("batch", &mut batch)?;
        ledger.field("batch_size", &mut batch_size)?;
        ledger.field("samples", &mut samples)?;
        // Only a loader with a sampler or with lengths has this entry.
        let mut checksum =
            if ledger.is_restoring() { ledger.has("sampling").then_some(0) } else { self.checksum };
        if let Some(checksum) = &mut checksum {
            ledger.field("sampling", checksum)?;
        }
        if ledger.is_restoring() {
            if let Some(misfit) = self.misfit(samples, batch_size, checksum).filter(|_| batch > 0) {
                ledger.fault(misfit);
            }
            // With another batch size, a few samples may come twice.
            let batch = (batch.saturating_mul(batch_size) / self.batch_size).min(self.batches());
            let cursor = self.cursor.clone();
            ledger.on_success(move || cursor.move_to(Bookmark::at(epoch, batch)));
        }
        Ok(())
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dataset_len, batch_size, shard, sampler, seed, shuffles, cursor, .. } = self;
        let mut fields = f.debug_struct("Plan");
        fields.field("dataset_len", dataset_len).field("batch_size", batch_size);
        fields.field("shard", shard).field("sampler", sampler).field("seed", seed);
        fields.field("shuffles", shuffles).field("cursor", cursor).finish_non_exhaustive()
    }
}

/// The methods that every loader of indexed samples has for its field `plan`.
macro_rules! planning {
    () => {
        /// Shuffles each epoch, in an order that depends only on this seed and the epoch's number.
        #[must_use]
        pub fn shuffle(mut self, seed: u64) -> Self {
            (self.plan.seed, self.plan.shuffles) = (seed, true);
            self
        }

        /// Has each epoch drawn by a sampler, with the seed of [`shuffle`](Self::shuffle).
        #[track_caller]
        pub fn sampler(mut self, sampler: $crate::data::Sampler) -> $crate::Result<Self> {
            let site = $crate::error::Site::here("sampler");
            self.plan.set_sampler(sampler, site).map(|()| self)
        }

        /// Makes batches of samples that are about equally long, so that little of them is padding.
        /// There is a length for each sample.
        ///
        /// With a shuffle or a sampler, the samples of up to 50 batches are sorted together. The batches come in a
        /// random order, except that the longest comes first so that a lack of memory shows at once. With neither, all
        /// samples are sorted, the longest first.
        #[track_caller]
        pub fn group_by_length(mut self, lengths: &[usize]) -> $crate::Result<Self> {
            let site = $crate::error::Site::here("group_by_length");
            self.plan.set_lengths(lengths, site).map(|()| self)
        }

        /// Gives only this rank's part of each batch, so the batch size is that of all ranks together.
        ///
        /// Each sample goes to exactly one rank, and all ranks get as many batches. Parts differ by at
        /// most one sample, and none is empty: a last batch with fewer samples than there are ranks joins
        /// the one before.
        #[track_caller]
        pub fn shard(mut self, rank: usize, ranks: usize) -> $crate::Result<Self> {
            let site = $crate::error::Site::here("shard");
            self.plan.set_shard(rank, ranks, site).map(|()| self)
        }

        $crate::setters::setters! {
            /// Whether to leave out a last batch that is short; false unless set.
            drop_last: bool => plan.drop_last = drop_last;
        }

        /// The number of batches in an epoch.
        pub fn len(&self) -> usize {
            self.plan.batches()
        }

        /// Whether an epoch has no batches.
        pub fn is_empty(&self) -> bool {
            self.len() == 0
        }

        /// Chooses the number of the next epoch. They count from zero.
        #[track_caller]
        pub fn set_epoch(&mut self, epoch: u64) {
            self.plan.cursor.choose(epoch);
        }

        /// Where a checkpoint made now would resume. An epoch is under way, also after its last batch,
        /// until its iterator has given `None` or is dropped.
        #[track_caller]
        pub fn position(&self) -> $crate::data::Position {
            self.plan.cursor.position()
        }
    };
}
pub(super) use planning;
