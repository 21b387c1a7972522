//! The per-user folder of installed wheels. A set appears in it whole or not at all.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::Result;
use crate::installer::Installer;
use crate::platform::Platform;
use crate::wheels::WheelSet;

pub struct Cache {
    pub folder: PathBuf,
    pub platform: Platform,
    pub installers: Vec<Installer>,
    /// Tells the user what is about to be installed.
    pub announce: fn(&str),
}

impl Cache {
    /// The folder that holds `set`, after installing it if need be.
    pub fn provide(&self, set: &WheelSet) -> Result<PathBuf> {
        let home = self.folder.join(set.folder);
        let is_whole = || home.join(set.landmark).is_file();
        if is_whole() {
            return Ok(home);
        }
        let base = set.extends.map(|base| self.provide(base)).transpose()?;
        let installer = Installer::find(&self.installers)?;
        (self.announce)(&format!("{} into {}, once", set.description, home.display()));

        let lock = self.lock(set).map_err(|error| self.unwritable(error))?;
        if is_whole() {
            return Ok(home);
        }
        let staging = self.folder.join(format!("{}.partial", set.folder));
        let wheels = staging.join("wheels");
        let shared_lock = remove(&staging)
            .and_then(|()| lock.try_clone())
            .map_err(|error| self.unwritable(error))?;
        let installed =
            installer.install(set, self.platform, &staging, shared_lock).and_then(|()| {
                publish(set, base.as_deref(), &wheels, &home)
                    .map_err(|error| self.unwritable(error))
            });
        // What cannot be removed now is removed by the next attempt.
        let _ = remove(&staging);
        installed.map(|()| home)
    }

    /// Waits for any other build. The system releases the lock if its holders die.
    fn lock(&self, set: &WheelSet) -> io::Result<File> {
        fs::create_dir_all(&self.folder)?;
        let lock = File::create(self.folder.join(format!("{}.lock", set.folder)))?;
        lock.lock()?;
        Ok(lock)
    }

    fn unwritable(&self, error: io::Error) -> String {
        format!(
            "cannot install libtorch into {}: {error}.\n\
             Set FLODL_CACHE_DIR to a writable folder with 5 GB free.",
            self.folder.display()
        )
    }
}

fn publish(set: &WheelSet, base: Option<&Path>, wheels: &Path, home: &Path) -> io::Result<()> {
    if let Some(base) = base {
        link_tree(base, wheels)?;
    }
    // Cargo watches this file, and would build again if it were newer than this build.
    let long_ago = SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 30);
    File::open(wheels.join(set.landmark))?.set_modified(long_ago)?;
    remove(home)?;
    fs::rename(wheels, home)
}

fn remove(folder: &Path) -> io::Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

/// Adds the files of `from` to `to`, sharing their space where the file system can.
fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (source, copy) = (entry.path(), to.join(entry.file_name()));
        if entry.file_type()?.is_dir() {
            link_tree(&source, &copy)?;
        } else if !copy.exists() && fs::hard_link(&source, &copy).is_err() {
            fs::copy(&source, &copy)?;
        }
    }
    Ok(())
}
