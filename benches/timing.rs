//! How near `profile::Bench` gets to CUPTI's durations. It prints one JSON object for each kernel and
//! state of the cache, in microseconds; `compare_timing.py` adds Triton's and makes the table.

use std::time::{Duration, Instant};

use flodl::prelude::*;
use flodl::profile::{Activity, ActivityKind, Bench, Timing, Trace};
use flodl::{CudaEvent, CudaEventFlags, cuda};
use serde_json::json;

const GPU: Device = Device::Cuda(0);

/// Elements, bytes and the side of `bf16` matrices.
const KERNELS: [(&str, usize); 10] = [
    ("add", 256),
    ("add", 1 << 20),
    ("copy", 1 << 30),
    ("matmul", 128),
    ("matmul", 512),
    ("matmul", 1024),
    ("matmul", 2048),
    ("matmul", 4096),
    ("matmul", 8192),
    ("matmul", 15360),
];

type Work = Box<dyn Fn() -> Result<()>>;

fn work((kind, size): (&str, usize)) -> Result<Work> {
    let x = match kind {
        "add" => Tensor::randn(&[size], GPU.into())?,
        "copy" => Tensor::randn(&[size / size_of::<f32>()], GPU.into())?,
        _ => Tensor::randn(&[size, size], TensorOptions::from(GPU).dtype(DType::BF16))?,
    };
    Ok(match kind {
        "add" => Box::new(move || (&x + &x).map(drop)),
        "copy" => Box::new(move || x.copy().map(drop)),
        _ => Box::new(move || x.matmul(&x).map(drop)),
    })
}

/// It runs for a fixed time, after a rest: the power limit slows a large product by up to a tenth
/// within a second, and must do so alike with the profiler and without.
fn bench(work: &Work, flush: bool) -> Result<Timing> {
    let once = Instant::now();
    work().and_then(|()| cuda::synchronize(GPU))?;
    if once.elapsed() > Duration::from_micros(500) {
        std::thread::sleep(Duration::from_secs(2));
    }
    Bench::new(GPU).flush_l2(flush).precision(0.0).time_limit(Duration::from_millis(300)).run(work)
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}

/// Two events around the work, on an idle GPU.
fn plain(work: &Work, flush: bool) -> Result<Duration> {
    let [start, end] =
        [CudaEvent::new(CudaEventFlags::Default)?, CudaEvent::new(CudaEventFlags::Default)?];
    let other_data = Tensor::zeros(&[cuda::properties(GPU)?.l2_cache / 2], GPU.into())?;
    let sample = |_| {
        flush.then(|| other_data.sum(..)).transpose()?;
        cuda::synchronize(GPU)?;
        start.record()?;
        work()?;
        end.record()?;
        end.synchronize()?;
        Ok(Duration::from_secs_f32(CudaEvent::elapsed_time(&start, &end)? / 1e3))
    };
    (0..31).map(sample).collect::<Result<_>>().map(median)
}

fn on_the_gpu(trace: &Trace) -> Vec<&Activity> {
    let is_work =
        |each: &&Activity| matches!(each.kind, ActivityKind::Kernel | ActivityKind::Memory);
    trace.activities().iter().filter(is_work).collect()
}

/// CUPTI's duration of the work, in another run of the same benchmark.
fn by_cupti(work: &Work, flush: bool) -> Result<Duration> {
    let parts = on_the_gpu(&Trace::record(GPU, work)?).len();
    let mut samples = 0;
    let trace = Trace::record(GPU, || bench(work, flush).map(|timing| samples = timing.samples()))?;
    // Each sample starts with the kernel that holds the stream, and ends with the work.
    let duration = |sample: &[&Activity]| {
        let (first, last) = (sample[sample.len() - parts], sample[sample.len() - 1]);
        last.start + last.duration - first.start
    };
    let all = on_the_gpu(&trace);
    Ok(median(
        all.rsplit(|each| each.name.contains("spin_kernel")).take(samples).map(duration).collect(),
    ))
}

fn main() -> Result<()> {
    eprintln!("flodl {}, on {}", env!("FLODL_COMMIT"), cuda::properties(GPU)?.name);
    let cases = || KERNELS.into_iter().flat_map(|kernel| [(kernel, false), (kernel, true)]);
    let microseconds = |time: Duration| time.as_nanos() as f64 / 1e3;
    // Once CUPTI has started, it stays; so all else comes first.
    let mut found = Vec::new();
    for (kernel, flush) in cases() {
        let work = work(kernel)?;
        found.push([bench(&work, flush)?.median(), plain(&work, flush)?].map(microseconds));
    }
    for ((kernel, flush), [flodl, plain]) in cases().zip(found) {
        let ((kind, size), cupti) = (kernel, microseconds(by_cupti(&work(kernel)?, flush)?));
        println!(
            "{}",
            json!({ "kind": kind, "size": size, "flushed": flush, "cupti": cupti, "flodl": flodl, "plain": plain })
        );
    }
    Ok(())
}
