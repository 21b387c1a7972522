//! The tables and the figures of a trace.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::panic::Location;
use std::time::Duration;

use super::intervals::{covered, nesting};
use super::{Activity, ActivityKind, Trace, costs};
use crate::text::{Table, grouped, percent, size, time};

/// The totals of one operator, excluding the operators that it calls.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OpRow {
    /// Such as `aten::mm`.
    pub name: String,
    /// How often it ran. A replay runs none.
    pub calls: usize,
    /// The host's time in it.
    pub host: Duration,
    /// The time of the kernels and copies that it queued.
    pub gpu: Duration,
}

/// The totals of one kernel, or of one kind of copy.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct KernelRow {
    /// Its name in full.
    pub name: String,
    /// How often it ran.
    pub calls: usize,
    /// The sum of its times.
    pub total: Duration,
}

/// A line of code at which the host waited for the GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HostWait {
    /// What was called, such as `item`.
    pub op: String,
    /// From where.
    pub location: &'static Location<'static>,
    /// How often it waited.
    pub count: usize,
    /// The sum of the waits.
    pub total: Duration,
}

/// One of the figures that sum a trace up.
pub(super) struct Figure {
    pub name: &'static str,
    pub value: String,
    pub remark: String,
}

impl Trace {
    fn of_kind(&self, kind: ActivityKind) -> impl Iterator<Item = &Activity> {
        self.activities.iter().filter(move |activity| activity.kind == kind)
    }

    fn time_with(&self, chosen: impl Fn(&Activity) -> bool) -> Duration {
        let activities = self.activities.iter().filter(|activity| chosen(activity));
        covered(activities.map(|activity| activity.start..activity.end().min(self.duration)))
    }

    /// The share of the trace in which the GPU ran no kernel and no copy. The CPU has none.
    pub fn idle_share(&self) -> Option<f64> {
        let busy = self.time_with(Activity::is_gpu_work);
        self.device.is_cuda().then(|| 1.0 - busy.div_duration_f64(self.duration))
    }

    /// The share of the time of transfers in which a kernel ran too, if there were any.
    pub fn overlap_share(&self) -> Option<f64> {
        use ActivityKind::{Kernel, Transfer};
        let [transfers, kernels] =
            [Transfer, Kernel].map(|kind| self.time_with(|each| each.kind == kind));
        let either = self.time_with(|each| matches!(each.kind, Transfer | Kernel));
        (!transfers.is_zero()).then(|| (transfers + kernels - either).div_duration_f64(transfers))
    }

    /// The totals of the tracing thread's operators, sorted by GPU time and then by host time, longest first.
    pub fn ops(&self) -> Vec<OpRow> {
        self.rows_of(ActivityKind::Op, None)
    }

    /// The names of the workers and loaders' threads that did something.
    pub fn threads(&self) -> Vec<&str> {
        let names = self.activities.iter().filter_map(|activity| activity.thread.as_deref());
        Vec::from_iter(BTreeSet::from_iter(names))
    }

    /// Like [`ops`](Self::ops), for a thread that `threads` lists. Its operations have the names by which they were
    /// called.
    pub fn ops_of(&self, thread: &str) -> Vec<OpRow> {
        self.rows_of(ActivityKind::Op, Some(thread))
    }

    fn rows_of(&self, kind: ActivityKind, thread: Option<&str>) -> Vec<OpRow> {
        let ops: Vec<_> = self.of_kind(kind).filter(|op| op.thread.as_deref() == thread).collect();
        let mut own: Vec<_> = ops.iter().map(|op| op.duration).collect();
        nesting(ops.iter().map(|op| op.start..op.end()), |place, around| {
            if let Some(&caller) = around.last() {
                own[caller] = own[caller].saturating_sub(ops[place].duration);
            }
        });
        let mut queued = HashMap::<_, Duration>::new();
        for work in self.activities.iter().filter(|activity| activity.is_gpu_work()) {
            *queued.entry(work.op_id).or_default() += work.duration;
        }
        let mut rows = BTreeMap::<_, OpRow>::new();
        for (op, host) in ops.iter().zip(own) {
            let row = rows
                .entry(&op.name)
                .or_insert_with(|| OpRow { name: op.name.clone(), ..OpRow::default() });
            (row.calls, row.host) = (row.calls + 1, row.host + host);
            row.gpu += queued.remove(&op.op_id).unwrap_or_default();
        }
        sorted(rows, |row| (row.gpu, row.host))
    }

