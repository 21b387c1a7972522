//! Copies to and from `ndarray`'s arrays, with the feature of that name.

use ndarray::{Array, ArrayBase, Data, Dimension, IxDyn};

use super::Tensor;
use crate::dtype::Element;
use crate::error::{Error, ErrorKind, Result, Site};

/// A copy on the CPU.
impl<T: Element, S: Data<Elem = T>, D: Dimension> TryFrom<&ArrayBase<S, D>> for Tensor {
    type Error = Error;

    #[track_caller]
    fn try_from(array: &ArrayBase<S, D>) -> Result<Self> {
        if let Some(values) = array.as_slice() {
            return Self::from_slice(values, array.shape());
        }
        let mut values = super::reserve(array.len(), Site::here("try_from"))?;
        values.extend(array.iter().copied());
        Self::from_slice(&values, array.shape())
    }
}

/// A copy. The element type and the number of axes must be the tensor's.
impl<T: Element, D: Dimension> TryFrom<&Tensor> for Array<T, D> {
    type Error = Error;

    #[track_caller]
    fn try_from(tensor: &Tensor) -> Result<Self> {
        let site = Site::here("try_from");
        let array = Array::from_shape_vec(IxDyn(&tensor.shape()), tensor.to_vec()?);
        let misfit = |_| {
            site.error(ErrorKind::Shape, format!("{} is no array of that type", tensor.0.summary()))
        };
        array.and_then(Array::into_dimensionality).map_err(misfit)
    }
}
