//! One pass of a thread over its runs of a row.

use super::Writer;
use crate::fusion::kernel::Plan;
use crate::fusion::kernel::scope::Scope;
use crate::fusion::kernel::template::{choice, hole, size};
use crate::fusion::loops::{Access, Expr, Scatter, Store, ValueId};

impl Writer<'_> {
    /// The number of chunks. It is the length of arrays if the row is held, and cannot then be a parameter.
    pub(super) fn chunks(&self) -> String {
        let &Plan { chunks, chunk_capacity, holds_row, .. } = self.plan;
        let (chunks, runs) = (chunks as u64, self.plan.runs(self.body));
        if holds_row {
            choice(chunks, chunk_capacity as u64, runs)
        } else {
            hole(chunks, "int($)", chunks, runs)
        }
    }

    /// Opens a loop over the thread's chunks, which does nothing where the condition `skip` holds.
    pub(super) fn open_chunks(&mut self, skip: Option<&str>) {
        let &Plan { lanes, chunks, width, column_blocks, holds_row, .. } = self.plan;
        let runs = self.plan.runs(self.body);
        let overhangs = runs != column_blocks * chunks * lanes;
        // This hole depends on `runs`, as `chunks` does, so a kernel with spare chunks always has the bounds check.
        let checks = choice(overhangs, true, runs);
        emit!(self, "#pragma unroll{}", if holds_row { "" } else { " 2" });
        emit!(self, "for (int k = 0; k < {}; ++k) {{", self.chunks());
        emit!(self, "const Index run = first + k * {lanes};");
        if let Some(skip) = skip {
            emit!(self, "if ({skip}) continue;");
        }
        emit!(self, "if ({checks} && run >= {}) continue;", size(runs));
        self.indices(&format!("run * {width}"), self.plan.table.columns);
    }

    /// Loads into registers, for all chunks, each `wanted` value that varies by column and is not held yet.
    pub(super) fn hold(&mut self, wanted: impl Fn(ValueId, Scope) -> bool, skip: Option<&str>) {
        let mut loads = self.values(|expr, scope| matches!(expr, Expr::Load(_)) && scope.by_column);
        loads.retain(|&id| !self.held[id] && wanted(id, self.plan.table.scopes[id]));
        if loads.is_empty() {
            return;
        }
        let (chunks, width) = (self.chunks(), self.plan.width);
        let accesses: Vec<_> =
            loads.iter().filter_map(|&id| Some((id, self.loaded(id)?.0))).collect();
        for (id, access) in &accesses {
            emit!(self, "Run<{}, {width}> l{id}[{chunks}];", access.dtype);
        }
        self.open_chunks(skip);
        for (id, access) in &accesses {
            emit!(self, "l{id}[k] = load_run{});", self.run_arguments(access, None, 0));
            self.held[*id] = true;
        }
        self.line("}");
    }

    /// Goes over the thread's columns once, to add to `totals` and to do `stores`.
    pub(super) fn sweep(&mut self, totals: &[ValueId], stores: &[usize], skip: Option<&str>) {
        if totals.is_empty() && stores.is_empty() {
            return;
        }
        let (body, width, stacked) = (self.body, self.plan.width, self.stacked_stores());
        let stored: Vec<_> = stores.iter().map(|&at| self.stored(at)).collect();
        let scatters = stores.iter().filter_map(|&at| Some(body.stores[at].scatter?.index));
        let roots = totals.iter().map(|&id| self.reduction(id).1);
        let values =
            self.by_column(roots.chain(stored.iter().map(|(id, _)| *id)).chain(scatters.clone()));
        let gathers = values.iter().filter_map(|&id| match body.values[id].expr {
            Expr::Gather(_, index) => Some(index),
            _ => None,
        });
        let indices = Vec::from_iter(gathers.chain(scatters).filter(|&id| self.is_same_in_run(id)));

        self.open_chunks(skip);
        for id in 0..body.values.len() {
            if let Some((access, index)) =
                self.loaded(id).filter(|_| values.contains(&id) && !self.held[id])
            {
                emit!(
                    self,
                    "const auto l{id} = load_run{});",
                    self.run_arguments(&access, index, 0)
                );
            }
            if matches!(body.values[id].expr, Expr::Product(..)) && values.contains(&id) {
                emit!(self, "const auto l{id} = tile.run(top + level, lane);");
            }
            if indices.contains(&id) {
                emit!(self, "const Index x{id} = [&] {{");
                self.line("constexpr int e = 0;");
                self.by_column([id]).into_iter().for_each(|own| self.define(own));
                emit!(self, "return v{id};");
                self.line("}();");
            }
        }
        for &at in stores {
            emit!(self, "Run<{}, {width}> s{at};", body.stores[at].access.dtype);
        }
        self.line("#pragma unroll");
        emit!(self, "for (int e = 0; e < {width}; ++e) {{");
        values.into_iter().for_each(|id| self.define(id));
        for &id in totals {
            let place = if self.plan.table.scopes[id].by_column { "k, e, " } else { "" };
            emit!(self, "t{id}.add({place}v{});", self.reduction(id).1);
        }
        for (&at, (_, element)) in stores.iter().zip(stored) {
            let Store { access, scatter, .. } = &body.stores[at];
            match scatter.filter(|own| !self.is_same_in_run(own.index)) {
                Some(Scatter { index, adds }) => {
                    emit!(
                        self,
                        "scatter<{adds}>({}, {element});",
                        self.element_address(access, Some(index))
                    );
                }
                None if stacked.contains(&at) => emit!(self, "c{at}[e].at[r] = {element};"),
                None => emit!(self, "s{at}.at[e] = {element};"),
            }
        }
        self.line("}");
        for &at in stores.iter().filter(|at| !stacked.contains(at)) {
            let Store { access, pitch, scatter, .. } = &body.stores[at];
            let arguments = self.run_arguments(access, scatter.map(|own| own.index), *pitch);
            match scatter {
                None => emit!(self, "store_run{arguments}, s{at});"),
                Some(Scatter { index, adds }) if self.is_same_in_run(*index) => {
                    emit!(self, "scatter_run<{adds}, {}, s{at});", &arguments[1..]);
                }
                Some(_) => {}
            }
        }
        self.line("}");
    }

    /// Those of the values that `roots` need which a sweep must define for each element.
    fn by_column(&self, roots: impl IntoIterator<Item = ValueId>) -> Vec<ValueId> {
        let scopes = &self.plan.table.scopes;
        let is_total = |id: ValueId| matches!(self.body.values[id].expr, Expr::Reduce(..));
        let needed = self.body.needed(roots, |id| !scopes[id].by_column || is_total(id));
        (0..needed.len()).filter(|&id| needed[id] && scopes[id].by_column).collect()
    }

    /// The access of a value that is loaded a run at a time, and its index if it has one.
    fn loaded(&self, id: ValueId) -> Option<(Access, Option<ValueId>)> {
        match self.body.values[id].expr {
            Expr::Load(ref access) => Some((access.clone(), None)),
            Expr::Gather(ref access, index) if self.is_same_in_run(index) => {
                Some((access.clone(), Some(index)))
            }
            _ => None,
        }
    }

    /// The value that a store needs, and the element that it makes of that.
    fn stored(&self, at: usize) -> (ValueId, String) {
        let store = &self.body.stores[at];
        let (dtype, id) = (store.access.dtype, store.value);
        match self.body.values[id].expr {
            // A copy keeps even the bits of a NaN.
            Expr::Load(ref load) | Expr::Gather(ref load, _) if load.dtype == dtype => {
                (id, self.element(id, load))
            }
            Expr::Product(own, _) if own == dtype => (id, format!("l{id}.at[e]")),
            Expr::Convert(to, input) if to == dtype => {
                (input, format!("narrow<{dtype}>(v{input})"))
            }
            _ => (id, format!("narrow<{dtype}>(v{id})")),
        }
    }
}
