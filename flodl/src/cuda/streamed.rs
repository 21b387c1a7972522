//! A host array of any length, through a fixed amount of a GPU's memory.

use std::fmt;

use super::CudaStream;
use crate::device::Device;
use crate::dtype::Element;
use crate::error::{Result, Site, ensure};
use crate::on_drop::OnDrop;
use crate::raw::cuda::{DirectUploads, EventHandle, Pinned, StreamId};
use crate::raw::observe::{self, Event};
use crate::raw::{Unset, aten};
use crate::tensor::Tensor;

/// Pushes a host array through a GPU in batches, uploading the next batch while the GPU works on the current one.
///
/// A capacity of M elements is two slots of ⌊M/2⌋, each with a stream of its own.
///
/// ```no_run
/// # use flodl::{DType, Device, Tensor, TensorOptions, cuda::StreamedBuffer};
/// let (device, values) = (Device::Cuda(0), vec![1_i64; 100_000_000]);
/// let total = Tensor::zeros(&[], TensorOptions::from(device).dtype(DType::I64))?;
/// let mut buffer = StreamedBuffer::new(1 << 24, device)?;
/// buffer.for_each(&values, |batch, _offset, _stream| total.add_(batch.sum(..)))?;
/// assert_eq!(total.item::<i64>()?, 100_000_000);
/// # Ok::<(), flodl::Error>(())
/// ```
pub struct StreamedBuffer<T> {
    slots: [Slot<T>; 2],
    batch_len: usize,
}

struct Slot<T> {
    stream: CudaStream,
    len: usize,
    /// None only after an allocation failed.
    memory: Option<Tensor>,
    /// A pinned staging buffer, allocated the first time that the source is not pinned.
    staging: Option<Pinned<T>>,
}

impl<T: Element> StreamedBuffer<T> {
    /// A buffer of `capacity` elements on a GPU. That must be at least two.
    #[track_caller]
    pub fn new(capacity: usize, device: Device) -> Result<Self> {
        let site = Site::here("StreamedBuffer::new");
        observe::report(site, Event::HostWork("makes a streamed buffer"))?;
        ensure!(
            capacity >= 2,
            site,
            InvalidArgument,
            "the capacity is {capacity}, and two slots need at least 2"
        );
        let batch_len = capacity / 2;
        let streams = [CudaStream::new(device)?, CudaStream::new(device)?];
        let [first, second] = streams.map(|stream| -> Result<Slot<T>> {
            let mut slot =
                Slot { stream: stream.clone(), len: batch_len, memory: None, staging: None };
            stream.enter(site, || slot.vacant(0, site))??;
            Ok(slot)
        });
        Ok(Self { slots: [first?, second?], batch_len })
    }

    /// The length of every batch but the last.
    pub fn batch_len(&self) -> usize {
        self.batch_len
    }

    /// Calls `work` with each batch of `source`, its offset and its stream, in order.
    ///
    /// The batch's stream is current during the call. What `work` queues runs after the current
    /// stream's earlier work and after the last batch's, so it can add to one result.
    ///
    /// Pinned memory, such as [`PinnedBuffer::read`](super::PinnedBuffer::read) gives, is copied
    /// directly, and other memory by way of pinned slots. A batch that `work` keeps, or gives to
    /// another stream, stays as it is, and its slot gets new memory.
    ///
    /// Both streams are idle when this returns, also after an error or a panic.
    #[track_caller]
    pub fn for_each(
        &mut self,
        source: &[T],
        mut work: impl FnMut(&Tensor, usize, &CudaStream) -> Result<()>,
    ) -> Result<()> {
        let site = Site::here("StreamedBuffer::for_each");
        observe::report(site, Event::HostWork("copies values from the host"))?;
        let streams = self.slots.each_ref().map(|slot| slot.stream.clone());
        let drain = || streams.each_ref().map(|stream| stream.id.synchronize(site));
        let drain_anyway = OnDrop(|| drop(drain()));
        let gpu = streams[0].id.gpu();
        for stream in &streams {
            stream.id.wait_stream(StreamId::current(gpu, site)?, site)?;
        }

        let mut direct = DirectUploads::new(source, gpu, site)?;
        let mut batches = source.chunks(self.batch_len).enumerate();
        let mut upload_next = || -> Result<Option<Tensor>> {
            let Some((index, values)) = batches.next() else { return Ok(None) };
            let slot = &mut self.slots[index % 2];
            streams[index % 2].enter(site, || {
                let batch = slot.vacant(values.len(), site)?;
                match &mut direct {
                    Some(direct) => direct.upload(index * self.batch_len, &batch.0)?,
                    None => slot.stage(values, &batch, site)?,
                }
                Ok(Some(batch))
            })?
        };

        let worked = EventHandle::new(gpu, false, false, site)?;
        let (mut next, mut offset) = (upload_next()?, 0);
        for stream in streams.iter().cycle() {
            let Some(batch) = next else { break };
            // The next upload is queued before `work` runs, so the two overlap even if `work` makes the host wait.
            next = upload_next()?;
            stream.id.wait_event(&worked, site)?;
            stream.enter(site, || work(&batch, offset, stream))??;
            worked.record(stream.id, site)?;
            offset += batch.numel();
        }
        drain_anyway.cancel();
        drain().into_iter().collect()
    }
}

impl<T: Element> Slot<T> {
    /// The first `len` elements of memory that no earlier batch still needs.
    ///
    /// The allocator gives the same block back, unless the last batch was kept or another stream
    /// has yet to read it.
    fn vacant(&mut self, len: usize, site: Site) -> Result<Tensor> {
        self.memory = None;
        let device = self.stream.device();
        let memory = aten!(site => "empty.memory_format", [self.len], T::DTYPE, Unset, device)?;
        self.memory.insert(memory).narrow(0, 0, len)
    }

    fn stage(&mut self, values: &[T], batch: &Tensor, site: Site) -> Result<()> {
        let staging = match &mut self.staging {
            Some(staging) => staging,
            empty => empty.insert(Pinned::zeroed(self.len, site)?),
        };
        staging.fill_from(values, site)?;
        staging.copy(&batch.0, false, site)
    }
}

impl<T: Element> fmt::Debug for StreamedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = self.slots[0].stream.device();
        write!(f, "StreamedBuffer(2 of {}[{}] on {device})", T::DTYPE, self.batch_len)
    }
}
