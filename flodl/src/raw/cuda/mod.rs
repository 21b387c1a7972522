//! The CUDA runtime's graphs, kernels and memory. Higher floors get its handles from here too.

mod addresses;
mod graph;
pub mod ipc;
pub mod kernel;
mod pinned;
mod pinned_pool;
mod redirect;

pub use addresses::AddressRange;
pub use graph::{GraphHandle, mark_capture, try_out};
pub use pinned::{DirectUploads, Pinned};
pub use pinned_pool::empty_cache;
pub use redirect::Allocator;

pub use super::gpu::{
    EventHandle, Gpu, Owner, StreamId, exclude_captures, exclude_draws, race, versions,
};
pub use super::runtime::device_count;
