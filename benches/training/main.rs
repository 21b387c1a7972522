//! flodl's side of the training benchmark. It measures and prints as `pytorch_steps.py` does.

mod accuracy;
mod encoder;
mod graph;
mod mobilenet;
mod narrow;
mod published;
mod small;
mod unet;
mod workloads;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use flodl::cuda;
use flodl::distributed::Group;
use flodl::prelude::*;
use flodl::profile::MemoryProfile;
use serde_json::{Value, json};
use workloads::{Mode, Spans, Task, Training, Workload};

/// Times a training step, and prints one JSON object for each workload and mode.
#[derive(Parser)]
struct Args {
    /// [default: all]
    workloads: Vec<Workload>,
    /// Instead of those, a model that `pytorch_steps.py --export` wrote
    #[arg(long, value_name = "FILE", conflicts_with_all = ["workloads", "batch"])]
    exported: Option<PathBuf>,
    /// cpu, cuda or cuda:N [default: a GPU if there is one]
    #[arg(long)]
    device: Option<Device>,
    #[arg(long, value_delimiter = ',', default_value = "eager,compiled")]
    modes: Vec<Mode>,
    #[arg(long, value_delimiter = ',', default_value = "none")]
    spans: Vec<Spans>,
    /// The samples in a batch [default: the workload's own]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// The GPU memory that a compiled step should keep within
    #[arg(long, value_name = "GIB")]
    budget: Option<f64>,
    /// Runs large linear layers in 8-bit floats
    #[arg(long)]
    fp8: bool,
    /// Averages the gradients over the ranks that torchrun started. With one, it shows what that costs
    #[arg(long)]
    data_parallel: bool,
    /// Takes at least this many steps before it reads the most memory held and the loss
    #[arg(long, value_name = "N", default_value_t = 200)]
    steps: usize,
    /// Instead of timing, takes this many steps and prints the memory in use after each tenth
    #[arg(long, value_name = "STEPS")]
    memory: Option<usize>,
    /// Instead of timing, compares the loss and the gradients with those of more precise steps
    #[arg(long, conflicts_with = "memory")]
    accuracy: bool,
    /// First trains an image classifier for this many steps, on images that it can learn from
    #[arg(long, value_name = "STEPS", default_value_t = 0, requires = "accuracy")]
    after: usize,
    /// Also prints what was fused, and the time of each kernel in one step
    #[arg(long)]
    explain: bool,
    /// Writes the report of a trace of the model to this HTML file
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Given by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = args.device.unwrap_or_else(Device::best);
    eprintln!("flodl {}, {}, on {device}", env!("FLODL_COMMIT"), env!("FLODL_COMPILER"));
    flodl::backend::set_cudnn_benchmark(true)?;
    let settings =
        args.modes.iter().flat_map(|&mode| args.spans.iter().map(move |&spans| (mode, spans)));
    if let Some(path) = &args.exported {
        let line = json!({ "workload": path.file_stem().and_then(|stem| stem.to_str()) });
        let task = || Task::exported(path, device);
        return settings
            .into_iter()
            .try_for_each(|own| measure(&args, task, own, line.clone(), device));
    }
    let all = Workload::value_variants();
    for &workload in if args.workloads.is_empty() { all } else { &args.workloads } {
        let batch = args.batch.map_or(workload.batch_size(), NonZeroUsize::get);
        let tokens = workload.tokens().map(|length| batch * length);
        let line = json!({ "workload": name(workload), "batch": batch, "tokens": tokens });
        for own @ (mode, _) in settings.clone().filter(|&(mode, _)| workload.has(mode)) {
            // Each dtype draws other masks, so dropout would hide the rounding.
            let task = || workload.task(mode, batch, !args.accuracy, device);
            measure(&args, task, own, line.clone(), device)?;
        }
    }
    Ok(())
}

