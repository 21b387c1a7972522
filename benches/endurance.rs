//! A whole run at a chosen scale: a threaded loader, a compiled step, a schedule, logs and checkpoints.
//! It prints the time, and the peak memory beyond the data, which should not grow with the scale.

use std::time::Instant;

use clap::Parser;
use flodl::checkpoint::{Resumable, Saver};
use flodl::data::{Loader, from_fn};
use flodl::metrics::{CsvLog, Mean, ScalarLog, TensorBoardLog};
use flodl::nn::{Dropout, Linear, Relu, Sequential, cross_entropy};
use flodl::optim::{AdamW, Schedule};
use flodl::prelude::*;
use flodl::{SharedTensor, cuda};
use serde_json::json;

#[derive(Parser)]
struct Args {
    /// The data and the steps, as multiples of the usual
    #[arg(long, default_value_t = 1)]
    scale: usize,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

const SAMPLES: usize = 60_000;
const FEATURES: usize = 256;
const EPOCHS: usize = 2;

#[derive(Resumable)]
struct Run {
    net: Sequential,
    optimizer: AdamW,
    schedule: Schedule,
}

fn main() -> Result<()> {
    let (samples, device) = (SAMPLES * Args::parse().scale, Device::best());
    let rows = SharedTensor::new(Tensor::randn(&[samples, FEATURES], Default::default())?)?;
    let dataset = from_fn(samples, move |index| Ok((rows.row(index)?, index % 10)));
    let mut loader = Loader::new(dataset, 100)?.shuffle(0).device(device);
    let net = Sequential::new().with(Linear::new(FEATURES, 128)?).with(Relu);
    let net = net.with(Dropout::new(0.1)?).with(Linear::new(128, 10)?);
    net.move_to(device)?;
    let mut optimizer = AdamW::new(net.parameters(), 1e-3)?;
    let schedule = Schedule::exponential(0.9999).start(&mut optimizer)?;
    let mut run = Run { net, optimizer, schedule };

    let folder = tempfile::tempdir()?;
    let mut saver = Saver::new(folder.path().join("run.safetensors")).keep(2);
    let mut log = (TensorBoardLog::create(&folder)?, CsvLog::open(folder.path().join("run.csv"))?);
    let (mut step, mean, start) = (CompiledStep::new(), Mean::new(device)?, Instant::now());
    for batch in (0..EPOCHS).flat_map(|_| loader.epoch()) {
        let (x, y) = batch?;
        step.run([&x, &y], |[x, y]| {
            run.optimizer.zero_grad();
            let loss = cross_entropy(&run.net.forward(x)?, y)?;
            loss.backward()?;
            run.optimizer.step()?;
            mean.add(&loss)
        })?;
        run.schedule.step(&mut run.optimizer)?;
        if run.schedule.steps().is_multiple_of(100) {
            log.log("loss", run.schedule.steps(), mean.take()?)?;
            saver.save_in_background(&mut run)?;
        }
    }
    saver.save(&mut run)?;

    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let peak = peak.and_then(|text| text.split_whitespace().next()?.parse::<usize>().ok());
    let data = samples * FEATURES * size_of::<f32>();
    let gpu = device.is_cuda().then(|| cuda::memory_stats(device)).transpose()?;
    let line = json!({
        "steps": run.schedule.steps(),
        "seconds": start.elapsed().as_secs_f32(),
        "data_mib": data >> 20,
        "other_host_mib": peak.map(|kib| (kib << 10).saturating_sub(data) >> 20),
        "gpu_mib": gpu.map(|memory| memory.peak_reserved >> 20),
    });
    println!("{line}");
    Ok(())
}
