//! Samples by their index.

use std::fmt;
use std::sync::Arc;

use crate::error::{Site, ensure};
use crate::{Result, SharedTensor, Tensor};

/// Samples that a [`Loader`](super::Loader)'s threads fetch by index.
///
/// A [`SharedTensor`] is a dataset of its rows. A pair of datasets is a dataset too, and [`from_fn`] and [`from_rows`]
/// make others.
pub trait Dataset: Send + Sync + 'static {
    /// One sample. It is made and collated on one thread, so it may hold tensors.
    type Sample;

    /// The number of samples.
    fn len(&self) -> usize;

    /// Whether there are none.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// One sample. Under a loader, the random operations of tensors draw numbers that depend only on
    /// its seed, the epoch and `index`. A sample that a [`Sampler`](super::Sampler) draws twice gets
    /// other numbers each time.
    fn get(&self, index: usize) -> Result<Self::Sample>;
}

/// A dataset of `len` samples that `get` makes.
pub fn from_fn<S, F: Fn(usize) -> Result<S> + Send + Sync + 'static>(
    len: usize,
    get: F,
) -> FromFn<F> {
    FromFn { len, get }
}

/// What [`from_fn`] returns.
pub struct FromFn<F> {
    len: usize,
    get: F,
}

impl<S, F: Fn(usize) -> Result<S> + Send + Sync + 'static> Dataset for FromFn<F> {
    type Sample = S;

    fn len(&self) -> usize {
        self.len
    }

    fn get(&self, index: usize) -> Result<S> {
        (self.get)(index)
    }
}

impl<F> fmt::Debug for FromFn<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FromFn").field("len", &self.len).finish_non_exhaustive()
    }
}

/// A dataset of values in memory, each of which is cloned when it is fetched.
///
/// ```
/// # use flodl::data::{Loader, from_rows};
/// let rows: Vec<(Vec<f32>, i64)> = vec![(vec![0.5, 1.5, 2.5], 0), (vec![3.5, 4.5, 5.5], 1)];
/// let (features, labels) = Loader::new(from_rows(rows), 2)?.epoch().next().unwrap()?;
/// assert_eq!((features.shape(), labels.shape()), (vec![2, 3], vec![2]));
/// # Ok::<(), flodl::Error>(())
/// ```
pub fn from_rows<T: Clone + Send + Sync + 'static>(rows: Vec<T>) -> FromRows<T> {
    FromRows(rows)
}

/// What [`from_rows`] returns.
// A `Vec` itself is no dataset, since `Dataset::get` would then hide the `get` of slices.
pub struct FromRows<T>(Vec<T>);

impl<T: Clone + Send + Sync + 'static> Dataset for FromRows<T> {
    type Sample = T;

    fn len(&self) -> usize {
        self.0.len()
    }

    fn get(&self, index: usize) -> Result<T> {
        check_index(index, self.len(), Site::here("get")).map(|()| self.0[index].clone())
    }
}

impl<T> fmt::Debug for FromRows<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FromRows").field("len", &self.0.len()).finish_non_exhaustive()
    }
}

pub(super) fn check_index(index: usize, samples: usize, site: Site) -> Result<()> {
    ensure!(index < samples, site, Index, "there is no sample {index} among {samples}");
    Ok(())
}

impl Dataset for SharedTensor {
    type Sample = Tensor;

    fn len(&self) -> usize {
        self.shape().first().copied().unwrap_or(0)
    }

    fn get(&self, index: usize) -> Result<Tensor> {
        self.row(index)
    }
}

/// The two must be equally long.
impl<A: Dataset, B: Dataset> Dataset for (A, B) {
    type Sample = (A::Sample, B::Sample);

    fn len(&self) -> usize {
        self.0.len().max(self.1.len())
    }

    fn get(&self, index: usize) -> Result<Self::Sample> {
        let (a, b) = (self.0.len(), self.1.len());
        ensure!(a == b, Site::here("get"), Shape, "a pair of datasets has {a} and {b} samples");
        Ok((self.0.get(index)?, self.1.get(index)?))
    }
}

impl<D: Dataset + ?Sized> Dataset for Arc<D> {
    type Sample = D::Sample;

    fn len(&self) -> usize {
        D::len(self)
    }

    fn get(&self, index: usize) -> Result<D::Sample> {
        D::get(self, index)
    }
}
