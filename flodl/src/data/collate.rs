//! From samples to a batch.

use crate::error::{Site, ensure};
use crate::{Complex, ErrorKind, Result, Tensor, bf16, f16};

/// A sample of which a batch can be made as PyTorch does it: tensors are stacked, numbers become a
/// vector of their own type, strings a `Vec`, and tuples are taken member by member.
///
/// A `Vec` or an array of numbers is a row, so several become a `[batch, length]`. The unsigned
/// integers but `u8` become `i64`.
pub trait Collate: Sized {
    /// The type of a batch of these samples.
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

macro_rules! unsigned {
    ($($number:ty),*) => {$(
        impl Collate for $number {
            type Batch = Tensor;

            fn collate(samples: Vec<Self>) -> Result<Tensor> {
                let site = Site::here("collate");
                let largest = samples.iter().max().map_or(0, |&number| number as u64);
                ensure!(largest <= i64::MAX as u64, site, InvalidArgument, "i64 cannot hold {largest}");
                i64::collate(samples.into_iter().map(|number| number as i64).collect())
            }
        }
    )*};
}

unsigned!(u16, u32, u64);

impl<T: Collate<Batch = Tensor>> Collate for Vec<T> {
    type Batch = Tensor;

    fn collate(rows: Vec<Self>) -> Result<Tensor> {
        let (count, length) = (rows.len(), rows.first().map_or(0, Vec::len));
        let other = rows.iter().map(Vec::len).find(|other| *other != length).unwrap_or(length);
        ensure!(
            other == length,
            Site::here("collate"),
            Shape,
            "rows of {length} and of {other} values need `Loader::with_collate` and a `Padding`"
        );
        let entries = T::collate(rows.into_iter().flatten().collect())?;
        let entry = entries.shape().into_iter().skip(1);
        entries.reshape(&Vec::from_iter([count, length].into_iter().chain(entry)))
    }
}

impl<T: Collate<Batch = Tensor>, const N: usize> Collate for [T; N] {
    type Batch = Tensor;

    fn collate(rows: Vec<Self>) -> Result<Tensor> {
        Vec::collate(rows.into_iter().map(Vec::from).collect())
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
