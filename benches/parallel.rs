//! Times data-parallel steps on the CPU, and prints rank 0's milliseconds per step for each round, as JSON.
//! `compare_parallel.py` runs it beside PyTorch, and has the same workload.

use std::time::Instant;

use clap::Parser;
use flodl::distributed::{DataParallel, Group, Role, relaunch};
use flodl::nn::{Linear, Relu, Sequential, cross_entropy};
use flodl::optim::AdamW;
use flodl::prelude::*;

#[derive(Parser)]
struct Args {
    #[arg(long, default_value_t = 2)]
    ranks: usize,
    #[arg(long, default_value_t = 1024)]
    width: usize,
    /// The steps in a round
    #[arg(long, default_value_t = 20)]
    steps: usize,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

const BATCH: usize = 64;
const ROUNDS: usize = 5;

fn main() -> Result<()> {
    let Args { ranks, width, steps, .. } = Args::parse();
    if relaunch(ranks)? == Role::Launcher {
        return Ok(());
    }
    let group = Group::builder().device(Device::Cpu).join()?;
    let hidden =
        |net: Sequential, _| Result::<_>::Ok(net.with(Linear::new(width, width)?).with(Relu));
    let net = (0..4).try_fold(Sequential::new(), hidden)?.with(Linear::new(width, 10)?);
    let parallel = DataParallel::new(&net, &group)?;
    let mut optimizer = AdamW::new(net.parameters(), 1e-4)?;
    let x = Tensor::randn(&[BATCH, width], Default::default())?;
    let labels = Tensor::randint(0, 10, &[BATCH], Device::Cpu)?;
    let mut round = || {
        group.barrier()?;
        let start = Instant::now();
        for _ in 0..steps {
            optimizer.zero_grad();
            parallel.backward(&cross_entropy(&net.forward(&x)?, &labels)?, BATCH)?;
            optimizer.step()?;
        }
        Ok(start.elapsed().as_secs_f64() * 1e3 / steps as f64)
    };
    let times = (0..=ROUNDS).map(|_| round()).collect::<Result<Vec<_>>>()?;
    if group.rank() == 0 {
        println!("{:?}", &times[1..]);
    }
    Ok(())
}
