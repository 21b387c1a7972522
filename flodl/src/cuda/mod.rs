//! GPUs, and work that runs beside the host: events, streams, transfers and workers.
//!
//! Everything here exists in every build. Without a GPU to use, constructors return
//! [`ErrorKind::CudaUnavailable`](crate::ErrorKind::CudaUnavailable) with the reason, except that
//! [`SharedTensor`], [`Worker`] and [`Download`] also work on the CPU.
//!
#![doc = include_str!("../../docs/streams.md")]

mod block_on;
mod checks;
mod completion;
mod device;
mod download;
mod event;
mod fft_plans;
mod fork;
mod kernel;
mod memory;
mod order;
mod pace;
mod pinned;
mod poller;
mod pool;
mod reply;
mod shared;
mod stream;
mod streamed;
mod worker;
mod worker_thread;

pub use checks::{is_checking_indices, is_checking_streams, set_check_indices, set_check_streams};
pub use completion::Completion;
pub use device::{
    DeviceProperties, Versions, check_available, current_device, device_count, is_available,
    properties, set_device, synchronize, versions,
};
pub use download::Download;
pub use event::{CudaEvent, CudaEventBuilder, CudaEventFlags};
pub use fft_plans::FftPlans;
pub(crate) use fft_plans::PlanHold;
pub use fork::Forked;
pub(crate) use kernel::CacheEntry;
pub use kernel::{Argument, Fields, Grid, Kernel, KernelBuilder, Occupancy, Resources, TensorMap};
pub use memory::{MemoryStats, empty_cache, memory_stats, reset_peak_memory};
pub use pinned::PinnedBuffer;
pub use reply::Reply;
pub use shared::SharedTensor;
pub use stream::{CudaStream, StreamPriority};
pub use streamed::StreamedBuffer;
pub use worker::{Worker, WorkerBuilder};
