//! Cutting a loop with a reduction in two: so that more blocks of threads can work on it, so that it can be done a piece at a
//! time, or so that its elements can use the result.

use super::axes::Axis;
use super::{
    Access, Affine, Expr, Function, Loop, Mask, Reduction, Store, Value, Values, Way, axes_of,
};
use crate::fusion::buffers::Buffer;

impl Loop {
    /// The axes of its reductions that go this way, if it has any.
    pub fn axes_reduced(&self, way: Way) -> Option<Mask> {
        self.reductions().find(|reduction| reduction.way == way).map(|reduction| reduction.axes)
    }

    /// A loop that reduces pieces of each row, of at most `longest` elements, and one that finishes.
    /// All its stores must be of whole rows' results. There is none if the rows do not divide.
    pub fn in_pieces(&self, longest: usize, buffers: &mut Vec<Buffer>) -> Option<[Self; 2]> {
        let (row, mut axes) = (self.axes_reduced(Way::Across)?, self.axes());
        let (mut piece, mut length) = (0, 1);
        for axis in axes_of(row).rev() {
            let size = self.sizes[axis];
            let divisors =
                (1..=size.min(longest / length)).filter(|&part| size.is_multiple_of(part));
            // Wide loads need a multiple of eight.
            let part =
                divisors.max_by_key(|&part| (part == size, (length * part) % 8 == 0, part))?;
            (piece, length, axes[axis].size) = (piece | 1 << axis, length * part, part);
            if part < size {
                axes.push(Axis { size: size / part, source: Some((axis, part)) });
                break;
            }
        }
        let body = self.on_axes(&axes, &[]);
        let rest = body.axes_reduced(Way::Across)? & !piece;
        let nests = body.values.iter().any(|value| match value.expr {
            Expr::Reduce(_, input) => body.has_reduction_behind(input),
            _ => false,
        });
        let kept = axes_of(body.all_axes() & !piece & !rest).chain(axes_of(rest));
        let totals = Affine::dense(&body.sizes, kept);
        let stages =
            (length > 1 && !nests).then(|| body.cut(Way::Across, piece, rest, &totals, buffers));
        stages.map(|[first, second]| [first.tidied(), second])
    }

    /// A loop in which `parts` blocks share its reductions down the rows, and one that finishes.
    pub fn in_parts(&self, parts: usize, buffers: &mut Vec<Buffer>) -> Option<[Self; 2]> {
        let (rows, part_axis) = (self.axes_reduced(Way::Down)?, self.sizes.len());
        let body =
            self.on_axes(&[self.axes(), vec![Axis { size: parts, source: None }]].concat(), &[]);
        let order = [part_axis].into_iter().chain(axes_of(self.all_axes() & !rows));
        let totals = Affine::dense(&body.sizes, order);
        let [mut first, second] = body.cut(Way::Down, rows, 1 << part_axis, &totals, buffers);
        for store in &mut first.stores {
            store.pitch = std::mem::take(&mut store.access.at.strides[part_axis]);
        }
        (first.parts, first.sizes[part_axis]) = (Some(parts), 1);
        Some([first.tidied(), second])
    }

    /// A loop for each of `count` equal ranges of an axis, and one that finishes its reductions down the rows.
    pub fn in_blocks(
        &self,
        axis: usize,
        count: usize,
        buffers: &mut Vec<Buffer>,
    ) -> Option<(Vec<Self>, Option<Self>)> {
        let is_reduced = |way| self.axes_reduced(way).is_some_and(|axes| axes >> axis & 1 == 1);
        (self.sizes[axis].is_multiple_of(count) && !is_reduced(Way::Across)).then_some(())?;
        let (mut axes, size, block_axis) =
            (self.axes(), self.sizes[axis] / count, self.sizes.len());
        axes[axis].size = size;
        axes.push(Axis { size: count, source: Some((axis, size)) });
        let (mut body, mut finish) = (self.on_axes(&axes, &[]), None);
        if let Some(rows) = self.axes_reduced(Way::Down).filter(|_| is_reduced(Way::Down)) {
            let order = [block_axis].into_iter().chain(axes_of(self.all_axes() & !rows));
            let totals = Affine::dense(&body.sizes, order);
            let [first, second] = body.cut(Way::Down, rows, 1 << block_axis, &totals, buffers);
            (body, finish) = (first, Some(second));
        }
        let each = (0..count).map(|block| {
            let start = [vec![0; block_axis], vec![block]].concat();
            body.on_axes(&body.axes()[..block_axis], &start).tidied()
        });
        Some((each.collect(), finish))
    }

