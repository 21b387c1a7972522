//! Convolution.

use super::{Extent, Tensor};
use crate::error::{Result, Site, ensure};
use crate::raw::aten;
use crate::setters::setters;

/// How a convolution over `D` spatial axes moves over its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConvOptions<const D: usize> {
    /// The distance between windows; 1 unless set.
    pub stride: [usize; D],
    /// The zeros added on each side; 0 unless set.
    pub padding: [usize; D],
    /// The distance between a window's taps; 1 unless set.
    pub dilation: [usize; D],
    /// The number of blocks of channels that are convolved apart; 1 unless set.
    pub groups: usize,
}

impl<const D: usize> Default for ConvOptions<D> {
    fn default() -> Self {
        Self { stride: [1; D], padding: [0; D], dilation: [1; D], groups: 1 }
    }
}

impl<const D: usize> ConvOptions<D> {
    setters! {
        /// Sets the stride.
        stride: impl Extent<D> => stride = stride.into_sizes();
        /// Sets the padding.
        padding: impl Extent<D> => padding = padding.into_sizes();
        /// Sets the dilation.
        dilation: impl Extent<D> => dilation = dilation.into_sizes();
        /// Sets the number of groups.
        groups: usize;
    }

    pub(crate) fn check(&self, site: Site) -> Result<()> {
        check_extents(self.stride, 1, "stride", site)?;
        check_extents(self.padding, 0, "padding", site)?;
        check_extents(self.dilation, 1, "dilation", site)?;
        check_extents([self.groups], 1, "number of groups", site)
    }
}

/// libtorch's kernels for windows do their arithmetic in 32 bits, unchecked.
pub(crate) fn check_extents(
    values: impl IntoIterator<Item = usize>,
    least: usize,
    name: &str,
    site: Site,
) -> Result<()> {
    const LARGEST: usize = 1 << 24;
    for value in values {
        ensure!(
            (least..=LARGEST).contains(&value),
            site,
            InvalidArgument,
            "a {name} of {value} is not from {least} to {LARGEST}"
        );
    }
    Ok(())
}

macro_rules! convolutions {
    ($($axes:literal: $name:ident = $op:literal, $transposed:ident = $transposed_op:literal;)*) => {$(
        #[doc = concat!("Convolves the last ", $axes, " axes with a weight `[out, in / groups, ...]`.")]
        #[track_caller]
        pub fn $name(&self, weight: &Self, bias: Option<&Self>, options: ConvOptions<$axes>) -> Result<Self> {
            options.check(Site::here(stringify!($name)))?;
            let ConvOptions { stride, padding, dilation, groups } = options;
            aten!($op, self, weight, bias, stride, padding, dilation, groups)
        }

        #[doc = concat!("The transpose of [`", stringify!($name), "`](Self::", stringify!($name), "),")]
        /// for a weight `[in, out / groups, ...]`. `output_padding` lengthens the result at one end.
        #[track_caller]
        pub fn $transposed(
            &self,
            weight: &Self,
            bias: Option<&Self>,
            options: ConvOptions<$axes>,
            output_padding: impl Extent<$axes>,
        ) -> Result<Self> {
            let (site, extra) = (Site::here(stringify!($transposed)), output_padding.into_sizes());
            options.check(site)?;
            check_extents(extra, 0, "padding", site)?;
            let ConvOptions { stride, padding, dilation, groups } = options;
            aten!($transposed_op, self, weight, bias, stride, padding, extra, groups, dilation)
        }
    )*};
}

/// # Convolution
///
/// The input is `[batch, in, ...]`, or that without the batch.
impl Tensor {
    convolutions! {
        1: conv1d = "conv1d", conv_transpose1d = "conv_transpose1d";
        2: conv2d = "conv2d", conv_transpose2d = "conv_transpose2d.input";
        3: conv3d = "conv3d", conv_transpose3d = "conv_transpose3d.input";
    }
}
