//! A tensor that can cross threads.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Result, Site, ensure};
use crate::raw::cuda::{EventHandle, Gpu, StreamId};
use crate::raw::observe::{self, Event};
use crate::raw::{Frozen, Handle, aten};
use crate::tensor::{Tensor, TensorOptions};

/// An immutable, detached tensor that is `Send`, `Sync` and cheap to clone.
///
/// On the way in and on the way out, the memory is moved if nothing else holds it and copied
/// otherwise. On a GPU it carries an event, so the reader's stream waits for the writer's work and
/// neither host thread has to.
///
/// ```
/// # use flodl::{Device, SharedTensor, Tensor};
/// let shared = SharedTensor::new(Tensor::ones(&[100, 8], Device::best().into())?)?;
/// let sum = std::thread::spawn(move || shared.rows(&[3, 97])?.sum(..)?.item::<f32>());
/// assert_eq!(sum.join().unwrap()?, 16.0);
/// # Ok::<(), flodl::Error>(())
/// ```
///
/// A plain tensor can be neither sent nor shared:
///
/// ```compile_fail,E0277
/// let x = flodl::Tensor::zeros(&[1], Default::default()).unwrap();
/// std::thread::scope(|scope| drop(scope.spawn(|| x.numel())));
/// ```
#[derive(Clone)]
pub struct SharedTensor(Arc<Inner>);

struct Inner {
    frozen: Frozen,
    shape: Vec<usize>,
    options: TensorOptions,
    /// On a GPU, an event recorded after the work that wrote the elements.
    written: Option<EventHandle>,
    /// For each stream, an event after its last read. Whoever takes the memory to write must wait for these events.
    reads: Mutex<Vec<(StreamId, EventHandle)>>,
}

impl SharedTensor {
    /// Takes the tensor's elements as they are after the current stream's work so far.
    #[track_caller]
    pub fn new(tensor: Tensor) -> Result<Self> {
        let site = Site::here("SharedTensor::new");
        let (shape, options) = (tensor.shape(), tensor.options());
        let frozen = Frozen::new(tensor.0, site)?;
        let written = current_stream(options.device, site)?
            .map(|stream| stream.new_event(site))
            .transpose()?;
        Ok(Self(Arc::new(Inner { frozen, shape, options, written, reads: Mutex::default() })))
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.options.dtype
    }

    /// The device that holds the elements.
    pub fn device(&self) -> Device {
        self.0.options.device
    }

    /// A tensor for this thread and its current stream: the same memory if this is the last clone,
    /// and otherwise a copy.
    #[track_caller]
    pub fn into_tensor(self) -> Result<Tensor> {
        let site = Site::here("SharedTensor::into_tensor");
        observe::report(site, Event::HostWork("reads a shared tensor"))?;
        let inner = match Arc::try_unwrap(self.0) {
            Ok(inner) => inner,
            Err(shared) => return shared.read(site, |whole| aten!(site => "clone", whole)),
        };
        if let Some(stream) = current_stream(inner.options.device, site)? {
            let reads = inner.reads.into_inner().into_iter().map(|(_, read)| read);
            inner
                .written
                .into_iter()
                .chain(reads)
                .try_for_each(|event| stream.wait_event(&event, site))?;
        }
        inner.frozen.thaw(site).map(Tensor)
    }

    /// A copy of one entry of the first axis, without that axis.
    #[track_caller]
    pub fn row(&self, index: usize) -> Result<Tensor> {
        let site = Site::here("SharedTensor::row");
        self.check_row(index, site)?;
        self.0.read(site, |whole| {
            let row: Handle = aten!(site => "select.int", whole, 0_i64, index)?;
            aten!(site => "clone", row)
        })
    }

    fn check_row(&self, index: usize, site: Site) -> Result<()> {
        let exists = self.shape().first().is_some_and(|&count| index < count);
        ensure!(exists, site, Index, "there is no row {index} in {self:?}");
        Ok(())
    }

    /// A copy of these entries of the first axis, in this order.
    #[track_caller]
    pub fn rows(&self, indices: &[usize]) -> Result<Tensor> {
        let site = Site::here("SharedTensor::rows");
        indices.iter().try_for_each(|&index| self.check_row(index, site))?;
        let list: Vec<_> = indices.iter().map(|&index| index as i64).collect();
        let list = Tensor::from_slice(&list, &[list.len()])?.to(self.device())?;
        self.0.read(site, |whole| aten!(site => "index_select", whole, 0_i64, list))
    }
}

impl Inner {
    fn read(&self, site: Site, copy: impl FnOnce(&Handle) -> Result<Handle>) -> Result<Tensor> {
        observe::report(site, Event::HostWork("reads a shared tensor"))?;
        let (Some(stream), Some(written)) =
            (current_stream(self.options.device, site)?, &self.written)
        else {
            return self.frozen.read(site, copy).map(Tensor);
        };
        stream.wait_event(written, site)?;
        let copy = self.frozen.read(site, copy)?;
        let mut reads = self.reads.lock();
        match reads.iter().find(|(reader, _)| *reader == stream) {
            Some((_, read)) => read.record(stream, site)?,
            None => reads.push((stream, stream.new_event(site)?)),
        }
        Ok(Tensor(copy))
    }
}

fn current_stream(device: Device, site: Site) -> Result<Option<StreamId>> {
    device.is_cuda().then(|| StreamId::current(Gpu::new(device, site)?, site)).transpose()
}

impl fmt::Debug for SharedTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedTensor({}{:?} on {})", self.dtype(), self.shape(), self.device())
    }
}
