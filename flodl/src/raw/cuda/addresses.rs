//! GPU memory that libtorch's allocator does not hold, behind addresses that never move.

use crate::raw::holders;
use std::collections::BTreeMap;

use flodl_sys::flodl_memory;
use parking_lot::Mutex;

use super::Gpu;
use crate::error::{Result, Site, ensure};
use crate::raw::status::check;

/// The driver maps memory in multiples of this.
const PAGE: usize = 2 << 20;

/// A reserved range of a GPU's virtual addresses, of which a prefix is backed by memory.
pub struct AddressRange {
    gpu: Gpu,
    start: usize,
    capacity: usize,
    /// The sizes of the blocks that were mapped, in order.
    blocks: Vec<usize>,
    /// How many bytes after `blocks` are mapped again to the first block's memory.
    mirrored: usize,
}

impl AddressRange {
    pub fn new(gpu: Gpu, capacity: usize, site: Site) -> Result<Self> {
        let (capacity, mut start) = (capacity.next_multiple_of(PAGE), 0);
        // SAFETY: the device exists.
        unsafe { check((gpu.api.addresses_reserve)(gpu.index, capacity, &mut start), site) }?;
        Ok(Self { gpu, start, capacity, blocks: Vec::new(), mirrored: 0 })
    }

    pub fn start(&self) -> usize {
        self.start
    }

    /// How many bytes can be used.
    pub fn len(&self) -> usize {
        self.blocks.iter().sum::<usize>() + self.mirrored
    }

    /// Gives it memory up to at least `bytes`.
    pub fn grow(&mut self, bytes: usize, site: Site) -> Result<()> {
        let Some(more) = self.shortfall(bytes, PAGE, site)? else { return Ok(()) };
        let Gpu { api, index } = self.gpu;
        // SAFETY: those addresses are reserved, and have no memory.
        unsafe { check((api.addresses_map)(index, self.start + self.len(), more), site) }?;
        self.blocks.push(more);
        Usage::change(self.gpu, site, |held| held + more)
    }

    /// Makes at least `bytes` valid addresses by repeating its first block, so their contents are of no use.
    /// It must not [`grow`](Self::grow) afterwards.
    pub fn mirror(&mut self, bytes: usize, site: Site) -> Result<()> {
        let block = self.blocks[0];
        let Some(more) = self.shortfall(bytes, block, site)? else { return Ok(()) };
        let (Gpu { api, index }, end) = (self.gpu, self.start + self.len());
        // SAFETY: the first block is mapped, and the other addresses are reserved and have no memory.
        unsafe { check((api.addresses_mirror)(index, self.start, block, end, more), site) }?;
        self.mirrored += more;
        Ok(())
    }

    fn shortfall(&self, bytes: usize, unit: usize, site: Site) -> Result<Option<usize>> {
        let more = bytes.saturating_sub(self.len()).next_multiple_of(unit);
        let fits = more <= self.capacity - self.len();
        ensure!(fits, site, OutOfMemory, "{bytes} bytes are more than the GPU can have");
        Ok((more > 0).then_some(more))
    }

    /// Whether [`shrink`](Self::shrink) would free anything.
    pub fn can_shrink(&self, bytes: usize) -> bool {
        self.mirrored == 0 && self.blocks.last().is_some_and(|last| self.len() - last >= bytes)
    }

    /// Frees the blocks that lie beyond `bytes`. No work that uses them may be pending.
    pub fn shrink(&mut self, bytes: usize, site: Site) -> Result<()> {
        while self.can_shrink(bytes) {
            let (Gpu { api, index }, block) = (self.gpu, self.blocks.pop().unwrap_or(0));
            // SAFETY: that is one whole mapping.
            unsafe { check((api.addresses_unmap)(index, self.start + self.len(), block), site) }?;
            Usage::change(self.gpu, site, |held| held - block)?;
        }
        Ok(())
    }
}

impl Drop for AddressRange {
    /// These fail after a device fault and during exit, when there is nothing left to free.
    fn drop(&mut self) {
        let (Gpu { api, index }, site) = (self.gpu, Site::here("AddressRange::drop"));
        if self.shrink(0, site).is_ok() && self.len() == 0 {
            // SAFETY: the addresses are ours, and have no memory.
            let _ = unsafe { check((api.addresses_free)(index, self.start, self.capacity), site) };
        }
    }
}

/// What a GPU's ranges hold, and the peaks of that together with the allocator's memory.
///
/// The allocator's own peaks start afresh whenever `held` changes, so the two can be added.
#[derive(Clone, Copy, Default)]
struct Usage {
    held: usize,
    peak_allocated: usize,
    peak_reserved: usize,
}

static USAGE: Mutex<BTreeMap<usize, Usage>> = Mutex::new(BTreeMap::new());

impl Usage {
    fn change(gpu: Gpu, site: Site, change: impl FnOnce(usize) -> usize) -> Result<()> {
        let mut all = USAGE.lock();
        let usage = all.entry(gpu.index()).or_default();
        let flodl_memory { peak_allocated, peak_reserved, .. } =
            usage.add_to(gpu.allocators_memory(site)?);
        *usage = Self { held: change(usage.held), peak_allocated, peak_reserved };
        holders::note_arenas(gpu.index(), usage.held);
        gpu.reset_allocators_peaks(site)
    }

    fn add_to(self, allocators: flodl_memory) -> flodl_memory {
        flodl_memory {
            allocated: allocators.allocated + self.held,
            reserved: allocators.reserved + self.held,
            peak_allocated: self.peak_allocated.max(allocators.peak_allocated + self.held),
            peak_reserved: self.peak_reserved.max(allocators.peak_reserved + self.held),
            ..allocators
        }
    }
}

impl Gpu {
    /// The combined memory statistics of libtorch's allocator and all address ranges.
    pub fn memory(self, site: Site) -> Result<flodl_memory> {
        let all = USAGE.lock();
        Ok(all
            .get(&self.index())
            .copied()
            .unwrap_or_default()
            .add_to(self.allocators_memory(site)?))
    }

    pub fn reset_peak_memory(self, site: Site) -> Result<()> {
        let mut all = USAGE.lock();
        let usage = all.entry(self.index()).or_default();
        *usage = Usage { held: usage.held, ..Usage::default() };
        self.reset_allocators_peaks(site)
    }
}
