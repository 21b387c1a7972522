//! The order of an epoch's samples, and the seeds of their random numbers. Resuming a run depends
//! on both, so they must never change.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};

/// Draws from xoshiro256++ as SplitMix64 seeds it. `rand`'s own ranges and shuffle are free to change
/// between its versions.
pub(super) struct Draws(Xoshiro256PlusPlus);

impl Draws {
    /// For the order of an epoch's samples.
    pub fn for_epoch(seed: u64, epoch: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(derive(seed, epoch)))
    }

    /// For the order of an epoch's batches.
    pub fn for_batches(seed: u64, epoch: u64) -> Self {
        Self::for_epoch(derive(seed, epoch), 1 << 62)
    }

    /// For a random split. The numbers are independent of those of the first epochs with the same seed.
    pub fn for_split(seed: u64) -> Self {
        Self::for_epoch(seed, 1 << 63)
    }

    /// A draw is scaled to its range by the high half of a 128-bit product.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.0.next_u64()) * bound as u128) >> 64) as usize
    }

    /// From 0 up to, and without, 1.
    pub fn fraction(&mut self) -> f64 {
        (self.0.next_u64() >> 11) as f64 / (1_u64 << 53) as f64
    }

    /// Fisher-Yates from the last item down.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
}

/// The seed of the stream with this number, among those that `seed` stands for.
///
/// It is mixed first, so that one seed's second stream is not the next seed's first.
fn derive(seed: u64, number: u64) -> u64 {
    mixed(seed).wrapping_add(number)
}

fn mixed(seed: u64) -> u64 {
    Xoshiro256PlusPlus::seed_from_u64(seed).next_u64()
}

/// What draws random numbers in an epoch.
#[derive(Clone, Copy)]
pub(super) enum Drawer {
    /// The sample with this index.
    Sample(usize),
    /// The collation of the batch with this number.
    Batch(usize),
    /// The reading of an iterable dataset's records.
    Reader,
}

impl Drawer {
    pub fn seed(self, seed: u64, epoch: u64) -> u64 {
        let number = match self {
            Self::Sample(index) => index as u64,
            Self::Batch(number) => !(number as u64),
            Self::Reader => 1 << 63,
        };
        mixed(derive(derive(seed, epoch), number))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(seed: u64, epoch: u64) -> [u8; 10] {
        let mut items = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9];
        Draws::for_epoch(seed, epoch).shuffle(&mut items);
        items
    }

    #[test]
    fn the_order_is_that_of_the_published_algorithms() {
        assert_eq!(order(0, 0), [4, 6, 1, 2, 9, 0, 5, 3, 7, 8]);
        assert_eq!(order(0, 1), [2, 8, 5, 4, 6, 3, 0, 7, 1, 9]);
        assert_eq!(order(1, 0), [3, 9, 4, 8, 5, 2, 6, 7, 0, 1]);
    }

    #[test]
    fn the_seeds_are_those_of_the_published_algorithms() {
        assert_eq!(Drawer::Sample(3).seed(1, 2), 12_589_324_365_524_438_076);
        assert_eq!(Drawer::Batch(3).seed(1, 2), 3_486_742_685_104_902_554);
    }
}
