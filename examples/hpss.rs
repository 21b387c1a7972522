//! Splits a recording into its tones and its beats, holding only one chunk of it at a time.

#[path = "support/command.rs"]
mod command;
#[path = "hpss/picture.rs"]
mod picture;
#[path = "hpss/recording.rs"]
mod recording;
#[path = "hpss/wav.rs"]
mod wav;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use flodl::io::Draft;
use flodl::prelude::*;
use flodl::signal::{Hpss, Parts, Stft};

use command::{Fallible, exit_code, parse_device};
use picture::Picture;
use recording::Recording;
use wav::Wav;

/// Writes harmonic.wav, percussive.wav and spectrogram.png for a recording.
#[derive(Parser)]
struct Args {
    /// A WAV, FLAC, Ogg Vorbis or MP3 file
    input: PathBuf,
    /// The folder to write to, which is made if need be
    out_dir: PathBuf,
    /// Samples in a frame
    #[arg(long, default_value_t = Stft::default().frame)]
    frame: usize,
    /// Samples from one frame to the next, up to half a frame
    #[arg(long, default_value_t = Stft::default().hop)]
    hop: usize,
    /// The odd size of both medians
    #[arg(long, default_value_t = Hpss::default().sizes[0])]
    median: usize,
    /// By how much a part must outweigh the other; above 1, some sound goes to neither
    #[arg(long, default_value_t = 1.0)]
    margin: f64,
    /// cpu, cuda or cuda:N [default: a GPU if there is one]
    #[arg(long, value_parser = parse_device)]
    device: Option<Device>,
}

fn run(args: &Args) -> Fallible<()> {
    let (device, folder) = (args.device.unwrap_or_else(Device::best), &args.out_dir);
    let mut separator = Hpss::default()
        .stft(Stft::default().frame(args.frame).hop(args.hop))
        .sizes([args.median; 2])
        .margins([args.margin; 2])
        .separator()?;
    let mut recording = Recording::open(&args.input)?;
    let format = recording.format();

    let mut tones = Draft::create(folder.join("harmonic.wav"))?;
    let mut beats = Draft::create(folder.join("percussive.wav"))?;
    let mut harmonic = Wav::start(&mut tones, format)?;
    let mut percussive = Wav::start(&mut beats, format)?;
    let mut picture = Picture::new(format.rate, device)?;
    let mut write = |parts: Parts| -> Fallible<()> {
        harmonic.write(&parts.harmonic)?;
        percussive.write(&parts.percussive)?;
        Ok(picture.add(&parts)?)
    };
    while let Some(samples) = recording.read()? {
        write(separator.push(&samples.to(device)?)?)?;
    }
    write(separator.finish()?)?;
    harmonic.finish()?;
    percussive.finish()?;
    for draft in [picture.finish(&folder.join("spectrogram.png"))?, tones, beats] {
        draft.publish()?;
    }

    let seconds = recording.samples_read() as f64 / f64::from(format.rate);
    let mut out = io::stdout();
    writeln!(out, "separated {seconds:.1} s of {format} on {device}, into {}:", folder.display())?;
    writeln!(out, "  harmonic.wav, percussive.wav")?;
    Ok(writeln!(out, "  spectrogram.png (from the top: both parts, harmonic, percussive)")?)
}

fn main() -> ExitCode {
    exit_code(run(&Args::parse()))
}
