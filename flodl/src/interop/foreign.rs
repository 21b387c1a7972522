//! Another library's memory, streams and events, as flodl's own.

#![allow(unsafe_code)]

use std::ffi::c_void;

use crate::error::{Result, Site, ensure};
use crate::raw::cuda::{EventHandle, Gpu, Owner, StreamId};
use crate::raw::observe::{self, Event};
use crate::raw::{Handle, Layout};
use crate::{CudaEvent, CudaStream, Device, Tensor, TensorOptions};

/// # Other libraries' memory
impl Tensor {
    /// A tensor over memory that `owner` keeps alive, with no copy. `strides` are in elements.
    ///
    /// `owner` is dropped with the last view, after a wait for the streams that have used the tensor. It is
    /// an error if the address is null or misaligned, or is not on the GPU that `options` names.
    ///
    /// # Safety
    ///
    /// The elements must be there for as long as `owner` lives. All other uses of them, through other tensors
    /// too, must be ordered with this tensor's: on a GPU, make the current stream wait for their writer.
    #[track_caller]
    pub unsafe fn from_raw_parts(
        data: *mut c_void,
        shape: &[usize],
        strides: &[usize],
        options: TensorOptions,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        let site = Site::here("Tensor::from_raw_parts");
        observe::report(site, Event::HostWork("borrows another library's memory"))?;
        let layout = Layout { sizes: shape.to_vec(), strides: strides.to_vec(), offset: 0 };
        // SAFETY: as the caller promises.
        unsafe {
            Handle::borrowed(
                data.expose_provenance(),
                layout,
                options,
                Owner(Box::new(owner)),
                site,
            )
        }
        .map(Self)
    }
}

impl CudaStream {
    /// Another library's `cudaStream_t`. Null is the default stream.
    ///
    /// `owner` is never dropped, because libtorch's allocator may use a stream at any time after it has seen it.
    ///
    /// # Safety
    ///
    /// It must be a stream of the GPU's primary context, which is not destroyed while `owner` lives.
    #[track_caller]
    pub unsafe fn from_raw(
        stream: *mut c_void,
        device: Device,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        let site = Site::here("CudaStream::from_raw");
        // SAFETY: as the caller promises, since the owner lives for good.
        let id = unsafe { StreamId::adopt(Gpu::new(device, site)?, stream, site) }?;
        std::mem::forget(owner);
        Ok(Self::sharing(id))
    }
}

impl CudaEvent {
    /// Another library's `cudaEvent_t`. `owner` is dropped in its place.
    ///
    /// # Safety
    ///
    /// It must be an event of that GPU's primary context, which is not destroyed while `owner` lives.
    #[track_caller]
    pub unsafe fn from_raw(
        event: *mut c_void,
        device: Device,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        let site = Site::here("CudaEvent::from_raw");
        let gpu = Gpu::new(device, site)?;
        ensure!(!event.is_null(), site, InvalidArgument, "the event is null");
        // SAFETY: as the caller promises. If it has no timing, CUDA says so when it is asked for a time.
        Ok(Self::of(unsafe { EventHandle::adopt(gpu, event, Some(Owner(Box::new(owner)))) }, true))
    }
}
