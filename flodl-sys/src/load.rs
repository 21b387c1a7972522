//! Finds and loads libtorch, then the shim, on first use.

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fmt, fs};

use crate::libtorch::{Libtorch, Version};
use crate::platform::SharedObject;
use crate::{Core, Cuda};

// Defines BUILT_FOR, BUILT_WITH, CORE_SHIM, CUDA_SHIM and KERNEL_HEADERS.
include!(concat!(env!("OUT_DIR"), "/built.rs"));

/// Where pip puts NVIDIA's libraries and headers, from libtorch's folder.
pub(crate) const NVIDIA_WHEELS: &str = "../nvidia/cu13";

/// libtorch and the shim, loaded.
#[derive(Debug)]
pub struct Library {
    /// The folder that libtorch came from.
    pub root: PathBuf,
    /// Its major, minor and patch numbers.
    pub version: (u8, u8, u8),
    /// The functions that every build has.
    pub core: Core,
    /// The CUDA functions, or why there are none. Having them does not mean having a GPU.
    pub cuda: Result<Cuda, String>,
}

/// Why libtorch could not be loaded, and what to do about it.
#[derive(Clone, Debug)]
pub struct LoadError {
    cause: String,
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "cannot load libtorch {BUILT_FOR}: {}. Run `pip install torch=={BUILT_FOR}`, or set \
             LIBTORCH to the folder that holds that version's lib/libtorch_cpu.so",
            self.cause
        )
    }
}

impl std::error::Error for LoadError {}

/// Loads the library on the first call. Later calls give the same answer.
#[inline]
pub fn library() -> Result<&'static Library, &'static LoadError> {
    static LIBRARY: OnceLock<Result<Library, LoadError>> = OnceLock::new();
    LIBRARY.get_or_init(|| find().and_then(load).map_err(|cause| LoadError { cause })).as_ref()
}

fn find() -> Result<Libtorch, String> {
    if let Some(path) = env::var_os("LIBTORCH").filter(|path| !path.is_empty()) {
        let path = Path::new(&path);
        return suitable(Libtorch::near(path))
            .map_err(|found| format!("LIBTORCH is {}, which has {found}", path.display()));
    }
    suitable(Libtorch::near(Path::new(BUILT_WITH))).or_else(|at_build| {
        suitable(Libtorch::of_python()).map_err(|in_python| {
            format!("{BUILT_WITH} has {at_build}, and the Python environment has {in_python}")
        })
    })
}

/// Loading cannot be undone, so a candidate that is plainly wrong is passed over beforehand.
fn suitable(candidate: Option<Libtorch>) -> Result<Libtorch, String> {
    let libtorch = candidate.ok_or("no libtorch")?;
    match libtorch.version() {
        Some(version) if version != BUILT_FOR => Err(format!("version {version}")),
        _ => Ok(libtorch),
    }
}

fn load(libtorch: Libtorch) -> Result<Library, String> {
    // SAFETY: this is the libtorch that the user chose, or that the build did.
    let torch = unsafe { SharedObject::open(&libtorch.library("torch_cpu")) }?;
    let found = match loaded_version(&torch) {
        Some(BUILT_FOR) => None,
        Some(version) => Some(format!("version {version}")),
        None => Some("an older version".to_owned()),
    };
    if let Some(found) = found {
        return Err(format!("{} has {found}", libtorch.root.display()));
    }
    // libtorch decides at its first use whether it has CUDA, so that half cannot wait.
    let cuda = load_cuda(&libtorch);
    // SAFETY: the shim was built from this crate's header, for this version of libtorch.
    let core = unsafe { Core::bind(&SharedObject::from_bytes(CORE_SHIM)?) }?;
    // SAFETY: no other thread has the functions yet, and an error's message is a C string.
    if let Some(error) = unsafe { (core.init)().as_ref().map(|e| CStr::from_ptr(e.message)) } {
        return Err(error.to_string_lossy().into_owned());
    }
    let Version(major, minor, patch) = BUILT_FOR;
    Ok(Library { root: libtorch.root, version: (major, minor, patch), core, cuda })
}

fn loaded_version(torch: &SharedObject) -> Option<Version> {
    // SAFETY: the function is part of libtorch's stable C interface.
    let read = unsafe { torch.function::<extern "C" fn() -> u64>("aoti_torch_abi_version") };
    let [major, minor, patch, ..] = read.ok()?().to_be_bytes();
    Some(Version(major, minor, patch))
}

fn load_cuda(libtorch: &Libtorch) -> Result<Cuda, String> {
    if !cfg!(feature = "cuda") {
        return Err("flodl was built without CUDA; build with `--features cuda`".to_owned());
    }
    let failed = |cause: String| {
        format!(
            "the libtorch in {} has no usable CUDA libraries ({cause}); set LIBTORCH to a CUDA 13 \
             build of version {BUILT_FOR}",
            libtorch.root.display()
        )
    };
    // SAFETY: these belong to the libtorch that is loaded, and the shim was built for it.
    unsafe {
        SharedObject::open(&libtorch.library("torch_cuda")).map_err(failed)?;
        if let Some(builtins) = nvrtc_builtins(libtorch) {
            SharedObject::open(&builtins).map_err(failed)?;
        }
        Cuda::bind(&SharedObject::from_bytes(CUDA_SHIM).map_err(failed)?).map_err(failed)
    }
}

/// NVRTC asks for this library by name alone, and finds it in a wheel only if it is loaded.
fn nvrtc_builtins(libtorch: &Libtorch) -> Option<PathBuf> {
    fs::read_dir(libtorch.root.join(NVIDIA_WHEELS).join("lib"))
        .ok()?
        .flatten()
        .find(|entry| entry.file_name().to_string_lossy().starts_with("libnvrtc-builtins.so."))
        .map(|entry| entry.path())
}