/// Prints `line` with the figures of one run added.
fn measure(
    args: &Args,
    task: impl FnOnce() -> Result<Task>,
    (mode, spans): (Mode, Spans),
    mut line: Value,
    device: Device,
) -> Result<()> {
    flodl::manual_seed(0)?;
    if device.is_cuda() {
        cuda::empty_cache()?;
        cuda::reset_peak_memory(device)?;
    }
    (line["mode"], line["spans"]) = (json!(name(mode)), json!(name(spans)));
    let start = Instant::now();
    let training = &mut Training::new(task()?, mode, spans, device)?;
    if let Some(bytes) = args.budget.map(|gib| (gib * f64::from(1 << 30)) as usize) {
        training.compiled = training.compiled.take().map(|step| step.memory_budget(bytes));
    }
    training.is_fp8 = args.fp8;
    if args.data_parallel {
        training.join(&Group::builder().device(device).join()?)?;
    }
    line["parameters"] = json!(training.parameters());
    match args.memory {
        None if args.accuracy => accuracy::measure(training, args.after, &mut line)?,
        None => measure_time(training, device, start, args.steps, &mut line)?,
        Some(steps) => measure_memory(training, device, steps, &mut line)?,
    }
    line["eager_reasons"] = json!(training.compiled.as_ref().map(CompiledStep::eager_reasons));
    println!("{line}");
    if args.explain {
        training.compiled.iter().for_each(|step| eprintln!("{}", step.explain()));
    }
    if args.explain || args.report.is_some() {
        let trace = training.trace(device)?;
        let after = trace
            .costs()
            .iter()
            .filter(|own| own.origin.as_ref().is_some_and(|own| own.is_after_module));
        let (after, memory) = (
            after.map(|own| own.total).sum::<Duration>(),
            trace.memory().map_or(0, MemoryProfile::peak),
        );
        eprintln!(
            "{trace}\n\nafter a module: {after:?}; memory: {} MiB of {}",
            memory >> 20,
            trace.peak_memory >> 20
        );
        args.report.iter().try_for_each(|path| trace.save_report(path))?;
    }
    if let Some(timer) = training.timer.take() {
        eprintln!("{}", timer.finish()?);
    }
    Ok(())
}

fn name(choice: impl ValueEnum) -> Option<String> {
    Some(choice.to_possible_value()?.get_name().to_owned())
}

/// The seconds per step, over `count` steps.
fn run(training: &mut Training, device: Device, count: usize) -> Result<f64> {
    let start = Instant::now();
    for _ in 0..count {
        training.step()?;
    }
    if device.is_cuda() {
        cuda::synchronize(device)?;
    }
    Ok(start.elapsed().as_secs_f64() / count as f64)
}

/// The time of a step is the median of seven rounds of about 0.2 s, after a warm-up.
fn measure_time(
    training: &mut Training,
    device: Device,
    start: Instant,
    least_steps: usize,
    line: &mut Value,
) -> Result<()> {
    // Small steps are compiled last, at their fourth call.
    run(training, device, 4)?;
    let ready = start.elapsed().as_secs_f64();
    let count = ((0.2 / run(training, device, 3)?) as usize).max(3);
    let mut rounds = (0..7).map(|_| run(training, device, count)).collect::<Result<Vec<_>>>()?;
    rounds.sort_by(f64::total_cmp);
    line["step_ms"] = json!((rounds[3] * 1e7).round() / 1e4);
    line["ready_s"] = json!((ready * 10.0).round() / 10.0);

    let taken = 7 + rounds.len() * count;
    let steps = least_steps.max(taken + 1);
    run(training, device, steps - taken - 1)?;
    line["loss"] = json!(training.step()?.item::<f32>()?);
    line["steps"] = json!(steps);
    line["held_mib"] = json!(device_memory(device)?.map(|memory| memory.peak_reserved >> 20));
    for (unit, count) in [("samples_per_s", "batch"), ("tokens_per_s", "tokens")] {
        line[unit] = json!(line[count].as_f64().map(|count| (count / rounds[3]).round()));
    }
    Ok(())
}

fn measure_memory(
    training: &mut Training,
    device: Device,
    steps: usize,
    line: &mut Value,
) -> Result<()> {
    let (mut host, mut reserved) = (Vec::new(), Vec::new());
    for _ in 0..10 {
        run(training, device, steps / 10)?;
        let status = std::fs::read_to_string("/proc/self/status")?;
        let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
        host.push(resident.and_then(|text| text.split_whitespace().next()?.parse::<u64>().ok()));
        reserved.extend(device_memory(device)?.map(|memory| memory.reserved >> 10));
    }
    line["host_kib"] = json!(host);
    line["device_kib"] = json!(reserved);
    Ok(())
}

fn device_memory(device: Device) -> Result<Option<cuda::MemoryStats>> {
    device.is_cuda().then(|| cuda::memory_stats(device)).transpose()
}
