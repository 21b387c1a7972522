//! Epochs whose samples are drawn at random.

use std::fmt;
use std::sync::Arc;

use super::shuffle::Draws;
use crate::Result;
use crate::error::{Site, ensure};
use crate::tensor::reserve;

/// Draws the samples of each epoch, for a loader's `sampler`. The draws depend only on the loader's
/// seed and the epoch's number.
///
/// ```
/// # use flodl::Tensor;
/// # use flodl::data::{Sampler, TensorLoader};
/// // The one sample of class 1 comes as often as the three of class 0 together.
/// let labels = Tensor::from_slice(&[0_i64, 0, 0, 1], &[4])?;
/// let balanced = Sampler::weighted(&[1.0, 1.0, 1.0, 3.0], 1000)?;
/// let mut loader = TensorLoader::new(labels, 1000)?.shuffle(7).sampler(balanced)?;
/// let ones: i64 = loader.epoch().next().unwrap()?.sum(..)?.item()?;
/// assert!((450..550).contains(&ones));
/// # Ok::<(), flodl::Error>(())
/// ```
#[derive(Clone)]
pub struct Sampler {
    /// How many samples an epoch has.
    pub(super) draws: usize,
    method: Method,
}

#[derive(Clone)]
enum Method {
    Uniform,
    Weighted(Arc<[f64]>),
    WeightedWithoutReplacement(Arc<[f64]>),
}

impl Sampler {
    /// `draws` samples an epoch, all equally likely, with replacement. Unlike a shuffle, it needs no
    /// memory for the samples that it does not draw.
    pub fn uniform(draws: usize) -> Self {
        Self { draws, method: Method::Uniform }
    }

    /// `draws` samples an epoch, with replacement, as from PyTorch's `WeightedRandomSampler`. There
    /// is a weight for each sample, and they need not sum to one.
    #[track_caller]
    pub fn weighted(weights: &[f64], draws: usize) -> Result<Self> {
        count_positive(weights, Site::here("Sampler::weighted"))?;
        Ok(Self { draws, method: Method::Weighted(weights.into()) })
    }

    /// Like [`weighted`](Self::weighted), but no sample comes twice in an epoch.
    #[track_caller]
    pub fn weighted_without_replacement(weights: &[f64], draws: usize) -> Result<Self> {
        let site = Site::here("Sampler::weighted_without_replacement");
        let positive = count_positive(weights, site)?;
        ensure!(
            draws <= positive,
            site,
            InvalidArgument,
            "cannot draw {draws} different samples, since {positive} have a weight above zero"
        );
        Ok(Self { draws, method: Method::WeightedWithoutReplacement(weights.into()) })
    }

    pub(super) fn replaces(&self) -> bool {
        !matches!(self.method, Method::WeightedWithoutReplacement(_))
    }

    pub(super) fn weights(&self) -> Option<&[f64]> {
        match &self.method {
            Method::Uniform => None,
            Method::Weighted(weights) | Method::WeightedWithoutReplacement(weights) => {
                Some(weights)
            }
        }
    }

    /// Whether it can draw from a dataset of this many samples.
    pub(super) fn check(&self, samples: usize, site: Site) -> Result<()> {
        let weights = self.weights().map_or(samples, <[f64]>::len);
        ensure!(
            weights == samples,
            site,
            Shape,
            "there are {weights} weights for {samples} samples"
        );
        ensure!(samples > 0, site, InvalidArgument, "there are no samples to draw from");
        ensure!(self.draws > 0, site, InvalidArgument, "the number of draws is zero");
        Ok(())
    }

    /// The indices of an epoch's samples. Resuming a run depends on them, so they must never change.
    pub(super) fn draw(&self, samples: usize, mut random: Draws, site: Site) -> Result<Vec<i64>> {
        let (mut order, draws) = (reserve(self.draws, site)?, 0..self.draws);
        match &self.method {
            Method::Uniform => order.extend(draws.map(|_| random.below(samples) as i64)),
            Method::Weighted(weights) => {
                let table = Cumulative::new(weights);
                order.extend(draws.map(|_| table.find(random.fraction()) as i64));
            }
            Method::WeightedWithoutReplacement(weights) => {
                // Each sample arrives after an exponential time whose rate is its weight, and the first
                // to arrive are taken. The times' logarithms cannot overflow.
                let positive = (0_i64..).zip(weights.iter()).filter(|(_, weight)| **weight > 0.0);
                let mut arrivals = Vec::from_iter(positive.map(|(index, weight)| {
                    ((-(1.0 - random.fraction()).ln()).ln() - weight.ln(), index)
                }));
                arrivals.sort_by(|a, b| a.0.total_cmp(&b.0));
                order.extend(draws.map(|place| arrivals[place].1));
            }
        }
        Ok(order)
    }
}

impl fmt::Debug for Sampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Sampler");
        fields.field("draws", &self.draws).field("replaces", &self.replaces());
        fields.finish_non_exhaustive()
    }
}

fn count_positive(weights: &[f64], site: Site) -> Result<usize> {
    for (index, weight) in weights.iter().enumerate() {
        ensure!(
            weight.is_finite() && *weight >= 0.0,
            site,
            InvalidArgument,
            "weight {index} is {weight}; expected a finite number that is not negative"
        );
    }
    let positive = weights.iter().filter(|weight| **weight > 0.0).count();
    ensure!(positive > 0, site, InvalidArgument, "no weight is above zero");
    Ok(positive)
}

/// The interval from 0 to 1, cut into a piece for each weight.
struct Cumulative {
    /// Where each piece ends. The last is exactly 1.
    ends: Vec<f64>,
    /// For each multiple of `1 / ends.len()`, the first piece that reaches that point. A search that starts there takes
    /// two steps on average, however many pieces there are.
    starts: Vec<usize>,
}

impl Cumulative {
    fn new(weights: &[f64]) -> Self {
        // Dividing by the largest keeps the sum finite.
        let (largest, mut total) = (weights.iter().copied().fold(0.0, f64::max), 0.0);
        let mut ends = Vec::from_iter(weights.iter().map(|weight| {
            total += weight / largest;
            total
        }));
        let mut starts = Vec::with_capacity(weights.len() + 1);
        for (index, end) in ends.iter_mut().enumerate() {
            *end /= total;
            starts.resize((*end * weights.len() as f64) as usize + 1, index);
        }
        Self { ends, starts }
    }

    /// The piece that holds a point below 1.
    fn find(&self, point: f64) -> usize {
        let mut index = self.starts[(point * self.ends.len() as f64) as usize];
        while self.ends[index] <= point {
            index += 1;
        }
        index
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_point_falls_into_the_piece_of_a_zero_weight() {
        let table = Cumulative::new(&[0.0, f64::MAX, 0.0, 0.0, f64::MAX, 0.0]);
        let points = [0.0, 0.5_f64.next_down(), 0.5, 1_f64.next_down()];
        assert_eq!(points.map(|point| table.find(point)), [1, 1, 4, 4]);
    }
}
