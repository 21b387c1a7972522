//! Which samples make up each batch of each epoch.

use std::ops::Range;

use super::shuffle::shuffle;
use crate::Result;
use crate::error::{Site, ensure};
use crate::tensor::reserve;

#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    samples: usize,
    batch_size: usize,
    pub seed: u64,
    pub shuffles: bool,
    pub drop_last: bool,
    pub epoch: u64,
}

impl Plan {
    pub fn new(samples: usize, batch_size: usize, site: Site) -> Result<Self> {
        ensure!(batch_size > 0, site, InvalidArgument, "the batch size is zero");
        Ok(Self { samples, batch_size, seed: 0, shuffles: false, drop_last: false, epoch: 0 })
    }

    pub fn batches(&self) -> usize {
        if self.drop_last {
            self.samples / self.batch_size
        } else {
            self.samples.div_ceil(self.batch_size)
        }
    }

    /// This epoch's plan. The next is left in its place.
    pub fn take_epoch(&mut self) -> Self {
        std::mem::replace(self, Self { epoch: self.epoch.wrapping_add(1), ..*self })
    }

    /// The indices of all samples, in this epoch's order.
    pub fn order(&self, site: Site) -> Result<Vec<i64>> {
        let mut order = reserve(self.samples, site)?;
        order.extend(0..self.samples as i64);
        if self.shuffles {
            shuffle(&mut order, self.seed, self.epoch);
        }
        Ok(order)
    }

    /// A batch's places in that order.
    pub fn places(&self, batch: usize) -> Range<usize> {
        let start = batch * self.batch_size;
        start..start + self.batch_size.min(self.samples - start)
    }
}

/// The methods that every loader has for its field `plan`.
macro_rules! planning {
    () => {
        /// Shuffles each epoch, in an order that depends only on this seed and the epoch's number.
        #[must_use]
        pub fn shuffle(mut self, seed: u64) -> Self {
            (self.plan.seed, self.plan.shuffles) = (seed, true);
            self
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
        pub fn set_epoch(&mut self, epoch: u64) {
            self.plan.epoch = epoch;
        }
    };
}
pub(super) use planning;
