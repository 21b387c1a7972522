//! Running the profiler, and putting all that it and the spans' events saw on one clock.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::threads::{self, Launch};
use super::{Activity, ActivityKind, Trace};
use crate::error::{ErrorKind, Result, Site};
use crate::profile::span::queue::{Finished, Listener, Listening, Stamp};
use crate::profile::{SpanTimer, device_name};
use crate::raw::cuda::{Gpu, StreamId};
use crate::raw::profiler::{self, Activity as Seen, Kind};
use crate::raw::thread_log;
use crate::{Device, cuda, raw};

/// The range around all that the trace is of.
const WINDOW: &str = "flodl::trace";

pub(super) fn record(
    device: Device,
    site: Site,
    body: impl FnOnce() -> Result<()>,
) -> Result<Trace> {
    let gpu = device.is_cuda().then(|| Gpu::new(device, site)).transpose()?;
    let drain = || gpu.map_or(Ok(()), |gpu| gpu.synchronize(site));
    let timer = SpanTimer::start(device)?;
    let log = Listening::new(SpanLog::default(), device, site)?;
    drain()?;
    let mut of_threads = Vec::new();
    let mut seen = profiler::profile(gpu.is_some(), site, || {
        if let Some(gpu) = gpu {
            gpu.reset_peak_memory(site)?;
            lead_in(gpu, site)?;
            log.0.borrow_mut().anchor = Some(anchor(gpu, site)?);
        }
        let window = || (Instant::now(), thread_log::collect(|| body().and_then(|()| drain())));
        let (origin, (outcome, entries)) = profiler::in_range(WINDOW, site, window)?;
        of_threads = outcome.map(|()| threads::activities(entries, origin))?;
        // A profiler that stopped early would miss this kernel, and show the rest as idle time.
        gpu.map_or(Ok(()), |gpu| anchor(gpu, site).map(drop))
    })?;
    let spans = timer.finish()?;

    seen.sort_by_key(|seen| (seen.start, Reverse(seen.end)));
    let missing =
        |what| site.error(ErrorKind::Unsupported, format!("the profiler saw nothing {what}"));
    let window = seen.iter().position(|seen| seen.kind == Kind::Range && seen.name == WINDOW);
    let window = seen.remove(window.ok_or_else(|| missing("at all"))?);
    claim_cuda_calls(&mut seen, &window);
    let mut activities = host_activities(&seen, &window, site);
    if let Device::Cuda(index) = device {
        let calls = seen.iter().filter(|seen| seen.kind == Kind::Api && seen.track == window.track);
        let first_calls = calls.clone().filter(|call| call.end <= window.start);
        let last_calls = calls.filter(|call| call.start >= window.end);
        let first_calls = Vec::from_iter(first_calls.map(|call| call.id));
        let last_calls = Vec::from_iter(last_calls.map(|call| call.id));
        let others =
            seen.iter().filter(|seen| seen.kind == Kind::Api && seen.track != window.track);
        let launch = |call: &Seen| Launch {
            track: call.track,
            start: Duration::from_nanos(call.start.saturating_sub(window.start)),
            id: call.id,
        };
        let owners = threads::owners(&Vec::from_iter(others.map(launch)), &of_threads);
        seen.iter_mut()
            .for_each(|seen| seen.op_id = owners.get(&seen.id).copied().unwrap_or(seen.op_id));
        seen.retain(|seen| {
            matches!(seen.kind, Kind::Kernel | Kind::Copy | Kind::Fill)
                && seen.device == index as i32
        });
        let anchor = seen.extract_if(.., |seen| first_calls.contains(&seen.id)).last();
        let anchor = anchor.map(|stall| stall.end).ok_or_else(|| {
            missing("on the GPU; CUPTI may be forbidden, or in another tool's use")
        })?;
        if seen.extract_if(.., |seen| last_calls.contains(&seen.id)).count() == 0 {
            return Err(missing("of the end; trace fewer steps"));
        }
        activities.extend(seen.iter().map(|seen| gpu_activity(seen, &window)));
        activities.extend(log.0.borrow().spans.iter().map(|(name, stream, after, duration)| {
            let start = (anchor + after.as_nanos() as u64).saturating_sub(window.start);
            Activity {
                stream: Some(*stream),
                ..Activity::new(ActivityKind::GpuSpan, name, Duration::from_nanos(start), *duration)
            }
        }));
    }
    activities.extend(of_threads);
    activities.sort_by_key(|activity| (activity.start, Reverse(activity.duration)));

    let memory = gpu.map(|_| cuda::memory_stats(device)).transpose()?;
    Ok(Trace {
        device,
        duration: Duration::from_nanos(window.end - window.start),
        peak_memory: memory
            .map(|memory| memory.peak_allocated)
            .or_else(raw::peak_resident_memory)
            .unwrap_or(0),
        peak_reserved: memory.map(|memory| memory.peak_reserved),
        spans,
        device_name: device_name(device)?,
        activities,
        costs: Vec::new(),
        limits: Default::default(),
        memory: None,
    })
}

