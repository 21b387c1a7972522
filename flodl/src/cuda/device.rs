//! Which GPUs there are.

use std::sync::Once;

use crate::device::Device;
use crate::error::{Result, Site, notice};
use crate::raw::observe::{self, Event};
use crate::raw::{self, cuda::Gpu};

/// Succeeds if a GPU can be used. The error says why not: the build, libtorch, the driver or the
/// device.
#[track_caller]
pub fn check_available() -> Result<()> {
    raw::cuda::device_count(Site::here("cuda::check_available")).map(drop)
}

/// Whether a GPU can be used.
pub fn is_available() -> bool {
    device_count() > 0
}

/// How many GPUs can be used.
pub fn device_count() -> usize {
    raw::cuda::device_count(Site::here("cuda::device_count")).unwrap_or(0)
}

/// This thread's current GPU, on which [`CudaEvent::new`](super::CudaEvent::new) makes events.
#[track_caller]
pub fn current_device() -> Result<Device> {
    Gpu::current(Site::here("cuda::current_device")).map(Gpu::device)
}

/// Chooses this thread's current GPU. Tensors and streams name their own, and are not affected.
#[track_caller]
pub fn set_device(device: Device) -> Result<()> {
    let site = Site::here("cuda::set_device");
    observe::report(site, Event::HostWork("sets the current device"))?;
    Gpu::new(device, site)?.make_current(site)
}

/// CUDA's versions, each as major and minor, such as `(13, 0)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Versions {
    /// The version of the CUDA runtime that flodl was built with.
    pub runtime: (u32, u32),
    /// The newest that the NVIDIA driver supports, if there is a driver.
    pub driver: Option<(u32, u32)>,
}

/// CUDA's versions. It needs the `cuda` feature and a libtorch with CUDA, but no GPU.
#[track_caller]
pub fn versions() -> Result<Versions> {
    let (runtime, driver) = raw::cuda::versions(Site::here("cuda::versions"))?;
    let parts = |code: i32| (code as u32 / 1000, code as u32 % 1000 / 10);
    Ok(Versions { runtime: parts(runtime), driver: (driver != 0).then(|| parts(driver)) })
}

/// A GPU's name and hardware limits. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceProperties {
    /// Such as `NVIDIA H100 80GB HBM3`.
    pub name: String,
    /// Major and minor, such as `(9, 0)`.
    pub compute_capability: (u32, u32),
    /// The number of streaming multiprocessors.
    pub multiprocessors: usize,
    /// The most threads that a block can have.
    pub max_threads_per_block: usize,
    /// The most shared memory that a block can ask for.
    pub max_shared_memory_per_block: usize,
    /// The size of the L2 cache.
    pub l2_cache: usize,
    /// The size of its memory.
    pub total_memory: usize,
}

/// The name and hardware limits of a GPU.
#[track_caller]
pub fn properties(device: Device) -> Result<DeviceProperties> {
    let site = Site::here("cuda::properties");
    let (name, found) = Gpu::new(device, site)?.properties(site)?;
    Ok(DeviceProperties {
        name,
        compute_capability: (found.major as u32, found.minor as u32),
        multiprocessors: found.multiprocessors as usize,
        max_threads_per_block: found.threads_per_block as usize,
        max_shared_memory_per_block: found.shared_memory_per_block,
        l2_cache: found.l2_cache,
        total_memory: found.total_memory,
    })
}

/// Waits until every stream of `device` has finished its work.
#[track_caller]
pub fn synchronize(device: Device) -> Result<()> {
    let site = Site::here("cuda::synchronize");
    Gpu::new(device, site)?.synchronize(site)
}

impl Device {
    /// The current GPU if one can be used, else the CPU.
    ///
    /// If the machine has an NVIDIA driver and the answer is still the CPU, it says why, once, on
    /// standard error.
    pub fn best() -> Self {
        static EXPLAINED: Once = Once::new();
        Gpu::current(Site::here("Device::best")).map(Gpu::device).unwrap_or_else(|error| {
            if raw::has_nvidia_driver() {
                EXPLAINED.call_once(|| {
                    notice(format_args!("using the CPU, not the GPU: {}", error.message()));
                });
            }
            Self::Cpu
        })
    }
}
