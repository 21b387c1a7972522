//! Saving a run to one path, and resuming it from there.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use super::files::Files;
use super::{RestoreOptions, Resumable, format, parts};
use crate::SharedTensor;
use crate::error::{Error, Result, Site, ensure, notice};
use crate::raw::exit;
use crate::raw::observe::{self, Event};
use crate::resume::{self, Entries, Weights};

/// Saves a run to one path, and resumes it from there.
///
/// Dropping the saver waits for any save in the background, and prints the error if that save failed.
#[derive(Debug)]
pub struct Saver {
    files: Files,
    options: RestoreOptions,
    writer: Option<JoinHandle<Result<()>>>,
}

impl Saver {
    /// A saver for this path. Nothing is read or written yet.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let files = Files { newest: path.into(), count: 1 };
        Self { files, options: RestoreOptions::default(), writer: None }
    }

    /// Keeps the last `count` checkpoints: the newest at the path, and earlier ones with `.1`, `.2`
    /// and so on added to it. It is 1 unless set, and zero is taken as one.
    ///
    /// Whatever the count, once the parameters stop being finite, the last finite checkpoint is kept as `.1`.
    #[must_use]
    pub fn keep(mut self, count: usize) -> Self {
        self.files.count = count.max(1);
        self
    }

    /// Sets the fields that [`resume`](Self::resume) leaves out, or that may be new. Saves still
    /// have them all.
    #[must_use]
    pub fn restore_options(mut self, options: RestoreOptions) -> Self {
        self.options = options;
        self
    }

    /// Restores the run if there is a file, and returns whether there was.
    ///
    /// A file that is damaged or does not fit is an error, so that the next save cannot replace it unnoticed. It is
    /// also an error if the file is missing but earlier checkpoints are beside it.
    #[track_caller]
    pub fn resume(&mut self, state: &mut (impl Resumable + ?Sized)) -> Result<bool> {
        let site = Site::here("Saver::resume");
        let Some(entries) = self.read(site)? else { return Ok(false) };
        self.restore(entries, state, site).map(|()| true)
    }

    pub(crate) fn read(&mut self, site: Site) -> Result<Option<Entries>> {
        self.wait()?;
        self.files.sweep();
        let (path, earlier) = (&self.files.newest, self.files.earlier(1));
        if fs::exists(path).is_ok_and(|exists| !exists) {
            let (path, second) = (path.display(), earlier.display());
            ensure!(
                !earlier.exists(),
                site,
                Io,
                "there is no {path}, but there is {second}; rename that to resume from it, or delete it to start afresh"
            );
            return Ok(None);
        }
        format::read(path, site).map(Some).map_err(|error| self.with_advice(error, site))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.files.newest
    }

    /// For a checkpoint that cannot be read.
    fn with_advice(&self, error: Error, site: Site) -> Error {
        let earlier = self.files.earlier(1);
        match earlier.exists() {
            true => {
                let advice = format!("the checkpoint before it is {}", earlier.display());
                site.error(error.kind(), format!("{}; {advice}", error.message()))
            }
            false => error,
        }
    }

    pub(crate) fn restore(
        &self,
        mut entries: Entries,
        state: &mut (impl Resumable + ?Sized),
        site: Site,
    ) -> Result<()> {
        let (path, earlier) = (self.files.newest.display(), self.files.earlier(1));
        let weights = resume::weights_of(state, site)?;
        parts::assemble(&mut entries, self.path(), &weights.cuts, site)
            .map_err(|error| self.with_advice(error, site))?;
        let non_finite = weights.non_finite(&entries)?;
        resume::restore(entries, None, &self.options, state, site)
            .map_err(|error| error.within(&path))?;
        if let Some(key) = non_finite.first().filter(|_| earlier.exists()) {
            let earlier = earlier.display();
            notice(format_args!(
                "{key} is not finite in {path}; to go back, rename {earlier} to it"
            ));
        }
        Ok(())
    }

    /// Saves the run, and returns once it is on the disk.
    #[track_caller]
    pub fn save(&mut self, state: &mut (impl Resumable + ?Sized)) -> Result<()> {
        let site = Site::here("Saver::save");
        self.wait()?;
        self.files.add(&resume::snapshot(state, site)?, &resume::weights_of(state, site)?, site)
    }

    /// Copies the run to the host's memory, and leaves the writing to a thread.
    ///
    /// It first [`wait`](Self::wait)s for the previous save. If that failed, its error is returned and no new save
    /// starts.
    #[track_caller]
    pub fn save_in_background(&mut self, state: &mut (impl Resumable + ?Sized)) -> Result<()> {
        let site = Site::here("Saver::save_in_background");
        self.wait()?;
        self.start_writing(resume::snapshot(state, site)?, resume::weights_of(state, site)?, site)
    }

    /// The save before must have been waited for.
    pub(crate) fn start_writing(
        &mut self,
        entries: Entries,
        weights: Weights,
        site: Site,
    ) -> Result<()> {
        let (files, mut shared) = (self.files.clone(), Vec::new());
        for (key, tensor) in entries {
            shared.push((key, SharedTensor::new(tensor)?));
        }
        exit::guard_present_state();
        let write = move || {
            let _running = exit::postpone();
            let entries = shared.into_iter().map(|(key, tensor)| Ok((key, tensor.into_tensor()?)));
            files.add(&entries.collect::<Result<_>>()?, &weights, site)
        };
        self.writer = Some(thread::Builder::new().name("flodl-saver".to_owned()).spawn(write)?);
        Ok(())
    }

    /// Returns once any save in the background is on the disk, or has failed.
    #[track_caller]
    pub fn wait(&mut self) -> Result<()> {
        let site = Site::here("Saver::wait");
        observe::report(site, Event::HostWork("uses a saver"))?;
        self.join_writer(site)
    }

    fn join_writer(&mut self, site: Site) -> Result<()> {
        let outcome = self.writer.take().map_or(Ok(Ok(())), JoinHandle::join);
        outcome.unwrap_or_else(|panic| Err(site.panicked("the saver's thread", &*panic)))
    }
}

impl Drop for Saver {
    fn drop(&mut self) {
        if let Err(error) = self.join_writer(Site::here("Saver::wait")) {
            notice(format_args!("a checkpoint was not saved: {error}"));
        }
    }
}
