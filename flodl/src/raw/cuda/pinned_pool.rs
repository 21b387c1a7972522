//! Blocks of pinned memory. Pinning is slow and unpinning waits for the GPU, so unused blocks are
//! kept; and one that a copy may still be using is neither lent nor freed.

use crate::raw::runtime::runtime;
use std::collections::{BTreeMap, VecDeque};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use parking_lot::Mutex;

use super::{EventHandle, Gpu, exclude_captures};
use crate::error::{ErrorKind, Result, Site};
use crate::raw::observe::{self, Event};
use crate::raw::status::check;

const SMALLEST: usize = 512;
const MOST_KEPT: usize = 512 << 20;

/// Nothing frees it but [`trim`], so losing one is a leak and no danger.
pub(super) struct Block {
    gpu: Gpu,
    pub memory: NonNull<u8>,
    size: usize,
    /// Comes after the last copy to or from the block.
    pub fence: Option<Arc<EventHandle>>,
}

// SAFETY: it is plain memory with one owner.
unsafe impl Send for Block {}
// SAFETY: a shared reference gives no way to write.
unsafe impl Sync for Block {}

impl Block {
    /// Whether no copy is using the block. After a device fault that cannot be known, so the answer is false.
    fn is_idle(&self, site: Site) -> bool {
        self.fence.as_ref().is_none_or(|fence| fence.peek(site).unwrap_or(false))
    }
}

struct Pool {
    /// By size, and oldest first.
    unused: BTreeMap<usize, VecDeque<Block>>,
    bytes: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool { unused: BTreeMap::new(), bytes: 0 });

impl Pool {
    fn take_idle(&mut self, size: usize, site: Site) -> Option<Block> {
        let blocks = self.unused.get_mut(&size)?;
        let idle = blocks.front()?.is_idle(site);
        if !idle {
            // One stalled copy must not hide the blocks behind it.
            blocks.rotate_left(1);
            return None;
        }
        self.bytes -= size;
        blocks.pop_front()
    }
}

/// An idle block of at least `size` bytes, with any content.
pub(super) fn take(size: usize, site: Site) -> Result<Block> {
    let gpu = Gpu::current(site)?;
    observe::report(site, Event::HostWork("pins memory"))?;
    // Eight sizes between powers of two, so that nearly equal requests share blocks.
    let unit = (1 << size.max(SMALLEST).ilog2()) / 8;
    let too_large = || site.error(ErrorKind::OutOfMemory, format!("cannot pin {size} bytes"));
    let size = size.max(SMALLEST).checked_next_multiple_of(unit).ok_or_else(too_large)?;
    if let Some(block) = POOL.lock().take_idle(size, site) {
        return Ok(Block { fence: None, ..block });
    }
    let pin = |most_kept| {
        trim(most_kept, site);
        let mut memory = ptr::null_mut();
        // SAFETY: CUDA has started.
        unsafe { check((gpu.api.pinned_new)(size, &mut memory), site) }.map(|()| memory)
    };
    let memory = pin(MOST_KEPT).or_else(|_| pin(0))?;
    Ok(Block { gpu, memory: NonNull::new(memory.cast()).ok_or_else(too_large)?, size, fence: None })
}

/// It frees nothing, and so never waits.
pub(super) fn give_back(block: Block) {
    let mut pool = POOL.lock();
    pool.bytes += block.size;
    pool.unused.entry(block.size).or_default().push_back(block);
}

/// Frees idle blocks, the largest first, until at most `bytes` are kept.
pub(super) fn trim(bytes: usize, site: Site) {
    let (mut pool, mut freed) = (POOL.lock(), Vec::new());
    if pool.bytes <= bytes {
        return;
    }
    let counts: Vec<_> =
        pool.unused.iter().rev().map(|(&size, blocks)| (size, blocks.len())).collect();
    for size in counts.into_iter().flat_map(|(size, count)| std::iter::repeat_n(size, count)) {
        if pool.bytes > bytes {
            freed.extend(pool.take_idle(size, site));
        }
    }
    drop(pool);
    for block in freed {
        let _no_capture = exclude_captures();
        // SAFETY: the block is ours alone, and no copy uses it.
        unsafe { (block.gpu.api.pinned_free)(block.memory.as_ptr().cast()) };
    }
}

/// Returns the unused memory of this pool and of libtorch's allocator, on every device, to the driver.
pub fn empty_cache(site: Site) -> Result<()> {
    let api = runtime(site)?.api;
    observe::report(site, Event::HostWork("empties the memory cache"))?;
    let _no_capture = exclude_captures();
    trim(0, site);
    // SAFETY: CUDA has started.
    unsafe { check((api.empty_cache)(), site) }
}
