//! Where a new tensor goes, and what it holds.

use crate::device::Device;
use crate::dtype::DType;
use crate::setters::setters;

/// The dtype and the device of a new tensor: `f32` on the CPU unless set.
///
/// ```
/// # use flodl::{DType, Tensor, TensorOptions};
/// let counts = Tensor::zeros(&[10], TensorOptions::default().dtype(DType::I64))?;
/// assert_eq!(counts.dtype(), DType::I64);
/// # Ok::<(), flodl::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct TensorOptions {
    /// The type of the elements.
    pub dtype: DType,
    /// Where they are.
    pub device: Device,
}

impl TensorOptions {
    setters! {
        /// Sets the dtype.
        dtype: DType;
        /// Sets the device.
        device: Device;
    }
}

impl From<DType> for TensorOptions {
    fn from(dtype: DType) -> Self {
        Self::default().dtype(dtype)
    }
}

impl From<Device> for TensorOptions {
    fn from(device: Device) -> Self {
        Self::default().device(device)
    }
}
