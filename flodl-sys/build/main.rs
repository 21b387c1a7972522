//! Finds or installs libtorch, and compiles the shim against it.

mod cache;
#[path = "../src/cache_folder.rs"]
mod cache_folder;
mod choose;
#[cfg(feature = "cuda")]
mod headers;
#[path = "../src/libtorch.rs"]
mod libtorch;
mod pip;
mod reuse;
mod shim;
mod wheels;

use std::path::{Path, PathBuf};
use std::{env, fs};

use cache::Cache;
use libtorch::{Libtorch, Version};

/// A message that names the cause and says what to do.
type Result<T> = std::result::Result<T, String>;

fn main() {
    if let Err(message) = build() {
        // Cargo shows these lines alone, and fails the build. An exit code would add a dump.
        message.lines().for_each(|line| println!("cargo::error={line}"));
    }
}

fn build() -> Result<()> {
    for variable in ["LIBTORCH", "FLODL_CACHE_DIR"] {
        println!("cargo::rerun-if-env-changed={variable}");
    }
    println!("cargo::rerun-if-changed=csrc");

    let target = env::var("TARGET").unwrap_or_default();
    if target != wheels::TARGET {
        return Err(format!("flodl supports only {}, and the target is {target}", wheels::TARGET));
    }
    // Before a download of gigabytes, not after.
    let compiler = shim::Compiler::find()?;
    let cuda = env::var_os("CARGO_FEATURE_CUDA").is_some();
    let (libtorch, version) = match setting("LIBTORCH") {
        Some(path) => choose::named(&path, cuda)?,
        None => (default_libtorch(cuda)?, wheels::DEFAULT_VERSION),
    };
    println!("cargo::rerun-if-changed={}", libtorch.library("torch_cpu").display());

    let out = setting("OUT_DIR").ok_or("Cargo did not set OUT_DIR")?;
    let toolkit = cuda.then(|| cache()?.provide(&wheels::CUDA_HEADERS)).transpose()?;
    let toolkit = toolkit.map(|folder| folder.join("nvidia/cu13"));
    #[cfg(feature = "cuda")]
    toolkit
        .iter()
        .try_for_each(|toolkit| headers::pack(&toolkit.join("include"), &out))
        .map_err(|error| format!("cannot pack the CUDA headers into {}: {error}", out.display()))?;
    compiler.build(&libtorch, toolkit.as_deref(), &out)?;
    describe(&libtorch, version, cuda, &out)
}

fn setting(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn default_libtorch(cuda: bool) -> Result<Libtorch> {
    match Libtorch::of_python() {
        Some(found) if choose::check(&found, cuda) == Ok(wheels::DEFAULT_VERSION) => Ok(found),
        _ => {
            let folder = cache()?.provide(if cuda { &wheels::CUDA } else { &wheels::CPU })?;
            Ok(Libtorch { root: folder.join("torch") })
        }
    }
}

fn cache() -> Result<Cache> {
    let folder = cache_folder::cache_folder()
        .ok_or("there is nowhere to install libtorch: set FLODL_CACHE_DIR to an absolute path")?;
    Ok(Cache { folder, pips: pip::usual_commands(), announce })
}

/// Cargo holds back a build script's output until it ends, so this writes to Cargo's own stream.
fn announce(message: &str) {
    use std::io::Write;
    let stream = format!("/proc/{}/fd/2", std::os::unix::process::parent_id());
    // In a regular file, Cargo's later lines would land on top of this one.
    let shown = !Path::new(&stream).is_file()
        && fs::File::options()
            .append(true)
            .open(&stream)
            .and_then(|mut stream| writeln!(stream, "\r{:>12} {message}", "Installing"))
            .is_ok();
    if !shown {
        println!("cargo::warning=the first build installs {message}");
    }
}

/// Tells the loader what was built.
fn describe(libtorch: &Libtorch, version: Version, cuda: bool, out: &Path) -> Result<()> {
    let embed = |name| format!("include_bytes!(concat!(env!(\"OUT_DIR\"), \"/{name}\"))");
    let source = format!(
        "const BUILT_FOR: Version = {version:?};\n\
         const BUILT_WITH: &str = {:?};\n\
         static CORE_SHIM: &[u8] = {};\n\
         static CUDA_SHIM: Option<&[u8]> = {};\n\
         pub(crate) static KERNEL_HEADERS: &[u8] = {};\n",
        libtorch.root.to_string_lossy(),
        embed("core.so"),
        if cuda { format!("Some({})", embed("cuda.so")) } else { "None".to_owned() },
        if cuda { embed("headers.zip") } else { "&[]".to_owned() },
    );
    fs::write(out.join("built.rs"), source)
        .map_err(|error| format!("cannot write to {}: {error}", out.display()))
}
