//! The operations and spans of workers and loaders, on a trace's clock and with their kernels.

use std::collections::{BTreeMap, HashMap};
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::{Activity, ActivityKind};
use crate::raw::thread_log::Entry;

/// The profiler's own numbers for operators stay far below this.
const FIRST_ID: u64 = 1 << 62;

/// A call into CUDA from a thread that was not profiled.
pub(super) struct Launch {
    /// The profiler's number for the thread, which nothing else here has.
    pub track: i64,
    pub start: Duration,
    pub id: u64,
}

/// `origin` is when the trace began.
pub(super) fn activities(mut entries: Vec<Entry>, origin: Instant) -> Vec<Activity> {
    entries.sort_by_key(|entry| entry.start);
    let (mut titles, mut counts) = (HashMap::new(), HashMap::<String, usize>::new());
    let mut title = |thread: &Thread| {
        let first = || {
            let kind = thread.name().and_then(|name| name.split('-').nth(1)).unwrap_or("thread");
            let count = counts.entry(kind.to_owned()).and_modify(|count| *count += 1).or_insert(1);
            format!("{kind} {count}")
        };
        titles.entry(thread.id()).or_insert_with(first).clone()
    };
    let each = entries.into_iter().zip(FIRST_ID..).map(|(entry, id)| {
        let kind = if entry.is_span { ActivityKind::HostSpan } else { ActivityKind::Op };
        Activity {
            thread: Some(title(&entry.thread)),
            location: Some(entry.site.location),
            op_id: Some(id),
            ..Activity::new(
                kind,
                &entry.name,
                entry.start.saturating_duration_since(origin),
                entry.end - entry.start,
            )
        }
    });
    each.collect()
}

/// Maps each launch's id to the id of the operation that made it. Each profiler track is assigned to the thread whose
/// operations overlap most of the track's launches.
pub(super) fn owners(launches: &[Launch], activities: &[Activity]) -> HashMap<u64, u64> {
    let (mut threads, mut tracks) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    for op in activities.iter().filter(|own| own.kind == ActivityKind::Op && own.thread.is_some()) {
        threads.entry(&op.thread).or_default().push(op);
    }
    launches.iter().for_each(|launch| tracks.entry(launch.track).or_default().push(launch));
    let owner = |ops: &[&Activity], launch: &Launch| {
        let latest = ops[..ops.partition_point(|op| op.start <= launch.start)].last()?;
        Some((launch.id, latest.op_id.filter(|_| launch.start <= latest.end())?))
    };
    let each = tracks.values().filter_map(|launches| {
        let within = threads
            .values()
            .map(|ops| Vec::from_iter(launches.iter().filter_map(|launch| owner(ops, launch))));
        within.max_by_key(Vec::len)
    });
    each.flatten().collect()
}