/// Puts the tracing thread's calls of CUDA on its track. Kineto files them by `pthread_self`, under the first
/// thread that had that address, which may have ended long ago. The anchor's launch shows which track that is.
fn claim_cuda_calls(seen: &mut [Seen], window: &Seen) {
    let stalls =
        seen.iter().filter(|seen| seen.kind == Kind::Kernel && seen.name.contains("spin_kernel"));
    let stalls = HashSet::<u64>::from_iter(stalls.map(|stall| stall.id));
    let is_lead_in = |call: &&Seen| {
        call.kind == Kind::Api && call.end <= window.start && stalls.contains(&call.id)
    };
    let Some(track) = seen.iter().rfind(is_lead_in).map(|anchor| anchor.track) else { return };
    for call in seen.iter_mut().filter(|seen| seen.kind == Kind::Api && seen.track == track) {
        call.track = window.track;
    }
}

/// Kernels that may be lost. CUPTI can spoil the times of a trace's first ones, one more for each earlier
/// trace of the process, and Kineto then drops them: <https://github.com/pytorch/pytorch/issues/192021>.
fn lead_in(gpu: Gpu, site: Site) -> Result<()> {
    static COUNT: AtomicUsize = AtomicUsize::new(64);
    let stream = StreamId::current(gpu, site)?;
    (0..COUNT.fetch_add(2, Ordering::Relaxed)).try_for_each(|_| stream.stall(Duration::ZERO, site))
}

/// Records an event right after a kernel, to align two clocks: the profiler has the kernel's time, and other events can
/// be timed from this event.
fn anchor(gpu: Gpu, site: Site) -> Result<Rc<Stamp>> {
    let (stream, stamp) = (StreamId::current(gpu, site)?, Stamp::unrecorded(gpu, site)?);
    stream.stall(Duration::from_millis(2), site)?;
    stamp.event().stamp(stream, site)?;
    stream.synchronize(site).map(|()| stamp)
}

#[derive(Default)]
struct SpanLog {
    anchor: Option<Rc<Stamp>>,
    streams: Vec<StreamId>,
    /// Each one's name, stream, start after the anchor and duration.
    spans: Vec<(String, u32, Duration, Duration)>,
}

impl Listener for SpanLog {
    fn hear(&mut self, span: &Finished, site: Site) -> Result<()> {
        let (Some(anchor), Some(bounds)) = (&self.anchor, &span.bounds) else { return Ok(()) };
        if !self.streams.contains(&bounds.stream) {
            self.streams.push(bounds.stream);
        }
        let stream =
            self.streams.iter().take_while(|&&stream| stream != bounds.stream).count() as u32 + 1;
        // Both from the anchor, so that rounding keeps neighbours apart and nested spans inside.
        let (start, end) = (anchor.until(&bounds.first, site)?, anchor.until(&bounds.last, site)?);
        self.spans.push((
            span.path.last().cloned().unwrap_or_default(),
            stream,
            start,
            end.saturating_sub(start),
        ));
        Ok(())
    }
}

