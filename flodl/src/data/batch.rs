//! A batch's way from a worker's thread to the training loop's.

use super::upload::upload;
use crate::error::Site;
use crate::{CudaStream, Device, Packing, Result, SharedTensor, Tensor};

/// What a [`Loader`](super::Loader) can deliver: tensors, strings and numbers, in tuples, `Option`s
/// and `Vec`s. A struct of your own becomes one by packing and unpacking each of its fields.
pub trait Batch: Sized + 'static {
    /// The form in which it crosses threads.
    type Packed: Send + 'static;

    /// Runs on the worker's thread.
    fn pack(self, packer: &Packer) -> Result<Self::Packed>;

    /// Runs on the loop's thread.
    fn unpack(packed: Self::Packed) -> Result<Self>;
}

/// Moves a batch's tensors to the loader's device. You only need it to implement [`Batch`].
#[derive(Debug)]
pub struct Packer {
    pub(super) device: Option<Device>,
    /// For copies to that device, if it is a GPU.
    pub(super) stream: Option<CudaStream>,
    pub(super) site: Site,
}

impl Batch for Tensor {
    type Packed = SharedTensor;

    fn pack(self, packer: &Packer) -> Result<SharedTensor> {
        let Packer { device, stream, site } = packer;
        match (stream, device) {
            (Some(stream), _) if !self.device().is_cuda() => stream
                .id
                .scope(*site, || SharedTensor::new(upload(&self, stream.device(), *site)?))?,
            (_, Some(device)) if *device != self.device() => SharedTensor::new(self.to(*device)?),
            _ => SharedTensor::new(self),
        }
    }

    fn unpack(packed: SharedTensor) -> Result<Self> {
        packed.into_tensor()
    }
}

impl Batch for Packing {
    type Packed = (SharedTensor, usize);

    fn pack(self, packer: &Packer) -> Result<Self::Packed> {
        (self.ends, self.length).pack(packer)
    }

    fn unpack((ends, length): Self::Packed) -> Result<Self> {
        Ok(Self { ends: ends.into_tensor()?, length })
    }
}

macro_rules! plain {
    ($($plain:ty),*) => {$(
        impl Batch for $plain {
            type Packed = Self;

            fn pack(self, _: &Packer) -> Result<Self> {
                Ok(self)
            }

            fn unpack(packed: Self) -> Result<Self> {
                Ok(packed)
            }
        }
    )*};
}

plain!(String, bool, u8, u32, u64, usize, i32, i64, f32, f64);

impl<T: Batch> Batch for Vec<T> {
    type Packed = Vec<T::Packed>;

    fn pack(self, packer: &Packer) -> Result<Self::Packed> {
        self.into_iter().map(|item| item.pack(packer)).collect()
    }

    fn unpack(packed: Self::Packed) -> Result<Self> {
        packed.into_iter().map(T::unpack).collect()
    }
}

impl<T: Batch> Batch for Option<T> {
    type Packed = Option<T::Packed>;

    fn pack(self, packer: &Packer) -> Result<Self::Packed> {
        self.map(|item| item.pack(packer)).transpose()
    }

    fn unpack(packed: Self::Packed) -> Result<Self> {
        packed.map(T::unpack).transpose()
    }
}

macro_rules! tuples {
    ($(($($member:ident $index:tt),*))*) => {$(
        impl<$($member: Batch),*> Batch for ($($member,)*) {
            type Packed = ($($member::Packed,)*);

            fn pack(self, packer: &Packer) -> Result<Self::Packed> {
                Ok(($(self.$index.pack(packer)?,)*))
            }

            fn unpack(packed: Self::Packed) -> Result<Self> {
                Ok(($($member::unpack(packed.$index)?,)*))
            }
        }
    )*};
}

tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4));
