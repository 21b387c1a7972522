//! Owned handles and calls into `flodl-sys`: all of the crate's `unsafe`.
//!
//! Nothing here is public. Its functions are safe for the arguments that the floors above give
//! them: libtorch trusts some of an operator's inputs, and the typed wrapper checks those.

#![allow(unsafe_code)]

mod attention;
mod autograd;
mod borrowed;
pub mod c10d;
mod call_site;
mod callback;
pub mod closure;
pub mod cuda;
mod diagnose;
pub mod dlpack;
pub mod exit;
pub mod exposed;
mod failure;
mod frozen;
mod generator;
mod generator_handle;
mod gpu;
mod handle;
mod holders;
pub mod hook;
mod host;
pub mod inspect;
pub mod lend;
mod library;
mod loans;
pub mod observe;
mod op;
mod op_info;
mod owned;
pub mod profiler;
mod results;
mod runtime;
mod status;
mod storage;
pub mod supply;
pub mod switch;
pub mod thread_log;
pub mod threads;
mod value;
mod waits;
mod weak;

pub use attention::avoiding_cudnn_attention;
pub use autograd::Pass;
pub use flodl_sys::{
    Compilation, Unit, cache_folder, end_with_parent, has_nvidia_driver, peak_resident_memory,
    sleep_precisely, stop_signals,
};
pub use frozen::Frozen;
pub use generator::{GeneratorScope, manual_seed};
pub use generator_handle::GeneratorHandle;
pub use handle::{Handle, Layout, Metadata};
pub use host::bytes_of;
pub use library::library;
pub(crate) use op::aten;
pub use op::{Op, call, call_kernel, find as find_op};
pub use op_info::{OpInfo, Use};
pub use owned::Owned;
pub use results::{FromResults, Results};
pub use storage::{Form, WeakStorage};
pub use value::{List, ToValue, Unset, Value, View};
pub use weak::WeakHandle;

use library::{device_code, device_from_code, loaded, slice};
