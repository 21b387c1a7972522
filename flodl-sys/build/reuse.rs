//! Built shims in the per-user cache. Cargo runs the build script anew for each profile, for `check`
//! and for each project, and compiling the shim takes a minute.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The variables that change what GCC or Clang makes of the same arguments.
const COMPILER_VARIABLES: [&str; 5] =
    ["COMPILER_PATH", "CPATH", "CPLUS_INCLUDE_PATH", "GCC_EXEC_PREFIX", "LIBRARY_PATH"];

/// What matters of a compiler's command. It also has Cargo's variables, which differ between builds.
pub fn essence(command: &Command) -> Vec<&OsStr> {
    let settings =
        command.get_envs().filter(|(name, _)| COMPILER_VARIABLES.iter().any(|known| name == known));
    let settings = settings.flat_map(|(name, value)| [name, value.unwrap_or_default()]);
    [command.get_program()].into_iter().chain(command.get_args()).chain(settings).collect()
}

/// The place of one built file.
pub struct Slot(PathBuf);

impl Slot {
    /// `recipe` must cover all that decides the result, but for the files under `sources`.
    pub fn new(folder: &Path, recipe: impl Hash, sources: &Path) -> io::Result<Self> {
        let mut hasher = DefaultHasher::new();
        recipe.hash(&mut hasher);
        hash_tree(sources, &mut hasher)?;
        Ok(Self(folder.join(format!("{:016x}", hasher.finish()))))
    }

    /// Copies the file to `output`, and says whether there was one.
    pub fn fetch(&self, output: &Path) -> bool {
        fs::copy(&self.0, output).is_ok()
    }

    /// The file appears whole or not at all.
    pub fn keep(&self, output: &Path) -> io::Result<()> {
        fs::create_dir_all(self.0.parent().unwrap_or(&self.0))?;
        let draft = self.0.with_extension(std::process::id().to_string());
        fs::copy(output, &draft)?;
        File::open(&draft)?.sync_all()?;
        fs::rename(draft, &self.0)
    }
}

fn hash_tree(folder: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    let mut paths: Vec<_> =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
    paths.sort();
    for path in paths {
        path.hash(hasher);
        if path.is_dir() {
            hash_tree(&path, hasher)?;
        } else {
            fs::read(&path)?.hash(hasher);
        }
    }
    Ok(())
}