impl Activity {
    pub(super) fn new(kind: ActivityKind, name: &str, start: Duration, duration: Duration) -> Self {
        Self {
            kind,
            name: name.to_owned(),
            start,
            duration,
            stream: None,
            location: None,
            thread: None,
            origin: None,
            op_id: None,
            launch_id: None,
        }
    }

    fn of(kind: ActivityKind, seen: &Seen, window: &Seen) -> Self {
        let [start, end] = [seen.start, seen.end]
            .map(|time| Duration::from_nanos(time.saturating_sub(window.start)));
        Self::new(kind, &seen.name, start, end - start)
    }
}

fn gpu_activity(seen: &Seen, window: &Seen) -> Activity {
    let kind = match seen.kind {
        Kind::Kernel => ActivityKind::Kernel,
        _ if seen.name.contains("HtoD") || seen.name.contains("DtoH") => ActivityKind::Transfer,
        _ => ActivityKind::Memory,
    };
    let (stream, op_id) = (Some(seen.track as u32), Some(seen.op_id).filter(|&id| id != 0));
    Activity { stream, op_id, launch_id: Some(seen.id), ..Activity::of(kind, seen, window) }
}

/// What the tracing thread did, each with the call of the user's that it was part of.
fn host_activities(seen: &[Seen], window: &Seen, own: Site) -> Vec<Activity> {
    let is_ours = |seen: &&Seen| {
        let on_host = !matches!(seen.kind, Kind::Kernel | Kind::Copy | Kind::Fill);
        on_host && seen.track == window.track && (window.start..window.end).contains(&seen.start)
    };
    let seen: Vec<_> = seen.iter().filter(is_ours).collect();
    let mut activities = Vec::new();
    for call in seen.chunk_by(|_, next| !matches!(next.kind, Kind::Call(_))) {
        let site = if let Kind::Call(site) = call[0].kind { Some(site) } else { None };
        let location = site.map(|site| site.location);
        activities.extend(call.iter().filter_map(|seen| {
            let of = |kind| Activity::of(kind, seen, window);
            match seen.kind {
                Kind::Range => Some(of(ActivityKind::HostSpan)),
                Kind::Op => {
                    Some(Activity { location, op_id: Some(seen.id), ..of(ActivityKind::Op) })
                }
                Kind::Api => Some(Activity {
                    location,
                    launch_id: Some(seen.id),
                    ..of(ActivityKind::CudaCall)
                }),
                _ => None,
            }
        }));
        if let Some(site) = site.filter(|&site| site != own) {
            let named = |wait| Activity { name: site.op.to_owned(), location, ..wait };
            activities.extend(waits(call, window).into_iter().map(named));
        }
    }
    activities
}

/// A copy to ordinary memory waits inside the call that queues it, so the synchronisation that
/// follows it is short. The two are one wait.
fn waits(call: &[&Seen], window: &Seen) -> Vec<Activity> {
    let (mut waits, mut copy) = (Vec::new(), None);
    for seen in call.iter().filter(|seen| matches!(seen.kind, Kind::Api | Kind::Wait)) {
        let blocks =
            seen.name.ends_with("Synchronize") || matches!(&*seen.name, "cudaMemcpy" | "cudaFree");
        if blocks || seen.kind == Kind::Wait {
            let whole = Seen { start: copy.unwrap_or(seen.start), ..(*seen).clone() };
            waits.push(Activity::of(ActivityKind::Wait, &whole, window));
        }
        copy = (seen.name == "cudaMemcpyAsync").then_some(seen.start);
    }
    waits
}
