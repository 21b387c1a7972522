//! The loaded shim, and its conventions.

use flodl_sys::{Core, FLODL_CPU, Library};

use super::exit;
use crate::device::Device;
use crate::error::{ErrorKind, Result, Site};

/// Loads libtorch on the first call.
pub fn library(site: Site) -> Result<&'static Library> {
    exit::note_use();
    flodl_sys::library().map_err(|why| site.error(ErrorKind::LibtorchUnavailable, why.to_string()))
}

/// For code that holds a handle, which shows that the library was loaded.
pub fn loaded() -> &'static Core {
    exit::note_use();
    &flodl_sys::library().expect("a handle exists only once libtorch is loaded").core
}

pub fn device_from_code(code: i64) -> Device {
    usize::try_from(code).map_or(Device::Cpu, Device::Cuda)
}

/// An index too large for the code stays too large for any machine.
pub fn device_code(device: Device) -> i32 {
    match device {
        Device::Cpu => FLODL_CPU,
        Device::Cuda(index) => i32::try_from(index).unwrap_or(i32::MAX),
    }
}

/// Like `slice::from_raw_parts`, but an empty slice may have a null pointer.
///
/// # Safety
///
/// Unless `len` is zero, as for `slice::from_raw_parts`.
pub unsafe fn slice<'a, T>(data: *const T, len: usize) -> &'a [T] {
    // SAFETY: as the caller promises.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, len) } }
}
