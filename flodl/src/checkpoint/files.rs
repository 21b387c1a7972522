//! One run's checkpoint file, and the earlier ones beside it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::{format, parts};
use crate::error::{Result, Site, notice};
use crate::io::{Draft, not_written};
use crate::resume::{Entries, Weights};

#[derive(Clone, Debug)]
pub(super) struct Files {
    pub newest: PathBuf,
    pub count: usize,
}

impl Files {
    pub fn earlier(&self, age: usize) -> PathBuf {
        let mut name = self.newest.clone().into_os_string();
        name.push(format!(".{age}"));
        name.into()
    }

    /// Writes a new checkpoint. No old file is touched until the new one is whole, and the path always holds a file.
    pub fn add(&self, entries: &Entries, weights: &Weights, site: Site) -> Result<()> {
        self.sweep();
        let draft = format::draft(&self.newest, entries, site)?;
        let non_finite = weights.non_finite(entries)?;
        let _turn = self.wait_for_turn();
        parts::check_present(entries, &self.newest, site)?;
        let count = match non_finite.first() {
            Some(key) => self.count_that_keeps_the_best(key, non_finite.len(), weights, site),
            None => self.count,
        };
        if count > 1 && self.newest.exists() {
            let second = self.earlier(1);
            self.vacate_second(count).map_err(|error| not_written(error.into(), &second, site))?;
            duplicate(&self.newest, &second, site)?;
        }
        draft.publish()?;
        parts::sweep(&self.newest, site);
        Ok(())
    }

    /// How many files to rotate when the new checkpoint has `non_finite` weights that are not finite. An older file with
    /// fewer such weights is kept as `.1`, and later saves leave it there.
    fn count_that_keeps_the_best(
        &self,
        key: &str,
        non_finite: usize,
        weights: &Weights,
        site: Site,
    ) -> usize {
        let non_finite_in = |path: &Path| {
            let keys = format::read(path, site).and_then(|entries| weights.non_finite(&entries));
            keys.map_or(usize::MAX, |keys| keys.len())
        };
        let (newest, second) = (non_finite_in(&self.newest), non_finite_in(&self.earlier(1)));
        if newest.min(second) >= non_finite {
            return self.count;
        }
        notice(format_args!(
            "{key} is not finite in {}; the last checkpoint from before that is kept as {}",
            self.newest.display(),
            self.earlier(1).display()
        ));
        if second < newest { 1 } else { self.count.max(2) }
    }

    /// Other savers move none of the folder's files until this is dropped. A lock on the folder
    /// needs no file, and ends with its process. Not every file system has it.
    fn wait_for_turn(&self) -> Option<File> {
        File::open(folder_of(&self.newest)).ok().filter(|folder| folder.lock().is_ok())
    }

    /// Frees the name `.1` by renaming `.1` to `.2` and so on, up to the first unused number or over the oldest file.
    fn vacate_second(&self, count: usize) -> io::Result<()> {
        let oldest = count - 1;
        let gap = (1..oldest).find(|&age| !self.earlier(age).exists()).unwrap_or(oldest);
        if self.earlier(gap).exists() {
            fs::remove_file(self.earlier(gap))?;
        }
        (1..gap).rev().try_for_each(|age| fs::rename(self.earlier(age), self.earlier(age + 1)))
    }

    /// Deletes what killed saves have left.
    pub fn sweep(&self) {
        Draft::sweep(&self.newest);
    }
}

pub(super) fn folder_of(path: &Path) -> PathBuf {
    Path::new(".").join(path.parent().unwrap_or(path))
}

/// A copy is only for file systems without hard links.
fn duplicate(from: &Path, to: &Path, site: Site) -> Result<()> {
    if fs::canonicalize(from).and_then(|from| fs::hard_link(from, to)).is_ok() {
        return Ok(());
    }
    Draft::sweep(to);
    Draft::filled(to, site, |out| Ok(io::copy(&mut File::open(from)?, out).map(drop)?))?.publish()
}
