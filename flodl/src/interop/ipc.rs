//! Events and tensors that another process opens.
//!
//! A stream that waited for another process's event would hang for good if that process died first. So the host
//! waits, and looks after the owner meanwhile.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::ipc_handle::{IpcHandle, Lifeline};
use crate::error::{ErrorKind, Result, Site, ensure};
use crate::raw::cuda::ipc::IpcMemory;
use crate::raw::cuda::{EventHandle, Gpu, Owner, StreamId};
use crate::raw::observe::{self, Event};
use crate::raw::{Form, Handle, Layout, profiler};
use crate::{CudaEvent, DType, Device, Tensor, TensorOptions, no_grad};

/// How often a wait asks whether the owner lives.
const PATIENCE: Duration = Duration::from_millis(20);

/// An event of this process that others can wait for, until it is dropped.
#[derive(Debug)]
pub struct IpcEvent {
    // The lifeline goes first, so that nobody trusts what is being freed.
    _lifeline: Lifeline,
    handle: IpcHandle,
    event: CudaEvent,
}

impl IpcEvent {
    /// An untimed event on `device`.
    #[track_caller]
    pub fn new(device: Device) -> Result<Self> {
        let site = Site::here("IpcEvent::new");
        let gpu = Gpu::new(device, site)?;
        let (event, bytes) = EventHandle::new_for_ipc(gpu, site)?;
        let (handle, lifeline) = IpcHandle::new(gpu, bytes, None, site)?;
        Ok(Self { _lifeline: lifeline, handle, event: CudaEvent::of(event, false) })
    }

    /// The event itself, to record.
    pub fn event(&self) -> &CudaEvent {
        &self.event
    }

    /// What to send to the other process.
    pub fn handle(&self) -> &IpcHandle {
        &self.handle
    }
}

/// A tensor of this process that others can read, until it is dropped. Nothing can change it. Dropping it waits for
/// the GPU.
#[derive(Debug)]
pub struct IpcTensor {
    _lifeline: Lifeline,
    handle: IpcHandle,
    _written: EventHandle,
    _memory: IpcMemory,
}

impl IpcTensor {
    /// Queues a copy of a GPU's tensor on the current stream, into memory of its own. The host does not wait for that.
    #[track_caller]
    pub fn new(tensor: &Tensor) -> Result<Self> {
        let site = Site::here("IpcTensor::new");
        observe::report(site, Event::HostWork("shares a tensor between processes"))?;
        let (gpu, layout) = (Gpu::new(tensor.device(), site)?, Layout::contiguous(&tensor.shape()));
        let (memory, memory_bytes) = IpcMemory::new(
            gpu,
            tensor.numel().saturating_mul(tensor.dtype().size()).min(isize::MAX as usize),
            site,
        )?;
        let (written, event_bytes) = EventHandle::new_for_ipc(gpu, site)?;
        // Freeing the memory waits for the GPU, so the copy may still be pending by then.
        let own = Handle::wrapping(gpu.device(), memory.address, memory.bytes, None, site)?;
        let own = Tensor(own.viewed_as(&Form::new(tensor.dtype(), layout), site)?);
        no_grad(|| own.copy_(tensor))?;
        written.record(StreamId::current(gpu, site)?, site)?;
        let (handle, lifeline) = IpcHandle::new(
            gpu,
            event_bytes,
            Some((memory_bytes, tensor.dtype(), tensor.shape())),
            site,
        )?;
        Ok(Self { _lifeline: lifeline, handle, _written: written, _memory: memory })
    }

    /// What to send to the other process.
    pub fn handle(&self) -> &IpcHandle {
        &self.handle
    }
}

/// Another process's [`IpcEvent`]. Once that is gone, each call gives [`OwnerGone`](ErrorKind::OwnerGone).
#[derive(Debug)]
pub struct RemoteEvent {
    handle: IpcHandle,
    event: EventHandle,
}

impl RemoteEvent {
    /// A tensor's handle opens as the event that follows its writing.
    #[track_caller]
    pub fn open(handle: &IpcHandle) -> Result<Self> {
        Self::open_at(handle, Site::here("RemoteEvent::open"))
    }

