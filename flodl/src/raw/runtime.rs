//! Starting CUDA.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use flodl_sys::Cuda;

use super::failure::Failure;
use super::{holders, library};
use crate::error::{ErrorKind, Result, Site};

pub struct Runtime {
    pub api: &'static Cuda,
    pub device_count: usize,
}

static RUNTIME: OnceLock<Result<Runtime, String>> = OnceLock::new();
/// The switch of the race check, which must be on before the first tensor is made on a GPU.
pub static CHECKS_STREAMS: AtomicBool = AtomicBool::new(false);

pub fn started() -> Option<&'static Runtime> {
    RUNTIME.get()?.as_ref().ok()
}

pub fn runtime(site: Site) -> Result<&'static Runtime> {
    let library = library(site)?;
    let started = RUNTIME.get_or_init(|| {
        let api = library.cuda.as_ref().map_err(String::clone)?;
        if crate::environment::is_set("FLODL_CHECK_STREAMS") {
            CHECKS_STREAMS.store(true, Relaxed);
        }
        let mut count = 0;
        // SAFETY: it writes one integer.
        match unsafe { Failure::take((api.init)(&mut count)) } {
            None => {
                holders::start(api);
                Ok(Runtime { api, device_count: count as usize })
            }
            Some(failure) => Err(failure.message),
        }
    });
    started.as_ref().map_err(|cause| site.error(ErrorKind::CudaUnavailable, cause))
}

/// At least one, or the reason why there is none.
pub fn device_count(site: Site) -> Result<usize> {
    Ok(runtime(site)?.device_count)
}

/// The error with which every CUDA call now fails, if there is one.
pub fn lasting_failure() -> Option<Failure> {
    let runtime = started()?;
    // SAFETY: CUDA has started.
    unsafe { Failure::take((runtime.api.lasting_error)()) }
}

/// That of this thread's current device, for the message of another error.
pub fn current_index() -> Option<usize> {
    let mut index = 0;
    // SAFETY: it writes one integer.
    unsafe { Failure::take((started()?.api.current_device)(&mut index)) }
        .is_none()
        .then_some(index as usize)
}
