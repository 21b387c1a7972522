//! Arguments that may be one number or several.

use std::ops::RangeFull;

use super::Tensor;

/// The axes of a reduction: one (`-1`), several (`[0, 2]`) or all (`..`).
///
/// As in PyTorch, an empty list also means all. It is sealed.
pub trait Axes: Listed {}

/// Outside crates cannot name this.
pub trait Listed {
    /// The axes, or none for all.
    fn as_axes(&self) -> &[isize];
}

macro_rules! axes {
    ($($(<const $length:ident>)? for $type:ty = $list:expr;)*) => {$(
        impl$(<const $length: usize>)? Axes for $type {}

        impl$(<const $length: usize>)? Listed for $type {
            fn as_axes(&self) -> &[isize] {
                let list: fn(&Self) -> &[isize] = $list;
                list(self)
            }
        }
    )*};
}

axes! {
    for isize = std::slice::from_ref;
    for RangeFull = |_| &[];
    for &[isize] = |axes| axes;
    for &Vec<isize> = |axes| axes;
    <const N> for [isize; N] = |axes| axes;
    <const N> for &[isize; N] = |axes| *axes;
}

impl Tensor {
    /// The axes one by one, for the operators to which an empty list is not all.
    pub(super) fn named(&self, axes: &impl Axes) -> Vec<isize> {
        match axes.as_axes() {
            [] => (0..self.ndim() as isize).collect(),
            axes => axes.to_vec(),
        }
    }
}

/// A size for each of `D` spatial axes: `3` for all of them, or `[3, 5]`.
pub trait Extent<const D: usize> {
    /// The sizes.
    fn into_sizes(self) -> [usize; D];
}

impl<const D: usize> Extent<D> for usize {
    fn into_sizes(self) -> [usize; D] {
        [self; D]
    }
}

impl<const D: usize> Extent<D> for [usize; D] {
    fn into_sizes(self) -> [usize; D] {
        self
    }
}
