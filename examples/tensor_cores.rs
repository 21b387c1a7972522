//! Tunes a tensor-core kernel, times it at some sizes, and compares that with a saved run, as a CI job would.

#[path = "support/command.rs"]
#[allow(dead_code)]
mod command;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use flodl::cuda::{self, Grid, Kernel};
use flodl::prelude::*;
use flodl::profile::{Bench, Results, Sweep};

use command::{Fallible, exit_code};

const SOURCE: &str = include_str!("tensor_cores.cu");
const SIDES: [usize; 2] = [1024, 2048];
const TOLERANCE: f64 = 0.02;

/// Tunes and times a matrix product on tensor cores.
#[derive(Parser)]
struct Args {
    /// Writes the times to this JSON file
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Fails if a time is over 2% longer than in this file
    #[arg(long, value_name = "FILE")]
    against: Option<PathBuf>,
    /// Has the kernel repeat a sixteenth of its work, to see a small slowdown caught
    #[arg(long)]
    slow_down: bool,
}

/// A block's part of the result, and its warps, each as rows and columns.
#[derive(Clone, Copy, Debug)]
struct Tiling {
    tile: [usize; 2],
    warps: [usize; 2],
}

const TILINGS: [Tiling; 5] = [
    Tiling { tile: [64, 64], warps: [2, 2] },
    Tiling { tile: [64, 128], warps: [2, 2] },
    Tiling { tile: [128, 64], warps: [4, 2] },
    Tiling { tile: [128, 128], warps: [2, 2] },
    Tiling { tile: [128, 128], warps: [2, 4] },
];

impl Tiling {
    fn kernel(self, device: Device) -> Result<Kernel> {
        let Self { tile: [height, width], warps: [down, across] } = self;
        Kernel::new(SOURCE, &format!("product<{height}, {width}, {down}, {across}>"), device)
    }

    fn grid(self, side: usize) -> Grid {
        Grid::new(
            [side / self.tile[1], side / self.tile[0]],
            [32 * self.warps[0] * self.warps[1], 1],
        )
    }
}

/// Two square matrices, and room for their product.
struct Problem {
    side: usize,
    factors: [Tensor; 2],
    product: Tensor,
}

impl Problem {
    fn new(side: usize, device: Device) -> Result<Self> {
        let draw = || Tensor::randn(&[side, side], TensorOptions::from(device).dtype(DType::F16));
        Ok(Self {
            side,
            factors: [draw()?, draw()?],
            product: Tensor::zeros(&[side, side], device.into())?,
        })
    }

    fn solve(&self, tiling: &Tiling, is_slowed: bool) -> Result<()> {
        let Self { side, factors: [a, b], product } = self;
        let (kernel, wasted) = (tiling.kernel(a.device())?, if is_slowed { side / 16 } else { 0 });
        // SAFETY: all three are square, and each of `SIDES` is a multiple of every tile's.
        unsafe {
            kernel.launch(tiling.grid(*side), &[a, b, product, &(*side as i32), &(wasted as i32)])
        }
    }

    fn bench(&self) -> Bench {
        Bench::new(self.product.device()).flops(2.0 * (self.side as f64).powi(3), DType::F16)
    }

    fn best_tiling(&self) -> Result<&'static Tiling> {
        self.bench().tune((SOURCE, self.side), &TILINGS, |tiling| self.solve(tiling, false))
    }
}

fn describe(problem: &Problem) -> Fallible<()> {
    let (tiling, [a, b]) = (problem.best_tiling()?, &problem.factors);
    problem.solve(tiling, false)?;
    let expected = a.to_dtype(DType::F32)?.matmul(&b.to_dtype(DType::F32)?)?;
    let error = ((&problem.product - &expected)?.abs()?.amax(..)? / expected.abs()?.amax(..)?)?
        .item::<f32>()?;
    if error.is_nan() || error > 1e-4 {
        return Err(format!("{tiling:?} has a relative error of {error}").into());
    }
    let (kernel, side) = (tiling.kernel(a.device())?, problem.side);
    let (resources, occupancy) = (kernel.resources()?, kernel.occupancy(tiling.grid(side))?);
    Ok(writeln!(io::stdout(), "side {side}: {tiling:?}\n  {resources}\n  {occupancy}")?)
}

fn run(args: &Args) -> Fallible<()> {
    let earlier = args.against.as_ref().map(Results::load).transpose()?;
    if let Err(reason) = cuda::check_available() {
        let has_files = args.save.is_some() || earlier.is_some();
        return if has_files {
            Err(reason.into())
        } else {
            Ok(writeln!(io::stdout(), "nothing can run: {}", reason.message())?)
        };
    }
    let device = Device::best();
    SIDES.iter().try_for_each(|&side| describe(&Problem::new(side, device)?))?;

    let results = Sweep::new("product").axis("side", SIDES).run(|(side,)| {
        let problem = Problem::new(side, device)?;
        let tiling = problem.best_tiling()?;
        problem.bench().run(|| problem.solve(tiling, args.slow_down))
    })?;
    writeln!(io::stdout(), "\n{results}")?;
    args.save.as_ref().map(|path| results.save(path)).transpose()?;
    if let Some(earlier) = earlier {
        let changes = results.against(&earlier)?;
        writeln!(io::stdout(), "\n{changes}")?;
        changes.check(TOLERANCE)?;
    }
    Ok(())
}

fn main() -> ExitCode {
    exit_code(run(&Args::parse()))
}
