//! Parts of a tensor, as Python's `x[...]` gives them.

use std::ops::{
    Bound, Range, RangeBounds, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive,
};

use super::bounds::Valid;
use super::table::ops;
use super::{Operand, Resolved, Tensor};
use crate::dtype::DType;
use crate::error::{Result, Site, ensure};
use crate::raw::{List, Unset, aten};

/// What to take of one axis, or of several for a mask. Numbers, ranges and tensors convert to it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Index {
    /// One entry, without the axis.
    At(isize),
    /// From a start, to before an end, by a step. Bounds past the axis's ends are drawn in.
    Range(isize, isize, usize),
    /// The entries that an integer tensor lists, or where a `bool` tensor is true.
    Tensor(Tensor),
    /// A new axis of size one: Python's `None`.
    NewAxis,
    /// All of the axes that the other indices leave: Python's `...`.
    Ellipsis,
}

impl Index {
    /// Every `step`th entry of a range.
    pub fn step(range: impl RangeBounds<isize>, step: usize) -> Self {
        // The entry after the last is past the end, not at zero.
        let after = |index: isize| if index == -1 { isize::MAX } else { index.saturating_add(1) };
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => after(start),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => after(end),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => isize::MAX,
        };
        Self::Range(start, end, step)
    }

    /// How many of the indexed tensor's axes it uses.
    fn width(&self) -> usize {
        match self {
            Self::Tensor(mask) if mask.dtype() == DType::Bool => mask.ndim(),
            Self::NewAxis | Self::Ellipsis => 0,
            _ => 1,
        }
    }
}

impl From<&Tensor> for Index {
    fn from(indices: &Tensor) -> Self {
        Self::Tensor(indices.clone())
    }
}

impl From<RangeFull> for Index {
    fn from(range: RangeFull) -> Self {
        Self::step(range, 1)
    }
}

/// A size or a loop gives a `usize`, a token is a `u32` and a label an `i64`. With more than one type, a literal is an `i32`.
macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Index {
            fn from(index: $integer) -> Self {
                Self::At(signed(&index))
            }
        }

        integers!(@ranges $integer: Range, RangeFrom, RangeTo, RangeInclusive, RangeToInclusive);
    )*};
    (@ranges $integer:ty: $($range:ident),*) => {$(
        impl From<$range<$integer>> for Index {
            fn from(range: $range<$integer>) -> Self {
                Self::step((range.start_bound().map(signed), range.end_bound().map(signed)), 1)
            }
        }
    )*};
}

integers!(isize, usize, i32, u32, i64);

/// One that is too large is past the end of any axis.
fn signed(index: &(impl TryInto<isize> + Copy)) -> isize {
    (*index).try_into().unwrap_or(isize::MAX)
}

/// One [`Index`], a tuple of them, or a `Vec`.
pub trait Indices {
    /// The indices, from the first axis on.
    fn into_indices(self) -> Vec<Index>;
}

impl<I: Into<Index>> Indices for I {
    fn into_indices(self) -> Vec<Index> {
        vec![self.into()]
    }
}

impl Indices for Vec<Index> {
    fn into_indices(self) -> Vec<Index> {
        self
    }
}

macro_rules! tuples {
    ($(($($member:ident $position:tt),*))*) => {$(
        impl<$($member: Into<Index>),*> Indices for ($($member,)*) {
            fn into_indices(self) -> Vec<Index> {
                vec![$(self.$position.into()),*]
            }
        }
    )*};
}

tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4));

/// # Indexing
impl Tensor {
    ops! {
        /// A view of `length` entries of an axis, from `start`.
        fn narrow(axis: isize, start: isize, length: usize) = "narrow";
        /// A view of one entry of an axis, without that axis.
        fn select(axis: isize, index: isize) = "select.int";
    }

