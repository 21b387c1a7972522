//! Making one loop of two, or of a part of one.

use super::axes::{Alignment, Axis};
use super::{Access, Expr, Loop, Mask, Store, Values, mask_of};

impl Loop {
    /// One loop that does `self` and then `next`, lined up so that `ours` and `theirs` reach the same elements.
    ///
    /// `None` if `next` needs an element that `self` stores at another point.
    pub fn merged(&self, ours: &Access, next: &Self, theirs: &Access) -> Option<Self> {
        let Alignment { first, second, .. } = Alignment::join((self, ours), (next, theirs))?;
        let can_take = |body: &Self, axes: &[Axis]| {
            let repeats = axes.iter().any(|axis| axis.source.is_none());
            body.parts.is_none()
                && !(repeats && (body.has_scatter() || body.reductions().next().is_some()))
        };
        if !can_take(self, &first) || !can_take(next, &second) {
            return None;
        }
        let (first, second) = (self.on_axes(&first, &[]), next.on_axes(&second, &[]));
        let clashes = |store: &Store| {
            let is_at_same_point =
                |other: &Access| *other == store.access && other.lookup.is_none();
            second
                .accesses()
                .any(|other| !is_at_same_point(other) && first.overlap(other, &store.access))
        };
        if first.stores.iter().any(clashes) {
            return None;
        }

        let mut values = Values::default();
        let ids = values.import(&first, |_, _, _| None);
        let mut stores: Vec<_> = first.stores.iter().map(|store| store.renumbered(&ids)).collect();
        let ids = values.import(&second, |values, _, expr| {
            let Expr::Load(load) = expr else { return None };
            let store = stores.iter().find(|store| store.access == *load)?;
            Some(values.convert(store.value, load.dtype))
        });
        stores.retain(|store| second.stores.iter().all(|later| later.access != store.access));
        stores.extend(second.stores.iter().map(|store| store.renumbered(&ids)));
        Some(values.into_loop(first.sizes, stores))
    }

    /// This loop at only those points where `load` reads what `writer` puts in `stored`. There is none
    /// if that would cut a reduction in two.
    pub fn where_it_meets(&self, load: &Access, writer: &Self, stored: &Access) -> Option<Self> {
        let Alignment { first: mut axes, start, .. } =
            Alignment::locate((self, load), (writer, stored))?;
        axes.retain(|axis| axis.source.is_some());
        let part = self.on_axes(&axes, &start);
        let is_whole = (self.reductions().zip(part.reductions()))
            .all(|(before, after)| self.extent(before.axes) == part.extent(after.axes));
        (is_whole && load.at.axes() == self.all_axes()).then(|| part.tidied())
    }

    /// This loop as a matrix product's epilogue, with its load of the product replaced by `Expr::Product`, and the mask
    /// of its column axes. The product has `sizes` and the access `stored`, and is still stored if `is_kept`.
    pub fn as_epilogue(
        &self,
        sizes: &[usize],
        stored: &Access,
        is_kept: bool,
    ) -> Option<(Self, Mask)> {
        let mut loads = self.loads().filter(|load| load.buffer == stored.buffer);
        let load = loads
            .next()
            .filter(|load| load.at.axes() == self.all_axes() && loads.next().is_none())?;
        let matrix = Self { sizes: sizes.to_vec(), ..Self::default() };
        let Alignment { first, second, .. } = Alignment::join((&matrix, stored), (self, load))?;
        let mut axes = Vec::from_iter(first.iter().map(|axis| axis.source).zip(second));
        axes.sort_by_key(|(source, _)| source.map(|(axis, step)| (axis, std::cmp::Reverse(step))));
        let columns = mask_of((0..axes.len()).filter(|&at| matches!(axes[at].0, Some((1, _)))));

        let axes = Vec::from_iter(axes.into_iter().map(|(_, axis)| axis));
        let (mut body, load) = (self.on_axes(&axes, &[]), load.on_axes(&axes));
        let id = body.values.iter().position(|value| value.expr == Expr::Load(load.clone()))?;
        body.values[id].expr = Expr::Product(load.dtype, load.at.clone());
        body.stores.extend(is_kept.then(|| Store::new(load, id)));
        Some((body, columns))
    }

    /// This loop with `load` replaced by the arithmetic of `source`. `source` must have no reduction and one store,
    /// which wrote the loaded elements.
    pub fn recomputing(&self, load: &Access, source: &Self) -> Option<Self> {
        let [store] = &source.stores[..] else { return None };
        let Alignment { first, second, start } =
            Alignment::locate((source, &store.access), (self, load))?;
        let (source, own) = (source.on_axes(&first, &start), self.on_axes(&second, &[]));
        let load = Expr::Load(load.on_axes(&second));

        let mut values = Values::default();
        let computed = values.import(&source, |_, _, _| None)[store.value];
        let computed = values.convert(computed, store.access.dtype);
        let ids = values.import(&own, |_, _, expr| (*expr == load).then_some(computed));
        let stores = own.stores.iter().map(|store| store.renumbered(&ids)).collect();
        Some(values.into_loop(own.sizes, stores))
    }
}
