//! From samples to a batch, unless a loader is told another way.

use crate::{Complex, Result, Tensor, bf16, f16};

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
        Self::stack(&samples, 0)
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
