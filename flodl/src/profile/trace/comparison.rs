//! Two traces side by side.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::time::Duration;

use super::analysis::{Figure, short_name};
use super::{Trace, report, save, write_summary};
use crate::error::{Result, Site};
use crate::text::{Table, grouped, percent, time};

/// How a trace differs from an earlier one. It prints as the figures of both, and the largest differences.
#[derive(Clone, Copy, Debug)]
pub struct TraceComparison<'a> {
    pub(super) before: &'a Trace,
    pub(super) after: &'a Trace,
}

/// A kernel, an operator, a span or a module in two traces. Each pair has the earlier trace first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Difference {
    /// The name. For a span it is the path: the enclosing spans' names and its own, joined by `/`.
    pub name: String,
    /// How often it ran.
    pub calls: [usize; 2],
    /// The sums of its times.
    pub totals: [Duration; 2],
}

impl Trace {
    /// Compares this trace with an earlier one, which should cover the same number of steps.
    pub fn against<'a>(&'a self, earlier: &'a Self) -> TraceComparison<'a> {
        TraceComparison { before: earlier, after: self }
    }
}

impl TraceComparison<'_> {
    /// The differences by kernel. The largest change comes first, here and in the other lists.
    pub fn kernels(&self) -> Vec<Difference> {
        self.differences(|trace| {
            trace.kernels().into_iter().map(|row| (row.name, row.calls, row.total)).collect()
        })
    }

    /// The differences by operator, in time on the host.
    pub fn ops(&self) -> Vec<Difference> {
        self.differences(|trace| {
            trace.ops().into_iter().map(|row| (row.name, row.calls, row.host)).collect()
        })
    }

    /// The differences by span, matched by path.
    pub fn spans(&self) -> Vec<Difference> {
        self.differences(|trace| {
            trace.spans.rows.iter().map(|row| (row.path.join("/"), row.calls, row.total)).collect()
        })
    }

    /// The kernels of each module and phase, if both traces are [of a model](Trace::of_model).
    pub fn modules(&self) -> Vec<Difference> {
        let has_costs = !self.before.costs().is_empty() && !self.after.costs().is_empty();
        self.differences(|trace| {
            let rows = trace.costs().iter().filter_map(|row| {
                Some((row.origin.as_ref().filter(|_| has_costs)?.in_any_block(), row))
            });
            rows.map(|(origin, row)| {
                (format!("{}, {}", origin.place(), origin.phase), row.calls, row.total)
            })
            .collect()
        })
    }

    /// Writes a page with both timelines on one scale, and the tables.
    #[track_caller]
    pub fn save_report(&self, path: impl AsRef<Path>) -> Result<()> {
        save(path.as_ref(), &report::of_comparison(self), Site::here("save_report"))
    }

    fn differences(
        &self,
        rows: impl Fn(&Trace) -> Vec<(String, usize, Duration)>,
    ) -> Vec<Difference> {
        let mut all = BTreeMap::<_, Difference>::new();
        for (side, trace) in [self.before, self.after].into_iter().enumerate() {
            for (name, calls, total) in rows(trace) {
                let row =
                    all.entry(name.clone()).or_insert(Difference { name, ..Difference::default() });
                row.calls[side] += calls;
                row.totals[side] += total;
            }
        }
        let mut all = Vec::from_iter(all.into_values());
        all.sort_by_key(|row| Reverse(row.totals[0].abs_diff(row.totals[1])));
        all
    }

    pub(super) fn figures(&self) -> Vec<Figure> {
        let earlier = self.before.figures();
        let each = self.after.figures().into_iter().filter_map(|figure| {
            let before = earlier.iter().find(|own| own.name == figure.name)?;
            Some(Figure { remark: format!("was {}", before.value), ..figure })
        });
        each.collect()
    }

    pub(super) fn tables(&self) -> Vec<(&'static str, Table)> {
        let cells = |rows: Vec<Difference>| {
            let whole: Duration =
                rows.iter().map(|row| row.totals[0].abs_diff(row.totals[1])).sum();
            let row = |Difference { name, calls, totals: [before, after] }| {
                let (change, sign) =
                    (after.abs_diff(before), if after < before { '−' } else { '+' });
                let share = percent(change.div_duration_f64(whole.max(Duration::from_nanos(1))));
                vec![
                    short_name(&name),
                    calls.map(grouped).join(" → "),
                    time(before),
                    time(after),
                    format!("{sign}{}", time(change)),
                    share,
                ]
            };
            rows.into_iter().map(row).collect()
        };
        macro_rules! table {
            ($heading:literal, $rows:expr) => {
                Table {
                    headings: &[
                        $heading,
                        ">calls",
                        ">before",
                        ">after",
                        ">change",
                        ">of all changes",
                    ],
                    rows: cells($rows),
                }
            };
        }
        let mut tables = vec![
            ("Spans", table!("span", self.spans())),
            ("Modules", table!("module", self.modules())),
            ("Kernels and copies", table!("kernel", self.kernels())),
            ("Operators on the host", table!("operator", self.ops())),
        ];
        tables.retain(|(_, table)| !table.rows.is_empty());
        tables
    }
}

impl fmt::Display for TraceComparison<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_summary(f, &self.after.device_name, self.figures(), self.tables())
    }
}
