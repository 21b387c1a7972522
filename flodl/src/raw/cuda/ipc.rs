//! Events and memory that another process can open.

use std::ptr;

use super::{EventHandle, Gpu, exclude_captures};
use crate::error::{Result, Site};
use crate::raw::status::check;

/// A `cudaIpcEventHandle_t` or a `cudaIpcMemHandle_t`.
pub type IpcBytes = [u8; 64];

impl EventHandle {
    pub fn new_for_ipc(gpu: Gpu, site: Site) -> Result<(Self, IpcBytes)> {
        let (mut bytes, mut event): (IpcBytes, _) = ([0; _], ptr::null_mut());
        // SAFETY: it fills the handle, and success gives a new event.
        unsafe {
            check((gpu.api.ipc_event_new)(gpu.index, bytes.as_mut_ptr().cast(), &mut event), site)?;
            Ok((Self::adopt(gpu, event.cast(), None), bytes))
        }
    }

    pub fn open(gpu: Gpu, bytes: &IpcBytes, site: Site) -> Result<Self> {
        let mut event = ptr::null_mut();
        // SAFETY: the driver checks the handle, and success gives a new event.
        unsafe {
            check((gpu.api.ipc_event_open)(gpu.index, bytes.as_ptr().cast(), &mut event), site)?;
            Ok(Self::adopt(gpu, event.cast(), None))
        }
    }
}

/// An allocation of this process, or its mapping of another's. Dropping it waits for the GPU.
#[derive(Debug)]
pub struct IpcMemory {
    gpu: Gpu,
    pub address: usize,
    pub bytes: usize,
    was_opened: bool,
}

impl IpcMemory {
    pub fn new(gpu: Gpu, bytes: usize, site: Site) -> Result<(Self, IpcBytes)> {
        // The driver cuts smaller allocations from a shared block, all of which a handle would open.
        let (bytes, mut handle, mut address): (_, IpcBytes, _) =
            (bytes.max(1).next_multiple_of(2 << 20), [0; _], 0);
        let _no_capture = exclude_captures();
        // SAFETY: it fills the handle and the address.
        unsafe {
            check(
                (gpu.api.ipc_memory_new)(
                    gpu.index,
                    bytes,
                    handle.as_mut_ptr().cast(),
                    &mut address,
                ),
                site,
            )
        }?;
        Ok((Self { gpu, address, bytes, was_opened: false }, handle))
    }

    pub fn open(gpu: Gpu, handle: &IpcBytes, site: Site) -> Result<Self> {
        let (_no_capture, mut address, mut bytes) = (exclude_captures(), 0, 0);
        // SAFETY: the driver checks the handle.
        unsafe {
            check(
                (gpu.api.ipc_memory_open)(
                    gpu.index,
                    handle.as_ptr().cast(),
                    &mut address,
                    &mut bytes,
                ),
                site,
            )
        }?;
        Ok(Self { gpu, address, bytes, was_opened: true })
    }
}

impl Drop for IpcMemory {
    fn drop(&mut self) {
        let _no_capture = exclude_captures();
        // SAFETY: this owns the allocation or the mapping.
        unsafe { (self.gpu.api.ipc_memory_free)(self.gpu.index, self.address, self.was_opened) };
    }
}
