//! Kernels of the user's own, compiled at run time.

#![allow(unsafe_code)]

mod argument;
mod bind;
mod builder;
mod cache;
mod grid;
mod headers;
mod resources;
mod signature;
mod tensor_map;

pub use argument::{Argument, Fields};
pub use builder::KernelBuilder;
pub(crate) use cache::Entry as CacheEntry;
pub use grid::Grid;
pub use resources::{Occupancy, Resources};
pub use tensor_map::TensorMap;

use std::fmt;

use crate::error::{Result, Site};
use crate::raw::cuda::kernel::{Binding, KernelHandle};
use crate::raw::{Unset, aten};
use crate::{Device, Tensor, TensorOptions};
use signature::Signature;

/// A CUDA kernel, compiled for one GPU. It is `Send`, `Sync` and cheap to clone.
///
#[doc = include_str!("../../../docs/kernels.md")]
#[derive(Clone)]
pub struct Kernel(&'static Loaded);

struct Loaded {
    builder: KernelBuilder,
    handle: KernelHandle,
    signature: Signature,
}

impl Kernel {
    /// The `__global__` function `name` of `source`. A template's name has its arguments, as in
    /// `scale<float>`. An error of the kind [`Compile`](crate::ErrorKind::Compile) has the compiler's
    /// log.
    #[track_caller]
    pub fn new(source: &str, name: &str, device: Device) -> Result<Self> {
        Self::builder(source, name).build(device)
    }

    /// A builder with the same defaults as [`new`](Self::new).
    pub fn builder(source: &str, name: &str) -> KernelBuilder {
        KernelBuilder { source: source.into(), name: name.to_owned(), options: Vec::new() }
    }

    /// The GPU that the kernel was compiled for.
    pub fn device(&self) -> Device {
        self.0.handle.gpu.device()
    }

    /// Its registers, spills and shared memory. The first call compiles it again.
    #[track_caller]
    pub fn resources(&self) -> Result<Resources> {
        self.0.builder.resources(super::properties(self.device())?.compute_capability)
    }

    /// How many blocks of `grid` fit on a multiprocessor, for their threads, registers and shared memory.
    #[track_caller]
    pub fn occupancy(&self, grid: Grid) -> Result<Occupancy> {
        const WARP: usize = 32;
        let (site, handle) = (Site::here("Kernel::occupancy"), &self.0.handle);
        grid.checked(self.limits(), site)?;
        let ((threads, shared_bytes), (_, gpu)) = (grid.block(), handle.gpu.properties(site)?);
        let blocks = handle.resident_blocks(threads, shared_bytes, site)?;
        Ok(Occupancy {
            blocks,
            share: (blocks * threads.next_multiple_of(WARP)) as f64
                / f64::from(gpu.threads_per_multiprocessor),
        })
    }

    fn limits(&self) -> (usize, usize) {
        (self.0.handle.limits.most_threads, self.0.handle.limits.most_shared_bytes)
    }

    /// Queues the kernel on its GPU's current stream.
    ///
    /// The arguments are checked against its parameters: their number and types, and each tensor's
    /// device, contiguity and alignment.
    ///
    /// # Safety
    ///
    /// Nothing can check what a kernel does with a pointer, and a GPU can reach other tensors and the
    /// host's pinned memory. With this grid and these arguments, it must stay within each tensor, and
    /// must not write through a pointer to `const`. No field of a struct that it takes may be a bit-field, or have an
    /// `alignas` of its own.
    #[track_caller]
    pub unsafe fn launch(&self, grid: Grid, arguments: &[&dyn Argument]) -> Result<()> {
        let (site, Loaded { builder, handle, signature }) = (Site::here("Kernel::launch"), self.0);
        let checked = || {
            Ok((
                grid.checked(self.limits(), site)?,
                signature.bind(arguments, self.device(), site)?,
            ))
        };
        match checked().map_err(|error: crate::Error| error.within(&builder.name))? {
            // SAFETY: each parameter has a binding of its type, and the caller answers for the rest.
            (Some(shape), bindings) => unsafe { handle.launch(&shape, &bindings, site) },
            (None, _) => Ok(()),
        }
    }

    /// With no check of the bindings. `shape` is as for [`KernelHandle::launch`].
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch), and each pointer must be to memory that the kernel may use.
    pub(crate) unsafe fn launch_bound(
        &self,
        shape: &[usize],
        bindings: &[Binding<'_>],
        site: Site,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.0.handle.launch(shape, bindings, site) }
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({}{} on {})", self.0.builder.name, self.0.signature, self.device())
    }
}

/// # For kernels
impl Tensor {
    /// A contiguous tensor with uninitialised memory, for a [`Kernel`] to fill.
    ///
    /// # Safety
    ///
    /// Each element must be written before anything reads it.
    #[track_caller]
    pub unsafe fn empty(shape: &[usize], options: TensorOptions) -> Result<Self> {
        aten!("empty.memory_format", shape, options.dtype, Unset, options.device)
    }
}
