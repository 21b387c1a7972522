//! How a kernel's bulk copies see a tensor.

use crate::Tensor;
use crate::error::{Result, Site, ensure};
use crate::setters::setters;

/// The copy engine moves memory in units of this many bytes.
pub(super) const UNIT: usize = 16;

/// The argument for a `const __grid_constant__ flodl::TensorMap`, with which the tensor memory accelerator (TMA) of
/// compute capability 9.0 copies boxes of a tensor to and from shared memory. It is encoded anew for each launch.
///
/// The tensor has one to five axes, of which the last is dense. A kernel gives coordinates from the last axis to the
/// first. Elements beyond the tensor read as zero.
#[derive(Clone, Copy, Debug)]
pub struct TensorMap<'a> {
    pub(super) tensor: &'a Tensor,
    pub(super) is_written: bool,
    sides: &'a [usize],
    swizzle: usize,
}

impl<'a> TensorMap<'a> {
    /// For loads of boxes with these sides, which are in the order of the tensor's axes.
    pub fn reading(tensor: &'a Tensor, sides: &'a [usize]) -> Self {
        Self { tensor, is_written: false, sides, swizzle: 0 }
    }

    /// Like `reading`, but the kernel may also store to the tensor.
    pub fn writing(tensor: &'a Tensor, sides: &'a [usize]) -> Self {
        Self { is_written: true, ..Self::reading(tensor, sides) }
    }

    setters! {
        /// The bytes of a row within which shared memory is swizzled: 32, 64 or 128; 0, for none, unless set.
        swizzle: usize;
    }

    /// The box and the swizzle, as a launch takes them.
    pub(super) fn bits(&self, site: Site) -> Result<u64> {
        let Self { tensor, sides, swizzle, .. } = *self;
        let (layout, size, got) = (tensor.0.layout(), tensor.dtype().size(), || tensor.0.summary());
        ensure!(!tensor.dtype().is_complex(), site, DType, "a tensor map cannot be of {}", got());
        ensure!(
            (1..=5).contains(&sides.len())
                && sides.len() == layout.sizes.len()
                && tensor.numel() > 0,
            site,
            Shape,
            "a tensor map needs elements, and a side for each of one to five axes; got {sides:?} for {}",
            got()
        );
        let (last, others) = layout.strides.split_last().expect("it has an axis");
        ensure!(
            *last == 1 && others.iter().all(|stride| (stride * size).is_multiple_of(UNIT)),
            site,
            Shape,
            "{} has the strides {:?}; the last must be 1, and the others multiples of {UNIT} bytes",
            got(),
            layout.strides
        );
        ensure!(
            sides.iter().all(|side| (1..=256).contains(side)),
            site,
            InvalidArgument,
            "a box has the sides {sides:?}; each must be 1 to 256"
        );
        ensure!(
            [0, 32, 64, 128].contains(&swizzle),
            site,
            InvalidArgument,
            "the swizzle is {swizzle}, not 0, 32, 64 or 128"
        );
        let row = sides[sides.len() - 1] * size;
        ensure!(
            row.is_multiple_of(UNIT) && (swizzle == 0 || row <= swizzle),
            site,
            InvalidArgument,
            "a row of the box has {row} bytes; that must be a multiple of {UNIT}, and within any swizzle"
        );
        Ok(sides.iter().fold(0, |bits, &side| bits << 9 | side as u64) | (swizzle as u64) << 48)
    }
}
