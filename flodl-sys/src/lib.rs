//! The raw interface from flodl to libtorch and the CUDA runtime.
//!
//! **This crate is internal.** It changes with no notice, and `flodl` pins its exact version.
//!
//! Nothing is linked against libtorch. The build script compiles the C++ shim to shared objects
//! and embeds their bytes; [`library`] loads libtorch by its full path, then the shim, and returns
//! tables of the functions that `csrc/flodl.h` declares and documents.

#[macro_use]
mod declare;
mod cache_folder;
mod exit;
mod functions;
mod libtorch;
mod load;
mod nvrtc;
mod platform;
pub mod stop_signals;
mod types;

pub use cache_folder::cache_folder;
pub use exit::{at_exit_with_status, exit_without_teardown};
pub use functions::{Core, Cuda};
pub use load::{Library, LoadError, library};
pub use nvrtc::{Compilation, Nvrtc, Unit};
pub use platform::{
    at_exit, clear_lazily, create_unnamed, end_with_parent, has_nvidia_driver, link_unnamed,
    peak_resident_memory, sleep_precisely, wake_without_preempting,
};
pub use types::*;
