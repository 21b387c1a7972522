//! Traces, and the two kinds of file.

use std::collections::HashSet;
use std::panic::catch_unwind;
use std::time::Duration;

use flodl::cuda::PinnedBuffer;
use flodl::prelude::*;
use flodl::profile::{Activity, ActivityKind, Trace, span};
use flodl::testing::{cuda_test, stall, test_device, test_opts};
use flodl::{ErrorKind, cuda};
use serde_json::Value;
use serial_test::serial;

use crate::assert_fails;
use crate::stalling::{MS, current, nap, stream};

const HOSTILE: &str = "</script><img src=x onerror=alert(1)> \"&\\ <!-- {x}\n";

fn of_kind(trace: &Trace, kind: ActivityKind) -> Vec<&Activity> {
    trace.activities().iter().filter(|activity| activity.kind == kind).collect()
}

fn end(activity: &Activity) -> Duration {
    activity.start + activity.duration
}

#[test]
#[serial]
fn operators_of_both_passes_are_there_with_their_lines_and_inside_their_spans() -> Result<()> {
    let x = Tensor::ones(&[8, 8], test_opts())?.with_grad()?;
    let line = line!() + 2;
    let trace = Trace::record(test_device(), || {
        let y = span("forward", || x.matmul(&x))?;
        y.register_hook(|grad| grad.exp().map(Some))?;
        y.sum(..)?.backward()
    })?;
    let row = trace.ops().into_iter().find(|row| row.name == "aten::mm").unwrap();
    assert_eq!((row.calls, row.gpu.is_zero()), (3, !test_device().is_cuda()));
    let products: Vec<_> = trace.activities().iter().filter(|op| op.name == "aten::mm").collect();
    let lines = products.iter().map(|op| op.location.map(|at| (at.file(), at.line())).unwrap());
    assert_eq!(Vec::from_iter(lines), [(file!(), line), (file!(), line + 2), (file!(), line + 2)]);
    let [forward] = of_kind(&trace, ActivityKind::HostSpan)[..] else { panic!("{trace:?}") };
    assert!(forward.start <= products[0].start && end(products[0]) <= end(forward));
    assert!(end(forward) <= products[1].start && trace.peak_memory > 0);
    assert_eq!(trace.spans.rows[0].path, ["forward"]);
    Ok(())
}

#[test]
#[serial]
fn the_profiler_is_free_again_after_an_error_a_panic_or_a_nested_trace() -> Result<()> {
    let device = test_device();
    let nested = Trace::record(device, || Trace::record(device, || Ok(())));
    assert_fails(nested, ErrorKind::InvalidArgument, &["another trace"]);
    assert!(catch_unwind(|| Trace::record::<()>(device, || panic!("inside"))).is_err());
    let empty = Trace::record(device, || Ok(()))?;
    assert!(empty.ops().is_empty() && empty.kernels().is_empty() && empty.waits().is_empty());
    let folder = tempfile::tempdir()?;
    let report = folder.path().join("new/folder/report.html");
    empty.save_report(&report)?;
    empty.save_chrome_trace(folder.path().join("another/trace.json"))?;
    assert_fails(empty.save_report(report.join("within")), ErrorKind::Io, &["report.html/within"]);
    Ok(())
}

/// Each thread gets the stack of the one before it, and so its address.
#[cuda_test]
fn threads_trace_one_after_another() -> Result<()> {
    let traced = || {
        let x = Tensor::ones(&[4], test_opts())?;
        let trace = Trace::record(test_device(), || x.exp()?.to_vec::<f32>())?;
        Ok::<_, flodl::Error>((trace.kernels().len(), trace.waits().len()))
    };
    for _ in 0..3 {
        // The rows are the kernel's and the copy's.
        assert_eq!(std::thread::spawn(traced).join().unwrap()?, (2, 1));
    }
    Ok(())
}

#[test]
#[serial]
fn a_users_names_stay_text_in_both_files() -> Result<()> {
    let (x, folder) = (Tensor::ones(&[4], test_opts())?, tempfile::tempdir()?);
    let trace = Trace::record(test_device(), || span(HOSTILE, || x.exp()))?;
    let [json, html] = ["trace.json", "report.html"].map(|name| folder.path().join(name));
    trace.save_chrome_trace(&json)?;
    trace.save_report(&html)?;

    let json: Value = serde_json::from_slice(&std::fs::read(json)?).unwrap();
    let slices = json["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X");
    let names = Vec::from_iter(slices.map(|slice| slice["name"].as_str().unwrap()));
    assert!(names.contains(&HOSTILE) && names.len() == trace.activities().len());

    let html = std::fs::read_to_string(html)?;
    assert_eq!(html.matches("</script>").count(), 2);
    assert!(!html.contains("<img") && !html.contains("<!--") && !html.contains("://"));
    assert!(html.contains("&lt;/script&gt;&lt;img src=x onerror=alert(1)&gt; &quot;&amp;"));
    let data = html.split_once("id=\"timeline\">").unwrap().1.split_once("</script>").unwrap().0;
    let data: Value = serde_json::from_str(data).unwrap();
    assert!(data["labels"].as_array().unwrap().iter().any(|label| label["name"] == HOSTILE));
    Ok(())
}

