//! Copies that run while the host goes on, and the guards that make them safe.

use crate::raw::hook;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::pinned_pool::{self, Block};
use super::{EventHandle, Gpu, StreamId};
use crate::dtype::Element;
use crate::error::{ErrorKind, Result, Site};
use crate::raw::status::check;
use crate::raw::{Handle, loaded};

/// Pinned elements, of which no slice is lent while a copy may be using them.
pub struct Pinned<T> {
    block: ManuallyDrop<Block>,
    len: usize,
    /// A copy was queued, and no fence could be put after it.
    unusable: bool,
    element: PhantomData<T>,
}

impl<T: Element> Pinned<T> {
    fn unset(len: usize, site: Site) -> Result<Self> {
        let block = ManuallyDrop::new(pinned_pool::take(len.saturating_mul(size_of::<T>()), site)?);
        Ok(Self { block, len, unusable: false, element: PhantomData })
    }

    pub fn zeroed(len: usize, site: Site) -> Result<Self> {
        let pinned = Self::unset(len, site)?;
        // SAFETY: the block is idle, large enough and aligned, and zero is valid for every element.
        unsafe { pinned.block.memory.cast::<T>().write_bytes(0, len) };
        Ok(pinned)
    }

    /// A copy of a tensor's elements.
    pub fn holding(tensor: &Handle, site: Site) -> Result<Self> {
        let pinned = Self::unset(tensor.metadata().numel, site)?;
        tensor.check_slice::<T>(pinned.len, site)?;
        let (copy, memory) = (loaded().tensor_copy_to_host, pinned.block.memory.as_ptr());
        hook::enter(site);
        // SAFETY: the block is idle, and has room for the elements.
        unsafe { check(copy(tensor.as_ptr(), memory.cast()), site) }?;
        Ok(pinned)
    }

    /// Starts a download into a new buffer.
    pub fn downloading(tensor: &Handle, site: Site) -> Result<Self> {
        let mut pinned = Self::unset(tensor.metadata().numel, site)?;
        pinned.copy(tensor, true, site)?;
        Ok(pinned)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Comes after the last copy.
    pub fn fence(&self) -> Option<&Arc<EventHandle>> {
        self.block.fence.as_ref()
    }

    fn wait(&self, site: Site) -> Result<()> {
        self.fence().map_or(Ok(()), |fence| fence.await_if_pending(site))?;
        if self.unusable {
            return Err(
                site.error(ErrorKind::Cuda, "an earlier copy failed, and may still be running")
            );
        }
        Ok(())
    }

    pub fn read(&self, site: Site) -> Result<&[T]> {
        self.wait(site)?;
        // SAFETY: the elements are set, no copy is running, and starting one takes `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(self.block.memory.cast().as_ptr(), self.len) })
    }

    pub fn write(&mut self, site: Site) -> Result<&mut [T]> {
        self.wait(site)?;
        // SAFETY: as in `read`.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.block.memory.cast().as_ptr(), self.len) })
    }

    /// Sets the first elements, with as many threads as libtorch has: one cannot keep up with PCIe.
    pub fn fill_from(&mut self, values: &[T], site: Site) -> Result<()> {
        let destination = &mut self.write(site)?[..values.len()];
        let copy = loaded().copy_bytes;
        // SAFETY: both slices have that many bytes, and a mutable one overlaps no other.
        unsafe {
            check(
                copy(destination.as_mut_ptr().cast(), values.as_ptr().cast(), size_of_val(values)),
                site,
            )
        }
    }

    /// Queues a copy between the first elements and all of `tensor`, on its current stream.
    pub fn copy(&mut self, tensor: &Handle, to_host: bool, site: Site) -> Result<()> {
        tensor.check_slice::<T>(tensor.metadata().numel.min(self.len), site)?;
        let stream = StreamId::current(Gpu::new(tensor.device(), site)?, site)?;
        self.fence().map_or(Ok(()), |earlier| stream.wait_event(earlier, site))?;
        // Blocking, so that a wait for it leaves the core free.
        let fence = EventHandle::new(stream.gpu(), false, true, site)?;
        // SAFETY: the block is pinned and long enough, and is not touched before the fence.
        let queued = unsafe { queue_copy(tensor, self.block.memory.as_ptr(), to_host, site) };
        let fenced = fence.record(stream, site);
        match fenced {
            Ok(()) => self.block.fence = Some(Arc::new(fence)),
            Err(_) => self.unusable |= queued.is_ok(),
        }
        queued.and(fenced)
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        if !self.unusable {
            // SAFETY: the field is not used again.
            let block = unsafe { ManuallyDrop::take(&mut self.block) };
            pinned_pool::give_back(block);
        }
    }
}

/// # Safety
///
/// `host` must be pinned, have room for the tensor's elements, and be left alone until the current
/// stream has finished the copy.
unsafe fn queue_copy(tensor: &Handle, host: *mut u8, to_host: bool, site: Site) -> Result<()> {
    hook::enter(site);
    // SAFETY: as the caller promises.
    unsafe { check((loaded().tensor_queue_copy)(tensor.as_ptr(), host.cast(), to_host), site) }
}

/// Uploads straight from a borrowed slice that is pinned. The borrow lasts until they are done.
pub struct DirectUploads<'a, T> {
    source: &'a [T],
    streams: Vec<StreamId>,
    site: Site,
}

impl<'a, T: Element> DirectUploads<'a, T> {
    /// None if the slice is ordinary memory. The value must be dropped, not forgotten.
    pub fn new(source: &'a [T], gpu: Gpu, site: Site) -> Result<Option<Self>> {
        let mut pinned = !source.is_empty();
        for end in source.first().into_iter().chain(source.last()) {
            let mut this_end = false;
            // SAFETY: it only looks the address up.
            unsafe {
                check((gpu.api.is_pinned)(std::ptr::from_ref(end).cast(), &mut this_end), site)
            }?;
            pinned &= this_end;
        }
        Ok(pinned.then(|| Self { source, streams: Vec::new(), site }))
    }

    /// Fills `tensor` with the elements from `offset` on, on its current stream.
    pub fn upload(&mut self, offset: usize, tensor: &Handle) -> Result<()> {
        let (rest, site) = (&self.source[offset..], self.site);
        tensor.check_slice::<T>(tensor.metadata().numel.min(rest.len()), site)?;
        let stream = StreamId::current(Gpu::new(tensor.device(), site)?, site)?;
        if !self.streams.contains(&stream) {
            self.streams.push(stream);
        }
        // SAFETY: the slice is pinned, long enough, only read, and borrowed until `drop` has waited.
        unsafe { queue_copy(tensor, rest.as_ptr().cast_mut().cast(), false, site) }
    }
}

impl<T> Drop for DirectUploads<'_, T> {
    fn drop(&mut self) {
        // A wait fails only after a fault, which also ends the copies.
        self.streams.iter().for_each(|stream| drop(stream.synchronize(self.site)));
    }
}