    /// The totals of each kernel or kind of copy, with the most time first.
    pub fn kernels(&self) -> Vec<KernelRow> {
        let mut rows = BTreeMap::<_, KernelRow>::new();
        for work in self.activities.iter().filter(|activity| activity.is_gpu_work()) {
            let row = rows
                .entry(&work.name)
                .or_insert_with(|| KernelRow { name: work.name.clone(), ..KernelRow::default() });
            (row.calls, row.total) = (row.calls + 1, row.total + work.duration);
        }
        sorted(rows, |row| row.total)
    }

    /// The lines at which this thread waited for the GPU, with the longest total first.
    pub fn waits(&self) -> Vec<HostWait> {
        let mut rows = BTreeMap::new();
        for (wait, location) in
            self.of_kind(ActivityKind::Wait).filter_map(|wait| Some((wait, wait.location?)))
        {
            let first =
                || HostWait { op: wait.name.clone(), location, count: 0, total: Duration::ZERO };
            let row = rows.entry((location, &wait.name)).or_insert_with(first);
            (row.count, row.total) = (row.count + 1, row.total + wait.duration);
        }
        sorted(rows, |row| row.total)
    }

    /// The share of the time of kernels and copies whose [origin](Activity::origin) names a module, if there are any.
    pub fn attributed_share(&self) -> Option<f64> {
        let work = || self.activities.iter().filter(|activity| activity.is_gpu_work());
        let named = work()
            .filter(|work| work.origin.as_ref().is_some_and(|origin| origin.module.is_some()));
        let (named, whole): (Duration, Duration) =
            (named.map(|work| work.duration).sum(), work().map(|work| work.duration).sum());
        (!whole.is_zero()).then(|| named.div_duration_f64(whole))
    }

    pub(super) fn figures(&self) -> Vec<Figure> {
        let figure = |name, value, remark: &str| Figure { name, value, remark: remark.to_owned() };
        let (Some(idle), Some(reserved)) = (self.idle_share(), self.peak_reserved) else {
            return vec![
                figure("traced", time(self.duration), "by the host's clock"),
                figure("peak memory", size(self.peak_memory), "resident, since the process began"),
            ];
        };
        let memory = figure(
            "peak memory",
            size(reserved),
            &format!("reserved; {} in tensors and arenas", size(self.peak_memory)),
        );
        let kernels = grouped(self.of_kind(ActivityKind::Kernel).count());
        let waited = self.time_with(|activity| activity.kind == ActivityKind::Wait);
        let waits = grouped(self.of_kind(ActivityKind::Wait).count());
        if let Some(share) = self.attributed_share().filter(|_| !self.costs.is_empty()) {
            let (total, possible_saving) = (
                self.costs.iter().map(|row| row.total).sum(),
                self.costs.iter().map(|row| row.possible_saving()).sum(),
            );
            return vec![
                figure("compiled kernels", time(total), &format!("{kernels}, launched one by one")),
                figure("to gain", time(possible_saving), "if each ran at the device's limit"),
                figure("with a module", percent(share), "of the GPU's work"),
                memory,
            ];
        }
        vec![
            figure("traced", time(self.duration), &format!("{kernels} kernels")),
            figure("GPU idle", percent(idle), "no kernel and no copy running"),
            figure(
                "copies overlapped",
                self.overlap_share().map_or("none".to_owned(), percent),
                "of their time, beside a kernel",
            ),
            figure(
                "host waiting",
                percent(waited.div_duration_f64(self.duration)),
                &format!("waits for the GPU: {waits}"),
            ),
            memory,
        ]
    }

    /// The tables that have rows, with their titles. The last column of each is a share.
    pub(super) fn tables(&self) -> Vec<(&'static str, Table)> {
        let share = |part: Duration, whole: Duration| {
            percent(part.div_duration_f64(whole.max(Duration::from_nanos(1))))
        };
        let waits = self.waits().into_iter().map(|HostWait { op, location, count, total }| {
            vec![location.to_string(), op, grouped(count), time(total), share(total, self.duration)]
        });
        let (kernels, ops) = (self.kernels(), self.ops());
        let (on_gpu, on_host) =
            (kernels.iter().map(|row| row.total).sum(), ops.iter().map(|row| row.host).sum());
        let kernels = kernels.into_iter().map(|KernelRow { name, calls, total }| {
            vec![
                short_name(&name),
                grouped(calls),
                time(total.div_f64(calls as f64)),
                time(total),
                share(total, on_gpu),
            ]
        });
        let ops =
            ops.into_iter().map(|OpRow { name, calls, host, gpu }| match self.device.is_cuda() {
                true => vec![name, grouped(calls), time(host), time(gpu), share(gpu, on_gpu)],
                false => vec![name, grouped(calls), time(host), share(host, on_host)],
            });
        let op_headings: &[_] = match self.device.is_cuda() {
            true => &["operator", ">calls", ">on the host", ">on the GPU", ">share"],
            false => &["operator", ">calls", ">own time", ">share"],
        };
        let mut tables = vec![
            ("What to speed up", costs::table(&self.costs)),
            ("Spans", self.spans.cells()),
            (
                "Where the host waited for the GPU",
                Table {
                    headings: &["line", "call", ">waits", ">total", ">share"],
                    rows: waits.collect(),
                },
            ),
            (
                "Kernels and copies",
                Table {
                    headings: &["kernel", ">calls", ">mean", ">total", ">share"],
                    rows: kernels.collect(),
                },
            ),
            ("Operators", Table { headings: op_headings, rows: ops.collect() }),
        ];
        tables.splice(
            1..1,
            self.memory.iter().map(|memory| ("Who holds the memory at its peak", memory.table())),
        );
        tables.push(("Workers and loaders", self.table_of_threads()));
        tables.retain(|(_, table)| !table.rows.is_empty());
        tables
    }

