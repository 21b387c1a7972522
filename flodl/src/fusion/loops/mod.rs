//! A loop: arithmetic on single numbers, done at every point of a grid of indices.
//!
//! All its loads see memory as it was before the loop, and all its stores follow them. `builder` makes
//! a loop of an operator, `axes` moves one onto another's indices, and `merge` makes one of two.

mod axes;
mod builder;
mod function;
mod merge;
mod stages;
mod tidy;

pub(super) use builder::{Builder, Val};
pub(super) use function::{Fold, Function};
pub(super) use tidy::Values;

use super::buffers::{BufferId, Touch};
use crate::dtype::DType;
use crate::ordering::Region;

/// A place in [`Loop::values`].
pub(super) type ValueId = usize;

/// A set of a loop's axes, one bit for each.
pub(super) type Mask = u64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Loop {
    pub sizes: Vec<usize>,
    /// Each uses only earlier ones.
    pub values: Vec<Value>,
    pub stores: Vec<Store>,
    /// If set, this many blocks of threads share the reductions that go [`Way::Down`], and each
    /// stores the total of its own share.
    pub parts: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Value {
    pub expr: Expr,
    /// A dtype that [`held_as`] returns. A total of [`Fold::Moments`] has the dtype of its three parts.
    pub dtype: DType,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Expr {
    /// The bits of an `f64` or of an `i64`.
    Constant(u64),
    Load(Access),
    /// A load with a [`Lookup`], and the index for that.
    Gather(Access, ValueId),
    Index(Affine),
    /// In an epilogue, the element at this place of the product, which has this dtype.
    Product(DType, Affine),
    /// The value rounded as if it were stored in a tensor of this dtype and loaded again.
    Convert(DType, ValueId),
    Apply(Function, Vec<ValueId>),
    Reduce(Reduction, ValueId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Reduction {
    pub fold: Fold,
    pub axes: Mask,
    pub way: Way,
}

/// A kernel sees its loop as a table, in which neighbours in memory share a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Way {
    /// Each row has a result, which its elements can go on to use.
    Across,
    /// Each column has a result, which is known only at the end.
    Down,
}

/// `offset + Σ index · stride`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Affine {
    pub offset: usize,
    pub strides: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    pub buffer: BufferId,
    pub dtype: DType,
    /// Counted in elements.
    pub at: Affine,
    pub lookup: Option<Lookup>,
}

/// An axis along which an access goes by a computed index, which must be below `count`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lookup {
    pub count: usize,
    pub stride: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Store {
    pub access: Access,
    pub value: ValueId,
    /// How many elements lie between the totals of two [parts](Loop::parts); zero for other stores.
    pub pitch: usize,
    /// It is set if the access has a [`Lookup`].
    pub scatter: Option<Scatter>,
}

/// A store that is done once at every point of its loop, and may reach an element from several or from none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scatter {
    pub index: ValueId,
    /// It adds to the element, in no fixed order. Otherwise one of the values replaces it.
    pub adds: bool,
}

/// The type in which a kernel computes with elements of `dtype`.
pub(super) fn held_as(dtype: DType) -> DType {
    match dtype {
        DType::Bool | DType::F64 => dtype,
        _ if dtype.is_floating_point() => DType::F32,
        _ => DType::I64,
    }
}

/// The axes of a set, lowest first.
pub(super) fn axes_of(mask: Mask) -> impl DoubleEndedIterator<Item = usize> + Clone {
    (0..Mask::BITS as usize).filter(move |axis| mask >> axis & 1 == 1)
}

pub(super) fn mask_of(axes: impl IntoIterator<Item = usize>) -> Mask {
    axes.into_iter().fold(0, |mask, axis| mask | 1 << axis)
}

impl Affine {
    /// The axes along which it changes.
    pub fn axes(&self) -> Mask {
        mask_of((0..self.strides.len()).filter(|&axis| self.strides[axis] != 0))
    }

    /// How far beyond its offset it gets.
    pub fn reach(&self, sizes: &[usize]) -> usize {
        self.strides.iter().zip(sizes).map(|(stride, size)| stride * (size - 1)).sum()
    }

    /// Row-major along `axes`, of which the last changes fastest.
    pub fn dense(sizes: &[usize], axes: impl DoubleEndedIterator<Item = usize>) -> Self {
        let (mut strides, mut stride) = (vec![0; sizes.len()], 1);
        for axis in axes.rev() {
            strides[axis] = stride;
            stride *= sizes[axis];
        }
        Self { offset: 0, strides }
    }
}

impl Access {
    /// How far beyond its offset it gets.
    pub fn reach(&self, sizes: &[usize]) -> usize {
        self.at.reach(sizes)
            + self.lookup.map_or(0, |Lookup { count, stride }| (count - 1) * stride)
    }
}

impl Store {
    pub fn new(access: Access, value: ValueId) -> Self {
        Self { access, value, pitch: 0, scatter: None }
    }

    /// Its value, and its index if it has one.
    pub fn inputs(&self) -> impl Iterator<Item = ValueId> + Clone + use<> {
        [self.value].into_iter().chain(self.scatter.map(|scatter| scatter.index))
    }
}

impl Expr {
    /// Whether it is a total of [`Fold::Moments`], and not a number.
    pub fn is_spread(&self) -> bool {
        matches!(
            self,
            Self::Reduce(Reduction { fold: Fold::Moments, .. }, _)
                | Self::Apply(Function::Spread, _)
        )
    }

    pub fn inputs(&self) -> &[ValueId] {
        match self {
            Self::Convert(_, input) | Self::Reduce(_, input) | Self::Gather(_, input) => {
                std::slice::from_ref(input)
            }
            Self::Apply(_, inputs) => inputs,
            Self::Constant(_) | Self::Load(_) | Self::Index(_) | Self::Product(..) => &[],
        }
    }

    /// This expression with each input `i` replaced by `ids[i]`.
    pub fn renumbered(&self, ids: &[ValueId]) -> Self {
        match self {
            Self::Convert(dtype, input) => Self::Convert(*dtype, ids[*input]),
            Self::Gather(access, index) => Self::Gather(access.clone(), ids[*index]),
            Self::Reduce(reduction, input) => Self::Reduce(*reduction, ids[*input]),
            Self::Apply(function, inputs) => {
                Self::Apply(*function, inputs.iter().map(|&input| ids[input]).collect())
            }
            leaf => leaf.clone(),
        }
    }
}

impl Loop {
    pub fn all_axes(&self) -> Mask {
        mask_of(0..self.sizes.len())
    }

    /// How many points these axes span.
    pub fn extent(&self, axes: Mask) -> usize {
        axes_of(axes).map(|axis| self.sizes[axis]).product()
    }

    pub fn loads(&self) -> impl Iterator<Item = &Access> + Clone {
        self.values.iter().filter_map(|value| match &value.expr {
            Expr::Load(access) | Expr::Gather(access, _) => Some(access),
            _ => None,
        })
    }

    pub fn reductions(&self) -> impl Iterator<Item = Reduction> + Clone {
        self.values.iter().filter_map(|value| match value.expr {
            Expr::Reduce(reduction, _) => Some(reduction),
            _ => None,
        })
    }

    /// The bytes of the largest accumulator among the loop's reductions.
    pub fn total_bytes(&self) -> usize {
        let totals = self.values.iter().filter(|value| matches!(value.expr, Expr::Reduce(..)));
        totals
            .map(|total| total.dtype.size() * if total.expr.is_spread() { 3 } else { 1 })
            .max()
            .unwrap_or(0)
    }

    pub fn accesses(&self) -> impl Iterator<Item = &Access> + Clone {
        self.loads().chain(self.stores.iter().map(|store| &store.access))
    }

    pub fn accesses_mut(&mut self) -> impl Iterator<Item = &mut Access> {
        let loads = self.values.iter_mut().filter_map(|value| match &mut value.expr {
            Expr::Load(access) | Expr::Gather(access, _) => Some(access),
            _ => None,
        });
        loads.chain(self.stores.iter_mut().map(|store| &mut store.access))
    }

    pub fn has_scatter(&self) -> bool {
        self.stores.iter().any(|store| store.scatter.is_some())
    }

    /// The axes along which an access may move.
    pub fn axes_moved(&self, access: &Access) -> Mask {
        if access.lookup.is_some() { self.all_axes() } else { access.at.axes() }
    }

    /// The memory traffic of an access. An element that is looked up again is assumed to come from the cache.
    pub fn bytes(&self, access: &Access) -> usize {
        let reachable = self.extent(access.at.axes()) * access.lookup.map_or(1, |own| own.count);
        reachable.min(self.extent(self.all_axes())) * access.dtype.size()
    }

    pub fn traffic(&self) -> usize {
        self.accesses().map(|access| self.bytes(access)).sum()
    }

    pub fn region(&self, access: &Access) -> Region {
        self.region_of_parts(access, 0)
    }

    pub fn stored_region(&self, store: &Store) -> Region {
        self.region_of_parts(&store.access, store.pitch)
    }

    fn region_of_parts(&self, Access { dtype, at, lookup, .. }: &Access, pitch: usize) -> Region {
        let Lookup { count, stride } = lookup.unwrap_or(Lookup { count: 1, stride: 0 });
        let sizes = [&self.sizes[..], &[self.parts.unwrap_or(1), count]].concat();
        let strides = [&at.strides[..], &[pitch, stride]].concat();
        Region::new(at.offset, &sizes, &strides, dtype.size()).expect("no loop is empty")
    }

    /// Whether they share a byte.
    pub fn overlap(&self, a: &Access, b: &Access) -> bool {
        a.buffer == b.buffer && self.region(a).overlaps(&self.region(b))
    }

    pub fn touches(&self) -> Vec<Touch> {
        // What a scatter leaves in its region depends on what was there.
        let scattered =
            self.stores.iter().map(|store| &store.access).filter(|own| own.lookup.is_some());
        let loads =
            self.loads().chain(scattered).map(|load| (load.buffer, self.region(load), false));
        let stores =
            self.stores.iter().map(|store| (store.access.buffer, self.stored_region(store), true));
        loads
            .chain(stores)
            .map(|(buffer, region, writes)| Touch { buffer, region, writes })
            .collect()
    }

    /// For each value, the axes along which it may change.
    pub fn axes_of_values(&self) -> Vec<Mask> {
        let mut all: Vec<Mask> = Vec::new();
        for Value { expr, .. } in &self.values {
            let inherited = expr.inputs().iter().fold(0, |axes, &input| axes | all[input]);
            all.push(match expr {
                Expr::Load(Access { at, .. })
                | Expr::Gather(Access { at, .. }, _)
                | Expr::Index(at)
                | Expr::Product(_, at) => inherited | at.axes(),
                Expr::Reduce(Reduction { fold: Fold::Scan, axes, .. }, _) => inherited | axes,
                Expr::Reduce(reduction, _) => inherited & !reduction.axes,
                _ => inherited,
            });
        }
        all
    }

    /// Which values `roots` need, themselves included. The inputs of a value that `is_known` are not followed.
    pub fn needed(
        &self,
        roots: impl IntoIterator<Item = ValueId>,
        is_known: impl Fn(ValueId) -> bool,
    ) -> Vec<bool> {
        let mut needed = vec![false; self.values.len()];
        roots.into_iter().for_each(|root| needed[root] = true);
        for id in (0..needed.len()).rev() {
            if needed[id] && !is_known(id) {
                self.values[id].expr.inputs().iter().for_each(|&input| needed[input] = true);
            }
        }
        needed
    }
}