    fn open_at(handle: &IpcHandle, site: Site) -> Result<Self> {
        observe::report(site, Event::HostWork("opens another process's handle"))?;
        let event = EventHandle::open(handle.find_gpu(site)?, &handle.event, site);
        handle.check_owner(site)?;
        Ok(Self { handle: handle.clone(), event: event? })
    }

    /// Whether the work before its latest record has finished.
    #[track_caller]
    pub fn query(&self) -> Result<bool> {
        let site = Site::here("RemoteEvent::query");
        // CUDA leaves a dead owner's event undefined, and the owner may die during the query.
        self.handle.check_owner(site)?;
        let is_complete = self.event.query(site);
        self.handle.check_owner(site).and(is_complete)
    }

    /// Sleeps until that work has finished, or gives [`NotReady`](ErrorKind::NotReady) after `timeout`.
    #[track_caller]
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        self.wait(timeout, Site::here("RemoteEvent::synchronize_timeout"))
    }

    /// It polls, ever more slowly, so it wakes at most an eighth late.
    fn wait(&self, timeout: Duration, site: Site) -> Result<()> {
        let start = Instant::now();
        profiler::waiting(site, || {
            while !self.query().map_err(|error| error.at(site))? {
                ensure!(
                    start.elapsed() < timeout,
                    site,
                    NotReady,
                    "not finished after {timeout:?}"
                );
                std::thread::sleep((start.elapsed() / 8).min(PATIENCE));
            }
            Ok(())
        })
    }
}

/// Another process's [`IpcTensor`]. Once that is gone, each call gives [`OwnerGone`](ErrorKind::OwnerGone).
#[derive(Debug)]
pub struct RemoteTensor {
    written: RemoteEvent,
    memory: Arc<IpcMemory>,
    shape: Vec<usize>,
    dtype: DType,
}

impl RemoteTensor {
    /// Maps its memory, and does not wait for its values.
    #[track_caller]
    pub fn open(handle: &IpcHandle) -> Result<Self> {
        let site = Site::here("RemoteTensor::open");
        let Some((bytes, dtype, shape)) = handle.tensor.clone() else {
            return Err(site.error(ErrorKind::InvalidArgument, "the handle is an event's"));
        };
        let written = RemoteEvent::open_at(handle, site)?;
        let memory = IpcMemory::open(written.event.gpu(), &bytes, site);
        let memory = handle.check_owner(site).and(memory)?;
        let needed =
            shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size.max(1)));
        ensure!(
            needed.is_some_and(|needed| needed <= memory.bytes || shape.contains(&0)),
            site,
            Format,
            "the handle's {} bytes cannot hold {dtype}{shape:?}",
            memory.bytes
        );
        Ok(Self { written, memory: Arc::new(memory), shape, dtype })
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The dtype, and the GPU by this process's numbering.
    pub fn options(&self) -> TensorOptions {
        TensorOptions { dtype: self.dtype, device: self.written.event.gpu().device() }
    }

    /// The event that follows the writing of its values.
    pub fn written(&self) -> &RemoteEvent {
        &self.written
    }

    /// Waits for the values, and for a copy of them that this process owns.
    #[track_caller]
    pub fn copy(&self) -> Result<Tensor> {
        // SAFETY: the view is only read. Dropping it waits for that, and the copy is kept only if the owner outlived it.
        let copy = unsafe { self.view() }?.copy()?;
        self.written.handle.check_owner(Site::here("RemoteTensor::copy")).map(|()| copy)
    }

    /// Waits for the values, and gives a tensor over the owner's memory.
    ///
    /// # Safety
    ///
    /// Nothing may write to the tensor. The owner must keep its [`IpcTensor`] while work on this one is pending.
    #[track_caller]
    pub unsafe fn view(&self) -> Result<Tensor> {
        let site = Site::here("RemoteTensor::view");
        self.written.wait(Duration::MAX, site)?;
        let (layout, owner) =
            (Layout::contiguous(&self.shape), Owner(Box::new(self.memory.clone())));
        // SAFETY: the mapping is large enough, and the caller answers for the rest.
        unsafe { Handle::borrowed(self.memory.address, layout, self.options(), owner, site) }
            .map(Tensor)
    }
}
