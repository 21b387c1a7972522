//! Runs a fused step on a GPU: its lanes are streams, and NVRTC compiles its kernels.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::HashMap;

use super::kernel::{DEVICE_PRELUDE, Launch, PRELUDE};
use super::run::Machine;
use super::schedule::MAIN;
use super::{Fused, Target};
use crate::cuda::{self, Argument, CudaStream, Grid, Kernel, KernelBuilder};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Result, Site};
use crate::raw::cuda::{EventHandle, mark_capture};
use crate::raw::switch::Switch;
use crate::raw::{Handle, Unset, aten};
use crate::tensor::Tensor;

impl Target {
    /// A GPU, with the backend's present settings.
    pub fn of(device: Device) -> Result<Self> {
        let properties = cuda::properties(device)?;
        let has_tf32 = Switch::CudnnTf32.is_on() && properties.compute_capability >= (8, 0);
        Ok(Self {
            multiprocessors: properties.multiprocessors,
            launch_bytes: 1 << 20,
            tf32_channels: if has_tf32 { 64 } else { usize::MAX },
            is_exact: Switch::Deterministic.is_on(),
        })
    }
}

pub(super) fn builder(Launch { name, source, .. }: &Launch) -> KernelBuilder {
    Kernel::builder(&[DEVICE_PRELUDE, PRELUDE, source].concat(), name).option("--fmad=false")
}

/// A fused step with its kernels loaded.
pub(crate) struct Loaded<'a> {
    fused: &'a Fused,
    kernels: HashMap<&'a str, Kernel>,
    /// By lane.
    streams: Vec<CudaStream>,
    /// What the capture has numbered each mark.
    marks: RefCell<Vec<usize>>,
}

impl<'a> Loaded<'a> {
    /// `main` is the stream that it will be queued on.
    pub fn new(fused: &'a Fused, main: &CudaStream, site: Site) -> Result<Self> {
        let (launches, device) = (fused.kernels(), main.device());
        let builders: Vec<_> = launches.iter().map(|launch| builder(launch)).collect();
        let sources = launches.iter().map(|launch| launch.source.as_str());
        let kernels = sources.zip(KernelBuilder::build_all(&builders, device, site)?).collect();
        let mut streams = vec![main.clone()];
        for _ in MAIN..fused.lanes().max().unwrap_or(MAIN) {
            streams.push(CudaStream::new(device)?);
        }
        Ok(Self { fused, kernels, streams, marks: RefCell::default() })
    }

    /// Queues the step. The tensors that the traced step left behind have no memory until the function
    /// that it returns gives them that which this one writes to.
    pub fn queue(&self, site: Site) -> Result<impl FnOnce() -> Result<()> + use<'a>> {
        self.fused.results().try_for_each(|storage| storage.free(site))?;
        let memory = self.fused.run(self, site)?;
        Ok(move || memory.hand_over(site))
    }

    /// After a failure, gives memory to those tensors that are left with none.
    pub fn abandon(&self, site: Site) {
        self.fused.results().for_each(|storage| drop(storage.refill(site)));
    }

    /// Its streams, and for each of the traced marks the number that it now has.
    pub fn finish(self) -> (Vec<CudaStream>, Vec<usize>) {
        (self.streams, self.marks.into_inner())
    }
}

impl Machine for Loaded<'_> {
    type Event = EventHandle;

    fn allocate(&self, bytes: usize, site: Site) -> Result<Handle> {
        aten!(site => "empty.memory_format", [bytes], DType::U8, Unset, self.streams[MAIN].device())
    }

    fn launch(&self, launch: &Launch, pointers: Vec<Handle>, _: Site) -> Result<()> {
        let tensors: Vec<_> = pointers.into_iter().map(Tensor).collect();
        let arguments: Vec<_> = tensors.iter().map(|tensor| tensor as &dyn Argument).collect();
        let grid = Grid::new([launch.blocks], [launch.threads]).shared_bytes(launch.shared_bytes);
        // SAFETY: from these pointers, the kernel reaches only elements of the tensors that were traced,
        // whose buffers are as large as they were then. It writes only through the pointers that say so.
        unsafe { self.kernels[launch.source.as_str()].launch(grid, &arguments) }
    }

    fn on(&self, lane: usize, site: Site, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.streams[lane].id.scope(site, work)?
    }

    fn signal(&self, lane: usize, site: Site) -> Result<EventHandle> {
        self.streams[lane].id.mark(site)
    }

    fn wait(&self, lane: usize, event: &EventHandle, site: Site) -> Result<()> {
        self.streams[lane].id.wait_event(event, site)
    }

    fn mark(&self, site: Site) -> Result<()> {
        self.marks.borrow_mut().extend(mark_capture(site)?);
        Ok(())
    }
}
