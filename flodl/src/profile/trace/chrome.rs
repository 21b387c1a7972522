//! A trace in Chrome's Trace Event Format.
//!
//! Kineto can write one, but it has no spans from replays, and it does not escape names.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use serde_json::{Value, json};

use super::{Activity, ActivityKind, Trace};

pub(super) fn json(trace: &Trace) -> String {
    let titles: BTreeMap<_, _> = trace.activities.iter().map(Activity::track).collect();
    // The host and the GPU are shown as two processes, and their tracks as threads.
    let places = titles
        .keys()
        .zip(10..)
        .map(|(track, number)| (*track, (1 + u8::from(track.is_on_gpu), number)));
    let places: HashMap<_, _> = places.collect();
    let mut events = Vec::new();
    for (pid, name) in [(1, "host"), (2, &trace.device_name)] {
        events.push(
            json!({ "ph": "M", "name": "process_name", "pid": pid, "args": { "name": name } }),
        );
    }
    for (track, title) in &titles {
        let (pid, tid) = places[track];
        events.push(json!({ "ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": { "name": title } }));
    }

    let calls = trace.activities.iter().filter(|activity| activity.kind == ActivityKind::CudaCall);
    let mut launches: HashMap<_, _> = calls.map(|call| (call.launch_id, call)).collect();
    let event = |activity: &Activity, phase: &str, name: &str| {
        let (pid, tid) = places[&activity.track().0];
        json!({ "ph": phase, "name": name, "pid": pid, "tid": tid, "ts": microseconds(activity.start) })
    };
    let mut free_from = HashMap::<_, Duration>::new();
    for whole in &trace.activities {
        // A kernel may start before the last one of its stream has ended. Perfetto would drop it, so
        // it is drawn from that end.
        let mut activity = Cow::Borrowed(whole);
        if whole.is_gpu_work() {
            let free = free_from.entry(whole.stream).or_default();
            if whole.start < *free {
                let (start, duration) = (*free, whole.end().saturating_sub(*free));
                activity = Cow::Owned(Activity { start, duration, ..whole.clone() });
            }
            *free = activity.end();
        }
        let activity = &*activity;
        let mut slice = event(activity, "X", &activity.name);
        slice["cat"] = json!(format!("{:?}", activity.kind));
        slice["dur"] = microseconds(activity.duration);
        if let Some(location) = activity.location {
            slice["args"] = json!({ "line": location.to_string() });
        }
        if let Some(origin) = &activity.origin {
            slice["args"] = json!({ "from": origin.to_string() });
        }
        if activity.start != whole.start {
            slice["args"]["whole duration (µs)"] = microseconds(whole.duration);
        }
        events.push(slice);
        // An arrow from a launch to the first of its work.
        if let Some(launch) =
            activity.is_gpu_work().then(|| launches.remove(&activity.launch_id)).flatten()
        {
            for mut end in [event(launch, "s", "launch"), event(activity, "f", "launch")] {
                (end["cat"], end["id"], end["bp"]) =
                    (json!("launch"), json!(activity.launch_id), json!("e"));
                events.push(end);
            }
        }
    }
    let lines = Vec::from_iter(events.iter().map(Value::to_string)).join(",\n");
    format!("{{\"traceEvents\":[\n{lines}\n]}}\n")
}

fn microseconds(time: Duration) -> Value {
    json!(time.as_nanos() as f64 / 1e3)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::trace::analysis::tests::trace;

    #[test]
    fn kernels_of_one_stream_never_overlap() {
        let kernels = [(0, 5), (4, 9), (6, 7), (9, 10)]
            .map(|(start, end)| (ActivityKind::Kernel, "k", start, end, 0));
        let written: Value = serde_json::from_str(&json(&trace(&kernels))).unwrap();
        let slices =
            written["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X");
        let seconds =
            slices.map(|slice| ["ts", "dur"].map(|key| slice[key].as_f64().unwrap() / 1e6));
        assert_eq!(Vec::from_iter(seconds), [[0.0, 5.0], [5.0, 4.0], [9.0, 0.0], [9.0, 1.0]]);
    }
}
