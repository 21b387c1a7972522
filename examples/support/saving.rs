//! The flags for checkpoints.

use std::path::PathBuf;

use flodl::Result;
use flodl::checkpoint::{Resumable, Saver};

#[derive(clap::Args)]
pub struct Flags {
    /// A file to save the run to, and to resume it from if it exists
    #[arg(long, value_name = "PATH")]
    checkpoint: Option<PathBuf>,
    /// Steps between checkpoints
    #[arg(long, value_name = "STEPS", default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..))]
    save_every: u64,
}

/// Does nothing without `--checkpoint`.
pub struct Saving {
    saver: Option<Saver>,
    every: u64,
}

impl Saving {
    /// Restores `run`, or else saves it, so that a path that cannot be written shows at once.
    pub fn start(args: &Flags, run: &mut impl Resumable) -> Result<Self> {
        let mut saver = args.checkpoint.as_ref().map(Saver::new);
        if let Some(saver) = &mut saver
            && !saver.resume(run)?
        {
            saver.save(run)?;
        }
        Ok(Self { saver, every: args.save_every })
    }

    pub fn after_step(&mut self, steps: u64, run: &mut impl Resumable) -> Result<()> {
        let due = self.saver.as_mut().filter(|_| steps.is_multiple_of(self.every));
        due.map_or(Ok(()), |saver| saver.save_in_background(run))
    }

    pub fn finish(self, run: &mut impl Resumable) -> Result<()> {
        self.saver.map_or(Ok(()), |mut saver| saver.save(run))
    }
}
