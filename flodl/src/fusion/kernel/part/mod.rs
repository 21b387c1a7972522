//! Writes one loop as a `__device__` function.
//!
//! ```text
//! what is the same everywhere
//! what this thread needs for its columns
//! for each of its rows:
//!     load its share of the row
//!     sweep that once for each depth of reduction across; the last sweep stores
//! add up the block's totals down the rows, and store what follows from them
//! ```
//!
//! Each sweep computes anew, from the loads, whatever it needs. The compiler drops the repeats. `rows`, `sweep`
//! and `values` write those levels.

macro_rules! emit {
    ($writer:expr, $($text:tt)*) => {{
        let text = format!($($text)*);
        $writer.line(&text);
    }};
}

mod constants;
mod rows;
mod sweep;
mod values;

use super::scope::{Each, Scope};
use super::template::{SIZE_PARAMETERS, derived_size, size};
use super::{Plan, Pointer};
use crate::fusion::loops::{Access, Expr, Loop, Mask, Reduction, ValueId, Way, axes_of};
use crate::fusion::program::{Buffer, Program};
use constants::folded_constants;

pub(super) struct Part {
    /// Its template, from the parameters on: its pointers, its block or tile, and the sizes.
    pub function: String,
    pub pointers: Vec<Pointer>,
    pub plan: Plan,
    /// The product of the loop's sizes.
    pub points: usize,
    pub weights: Vec<Weight>,
}

/// A matrix from outside the program, of which each block reads the next few rows.
#[derive(PartialEq)]
pub(super) struct Weight {
    /// Its place among the pointers.
    pub pointer: usize,
    pub bytes: usize,
    pub block_bytes: usize,
}

impl Part {
    pub fn with_plan(body: &Loop, plan: Plan, program: &Program) -> Self {
        let (pointers, held) = (pointers(body), vec![false; body.values.len()]);
        let mut writer = Writer {
            body,
            program,
            plan: &plan,
            pointers: &pointers,
            held,
            axes: body.axes_of_values(),
            folded: folded_constants(body),
            has_long_indices: needs_long_indices(body),
            text: String::new(),
            indent: 0,
        };
        writer.function();
        let (function, weights) = (writer.text, weights(body, &plan, &pointers, program));
        Self { function, pointers, plan, points: body.sizes.iter().product(), weights }
    }

    pub fn is_like(&self, other: &Self) -> bool {
        self.function == other.function
            && self.weights == other.weights
            && self.plan.blocks() == other.plan.blocks()
    }
}

fn pointers(body: &Loop) -> Vec<Pointer> {
    let start = |access: &Access| (access.buffer, access.dtype, access.at.offset);
    let mut pointers = Vec::new();
    for access in body.accesses() {
        let writes = body.stores.iter().any(|store| start(&store.access) == start(access));
        let pointer = Pointer {
            buffer: access.buffer,
            dtype: access.dtype,
            offset: access.at.offset,
            writes,
        };
        if !pointers.contains(&pointer) {
            pointers.push(pointer);
        }
    }
    pointers
}

/// The weight matrices of a vector-matrix product, for prefetching. Each must be aligned, and so must its rows.
fn weights(body: &Loop, plan: &Plan, pointers: &[Pointer], program: &Program) -> Vec<Weight> {
    let (&[_, columns], Some(0b10)) = (&body.sizes[..], body.axes_reduced(Way::Across)) else {
        return Vec::new();
    };
    let each = body.loads().filter_map(|load @ Access { buffer, dtype, at, lookup }| {
        let start = Pointer { buffer: *buffer, dtype: *dtype, offset: at.offset, writes: false };
        let (own, row_bytes) = (&program.buffers[*buffer], columns * dtype.size());
        let is_aligned =
            [start.byte_offset(), row_bytes].map(|bytes| bytes % Buffer::ALIGNMENT) == [0; 2];
        let is_weight = own.is_given() && !own.is_staged && own.is_aligned && is_aligned;
        (is_weight && lookup.is_none() && at.strides[..2] == [columns, 1]).then_some(Weight {
            pointer: pointers.iter().position(|own| *own == start)?,
            bytes: body.bytes(load),
            block_bytes: plan.depth * row_bytes,
        })
    });
    each.collect()
}

fn needs_long_indices(body: &Loop) -> bool {
    let (sizes, parts) = (&body.sizes, body.parts.unwrap_or(1));
    let indices = body.values.iter().filter_map(|value| match &value.expr {
        Expr::Index(index) => Some(index.offset + index.reach(sizes)),
        _ => None,
    });
    let stores = body.stores.iter().map(|store| store.access.reach(sizes) + parts * store.pitch);
    let mut all = body.loads().map(|load| load.reach(sizes)).chain(stores).chain(indices);
    sizes.iter().product::<usize>() >= 1 << 31 || all.any(|reach| reach >= 1 << 31)
}

/// In the source, `v3` is the value 3, `l3` what was loaded for it, and `t3` its total so far. `i0` is
/// the index along the axis 0, `x3` the value 3 as the index of a whole run, `k` the chunk, and `e` the element within that.
struct Writer<'a> {
    body: &'a Loop,
    program: &'a Program,
    plan: &'a Plan,
    pointers: &'a [Pointer],
    /// The loads that are in registers for all chunks.
    held: Vec<bool>,
    /// For each value, the axes along which it may change.
    axes: Vec<Mask>,
    /// The constants that must stay literal.
    folded: Vec<bool>,
    has_long_indices: bool,
    text: String,
    indent: usize,
}