#[cuda_test]
fn waits_are_listed_by_line_with_their_lengths() -> Result<()> {
    let (x, on_host) = (Tensor::ones(&[4], test_opts())?, Tensor::ones(&[4], Default::default())?);
    // A kernel's first launch may wait for the GPU.
    x.exp()?.sum(..)?;
    let line = line!() + 4;
    let trace = Trace::record(test_device(), || {
        for _ in 0..2 {
            stall(&current()?, 40 * MS)?;
            x.sum(..)?.item::<f32>()?;
            stall(&current()?, 10 * MS)?;
            on_host.to(test_device())?;
            drop((x.exp()?.download::<f32>()?, on_host.sum(..)?.item::<f32>()?));
        }
        stall(&current()?, 3 * MS)?;
        cuda::synchronize(test_device())
    })?;
    let waits = trace.waits();
    let found = Vec::from_iter(
        waits.iter().map(|wait| (wait.op.as_str(), wait.location.line(), wait.count)),
    );
    assert_eq!(found, [("item", line, 2), ("to", line + 2, 2), ("cuda::synchronize", line + 6, 1)]);
    assert!(waits[0].total > 50 * MS && waits[0].total < trace.duration, "{waits:?}");
    Ok(())
}

#[cuda_test]
fn streams_idle_time_overlap_and_memory_are_as_arranged() -> Result<()> {
    let (side, mut host) = (stream()?, PinnedBuffer::<f32>::new(1 << 24)?);
    let mut traced = |overlap: bool| {
        Trace::record(test_device(), || {
            let x = Tensor::zeros(&[1 << 24], test_opts())?;
            side.wait_stream(&current()?)?;
            stall(&current()?, 50 * MS)?;
            if overlap { side.scope(|| host.upload_to(&x)) } else { host.upload_to(&x) }?;
            cuda::synchronize(test_device())?;
            nap(if overlap { 150 * MS } else { Duration::ZERO })
        })
    };
    traced(true)?;
    let (apart, together) = (traced(false)?, traced(true)?);
    assert!(apart.overlap_share() < Some(0.01) && together.overlap_share() > Some(0.99));
    assert!(apart.idle_share() < Some(0.5) && together.idle_share() > Some(0.6));
    let streams = |trace: &Trace| {
        HashSet::<_>::from_iter(trace.activities().iter().filter_map(|each| each.stream)).len()
    };
    assert_eq!((streams(&apart), streams(&together)), (1, 2));
    assert!(apart.peak_memory >= cuda::memory_stats(test_device())?.allocated + (64 << 20));
    Ok(())
}

#[cuda_test]
fn a_replays_spans_lie_around_its_kernels() -> Result<()> {
    let (x, mut step) = (Tensor::ones(&[4], test_opts())?, CompiledStep::new());
    let mut run = || {
        step.run([&x], |[x]| {
            span("first", || stall(&current()?, MS))?;
            span("second", || stall(&current()?, 2 * MS)).and(x.exp())
        })
    };
    (0..5).try_for_each(|_| run().map(drop))?;
    let trace = Trace::record(test_device(), || (0..3).try_for_each(|_| run().map(drop)))?;
    let (spans, mut stalls) =
        (of_kind(&trace, ActivityKind::GpuSpan), of_kind(&trace, ActivityKind::Kernel));
    stalls.retain(|kernel| kernel.name.contains("spin"));
    assert_eq!((spans.len(), stalls.len(), step.stats().replays), (6, 6, 5));
    for (span, kernel) in spans.iter().zip(stalls) {
        let gaps = [span.start.abs_diff(kernel.start), end(span).abs_diff(end(kernel))];
        assert!(gaps.iter().all(|gap| *gap < MS / 10), "{span:?} {kernel:?}");
    }
    Ok(())
}

#[cuda_test]
fn a_download_is_a_wait_only_where_it_is_waited_for_too_soon() -> Result<()> {
    let x = Tensor::ones(&[4], test_opts())?;
    let late = |pause| stall(&current()?, pause).and_then(|()| x.download::<f32>());
    late(MS)?.wait()?;
    let trace = Trace::record(test_device(), || {
        late(60 * MS)?.wait()?;
        late(20 * MS)?.wait_timeout(Duration::from_secs(60))?;
        let early = late(Duration::ZERO)?;
        while !early.is_complete() {
            nap(MS)?;
        }
        early.wait()
    })?;
    let found = Vec::from_iter(trace.waits().into_iter().map(|wait| (wait.op, wait.count)));
    assert_eq!(found, [("Download::wait".into(), 1), ("Download::wait_timeout".into(), 1)]);
    Ok(())
}
