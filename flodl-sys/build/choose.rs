//! Decides whether a libtorch that the user already has will do.

use std::fs;
use std::path::Path;

use crate::Result;
use crate::libtorch::{Libtorch, Version};
use crate::platform::Platform;
use crate::wheels::{DEFAULT_VERSION, SUPPORTED_VERSIONS};

/// The libtorch that `LIBTORCH` names.
pub fn named(path: &Path, platform: Platform, cuda: bool) -> Result<(Libtorch, Version)> {
    let judge = || {
        if path.is_relative() {
            return Err("is not an absolute path".to_owned());
        }
        let libtorch = Libtorch::near(path).ok_or("has no lib/libtorch_cpu.so")?;
        let version = check(&libtorch, platform, cuda)?;
        Ok((libtorch, version))
    };
    judge().map_err(|fault| {
        format!(
            "LIBTORCH is {}, which {fault}.\nPoint it at a libtorch folder (such as \
             site-packages/torch), or unset it and flodl will install version {DEFAULT_VERSION}.",
            path.display()
        )
    })
}

/// Its version, or the rest of a sentence that says what is wrong with it.
pub fn check(libtorch: &Libtorch, platform: Platform, cuda: bool) -> Result<Version> {
    if let Some(own) = Platform::of_library(&libtorch.library("torch_cpu"))
        && own != platform
    {
        return Err(format!("is for {}, and the target is {}", own.processor, platform.processor));
    }
    let version = libtorch.version().ok_or("has no headers in include/")?;
    if !SUPPORTED_VERSIONS.contains(&(version.0, version.1)) {
        let (oldest, newest) = SUPPORTED_VERSIONS.into_inner();
        return Err(format!(
            "is version {version}; flodl supports {}.{} to {}.{}",
            oldest.0, oldest.1, newest.0, newest.1
        ));
    }
    if cuda {
        if !libtorch.library("torch_cuda").is_file() {
            return Err("is a build without CUDA, and the `cuda` feature is on".to_owned());
        }
        if let Some(flavour) = flavour(libtorch).filter(|flavour| !flavour.starts_with("cu13")) {
            return Err(format!("is a {flavour} build; the `cuda` feature needs CUDA 13"));
        }
    }
    Ok(version)
}

/// The `cu130` of `2.11.0+cu130`.
fn flavour(libtorch: &Libtorch) -> Option<String> {
    let read = |name| fs::read_to_string(libtorch.root.join(name));
    let text = read("version.py").or_else(|_| read("build-version")).ok()?;
    let (_, rest) = text.split_once("+cu")?;
    Some(format!("cu{}", rest.split(|c: char| !c.is_ascii_digit()).next()?))
}
