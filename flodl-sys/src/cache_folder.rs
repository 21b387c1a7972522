//! The user's cache. The build script and the library both use this file.

use std::env;
use std::path::PathBuf;

/// Where installed wheels and compiled kernels go, if there is anywhere.
pub fn cache_folder() -> Option<PathBuf> {
    let setting = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    setting("FLODL_CACHE_DIR")
        .or_else(|| Some(setting("XDG_CACHE_HOME")?.join("flodl")))
        .or_else(|| Some(env::home_dir()?.join(".cache/flodl")))
        .filter(|folder| folder.is_absolute())
}
