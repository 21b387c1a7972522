//! Turns the frames of a video into the events that an event camera would have given.

#[path = "support/command.rs"]
mod command;
#[path = "event_camera/flags.rs"]
mod flags;
#[path = "event_camera/frames.rs"]
mod frames;
#[path = "support/images.rs"]
mod images;
#[path = "event_camera/preview.rs"]
mod preview;
#[path = "event_camera/rows.rs"]
mod rows;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use flodl::event_camera::EventCamera;
use flodl::prelude::*;

use command::{Fallible, exit_code, parse_device};
use frames::Frames;
use rows::RowFile;

/// Simulates an event camera on the frames of a video.
#[derive(Parser)]
struct Args {
    /// A folder of images, or a .npy stack of 8-bit frames: [frames, height, width] or [frames, height, width, 3]
    input: PathBuf,
    /// Frames per second; the time between two is rounded to a microsecond
    #[arg(long, value_name = "N", value_parser = parse_period)]
    fps: Period,
    /// The file for the events, as int64 rows of x, y, microseconds and polarity (ON is 1)
    #[arg(long, value_name = "EVENTS.npy")]
    out: PathBuf,
    /// The file for a picture of the busiest interval [default: EVENTS.png]
    #[arg(long, value_name = "FILE.png")]
    preview: Option<PathBuf>,
    /// cpu, cuda or cuda:N [default: a GPU if there is one]
    #[arg(long, value_parser = parse_device)]
    device: Option<Device>,
    #[command(flatten, next_help_heading = "Sensor")]
    sensor: flags::Flags,
}

/// The microseconds from one frame to the next.
#[derive(Clone, Copy)]
struct Period(u32);

fn parse_period(fps: &str) -> Result<Period, &'static str> {
    let fps = fps.parse::<f64>().ok().filter(|fps| (1e-3..=1e6).contains(fps));
    fps.map(|fps| Period((1e6 / fps).round() as u32))
        .ok_or("expected a number from 0.001 to 1000000")
}

fn run(args: &Args) -> Fallible<()> {
    let device = args.device.unwrap_or_else(Device::best);
    let preview = args.preview.clone().unwrap_or_else(|| args.out.with_extension("png"));
    if preview == args.out {
        Err("the events and the preview need a file each")?;
    }
    let frames = Frames::open(&args.input, [&args.out, &preview])?;
    let first = frames.get(0)?;
    let mut camera =
        EventCamera::new([first.size(0)?, first.size(1)?], args.sensor.settings(), device)?;
    let mut file = RowFile::create(&args.out)?;

    let mut see = |index: usize, frame: &Tensor| {
        let events = camera.see(frame, index as i64 * i64::from(args.fps.0));
        events.map_err(|error| format!("{}: {}", frames.name(index), error.message()))
    };
    let mut busiest = (see(0, &first)?, first);
    for index in 1..frames.len() {
        let frame = frames.get(index)?;
        let events = see(index, &frame)?;
        file.write(&events.rows()?)?;
        if events.len() > busiest.0.len() {
            busiest = (events, frame);
        }
    }
    for draft in [preview::draw(&busiest.0, &busiest.1, &preview)?, file.finish()?] {
        draft.publish()?;
    }

    let (stats, mut out) = (camera.stats(), io::stdout());
    writeln!(
        out,
        "{} events from {} frames on {device}, in {}",
        stats.events,
        stats.frames,
        args.out.display()
    )?;
    Ok(writeln!(out, "the busiest interval is in {} (ON red, OFF blue)", preview.display())?)
}

fn main() -> ExitCode {
    exit_code(run(&Args::parse()))
}
