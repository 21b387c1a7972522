//! Samples that can only be read in order.

use std::fmt;

use crate::Result;

/// Samples with no index and no known number, such as the lines of a large file, for an
/// [`IterableLoader`](super::IterableLoader). [`from_records`] makes one of two closures.
///
/// Reading records is separate from turning them into samples. One thread of each rank reads all records, and the
/// workers make samples of that rank's records alone. So a dataset knows nothing of workers or ranks, and no sample
/// comes twice.
pub trait IterableDataset: Send + Sync + 'static {
    /// What is read, such as a line. It crosses threads, so it holds no `Tensor`.
    type Record: Send + 'static;

    /// One sample. It is made and collated on one thread, so it may hold tensors.
    type Sample;

    /// The records of an epoch, from its start; they need not end. Resuming and sharding need the same
    /// records in the same order each time that it is called with the same number.
    ///
    /// A loader that does not shuffle resumes with `nth`, so an iterator that can seek should
    /// override that.
    fn records(&self, epoch: u64) -> Result<impl Iterator<Item = Result<Self::Record>>>;

    /// The sample of a record. Under a loader, the random operations of tensors draw numbers that
    /// depend only on its seed, the epoch and the record's place.
    fn sample(&self, record: Self::Record) -> Result<Self::Sample>;
}

/// The dataset whose [`records`](IterableDataset::records) and [`sample`](IterableDataset::sample) are these functions.
/// If the records are the samples, pass `Ok` as `sample`.
pub fn from_records<F, G, I, R, S>(records: F, sample: G) -> FromRecords<F, G>
where
    F: Fn(u64) -> Result<I> + Send + Sync + 'static,
    G: Fn(R) -> Result<S> + Send + Sync + 'static,
    I: IntoIterator<Item = Result<R>>,
    R: Send + 'static,
{
    FromRecords { records, sample }
}

/// What [`from_records`] returns.
pub struct FromRecords<F, G> {
    records: F,
    sample: G,
}

impl<F, G, I, R, S> IterableDataset for FromRecords<F, G>
where
    F: Fn(u64) -> Result<I> + Send + Sync + 'static,
    G: Fn(R) -> Result<S> + Send + Sync + 'static,
    I: IntoIterator<Item = Result<R>>,
    R: Send + 'static,
{
    type Record = R;
    type Sample = S;

    fn records(&self, epoch: u64) -> Result<impl Iterator<Item = Result<R>>> {
        (self.records)(epoch).map(I::into_iter)
    }

    fn sample(&self, record: R) -> Result<S> {
        (self.sample)(record)
    }
}

impl<F, G> fmt::Debug for FromRecords<F, G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FromRecords").finish_non_exhaustive()
    }
}
