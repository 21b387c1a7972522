//! Writing a file so that it is either as it was or whole.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempPath};

use crate::error::{Error, ErrorKind, Result, Site};
use crate::raw::observe::{self, Event};

/// Has `write` fill a new file beside `path`, syncs that to the disk and renames it into place.
pub(crate) fn replace(
    path: &Path,
    site: Site,
    write: impl FnOnce(&mut BufWriter<File>) -> Result<()>,
) -> Result<()> {
    Draft::filled(path, site, write)?.publish()
}

/// A file of your own that replaces the one at its path only once it is whole and on the disk.
///
/// Dropping it, or a kill, leaves whatever had the name. Writes are buffered, and their errors name the path.
///
/// ```
/// use std::io::Write;
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("labels.txt");
/// let mut labels = flodl::io::Draft::create(&path)?;
/// writeln!(labels, "cat")?;
/// assert!(!path.exists());
/// labels.publish()?;
/// assert_eq!(std::fs::read_to_string(&path)?, "cat\n");
/// # Ok::<(), flodl::Error>(())
/// ```
#[derive(Debug)]
pub struct Draft {
    out: BufWriter<File>,
    /// None where the file system has files without names, of which a kill leaves nothing.
    name: Option<TempPath>,
    target: PathBuf,
    site: Site,
}

impl Draft {
    /// An empty one. It makes the folder if need be, and follows a symbolic link.
    #[track_caller]
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        Self::create_at(path.as_ref(), Site::here("Draft::create"))
    }

    fn create_at(path: &Path, site: Site) -> Result<Self> {
        observe::report(site, Event::HostWork("writes a file"))?;
        let attempt = || {
            let (target, old) = (target_of(path), fs::metadata(path).ok());
            if old.as_ref().is_some_and(|old| !old.is_file()) {
                return Err(io::Error::other("it is a folder or a device"));
            }
            create_folder(folder_of(&target))?;
            let (file, name) = create(&target)?;
            // Not every file system has permissions.
            let _ = old.map(|old| file.set_permissions(old.permissions()));
            Ok(Self { out: BufWriter::new(file), name, target, site })
        };
        attempt().map_err(|error| not_written(error.into(), path, site))
    }

    /// One that `write` has filled, and that is on the disk.
    pub(crate) fn filled(
        path: &Path,
        site: Site,
        write: impl FnOnce(&mut BufWriter<File>) -> Result<()>,
    ) -> Result<Self> {
        let mut draft = Self::create_at(path, site)?;
        let filled = write(&mut draft.out).and_then(|()| Ok(draft.sync()?));
        filled.map(|()| draft).map_err(|error| not_written(error, path, site))
    }

    fn sync(&mut self) -> io::Result<()> {
        self.out.flush()?;
        self.out.get_ref().sync_all()
    }

    /// Puts it in its place.
    pub fn publish(mut self) -> Result<()> {
        let mut attempt = || -> io::Result<()> {
            self.sync()?;
            let (file, target) = (self.out.get_ref(), &self.target);
            match self.name.take() {
                Some(name) => name.persist(target)?,
                None if flodl_sys::link_unnamed(file, target).is_ok() => {}
                None => give_name(file, target)?.1.persist(target)?,
            }
            // The file's count of links has changed since it was synced.
            file.sync_all()?;
            File::open(folder_of(target))?.sync_all()
        };
        attempt().map_err(|error| not_written(error.into(), &self.target, self.site))
    }

    fn naming_path(&self, error: io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("cannot write {}: {error}", self.target.display()))
    }

    /// Deletes the named drafts of `path` whose writers were killed.
    pub(crate) fn sweep(path: &Path) {
        let target = target_of(path);
        let (prefix, entries) = (prefix_for(&target), fs::read_dir(folder_of(&target)));
        for entry in entries.into_iter().flatten().flatten() {
            // The lock is held until the name is gone, which `create_locked` relies on.
            if entry.file_name().to_string_lossy().starts_with(&prefix)
                && let Ok(file) = File::open(entry.path())
                && file.try_lock().is_ok()
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.out.write(bytes).map_err(|error| self.naming_path(error))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush().map_err(|error| self.naming_path(error))
    }
}

impl Seek for Draft {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.out.seek(to).map_err(|error| self.naming_path(error))
    }
}

/// An empty draft, with a name only if it must have one. Its lock tells `sweep` that its writer lives, on
/// the file systems that have locks.
fn create(target: &Path) -> io::Result<(File, Option<TempPath>)> {
    if let Ok(file) = flodl_sys::create_unnamed(folder_of(target)) {
        let _ = file.try_lock();
        return Ok((file, None));
    }
    hidden_beside(target, create_locked).map(|(file, name)| (file, Some(name)))
}

/// A hidden name, since a link cannot replace a file. Where links are refused it is that of a copy. The
/// file that comes with it holds the lock.
fn give_name(mut file: &File, target: &Path) -> io::Result<(File, TempPath)> {
    if let Ok(((), name)) = hidden_beside(target, |path| flodl_sys::link_unnamed(file, path)) {
        return Ok((file.try_clone()?, name));
    }
    let (mut copy, name) = hidden_beside(target, create_locked)?;
    let _ = copy.set_permissions(file.metadata()?.permissions());
    file.rewind()?;
    io::copy(&mut file, &mut copy)?;
    copy.sync_all().map(|()| (copy, name))
}

/// If a sweep takes the file before it is locked, the name counts as taken.
fn create_locked(path: &Path) -> io::Result<File> {
    let file = File::create_new(path)?;
    let is_swept = matches!(file.try_lock(), Err(TryLockError::WouldBlock)) || !path.exists();
    if is_swept { Err(io::ErrorKind::AlreadyExists.into()) } else { Ok(file) }
}

/// Gives `make` hidden names for drafts of `target`, until one is not taken.
fn hidden_beside<T>(
    target: &Path,
    make: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<(T, TempPath)> {
    let made =
        tempfile::Builder::new().prefix(&prefix_for(target)).make_in(folder_of(target), make);
    made.map(NamedTempFile::into_parts)
}

/// Through any symbolic link, which stays.
fn target_of(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A new folder's name is on the disk only once its parent is synced.
fn create_folder(folder: &Path) -> io::Result<()> {
    let is_new = |folder: &&Path| !folder.as_os_str().is_empty() && !folder.exists();
    let new = Vec::from_iter(folder.ancestors().take_while(is_new));
    fs::create_dir_all(folder)?;
    new.into_iter().try_for_each(|folder| File::open(folder_of(folder))?.sync_all())
}

/// The name itself may leave no room for more.
fn prefix_for(target: &Path) -> String {
    let mut sum = flate2::Crc::new();
    sum.update(target.file_name().unwrap_or_default().as_encoded_bytes());
    format!(".flodl-{:08x}-", sum.sum())
}

pub(crate) fn not_written(error: Error, path: &Path, site: Site) -> Error {
    let message = || format!("cannot write {}: {}", path.display(), error.message());
    if error.kind() == ErrorKind::Io { site.error(ErrorKind::Io, message()) } else { error }
}