    /// If elements use a value that is known only after a reduction down all rows: a loop that stores the first such
    /// value, and this loop with a load in its place.
    pub fn with_total_first(&self, buffers: &mut Vec<Buffer>) -> Option<[Self; 2]> {
        let (rows, axes) = (self.axes_reduced(Way::Down)?, self.axes_of_values());
        let elements = self.values.iter().zip(&axes).filter(|(_, axes)| *axes & rows != 0);
        let is_total = |&&id: &&usize| axes[id] & rows == 0 && self.has_reduction_behind(id);
        let total = *elements.flat_map(|(value, _)| value.expr.inputs()).find(is_total)?;
        (self.axes_reduced(Way::Across).is_none() && !self.values[total].expr.is_spread())
            .then_some(())?;

        let (columns, dtype) = (self.all_axes() & !rows, self.values[total].dtype);
        let buffer = Buffer::add_temporary(buffers, self.extent(columns) * dtype.size());
        let at = Affine::dense(&self.sizes, axes_of(columns));
        let access = Access { buffer, dtype, at, lookup: None };
        let first = Self { stores: vec![Store::new(access.clone(), total)], ..self.clone() };
        let mut rest = self.clone();
        rest.values[total].expr = Expr::Load(access);
        Some([first.tidied(), rest.tidied()])
    }

    fn has_reduction_behind(&self, value: usize) -> bool {
        let needed = self.needed([value], |_| false);
        self.values
            .iter()
            .zip(needed)
            .any(|(value, needed)| needed && matches!(value.expr, Expr::Reduce(..)))
    }

    /// The first loop reduces along `inner` into new buffers, which are laid out as `totals`. The
    /// second reduces those along `outer`, and has the stores that do not move along `inner`.
    fn cut(
        &self,
        way: Way,
        inner: Mask,
        outer: Mask,
        totals: &Affine,
        buffers: &mut Vec<Buffer>,
    ) -> [Self; 2] {
        let (late, early): (Vec<_>, Vec<_>) = self
            .stores
            .iter()
            .cloned()
            .partition(|store| self.axes_moved(&store.access) & inner == 0);
        let (mut first, mut values) = (Self { stores: early, ..self.clone() }, Values::default());
        let ids = values.import(self, |values, id, expr| {
            let &Expr::Reduce(reduction, input) = expr else { return None };
            let dtype = Some(self.values[id].dtype).filter(|_| reduction.way == way)?;
            first.values[id].expr = Expr::Reduce(Reduction { axes: inner, ..reduction }, input);
            let mut pass_on = |part: Option<Function>| {
                let buffer =
                    Buffer::add_temporary(buffers, self.extent(totals.axes()) * dtype.size());
                let access = Access { buffer, dtype, at: totals.clone(), lookup: None };
                let value = part.map_or(id, |part| {
                    first.values.push(Value { expr: Expr::Apply(part, vec![id]), dtype });
                    first.values.len() - 1
                });
                first.stores.push(Store::new(access.clone(), value));
                values.add(Expr::Load(access), dtype)
            };
            let total = match reduction.fold.parts() {
                Some(parts) => {
                    let parts = parts.map(Some).map(pass_on);
                    values.add(Expr::Apply(Function::Spread, parts.into()), dtype)
                }
                None => pass_on(None),
            };
            Some(values.add(Expr::Reduce(Reduction { axes: outer, ..reduction }, total), dtype))
        });
        let stores = late.iter().map(|store| store.renumbered(&ids)).collect();
        [first, values.into_loop(self.sizes.clone(), stores)]
    }
}
