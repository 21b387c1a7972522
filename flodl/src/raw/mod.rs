//! Owned handles and calls into `flodl-sys`: all of the crate's `unsafe`.
//!
//! Nothing here is public. Its functions are safe for the arguments that the floors above give
//! them: libtorch trusts some of an operator's inputs, and the typed wrapper checks those.

#![allow(unsafe_code)]

mod attention;
mod autograd;
mod borrowed;
pub mod c10d;
mod callback;
pub mod closure;
pub mod cuda;
mod diagnose;
pub mod dlpack;
pub mod exit;
pub mod exposed;
mod frozen;
mod generator;
pub mod inspect;
pub mod lend;
pub mod observe;
mod op;
mod op_info;
mod owned;
pub mod profiler;
mod status;
mod storage;
pub mod supply;
pub mod switch;
mod tensor;
pub mod thread_log;
pub mod threads;
mod value;
mod weak;

pub use attention::avoiding_cudnn_attention;
pub use autograd::Pass;
pub use flodl_sys::{
    Compilation, Unit, cache_folder, end_with_parent, has_nvidia_driver, peak_resident_memory,
    sleep_precisely, stop_signals,
};
pub use frozen::Frozen;
pub use generator::{GeneratorHandle, GeneratorScope, manual_seed};
pub(crate) use op::aten;
pub use op::{FromResults, Op, call, call_kernel, find as find_op};
pub use op_info::{OpInfo, Use};
pub use owned::{Owned, Results};
pub use storage::{Form, WeakStorage};
pub use tensor::{Handle, Layout, Metadata};
pub use value::{List, ToValue, Unset, Value, View};
pub use weak::WeakHandle;

use flodl_sys::{Core, FLODL_CPU, Library};

use crate::device::Device;
use crate::error::{ErrorKind, Result, Site};

/// Loads libtorch on the first call.
pub fn library(site: Site) -> Result<&'static Library> {
    exit::note_use();
    flodl_sys::library().map_err(|why| site.error(ErrorKind::LibtorchUnavailable, why.to_string()))
}

/// For code that holds a handle, which shows that the library was loaded.
fn loaded() -> &'static Core {
    exit::note_use();
    &flodl_sys::library().expect("a handle exists only once libtorch is loaded").core
}

/// The bytes of a value, in which padding reads as whatever it happens to hold.
pub fn bytes_of<T>(value: &T, site: Site) -> Result<Vec<u8>> {
    let (copy, mut bytes) = (library(site)?.core.copy_bytes, vec![0_u8; size_of::<T>()]);
    let from = std::ptr::from_ref(value).cast();
    // SAFETY: both have that many bytes. Rust may not read padding, but C may, and what it writes is set.
    unsafe { status::check(copy(bytes.as_mut_ptr().cast(), from, bytes.len()), site) }?;
    Ok(bytes)
}

fn device_from_code(code: i64) -> Device {
    usize::try_from(code).map_or(Device::Cpu, Device::Cuda)
}

/// An index too large for the code stays too large for any machine.
fn device_code(device: Device) -> i32 {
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
unsafe fn slice<'a, T>(data: *const T, len: usize) -> &'a [T] {
    // SAFETY: as the caller promises.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, len) } }
}
