//! A thread's loop over its rows.

use super::Writer;
use super::values::starts_at_multiples;
use crate::fusion::kernel::Plan;
use crate::fusion::kernel::product::TILE_HEIGHT;
use crate::fusion::kernel::scope::Each;
use crate::fusion::kernel::template::{choice, derived_size, size};
use crate::fusion::loops::{Access, Expr, Fold, Store, ValueId, Way};

/// How many of a thread's rows one turn of its loop may take.
const MOST_UNROLLED: u64 = 4;
/// The bytes of loads that each thread of an epilogue may have in flight.
const BYTES_AHEAD: usize = 64;

impl Writer<'_> {
    /// Opens the loop over the thread's rows. It gives the condition under which a thread has no row, if it
    /// must go through the loop all the same.
    fn open_rows(&mut self) -> Option<String> {
        let &Plan { width, depth, row_blocks, stack, is_tiled, .. } = self.plan;
        let (count, step) = (self.body.extent(self.plan.table.rows), row_blocks * depth * stack);
        let overhangs = !count.is_multiple_of(if is_tiled { TILE_HEIGHT } else { depth });
        let checks = choice(overhangs, true, count);
        let unrolled =
            choice((count.div_ceil(step) as u64).min(MOST_UNROLLED), MOST_UNROLLED, count);
        let (count, step) = (size(count), derived_size(step, count));
        let all_stay = is_tiled || !self.reductions(Way::Across).is_empty();
        if is_tiled {
            emit!(self, "#pragma unroll {MOST_UNROLLED}");
            emit!(self, "for (Index top = 0; top < {TILE_HEIGHT}; top += {depth}) {{");
            self.row_of_tile();
        } else if all_stay {
            // Threads beyond the last row must still meet the others at each reduction.
            emit!(self, "for (Index top = part * {depth}; top < {count}; top += {step}) {{");
            emit!(self, "const bool is_inside = top + level < {count};");
            emit!(self, "const Index row = is_inside ? top + level : top;");
        } else if stack > 1 {
            emit!(
                self,
                "for (Index top = (part * {depth} + level) * {stack}; top < {count}; top += {step}) {{"
            );
            for at in self.stacked_stores() {
                emit!(self, "Run<{}, {stack}> c{at}[{width}];", self.body.stores[at].access.dtype);
            }
            self.line("#pragma unroll");
            emit!(self, "for (int r = 0; r < {stack}; ++r) {{");
            self.line("const Index row = top + r;");
        } else {
            emit!(self, "#pragma unroll {unrolled}");
            emit!(
                self,
                "for (Index row = part * {depth} + level; row < {count}; row += {step}) {{"
            );
        }
        self.indices("row", self.plan.table.rows);
        all_stay.then(|| format!("{checks} && !is_inside"))
    }

    pub(super) fn rows(&mut self) {
        let &Plan { lanes, width, holds_row, .. } = self.plan;
        let (across, is_single) =
            (self.reductions(Way::Across), self.body.extent(self.plan.table.rows) == 1);
        let outside = self.open_rows();
        let skip = outside.as_deref();
        self.scalars(|scope| scope.by_row && scope.sweeps == 0);
        let held_before = self.held.clone();
        for (id, access) in self.loaded_ahead() {
            let next = format!("fetch{id}(top + ahead{id}.kRows * {})", self.plan.depth);
            emit!(
                self,
                "const Run<{}, {width}> l{id}[1] = {{ahead{id}.swap({next})}};",
                access.dtype
            );
            self.held[id] = true;
        }
        if holds_row && !across.is_empty() {
            let swept = self.body.needed(across.iter().copied(), |_| false);
            self.hold(|id, scope| scope.by_row || (is_single && swept[id]), skip);
        }
        // The last sweep does the stores and the reductions down, after all the totals that they need.
        let scopes = &self.plan.table.scopes;
        let stored =
            self.stores(Each::Cell).into_iter().flat_map(|at| self.body.stores[at].inputs());
        let added = self.reductions(Way::Down).into_iter().map(|id| self.reduction(id).1);
        let awaited = stored.chain(added).map(|id| scopes[id].sweeps + 1);
        let last = scopes.iter().map(|scope| scope.sweeps).chain(awaited).max().unwrap_or(0);
        for sweeps in 1..=last {
            let mut due = across.clone();
            due.retain(|&id| scopes[id].sweeps == sweeps);
            for &id in &due {
                let (fold, dtype) = (self.reduction(id).0.fold, self.body.values[id].dtype);
                match fold {
                    Fold::Scan => {
                        emit!(self, "Scan<{dtype}, {lanes}, {}, {width}> t{id};", self.chunks())
                    }
                    _ => emit!(self, "Total<{fold:?}, {dtype}, {lanes}> t{id};"),
                }
            }
            let scans = Vec::from_iter(due.iter().copied().filter(|&id| scopes[id].by_column));
            let mut stores = Vec::new();
            if sweeps == last {
                due.extend(self.reductions(Way::Down));
                stores = self.stores(Each::Cell);
            }
            self.sweep(&due, &stores, skip);
            scans.into_iter().for_each(|id| emit!(self, "t{id}.add_up();"));
            self.scalars(|scope| scope.sweeps == sweeps);
        }
        self.finish_row();
        self.line("}");
        if self.plan.stack > 1 {
            self.finish_stack();
        }
        self.held = held_before;
    }

    /// The stores whose elements wait in `c3[e]` until a thread has those of all its [`Plan::stack`] rows.
    pub(super) fn stacked_stores(&self) -> Vec<usize> {
        let axis = self.plan.crossing.filter(|_| self.plan.stack > 1);
        let is_stacked = |at: &usize| {
            axis.is_some_and(|axis| self.body.stores[*at].access.at.strides[axis] == 1)
        };
        (0..self.body.stores.len()).filter(is_stacked).collect()
    }

    fn finish_stack(&mut self) {
        let (&Plan { width, stack, crossing, .. }, body) = (self.plan, self.body);
        self.indices("top", self.plan.table.rows);
        self.open_chunks(None);
        self.line("#pragma unroll");
        emit!(self, "for (int e = 0; e < {width}; ++e) {{");
        for at in self.stacked_stores() {
            let access = &body.stores[at].access;
            let is_whole = self.program.buffers[access.buffer].is_aligned
                && starts_at_multiples(&access.at, crossing, stack);
            emit!(
                self,
                "store_run<{stack}, {is_whole}>({}, 1, c{at}[e]);",
                self.element_address(access, None)
            );
        }
        (0..3).for_each(|_| self.line("}"));
    }

    /// The row's first thread does the stores that have one element for each row.
    fn finish_row(&mut self) {
        let stores = self.stores(Each::Row);
        if stores.is_empty() {
            return;
        }
        self.line("if (is_inside && lane == 0) {");
        (0..self.body.values.len())
            .filter(|&id| !self.plan.table.is_shared[id])
            .for_each(|id| self.define(id));
        for at in stores {
            let Store { access, value, .. } = &self.body.stores[at];
            emit!(self, "store({}, narrow<{}>(v{value}));", self.address(access), access.dtype);
        }
        self.line("}");
    }

    fn row_of_tile(&mut self) {
        let count = self.body.extent(self.plan.table.rows);
        let (is_even, count) =
            (choice(count.is_multiple_of(TILE_HEIGHT), false, count), size(count));
        emit!(
            self,
            "const bool is_inside = {is_even} || part * {TILE_HEIGHT} + top + level < {count};"
        );
        emit!(self, "const Index row = part * {TILE_HEIGHT} + (is_inside ? top + level : 0);");
    }

    /// The loads that an epilogue issues some rows early, since it has too few threads to hide their latency.
    fn loaded_ahead(&self) -> Vec<(ValueId, Access)> {
        let values = self.body.values.iter().zip(&self.plan.table.scopes).enumerate();
        let loads = values.filter_map(|(id, (value, scope))| match &value.expr {
            Expr::Load(access) if scope.by_row && scope.by_column => Some((id, access.clone())),
            _ => None,
        });
        loads.filter(|_| self.plan.is_tiled).collect()
    }

    /// Defines a function for each of those loads, and starts it for the first rows.
    pub(super) fn look_ahead(&mut self) {
        let (&Plan { width, depth, .. }, loads) = (self.plan, self.loaded_ahead());
        let bytes: usize = loads.iter().map(|(_, access)| width * access.dtype.size()).sum();
        for (id, access) in loads {
            let (dtype, rows) =
                (access.dtype, 1 << (BYTES_AHEAD / bytes).clamp(1, MOST_UNROLLED as usize).ilog2());
            emit!(self, "const auto fetch{id} = [&](Index top) {{");
            self.row_of_tile();
            self.indices("row", self.plan.table.rows);
            emit!(self, "Run<{dtype}, {width}> loaded = {{}};");
            self.open_chunks(Some(&format!("top >= {TILE_HEIGHT} || !is_inside")));
            emit!(self, "loaded = load_run{});", self.run_arguments(&access, None, 0));
            self.line("}");
            self.line("return loaded;");
            self.line("};");
            emit!(self, "Ahead<Run<{dtype}, {width}>, {rows}> ahead{id};");
            self.line("#pragma unroll");
            emit!(
                self,
                "for (int at = 0; at < {rows}; ++at) ahead{id}.rows[at] = fetch{id}(at * {depth});"
            );
        }
    }
}