impl Writer<'_> {
    fn line(&mut self, text: &str) {
        self.indent -= usize::from(text.starts_with('}'));
        self.text.extend(std::iter::repeat_n("  ", self.indent).chain([text, "\n"]));
        self.indent += usize::from(text.ends_with('{'));
    }

    fn values(&self, wanted: impl Fn(&Expr, Scope) -> bool) -> Vec<ValueId> {
        let ids = 0..self.body.values.len();
        ids.filter(|&id| wanted(&self.body.values[id].expr, self.plan.table.scopes[id])).collect()
    }

    fn reductions(&self, way: Way) -> Vec<ValueId> {
        self.values(|expr, _| matches!(expr, Expr::Reduce(reduction, _) if reduction.way == way))
    }

    fn reduction(&self, id: ValueId) -> (Reduction, ValueId) {
        match self.body.values[id].expr {
            Expr::Reduce(reduction, input) => (reduction, input),
            _ => unreachable!("only reductions have totals"),
        }
    }

    fn stores(&self, each: Each) -> Vec<usize> {
        (0..self.body.stores.len()).filter(|&at| self.plan.table.stores[at] == each).collect()
    }

    fn function(&mut self) {
        let &Plan { lanes, depth, width, .. } = self.plan;
        // A row that is reduced always has one block.
        let cause =
            if self.reductions(Way::Across).is_empty() { self.plan.runs(self.body) } else { 1 };
        let (chunks, column_blocks) = (self.chunks(), derived_size(self.plan.column_blocks, cause));
        let pointers = self.pointers.iter().enumerate();
        let parameters: String = pointers
            .map(|(at, pointer)| format!("{} __restrict__ p{at}, ", pointer.declaration()))
            .collect();
        let block = if self.plan.is_tiled { "const LoopTile& tile" } else { "unsigned block" };
        emit!(self, "({parameters}{block}{SIZE_PARAMETERS}) {{");
        emit!(self, "using Index = {};", if self.has_long_indices { "u64" } else { "unsigned" });
        emit!(self, "const Index lane = threadIdx.x % {lanes}, level = threadIdx.x / {lanes};");
        if self.plan.is_tiled {
            emit!(
                self,
                "const Index part = tile.part, first = tile.column_block * {lanes} + lane;"
            );
        } else if self.plan.table.rows == 0 {
            // This spares each thread a division if the number of blocks is a parameter.
            emit!(self, "const Index part = 0, first = Index(block) * {lanes} + lane;");
        } else if self.plan.goes_by_columns {
            let row_blocks =
                derived_size(self.plan.row_blocks, self.body.extent(self.plan.table.rows));
            emit!(self, "const Index part = block % {row_blocks};");
            emit!(self, "const Index first = Index(block / {row_blocks}) * {lanes} + lane;");
        } else {
            emit!(self, "const Index part = block / {column_blocks};");
            emit!(self, "const Index first = Index(block % {column_blocks}) * {lanes} + lane;");
        }
        self.scalars(|scope| !scope.by_row);

        let totals = self.reductions(Way::Down);
        for &id in &totals {
            let (fold, dtype) = (self.reduction(id).0.fold, self.body.values[id].dtype);
            emit!(self, "Totals<{fold:?}, {dtype}, {chunks}, {width}> t{id};");
        }
        let kept_for_rows = self.needed_by_rows();
        if self.reductions(Way::Across).is_empty() || !totals.is_empty() {
            self.hold(|id, scope| !scope.by_row && kept_for_rows[id], None);
        }
        if self.plan.is_tiled {
            self.look_ahead();
            self.line("tile.acquire();");
            self.rows();
            self.line("tile.release();");
        } else {
            self.rows();
        }
        for &id in &totals {
            emit!(self, "t{id}.add_up<{lanes}, {depth}>();");
        }
        self.sweep(&[], &self.stores(Each::Column), Some("level != 0"));
        self.line("}");
    }

    fn needed_by_rows(&self) -> Vec<bool> {
        let stored = [Each::Cell, Each::Row].into_iter().flat_map(|each| self.stores(each));
        let roots =
            stored.flat_map(|at| self.body.stores[at].inputs()).chain(self.reductions(Way::Down));
        self.body.needed(roots, |_| false)
    }

    /// Defines the index along each of `axes`, from a number that counts through them all. The last changes
    /// fastest, unless the plan's crossing axis is among them.
    fn indices(&mut self, count: &str, axes: Mask) {
        let (mut inner, whole) = (1, self.body.extent(axes));
        let mut order: Vec<_> = axes_of(axes).rev().collect();
        order.sort_by_key(|&axis| Some(axis) != self.plan.crossing);
        for axis in order {
            let length = self.body.sizes[axis];
            let wrap = if inner * length == whole {
                String::new()
            } else {
                format!(" % {}", size(length))
            };
            emit!(self, "const Index i{axis} = {count} / {}{wrap};", size(inner));
            inner *= length;
        }
    }

    /// Defines those of the values that are the same for all columns.
    fn scalars(&mut self, wanted: impl Fn(Scope) -> bool) {
        for id in self.values(|_, scope| !scope.by_column && wanted(scope)) {
            if self.plan.table.is_shared[id] {
                self.define(id);
            }
        }
    }
}