    fn table_of_threads(&self) -> Table {
        let kinds = [(ActivityKind::HostSpan, "span "), (ActivityKind::Op, "")];
        let each = self.threads().into_iter().flat_map(|thread| {
            kinds.map(|(kind, word)| (thread, word, self.rows_of(kind, Some(thread))))
        });
        let mut rows =
            Vec::from_iter(each.flat_map(|(thread, word, rows)| {
                rows.into_iter().map(move |row| (thread, word, row))
            }));
        rows.sort_by_key(|(.., row)| Reverse(row.host.max(row.gpu)));
        let cells = |(thread, word, OpRow { name, calls, host, gpu }): (&str, &str, OpRow)| {
            vec![
                format!("{word}{name}"),
                thread.to_owned(),
                grouped(calls),
                time(host),
                time(gpu),
                percent(host.div_duration_f64(self.duration)),
            ]
        };
        Table {
            headings: &[
                "operation",
                "thread",
                ">calls",
                ">on the host",
                ">on the GPU",
                ">of the trace",
            ],
            rows: rows.into_iter().map(cells).collect(),
        }
    }
}

fn sorted<K, R, S: Ord>(rows: BTreeMap<K, R>, size: impl Fn(&R) -> S) -> Vec<R> {
    let mut rows = Vec::from_iter(rows.into_values());
    rows.sort_by_key(|row| Reverse(size(row)));
    rows
}

/// A kernel's name without what nearly all of them have.
pub(super) fn short_name(name: &str) -> String {
    let noise = ["void ", "at::native::", "(anonymous namespace)::", "at::", "c10::", "std::"];
    noise.iter().fold(name.to_owned(), |name, noise| name.replace(noise, ""))
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::Device;
    use crate::profile::SpanTable;

    /// Each has a kind, a name, a start and an end in seconds, and an operator's id.
    pub fn trace(activities: &[(ActivityKind, &str, u64, u64, u64)]) -> Trace {
        let activity = |&(kind, name, start, end, id): &(_, &str, _, u64, _)| Activity {
            op_id: Some(id),
            ..Activity::new(
                kind,
                name,
                Duration::from_secs(start),
                Duration::from_secs(end - start),
            )
        };
        let device = Device::Cuda(0);
        Trace {
            device,
            duration: Duration::from_secs(20),
            peak_memory: 0,
            peak_reserved: Some(0),
            spans: SpanTable { device, rows: Vec::new() },
            device_name: String::new(),
            activities: activities.iter().map(activity).collect(),
            costs: Vec::new(),
            limits: Default::default(),
            memory: None,
        }
    }

    #[test]
    fn shares_and_tables_are_those_worked_out_by_hand() {
        use ActivityKind::{Kernel, Memory, Op, Transfer};
        let trace = trace(&[
            (Op, "linear", 0, 5, 1),
            (Op, "mm", 1, 3, 2),
            (Kernel, "gemm", 2, 8, 2),
            (Kernel, "gemm", 4, 9, 99),
            (Op, "mm", 5, 6, 3),
            (Transfer, "up", 8, 12, 3),
            (Memory, "fill", 14, 19, 99),
        ]);
        assert_eq!((trace.idle_share(), trace.overlap_share()), (Some(0.25), Some(0.25)));
        let ops = trace
            .ops()
            .into_iter()
            .map(|op| (op.name, op.calls, op.host.as_secs(), op.gpu.as_secs()));
        assert_eq!(Vec::from_iter(ops), [("mm".into(), 2, 3, 10), ("linear".into(), 1, 3, 0)]);
        let kernels =
            trace.kernels().into_iter().map(|row| (row.name, row.calls, row.total.as_secs()));
        assert_eq!(
            Vec::from_iter(kernels),
            [("gemm".into(), 2, 11), ("fill".into(), 1, 5), ("up".into(), 1, 4)]
        );
    }
}
