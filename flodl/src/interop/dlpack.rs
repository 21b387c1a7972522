//! Tensors to and from DLPack.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use crate::error::{ErrorKind, Result, Site, ensure};
use crate::raw::dlpack::Managed;
use crate::raw::observe::{self, Event};
use crate::raw::{Form, exposed};
use crate::{CudaStream, Device, Tensor};

/// An owned [`DLManagedTensorVersioned`](https://dmlc.github.io/dlpack/latest/c_api.html). Dropping it calls its
/// deleter.
#[derive(Debug)]
pub struct ManagedTensor(Managed);

impl ManagedTensor {
    /// Takes over another library's. It is an error if it is null.
    ///
    /// # Safety
    ///
    /// It must point to a valid `DLManagedTensorVersioned`, whose deleter nothing else will call.
    #[track_caller]
    pub unsafe fn from_raw(managed: *mut c_void) -> Result<Self> {
        let site = Site::here("ManagedTensor::from_raw");
        let managed = NonNull::new(managed)
            .ok_or_else(|| site.error(ErrorKind::InvalidArgument, "it is null"))?;
        // SAFETY: as the caller promises.
        Ok(Self(unsafe { Managed::adopt(managed) }))
    }

    /// Gives it to another library, which must call its deleter once, from any thread.
    #[must_use = "the memory is leaked unless the deleter is called"]
    pub fn into_raw(self) -> *mut c_void {
        ManuallyDrop::new(self).0.as_ptr()
    }
}

/// # DLPack
impl Tensor {
    /// Lends the tensor's memory, with no copy. It stays until the result's deleter is called.
    ///
    /// On a GPU, `consumer` is the stream on which the other library will use it, or none for the default one. That
    /// stream is made to wait for the current one, and the memory is not reused while it is behind.
    #[track_caller]
    pub fn to_dlpack(&self, consumer: Option<&CudaStream>) -> Result<ManagedTensor> {
        let site = Site::here("to_dlpack");
        observe::report(site, Event::ForeignWork)?;
        let got = || self.0.summary();
        ensure!(
            !self.requires_grad(),
            site,
            Autograd,
            "{} requires a gradient, which would be lost; `detach` it",
            got()
        );
        ensure!(
            !Form::of(&self.0).is_lazy(),
            site,
            InvalidArgument,
            "{} has a pending conjugation or negation; `copy` it",
            got()
        );
        ensure!(
            !self.0.is_absent(),
            site,
            InvalidArgument,
            "{} has no values here, as in a sharded model",
            got()
        );
        if let Some(consumer) = or_default(consumer, self.device(), site)? {
            consumer.wait_stream(&CudaStream::current(self.device())?)?;
            consumer.id.scope(site, || self.0.keep_for_current_stream(site))??;
        }
        exposed::note(&self.0);
        Managed::of(&self.0, self.dtype(), site).map(ManagedTensor)
    }

    /// A tensor over another library's memory, with no copy. The deleter is called with the last view, after a
    /// wait for the streams that have used the tensor.
    ///
    /// On a GPU, the current stream is made to wait for `producer`, or for the default stream if that is none. If the
    /// producer was told of the current stream and has ordered it already, pass that one.
    ///
    /// # Safety
    ///
    /// All later uses of the memory, through other tensors too, must be ordered with this tensor's.
    #[track_caller]
    pub unsafe fn from_dlpack(
        managed: ManagedTensor,
        producer: Option<&CudaStream>,
    ) -> Result<Self> {
        let site = Site::here("Tensor::from_dlpack");
        observe::report(site, Event::HostWork("borrows another library's memory"))?;
        // SAFETY: as the caller promises.
        let tensor = Self(unsafe { managed.0.into_tensor(site) }?);
        if let Some(producer) = or_default(producer, tensor.device(), site)? {
            CudaStream::current(tensor.device())?.wait_stream(&producer)?;
        }
        Ok(tensor)
    }
}

/// The CPU has none.
#[track_caller]
fn or_default(
    stream: Option<&CudaStream>,
    device: Device,
    site: Site,
) -> Result<Option<CudaStream>> {
    match stream {
        Some(stream) => {
            ensure!(
                stream.device() == device,
                site,
                Device,
                "the stream is on {}, the tensor on {device}",
                stream.device()
            );
            Ok(Some(stream.clone()))
        }
        None if device.is_cuda() => CudaStream::default_of(device).map(Some),
        None => Ok(None),
    }
}
