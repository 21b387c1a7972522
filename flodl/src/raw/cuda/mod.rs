//! The CUDA runtime's objects.

mod event;
mod gpu;
mod graph;
pub mod kernel;
mod pinned;
mod pinned_pool;
pub mod race;
mod stream;

pub use event::EventHandle;
pub(super) use gpu::lasting_failure;
pub use gpu::{Gpu, device_count, empty_cache, versions};
pub use graph::{GraphHandle, exclude_captures, is_capturing, mark_capture};
pub use pinned::{DirectUploads, Pinned};
pub use stream::StreamId;
