//! Times a kernel, follows a training run, and traces a few of its steps.
//!
//! It writes `trace.json` for Perfetto, `report.html` and `model.html` for a browser, and the loss as `metrics.csv`
//! and for TensorBoard.

#[path = "support/command.rs"]
mod command;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use flodl::data::{Loader, from_fn};
use flodl::metrics::{CsvLog, Mean, Progress, ScalarLog, TensorBoardLog};
use flodl::nn::{
    AdaptiveAvgPool2d, BatchNorm2d, Conv2d, Flatten, Linear, Relu, Sequential, cross_entropy,
};
use flodl::optim::AdamW;
use flodl::prelude::*;
use flodl::profile::{Bench, SpanTimer, Trace, span};
use flodl::{Generator, SharedTensor};

use command::{Fallible, exit_code, parse_device};

const CLASSES: usize = 10;
const STEPS: u64 = 50;
const TRACED_STEPS: usize = 8;

/// Profiles a kernel and a small training run.
#[derive(Parser)]
struct Args {
    /// The folder for the files
    #[arg(long, value_name = "DIR", default_value = "profile")]
    out: PathBuf,
    /// cpu, cuda or cuda:N [default: a GPU if there is one]
    #[arg(long, value_parser = parse_device)]
    device: Option<Device>,
    /// Runs the steps operation by operation, and not as a CUDA graph
    #[arg(long)]
    eager: bool,
}

fn time_kernels(device: Device) -> Fallible<()> {
    let side = if device.is_cuda() { 4096 } else { 512 };
    let x = Tensor::randn(&[side, side], device.into())?;
    let product = Bench::new(device).flops(2.0 * (side as f64).powi(3), DType::F32);
    writeln!(io::stdout(), "matmul of {side}: {}\n", product.run(|| x.matmul(&x))?)?;

    let silu = Bench::new(device).flush_l2(true).bytes(2 * x.numel() * size_of::<f32>());
    let silu = silu.variant("x · sigmoid(x)", || &x * x.sigmoid()).variant("silu", || x.silu());
    Ok(writeln!(io::stdout(), "{}\n", silu.compare()?)?)
}

/// Batches of pictures that are a class's own pattern, each a little brighter or darker.
fn batches(device: Device) -> Result<impl Iterator<Item = Result<(Tensor, Tensor)>>> {
    let (size, side) = if device.is_cuda() { (128, 64) } else { (16, 32) };
    let patterns =
        Generator::new(Device::Cpu, 0)?.randn(&[CLASSES, 3, side, side], Default::default())?;
    let patterns = SharedTensor::new(patterns)?;
    let pictures = from_fn(1 << 16, move |index| {
        let brightness = Tensor::randn(&[], Default::default())?;
        Ok(((patterns.row(index % CLASSES)? + brightness)?, index % CLASSES))
    });
    Ok(Loader::new(pictures, size)?.shuffle(0).device(device).epoch())
}

fn network(device: Device) -> Result<Sequential> {
    let width = if device.is_cuda() { 128 } else { 16 };
    let mut net = Sequential::new();
    for (from, stride) in [(3, 1), (width, 2), (width, 2)] {
        let conv = Conv2d::builder(from, width, 3).stride(stride).padding(1).build()?;
        net = net.with(conv).with(BatchNorm2d::new(width)?).with(Relu);
    }
    let net = net.with(AdaptiveAvgPool2d::new(1)).with(Flatten).with(Linear::new(width, CLASSES)?);
    net.move_to(device).map(|()| net)
}

fn run(args: &Args) -> Fallible<()> {
    let device = args.device.unwrap_or_else(Device::best);
    let mut log = (TensorBoardLog::create(&args.out)?, CsvLog::open(args.out.join("metrics.csv"))?);
    time_kernels(device)?;

    let (net, mut batches) = (network(device)?, batches(device)?);
    let mut optimizer = AdamW::new(net.parameters(), 1e-2)?;
    let mut compiled = CompiledStep::new();
    let mut step = || {
        let (images, labels) =
            span("data", || batches.next().expect("there are more batches than steps"))?;
        let mut learn = |[images, labels]: [&Tensor; 2]| {
            optimizer.zero_grad();
            let loss = span("forward", || cross_entropy(&net.forward(images)?, labels))?;
            span("backward", || loss.backward())?;
            span("optimizer", || optimizer.step())?;
            Ok(loss)
        };
        let batch = [&images, &labels];
        let loss = if args.eager { learn(batch) } else { compiled.run(batch, learn) }?;
        Ok((loss, images, labels))
    };

    let accuracy = |images: &Tensor, labels: &Tensor| {
        let right = span("check", || no_grad(|| net.forward(images))?.argmax(1)?.eq(labels))?;
        // Reading a value makes the host wait, and the report points at this line.
        right.to_dtype(DType::F64)?.mean(..)?.item::<f64>()
    };

    let (timer, mean) = (SpanTimer::start(device)?, Mean::new(device)?);
    let mut progress = Progress::new(STEPS).label("training");
    for done in 1..=STEPS {
        let (loss, images, labels) = span("step", &mut step)?;
        progress.step(&loss)?;
        mean.add(&loss)?;
        if done % 10 == 0 {
            log.log("loss", done, mean.take()?)?;
            log.log("accuracy", done, accuracy(&images, &labels)?)?;
        }
    }
    progress.finish()?;
    writeln!(io::stdout(), "{}\n", timer.finish()?)?;

    let trace = Trace::record(device, || {
        for done in 1..=TRACED_STEPS {
            let (_, images, labels) = span("step", &mut step)?;
            if done % 4 == 0 {
                accuracy(&images, &labels)?;
            }
        }
        Ok(())
    })?;
    trace.save_chrome_trace(args.out.join("trace.json"))?;
    trace.save_report(args.out.join("report.html"))?;
    Trace::of_model(&net, device, &mut step)?.save_report(args.out.join("model.html"))?;
    Ok(writeln!(
        io::stdout(),
        "{trace}\n\nwrote trace.json, report.html and model.html to {}",
        args.out.display()
    )?)
}

fn main() -> ExitCode {
    exit_code(run(&Args::parse()))
}
