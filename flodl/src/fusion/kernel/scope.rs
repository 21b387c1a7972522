//! A kernel sees its loop as a table. This finds where in that table each value and store belongs.

use crate::fusion::loops::{Expr, Fold, Loop, Mask, Store, Way};

/// What a value changes with, and when it is known.
#[derive(Clone, Copy, Default)]
pub(super) struct Scope {
    pub by_row: bool,
    pub by_column: bool,
    /// How many sweeps across its row come before it.
    pub sweeps: usize,
    /// It needs a reduction down all rows.
    pub is_late: bool,
}

/// What a store has an element for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Each {
    Cell,
    Row,
    Column,
}

pub(super) struct Table {
    pub rows: Mask,
    pub columns: Mask,
    /// For each value.
    pub scopes: Vec<Scope>,
    /// For each value, whether a reduction, or a store other than an `Each::Row` store, needs it.
    pub is_shared: Vec<bool>,
    /// For each store.
    pub stores: Vec<Each>,
}

impl Table {
    /// There is none if threads would need each other's values, or would race.
    pub fn new(body: &Loop, columns: Mask) -> Option<Self> {
        let rows = body.all_axes() & !columns;
        let mut table =
            Self { rows, columns, scopes: Vec::new(), is_shared: Vec::new(), stores: Vec::new() };
        for value in &body.values {
            table.scopes.push(table.scope(&value.expr)?);
        }
        table.stores =
            body.stores.iter().map(|store| table.each(body, store)).collect::<Option<_>>()?;
        let stores = body.stores.iter().zip(&table.stores).filter(|(_, each)| **each != Each::Row);
        let reductions =
            (0..body.values.len()).filter(|&id| matches!(body.values[id].expr, Expr::Reduce(..)));
        table.is_shared =
            body.needed(stores.flat_map(|(store, _)| store.inputs()).chain(reductions), |_| false);
        (0..body.stores.len()).all(|at| table.is_safe(body, at)).then_some(table)
    }

    fn scope(&self, expr: &Expr) -> Option<Scope> {
        let along = |axes: Mask| Scope {
            by_row: axes & self.rows != 0,
            // With no columns, only lane 0 has work, and this keeps the other lanes from loading.
            by_column: axes & self.columns != 0 || self.columns == 0,
            ..Scope::default()
        };
        let inputs = expr.inputs().iter().map(|&input| self.scopes[input]);
        let scope = inputs.fold(Scope::default(), |a, b| Scope {
            by_row: a.by_row || b.by_row,
            by_column: a.by_column || b.by_column,
            sweeps: a.sweeps.max(b.sweeps),
            is_late: a.is_late || b.is_late,
        });
        match expr {
            Expr::Load(access) => Some(along(access.at.axes())),
            Expr::Gather(access, _) => {
                let Scope { by_row, by_column, .. } = along(access.at.axes());
                let (by_row, by_column) = (by_row || scope.by_row, by_column || scope.by_column);
                (!scope.is_late).then_some(Scope { by_row, by_column, ..scope })
            }
            Expr::Index(index) | Expr::Product(_, index) => Some(along(index.axes())),
            Expr::Reduce(..) if scope.is_late => None,
            Expr::Reduce(reduction, _) if reduction.way == Way::Across => {
                let by_column = reduction.fold == Fold::Scan;
                (reduction.axes == self.columns && (!by_column || self.columns.is_power_of_two()))
                    .then_some(Scope {
                        by_row: true,
                        by_column,
                        sweeps: scope.sweeps + 1,
                        is_late: false,
                    })
            }
            Expr::Reduce(reduction, _) => (reduction.axes == self.rows).then_some(Scope {
                by_column: true,
                is_late: true,
                ..Scope::default()
            }),
            _ => (!scope.is_late || !scope.by_row).then_some(scope),
        }
    }

    fn each(&self, body: &Loop, store: &Store) -> Option<Each> {
        let (Store { access, value, .. }, reduces) =
            (store, |way| body.axes_reduced(way).is_some());
        let (axes, scope) = (body.axes_moved(access), self.scopes[*value]);
        if axes == body.all_axes() && store.inputs().all(|input| !self.scopes[input].is_late) {
            Some(Each::Cell)
        } else if store.scatter.is_some() {
            None
        } else if axes == self.columns && reduces(Way::Down) && !scope.by_row {
            Some(Each::Column)
        } else {
            (axes == self.rows && reduces(Way::Across) && !scope.by_column).then_some(Each::Row)
        }
    }

    /// Whether only one thread writes each element of a store that is no scatter, and no other thread reads
    /// it later.
    fn is_safe(&self, body: &Loop, at: usize) -> bool {
        let access = &body.stores[at].access;
        let races =
            body.values.iter().zip(&self.is_shared).any(|(value, &is_shared)| match &value.expr {
                Expr::Load(load) if load == access => is_shared && self.stores[at] == Each::Row,
                Expr::Load(load) | Expr::Gather(load, _) => body.overlap(load, access),
                _ => false,
            });
        let is_alone = body.stores[..at].iter().all(|other| !body.overlap(&other.access, access));
        (access.lookup.is_some() || body.is_one_to_one(access)) && is_alone && !races
    }
}
