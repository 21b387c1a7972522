//! From samples to a batch.

use crate::error::{Site, ensure};
use crate::raw::{List, aten};
use crate::{Complex, ErrorKind, Result, Tensor, bf16, f16};

/// Sequences `[length, ...]` of any lengths as one `[batch, longest, ...]`, with `value` after each.
///
/// ```
/// # use flodl::{Tensor, data::pad_batch};
/// let rows = [Tensor::from_slice(&[7_i64], &[1])?, Tensor::from_slice(&[8_i64, 9], &[2])?];
/// assert_eq!(pad_batch(&rows, -100.0)?.to_vec::<i64>()?, [7, -100, 8, 9]);
/// # Ok::<(), flodl::Error>(())
/// ```
#[track_caller]
pub fn pad_batch(sequences: &[impl AsRef<Tensor>], value: f64) -> Result<Tensor> {
    let (site, sequences) = (Site::here("pad_batch"), sequences.iter().map(AsRef::as_ref));
    let mut entries = sequences.clone().map(|sequence| Some(sequence.shape().get(1..)?.to_vec()));
    let first = entries.next().flatten();
    ensure!(
        first.is_some() && entries.all(|entry| entry == first),
        site,
        Shape,
        "expected sequences that differ only in their first axis; got {:?}",
        Vec::from_iter(sequences.take(8).map(Tensor::shape))
    );
    aten!(site => "pad_sequence", List::of(sequences), true, value)
}

/// A sample of which a batch can be made as PyTorch does it: tensors are stacked, numbers become a
/// vector of their own type, strings a `Vec`, and tuples are taken member by member.
pub trait Collate: Sized {
    /// What several become.
    type Batch;

    /// Makes the batch.
    fn collate(samples: Vec<Self>) -> Result<Self::Batch>;
}

impl Collate for Tensor {
    type Batch = Self;

    fn collate(samples: Vec<Self>) -> Result<Self> {
        Self::stack(&samples, 0).map_err(|error| match error.kind() {
            ErrorKind::Shape => error.within("samples of other shapes need `Loader::with_collate`"),
            _ => error,
        })
    }
}

impl Collate for String {
    type Batch = Vec<Self>;

    fn collate(samples: Vec<Self>) -> Result<Vec<Self>> {
        Ok(samples)
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Collate for $number {
            type Batch = Tensor;

            fn collate(samples: Vec<Self>) -> Result<Tensor> {
                Tensor::from_slice(&samples, &[samples.len()])
            }
        }
    )*};
}

numbers!(bool, u8, i8, i16, i32, i64, f16, bf16, f32, f64, Complex<f32>, Complex<f64>);

/// Indices and labels become `i64`.
impl Collate for usize {
    type Batch = Tensor;

    fn collate(samples: Vec<Self>) -> Result<Tensor> {
        i64::collate(
            samples.into_iter().map(|number| number.try_into().unwrap_or(i64::MAX)).collect(),
        )
    }
}

macro_rules! tuples {
    ($(($($member:ident $index:tt),*))*) => {$(
        impl<$($member: Collate),*> Collate for ($($member,)*) {
            type Batch = ($($member::Batch,)*);

            fn collate(samples: Vec<Self>) -> Result<Self::Batch> {
                let columns: ($(Vec<$member>,)*) = samples.into_iter().collect();
                Ok(($($member::collate(columns.$index)?,)*))
            }
        }
    )*};
}

tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4));
