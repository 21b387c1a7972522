//! Keeps loops in their simplest form, so that equal work looks equal.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::axes::Axis;
use super::{Affine, Expr, Loop, Mask, Scatter, Store, Value, ValueId, held_as};
use crate::dtype::DType;

/// The values of a loop that is being made. None is there twice.
#[derive(Default)]
pub struct Values {
    list: Vec<Value>,
    ids: HashMap<Value, ValueId>,
}

impl Values {
    pub fn add(&mut self, expr: Expr, dtype: DType) -> ValueId {
        match expr {
            Expr::Convert(to, input) if self.fits(input, to) => return input,
            Expr::Reduce(reduction, input) if reduction.axes == 0 => return input,
            _ => {}
        }
        *self.ids.entry(Value { expr, dtype }).or_insert_with_key(|value| {
            self.list.push(value.clone());
            self.list.len() - 1
        })
    }

    pub fn convert(&mut self, value: ValueId, to: DType) -> ValueId {
        self.add(Expr::Convert(to, value), held_as(to))
    }

    pub fn dtype(&self, value: ValueId) -> DType {
        self.list[value].dtype
    }

    /// Whether a tensor of `dtype` would hold the value as it is.
    fn fits(&self, value: ValueId, dtype: DType) -> bool {
        match &self.list[value] {
            value if value.dtype == dtype => true,
            Value { expr: Expr::Load(access) | Expr::Gather(access, _), .. } => {
                access.dtype == dtype
            }
            Value { expr: Expr::Convert(to, _), .. } => *to == dtype,
            _ => false,
        }
    }

    /// Adds all of a loop's values, except those for which `replace` returns a substitute. Returns each value's new id.
    pub fn import(
        &mut self,
        body: &Loop,
        mut replace: impl FnMut(&mut Self, ValueId, &Expr) -> Option<ValueId>,
    ) -> Vec<ValueId> {
        let mut ids = Vec::with_capacity(body.values.len());
        for (id, Value { expr, dtype }) in body.values.iter().enumerate() {
            let replaced = replace(self, id, expr);
            ids.push(replaced.unwrap_or_else(|| self.add(expr.renumbered(&ids), *dtype)));
        }
        ids
    }

    /// A loop with no value that its stores do not need, and as few axes as it can have.
    pub fn into_loop(self, sizes: Vec<usize>, stores: Vec<Store>) -> Loop {
        Loop { sizes, values: self.list, stores, parts: None }.tidied()
    }
}

impl Store {
    pub fn renumbered(&self, ids: &[ValueId]) -> Self {
        let scatter = self.scatter.map(|own| Scatter { index: ids[own.index], ..own });
        Self { value: ids[self.value], scatter, ..self.clone() }
    }
}

impl Loop {
    pub fn tidied(&self) -> Self {
        let pruned = self.pruned();
        pruned.on_axes(&pruned.fewest_axes(), &[]).pruned()
    }

    fn pruned(&self) -> Self {
        let needed = self.needed(self.stores.iter().flat_map(Store::inputs), |_| false);
        let mut values = Values::default();
        let ids = values.import(self, |_, id, _| (!needed[id]).then_some(ValueId::MAX));
        let stores = self.stores.iter().map(|store| store.renumbered(&ids)).collect();
        Self { sizes: self.sizes.clone(), values: values.list, stores, parts: self.parts }
    }

    /// The loop's axes in the memory order of its largest access. Two axes are merged if every access and index is
    /// contiguous across them and every reduction treats them alike.
    fn fewest_axes(&self) -> Vec<Axis> {
        let indices = self.values.iter().filter_map(|value| match &value.expr {
            Expr::Index(index) | Expr::Product(_, index) => Some(index),
            _ => None,
        });
        let affines: Vec<&Affine> =
            self.accesses().map(|access| &access.at).chain(indices).collect();
        let masks: Vec<Mask> = self.reductions().map(|reduction| reduction.axes).collect();
        let used = affines.iter().map(|affine| affine.axes()).chain(masks.iter().copied());
        let used =
            used.fold(if self.has_scatter() { self.all_axes() } else { 0 }, |all, mask| all | mask);
        let mut order: Vec<_> = super::axes_of(used).filter(|&axis| self.sizes[axis] > 1).collect();
        let largest = self.accesses().min_by_key(|access| {
            Reverse((
                self.extent(self.axes_moved(access)),
                access.lookup.is_none(),
                access.dtype.size(),
            ))
        });
        order.sort_by_key(|&axis| {
            Reverse(largest.map(|access| access.at.strides[axis].wrapping_sub(1)))
        });

        let mut axes: Vec<Axis> = Vec::new();
        for outer in order.into_iter().rev() {
            let continues = |inner: &&mut Axis| {
                inner.source.is_some_and(|(axis, _)| {
                    affines.iter().all(|at| at.strides[outer] == at.strides[axis] * inner.size)
                        && masks.iter().all(|mask| mask >> outer & 1 == mask >> axis & 1)
                })
            };
            match axes.iter_mut().find(continues) {
                Some(inner) => inner.size *= self.sizes[outer],
                None => axes.push(Axis { size: self.sizes[outer], source: Some((outer, 1)) }),
            }
        }
        axes.reverse();
        axes
    }
}
