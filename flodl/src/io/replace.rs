//! Writing a file so that it is either as it was or whole.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::Path;

use crate::error::{ErrorKind, Result, Site};

/// Has `write` fill a new file beside `path`, syncs that to the disk and renames it into place.
pub(super) fn replace(
    path: &Path,
    site: Site,
    write: impl FnOnce(&mut BufWriter<&File>) -> Result<()>,
) -> Result<()> {
    let attempt = || -> Result<()> {
        let folder =
            path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        fs::create_dir_all(folder)?;
        let draft = tempfile::Builder::new()
            .prefix(".flodl-")
            .make_in(folder, |path| File::create_new(path))?;
        let mut out = BufWriter::new(draft.as_file());
        write(&mut out)?;
        out.into_inner().map_err(io::IntoInnerError::into_error)?.sync_all()?;
        draft.persist(path).map_err(io::Error::from)?;
        Ok(File::open(folder)?.sync_all()?)
    };
    attempt().map_err(|error| match error.kind() {
        ErrorKind::Io => site
            .error(ErrorKind::Io, format!("cannot write {}: {}", path.display(), error.message())),
        _ => error,
    })
}

/// Fails if a key is there twice.
pub(super) fn check_keys<T>(named: &[(String, T)], site: Site) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    match named.iter().find(|(key, _)| !seen.insert(key)) {
        Some((key, _)) => {
            Err(site.error(ErrorKind::InvalidArgument, format!("{key} is given twice")))
        }
        None => Ok(()),
    }
}
