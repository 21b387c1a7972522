//! Finds or installs libtorch, and compiles the shim against it.

mod cache;
#[path = "../src/cache_folder.rs"]
mod cache_folder;
mod choose;
#[cfg(feature = "cuda")]
mod headers;
mod installer;
#[path = "../src/libtorch.rs"]
mod libtorch;
mod platform;
mod reuse;
mod shim;
mod wheels;

use std::path::{Path, PathBuf};
use std::{env, fs};

use cache::Cache;
use installer::Installer;
use libtorch::{Libtorch, Version};
use platform::Platform;

/// A message that names the cause and says what to do.
type Result<T> = std::result::Result<T, String>;

fn main() {
    if let Err(message) = build() {
        // Cargo shows these lines alone, and fails the build. An exit code would add a dump.
        message.lines().for_each(|line| println!("cargo::error={line}"));
    }
}

fn build() -> Result<()> {
    for variable in ["DOCS_RS", "FLODL_CACHE_DIR", "LIBTORCH"] {
        println!("cargo::rerun-if-env-changed={variable}");
    }
    println!("cargo::rerun-if-changed=csrc");

    let out = setting("OUT_DIR").ok_or("Cargo did not set OUT_DIR")?;
    if setting("DOCS_RS").is_some() {
        // That site has no network, and runs none of the code.
        return describe(Path::new(""), wheels::DEFAULT_VERSION, &[], &out);
    }
    let platform = Platform::of_target(&env::var("TARGET").unwrap_or_default())?;
    // Before a download of gigabytes, not after.
    let compiler = shim::Compiler::find()?;
    let cuda = cfg!(feature = "cuda");
    let (libtorch, version) = match setting("LIBTORCH") {
        Some(path) => choose::named(&path, platform, cuda)?,
        None => (default_libtorch(platform, cuda)?, wheels::DEFAULT_VERSION),
    };
    println!("cargo::rerun-if-changed={}", libtorch.library("torch_cpu").display());

    let toolkit = cuda.then(|| cache(platform)?.provide(&wheels::CUDA_HEADERS)).transpose()?;
    let toolkit = toolkit.map(|folder| folder.join("nvidia/cu13"));
    #[cfg(feature = "cuda")]
    toolkit
        .iter()
        .try_for_each(|toolkit| headers::pack(&toolkit.join("include"), &out))
        .map_err(|error| format!("cannot pack the CUDA headers into {}: {error}", out.display()))?;
    compiler.build(&libtorch, toolkit.as_deref(), &out)?;
    let built: &[_] = if cuda { &["core.so", "cuda.so", "headers.zip"] } else { &["core.so"] };
    describe(&libtorch.root, version, built, &out)
}

fn setting(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn default_libtorch(platform: Platform, cuda: bool) -> Result<Libtorch> {
    let will_do = |own: &_| choose::check(own, platform, cuda) == Ok(wheels::DEFAULT_VERSION);
    if let Some(found) = Libtorch::of_python().filter(will_do) {
        return Ok(found);
    }
    let folder = cache(platform)?.provide(if cuda { &wheels::CUDA } else { &wheels::CPU })?;
    Ok(Libtorch { root: folder.join("torch") })
}

fn cache(platform: Platform) -> Result<Cache> {
    let folder = cache_folder::cache_folder()
        .ok_or("there is nowhere to install libtorch: set FLODL_CACHE_DIR to an absolute path")?
        .join(platform.cache_folder);
    Ok(Cache { folder, platform, installers: Installer::usual(), announce })
}

/// Cargo holds back a build script's output until it ends, so this writes to Cargo's own stream.
fn announce(message: &str) {
    use std::io::Write;
    let shown = cargo_stream()
        .is_some_and(|mut stream| writeln!(stream, "\r{:>12} {message}", "Installing").is_ok());
    if !shown {
        println!("cargo::warning=the first build installs {message}");
    }
}

#[cfg(unix)]
fn cargo_stream() -> Option<fs::File> {
    let stream = PathBuf::from(format!("/proc/{}/fd/2", std::os::unix::process::parent_id()));
    // In a regular file, Cargo's later lines would land on top of ours.
    (!stream.is_file()).then(|| fs::File::options().append(true).open(stream).ok())?
}

/// This script must compile anywhere, to say that the system is not supported.
#[cfg(not(unix))]
fn cargo_stream() -> Option<fs::File> {
    None
}

/// Tells the loader which files were `built` in `out`, and for which libtorch.
fn describe(libtorch: &Path, version: Version, built: &[&str], out: &Path) -> Result<()> {
    let embed = |name| match built.contains(&name) {
        true => format!("include_bytes!(concat!(env!(\"OUT_DIR\"), \"/{name}\"))"),
        false => "&[]".to_owned(),
    };
    let source = format!(
        "const BUILT_FOR: Version = {version:?};\n\
         const BUILT_WITH: &str = {:?};\n\
         static CORE_SHIM: &[u8] = {};\n\
         static CUDA_SHIM: &[u8] = {};\n\
         pub(crate) static KERNEL_HEADERS: &[u8] = {};\n",
        libtorch.to_string_lossy(),
        embed("core.so"),
        embed("cuda.so"),
        embed("headers.zip"),
    );
    fs::write(out.join("built.rs"), source)
        .map_err(|error| format!("cannot write to {}: {error}", out.display()))
}