    /// Python's `x[...]`: a view, unless a tensor is among the indices.
    ///
    /// ```
    /// # use flodl::{Index, Tensor};
    /// let x = Tensor::arange(0, 12, 1, Default::default())?.reshape(&[3, 4])?;
    /// assert_eq!(x.get((-1, 1..))?.to_vec::<f32>()?, [9.0, 10.0, 11.0]);
    /// assert_eq!(x.get((0, Index::step(.., 2)))?.to_vec::<f32>()?, [0.0, 2.0]);
    /// let [rows, columns] = x.dims()?;
    /// assert_eq!(x.get((rows - 1, ..columns - 2))?.to_vec::<f32>()?, [8.0, 9.0]);
    /// x.set_(&x.gt(1)?, 0)?;
    /// assert_eq!(x.sum(..)?.item::<f32>()?, 1.0);
    /// # Ok::<(), flodl::Error>(())
    /// ```
    #[track_caller]
    pub fn get(&self, indices: impl Indices) -> Result<Self> {
        let site = Site::here("get");
        match self.view_for(indices.into_indices(), site)? {
            (view, tensors) if tensors.is_empty() => Ok(view),
            (view, tensors) => aten!(site => "index.Tensor", view, List::of(&tensors)),
        }
    }

    /// Python's `x[...] = value`, with `value` broadcast. It may have more axes than its place, if those come
    /// first and have a size of one, and it may be a view of this tensor.
    #[track_caller]
    pub fn set_(&self, indices: impl Indices, value: impl Operand) -> Result<()> {
        let site = Site::here("set_");
        let mut value: Self = match value.resolve()? {
            Resolved::Tensor(value) => value,
            Resolved::Number(number) => {
                aten!(site => "scalar_tensor", number, self.dtype(), Unset, self.device())?
            }
        };
        let (view, mut tensors) = self.view_for(indices.into_indices(), site)?;
        // How many axes tensors select is libtorch's to work out, and broadcasting restores these.
        let most_axes = if tensors.is_empty() { view.ndim() } else { 0 };
        while value.ndim() > most_axes && value.size(0)? == 1 {
            value = value.squeeze(0)?;
        }
        if tensors.is_empty() {
            return aten!(site => "copy_", view, value.pointwise_source_for(&view)?);
        }
        for tensor in tensors.iter_mut().flatten() {
            *tensor = tensor.apart_from(&view)?;
        }
        aten!(site => "index_put_", view, List::of(&tensors), value.apart_from(&view)?)
    }

    /// The view that numbers and ranges give, and the tensors that then index its leading axes.
    #[track_caller]
    fn view_for(&self, indices: Vec<Index>, site: Site) -> Result<(Self, Vec<Option<Self>>)> {
        let used: usize = indices.iter().map(Index::width).sum();
        let ellipses = indices.iter().filter(|index| matches!(index, Index::Ellipsis)).count();
        ensure!(
            used <= self.ndim(),
            site,
            Index,
            "{used} indices are too many for {}",
            self.0.summary()
        );
        ensure!(ellipses <= 1, site, Index, "there can be only one ellipsis");
        let (mut view, mut axis, mut tensors) =
            (aten!(site => "alias", self)?, 0_usize, Vec::new());
        for index in indices {
            let (width, before): (usize, Self) = (index.width(), view);
            let (next, kept) = match index {
                Index::At(at) => (aten!(site => "select.int", before, axis, at)?, 0),
                Index::Range(start, end, step) => {
                    (aten!(site => "slice.Tensor", before, axis, start, end, step)?, 1)
                }
                Index::NewAxis => (aten!(site => "unsqueeze", before, axis)?, 1),
                Index::Ellipsis => (before, self.ndim() - used),
                Index::Tensor(tensor) => {
                    let fits = matches!(tensor.dtype(), DType::I32 | DType::I64 | DType::Bool)
                        && width > 0;
                    ensure!(
                        fits,
                        site,
                        DType,
                        "expected indices or a mask with axes; got {}",
                        tensor.0.summary()
                    );
                    tensor.check_indices(before.size(axis as isize)?, Valid::EitherEnd, site)?;
                    tensors.push(Some(tensor));
                    (view, axis) = (before, axis + width);
                    continue;
                }
            };
            tensors.extend(std::iter::repeat_n(None, kept));
            (view, axis) = (next, axis + kept);
        }
        while tensors.pop_if(|last| last.is_none()).is_some() {}
        Ok((view, tensors))
    }
}
