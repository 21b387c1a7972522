//! The headers that a source includes, and where the compiler finds them.

use std::fs;
use std::io::{self, Cursor};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use zip::ZipArchive;

use crate::error::{ErrorKind, Result, Site};
use crate::raw::cache_folder;

/// Headers that are available without unpacking the embedded archive, and that include no others.
const ALWAYS_THERE: [&str; 3] = ["<flodl.cuh>", "<cuda_fp16.h>", "<cuda_bf16.h>"];
/// Name prefixes of the headers that define `int64_t` or `uint64_t` as a `long long`.
const WITH_LONG_LONG: [&str; 6] =
    ["cuda/", "cub/", "thrust/", "cooperative_groups", "cuda_pipeline", "cuda_awbarrier"];

/// What follows each `#include`.
pub(super) fn includes(source: &str) -> impl Iterator<Item = &str> {
    source.lines().filter_map(|line| {
        Some(
            line.trim_start().strip_prefix('#')?.trim_start().strip_prefix("include")?.trim_start(),
        )
    })
}

pub(super) fn needs_packed(source: &str) -> bool {
    includes(source).any(|file| !ALWAYS_THERE.iter().any(|name| file.starts_with(name)))
}

pub(super) fn defines_long_long(source: &str) -> bool {
    includes(source).any(|file| {
        WITH_LONG_LONG.iter().any(|start| file.trim_start_matches(['<', '"']).starts_with(start))
    })
}

/// The folder of the headers that the binary carries. The first process to need them unpacks them into the cache.
pub(super) fn unpacked(archive: &[u8], site: Site) -> Result<&'static Path> {
    static FOLDER: OnceLock<io::Result<PathBuf>> = OnceLock::new();
    let folder = FOLDER.get_or_init(|| {
        unpack(
            archive,
            &cache_folder().ok_or_else(|| io::Error::other("there is no cache folder"))?,
        )
    });
    folder.as_deref().map_err(|error| {
        site.error(
            ErrorKind::Io,
            format!(
                "cannot unpack CUDA's headers: {error}; set FLODL_CACHE_DIR to a writable folder"
            ),
        )
    })
}

/// The folder appears whole or not at all.
fn unpack(archive: &[u8], cache: &Path) -> io::Result<PathBuf> {
    let folder = cache.join(format!("kernel-headers-{}", archive.len()));
    if !folder.exists() {
        fs::create_dir_all(cache)?;
        let draft = tempfile::tempdir_in(cache)?;
        let inside = draft.path().join("include");
        ZipArchive::new(Cursor::new(archive))?.extract(&inside)?;
        // Another process may have been quicker.
        fs::rename(inside, &folder)
            .or_else(|error| if folder.exists() { Ok(()) } else { Err(error) })?;
    }
    Ok(folder)
}
