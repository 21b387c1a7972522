//! The bytes and the operations that a trace reports for four steps of one kernel each. `compare_roofline.py` puts
//! Nsight Compute's counts beside them.

use clap::{Parser, ValueEnum};
use flodl::nn::{LayerNorm, Linear};
use flodl::prelude::*;
use flodl::profile::Trace;
use serde_json::json;

#[derive(Parser)]
struct Args {
    /// [default: all]
    steps: Vec<Step>,
    /// Takes no trace, and ends with one replay, for another profiler
    #[arg(long)]
    untraced: bool,
    /// Given by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Step {
    Copy,
    Product,
    /// Its result is one tile wide, so the kernel has no cause to read its input twice
    Narrow,
    Norm,
}

const ROWS: usize = 1 << 17;
const WIDTH: usize = 2048;

fn main() -> Result<()> {
    let (args, device) = (Args::parse(), Device::Cuda(0));
    let linear = |outputs| Linear::builder(WIDTH, outputs).bias(false).build();
    let model = (linear(WIDTH)?, linear(128)?, LayerNorm::new(&[WIDTH])?);
    model.move_to(device)?;
    model.cast_to(DType::BF16)?;
    let x = Tensor::randn(&[ROWS, WIDTH], TensorOptions::from(device).dtype(DType::BF16))?;
    for &kind in if args.steps.is_empty() { Step::value_variants() } else { &args.steps } {
        // Another profiler sees a graph as a whole.
        let mut compiled = CompiledStep::new().max_graphs(0);
        let mut step = || {
            compiled.run([&x], |[x]| {
                no_grad(|| match kind {
                    Step::Copy => x.to_dtype(DType::F32),
                    Step::Product => model.0.forward(x),
                    Step::Narrow => model.1.forward(x),
                    Step::Norm => model.2.forward(x),
                })
            })
        };
        (0..5).try_for_each(|_| step().map(drop))?;
        if args.untraced {
            flodl::profile::span("counted", step)?;
            flodl::cuda::synchronize(device)?;
            continue;
        }
        for cost in Trace::of_model(&model, device, step)?.costs() {
            let (step, share) = (format!("{kind:?}").to_lowercase(), cost.share_of_limit());
            println!(
                "{}",
                json!({ "step": step, "bytes": cost.bytes, "flops": cost.flops, "share_of_limit": share })
            );
        }
    }
    Ok(())
}
