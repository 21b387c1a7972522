//! Times one run of a pipeline after another, and prints their seconds as JSON. `compare_pipelines.py`
//! runs it beside the references.

#[path = "../examples/support/command.rs"]
mod command;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use flodl::event_camera::{EventCamera, Events, Settings};
use flodl::prelude::*;
use flodl::signal::Hpss;

use command::{Fallible, exit_code, parse_device};

const PERIOD_US: i64 = 40_000;

#[derive(Parser)]
struct Args {
    pipeline: Pipeline,
    /// A .npy file of samples, or of frames
    input: PathBuf,
    #[arg(long, value_parser = parse_device, default_value = "cpu")]
    device: Device,
    /// Timed runs, after one that is not
    #[arg(long, default_value_t = 7)]
    runs: usize,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Pipeline {
    /// From samples on the device to both parts there
    Hpss,
    /// From frames on the host to sorted events on the device, with a new camera each time
    Events,
    /// Likewise, and on to rows on the host
    Rows,
}

/// How many events there were.
fn film(
    frames: &Tensor,
    device: Device,
    deliver: impl Fn(Events) -> Result<Events>,
) -> Result<usize> {
    let mut camera =
        EventCamera::new([frames.size(1)?, frames.size(2)?], Settings::default(), device)?;
    let see = |index| deliver(camera.see(&frames.select(0, index)?, index as i64 * PERIOD_US)?);
    let kept = (0..frames.size(0)? as isize).map(see).collect::<Result<Vec<_>>>()?;
    Ok(kept.iter().map(Events::len).sum())
}

fn run(Args { pipeline, input, device, runs, .. }: Args) -> Fallible<()> {
    let input = flodl::io::read_npy(input)?;
    let input = if matches!(pipeline, Pipeline::Hpss) { input.to(device)? } else { input };
    let once = || -> Result<(f64, usize)> {
        let start = Instant::now();
        let items = match pipeline {
            Pipeline::Hpss => Hpss::default().separate(&input)?.harmonic.numel(),
            Pipeline::Events => film(&input, device, Ok)?,
            Pipeline::Rows => {
                film(&input, device, |events| events.rows()?.to(Device::Cpu).map(|_| events))?
            }
        };
        if device.is_cuda() {
            flodl::cuda::synchronize(device)?;
        }
        Ok((start.elapsed().as_secs_f64(), items))
    };
    let (_, items) = once()?;
    let seconds = (0..runs).map(|_| Ok(once()?.0)).collect::<Result<Vec<_>>>()?;
    Ok(writeln!(io::stdout(), "{}", serde_json::json!({ "seconds": seconds, "items": items }))?)
}

fn main() -> ExitCode {
    exit_code(run(Args::parse()))
}
