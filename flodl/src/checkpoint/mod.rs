//! Saving a training run, and resuming it exactly.
//!
#![doc = include_str!("../../docs/checkpoints.md")]

mod files;
mod format;
pub(crate) mod parts;
mod saver;
mod stop;

pub use flodl_derive::Resumable;
pub use saver::Saver;
pub use stop::StopSignal;

pub use crate::resume::{Ledger, RestoreOptions, Resumable};

use std::fmt;
use std::path::Path;

use crate::error::{Result, Site};
use crate::raw::observe::{self, Event};
use crate::resume::{self, Entries};

/// A copy of a run's state and of the default generators, in the host's memory.
///
/// A [`Saver`] is the usual way to write a checkpoint file. Use this type to roll a run back without a file, or to
/// restore one field from a file.
#[derive(Clone)]
pub struct Checkpoint(Entries);

impl Checkpoint {
    /// Copies the state as it is now, which waits for the GPU. Nothing in it is changed.
    #[track_caller]
    pub fn of(state: &mut (impl Resumable + ?Sized)) -> Result<Self> {
        resume::snapshot(state, Site::here("Checkpoint::of")).map(Self)
    }

    /// Reads a file, and verifies its checksum. The shards of a sharded run are joined.
    #[track_caller]
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let (path, site) = (path.as_ref(), Site::here("Checkpoint::read"));
        let mut entries = format::read(path, site)?;
        parts::assemble(&mut entries, path, &Default::default(), site).map(|()| Self(entries))
    }

    /// Writes a file, which is replaced only once the new one is whole and on the disk.
    #[track_caller]
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        let site = Site::here("Checkpoint::write");
        observe::report(site, Event::HostWork("writes a file"))?;
        format::draft(path.as_ref(), &self.0, site)?.publish()
    }

    /// Sets the state and the default generators.
    ///
    /// If a key is missing, unexpected or of another shape, all stays as it was and the error lists
    /// them.
    #[track_caller]
    pub fn restore(&self, state: &mut (impl Resumable + ?Sized)) -> Result<()> {
        let site = Site::here("Checkpoint::restore");
        resume::restore(self.0.clone(), None, &RestoreOptions::default(), state, site)
    }

    /// Like [`restore`](Self::restore), with some fields left out or new.
    #[track_caller]
    pub fn restore_with(
        &self,
        state: &mut (impl Resumable + ?Sized),
        options: &RestoreOptions,
    ) -> Result<()> {
        resume::restore(
            self.0.clone(),
            None,
            options,
            state,
            Site::here("Checkpoint::restore_with"),
        )
    }

    /// Like [`restore`](Self::restore), for what was saved as the field `name` and nothing else.
    #[track_caller]
    pub fn restore_field(&self, name: &str, state: &mut (impl Resumable + ?Sized)) -> Result<()> {
        let site = Site::here("Checkpoint::restore_field");
        resume::restore(self.0.clone(), Some(name), &RestoreOptions::default(), state, site)
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Checkpoint").field(&self.0.keys()).finish()
    }
}
