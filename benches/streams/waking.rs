//! How soon an awaiting task wakes, and what waiting costs the host.

use std::time::{Duration, Instant};

use flodl::testing::stall;
use flodl::{CudaEvent, CudaStream, Result};
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

use crate::{GPU, process_status, quantile};

fn event_after(stream: &CudaStream, pause: Duration, blocking: bool) -> Result<CudaEvent> {
    let event = CudaEvent::builder().timing(false).blocking(blocking).build()?;
    stall(stream, pause)?;
    event.record_on(stream)?;
    Ok(event)
}

/// A tokio task's delay behind a thread that spins on the same event. The baseline is a task that
/// the spinning thread itself wakes, which leaves only the executor's own delay.
fn delays(runtime: &Runtime, samples: u64, work: impl Fn(u64) -> Duration) -> Result<String> {
    let stream = CudaStream::new(GPU)?;
    let mut delays = [Vec::new(), Vec::new()];
    for sample in 0..samples {
        let is_baseline = sample % 2 == 1;
        let event = event_after(&stream, work(sample), false)?;
        let (completion, (signal, signalled)) = (event.completion(), oneshot::channel::<()>());
        let task = runtime.spawn(async move {
            if is_baseline {
                drop(signalled.await)
            } else {
                completion.await?
            }
            Result::<_>::Ok(Instant::now())
        });
        while !event.query()? {}
        let finished = Instant::now();
        drop(signal);
        let woken = runtime.block_on(task).expect("the task does not panic")?;
        let delay = woken.saturating_duration_since(finished);
        delays[usize::from(is_baseline)].push(delay.as_secs_f64() * 1e6);
    }
    let [ours, baseline] = delays.map(|mut delays| {
        let [median, late] = [0.5, 0.99].map(|share| quantile(&mut delays, share));
        format!("{median:.0} µs (99th percentile {late:.0})")
    });
    Ok(format!("a task wakes after {ours}; woken by a spinning thread, {baseline}"))
}

/// The whole process's use of the CPU during `wait`, in percent of one core.
fn busy_share(wait: impl FnOnce() -> Result<()>) -> Result<f64> {
    let used = || {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: it writes one `timespec`.
        unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
        time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
    };
    let (start, before) = (Instant::now(), used());
    wait()?;
    Ok(100.0 * (used() - before) / start.elapsed().as_secs_f64())
}

pub fn run() -> Result<()> {
    let (runtime, stream) = (Runtime::new()?, CudaStream::new(GPU)?);
    let second = Duration::from_secs(1);
    let spinning = busy_share(|| event_after(&stream, second, false)?.synchronize())?;
    let blocking = busy_share(|| event_after(&stream, second, true)?.synchronize())?;
    let threads = process_status("Threads");
    let awaiting =
        busy_share(|| event_after(&stream, second, false)?.synchronize_timeout(Duration::MAX))?;
    println!(
        "CPU while waiting: {spinning:.0}% spinning, {blocking:.1}% blocking, {awaiting:.1}% awaiting"
    );
    let (short, long) = (|sample| Duration::from_micros(1000 + sample), Duration::from_millis(100));
    let repeated = busy_share(|| {
        (0..10).try_for_each(|_| runtime.block_on(event_after(&stream, long, false)?.completion()))
    })?;
    println!("CPU while awaiting {long:?} again and again: {repeated:.1}%");
    println!("after 1 to 2 ms, {}", delays(&runtime, 1000, short)?);
    println!("after {long:?} each time, {}", delays(&runtime, 30, |_| long)?);
    println!(
        "after 50 to 150 ms, {}",
        delays(&runtime, 30, |sample| long / 2 + long * (sample as u32 * 37 % 100) / 100)?
    );

    stall(&stream, 4 * second)?;
    let tasks: Vec<_> = (0..10_000).map(|_| runtime.spawn(stream.completion())).collect();
    let beside = delays(&runtime, 1000, short)?;
    let pending = tasks.iter().filter(|task| !task.is_finished()).count();
    println!(
        "{pending} pending futures take {} thread; beside them {beside}",
        process_status("Threads") - threads
    );
    tasks.into_iter().try_for_each(|task| runtime.block_on(task).expect("the task does not panic"))
}
