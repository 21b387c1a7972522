//! The CUDA runtime's objects.

mod addresses;
mod event;
mod gpu;
mod graph;
pub(super) mod holders;
pub mod ipc;
pub mod kernel;
mod pinned;
mod pinned_pool;
pub mod race;
mod redirect;
mod stream;

pub use addresses::AddressRange;
pub use event::{EventHandle, Owner};
pub(super) use gpu::lasting_failure;
pub use gpu::{Gpu, device_count, empty_cache, versions};
pub use graph::{GraphHandle, exclude_captures, exclude_draws, mark_capture, try_out};
pub use pinned::{DirectUploads, Pinned};
pub use redirect::Allocator;
pub use stream::StreamId;
