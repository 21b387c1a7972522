//! Which calls have allocated the large blocks of GPU memory that are in use, for the error when it runs out.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use flodl_sys::Cuda;
use parking_lot::Mutex;

use super::call_site::latest_call;
use super::failure::Failure;
use crate::error::Site;
use crate::text::size;

/// Smaller blocks are not followed, so that small operations take no lock.
const LEAST_BYTES: usize = 1 << 20;
const MOST_NAMED: usize = 5;

/// Sizes and calls, by GPU and address.
static BLOCKS: Mutex<BTreeMap<(usize, usize), (usize, Site)>> = Mutex::new(BTreeMap::new());
/// The bytes that are mapped outside libtorch's allocator, by GPU.
static ARENAS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

pub(super) fn note_arenas(gpu: usize, bytes: usize) {
    ARENAS.lock().insert(gpu, bytes);
}

/// With an allocator that cannot be watched, no block is known.
pub(super) fn start(api: &Cuda) {
    extern "C" fn note(gpu: i32, address: usize, bytes: usize) {
        let (mut blocks, key) = (BLOCKS.lock(), (gpu as usize, address));
        match bytes {
            0 => blocks.remove(&key),
            _ => blocks.insert(key, (bytes, latest_call())),
        };
    }
    // SAFETY: CUDA has started, and the watcher neither panics nor calls the allocator.
    unsafe { Failure::take((api.watch_blocks)(LEAST_BYTES, note)) };
}

/// In words, the largest first. There are none if nothing large is held.
pub(super) fn largest(gpu: usize) -> Option<String> {
    let mut by_call = HashMap::<Site, (usize, usize)>::new();
    for (_, &(bytes, site)) in BLOCKS.lock().range((gpu, 0)..(gpu + 1, 0)) {
        let (total, count) = by_call.entry(site).or_default();
        (*total, *count) = (*total + bytes, *count + 1);
    }
    let describe = |(site, (bytes, count)): (Site, _)| match count {
        1 => (bytes, format!("a tensor from {site}")),
        _ => (bytes, format!("{count} tensors from {site}")),
    };
    let mut holders = Vec::from_iter(by_call.into_iter().map(describe));
    holders.push((
        ARENAS.lock().get(&gpu).copied().unwrap_or(0),
        "the arenas of compiled steps".to_owned(),
    ));
    holders.retain(|(bytes, _)| *bytes > 0);
    holders.sort_by_key(|(bytes, _)| Reverse(*bytes));
    let named = holders
        .iter()
        .take(MOST_NAMED)
        .map(|(bytes, holder)| format!("{} in {holder}", size(*bytes)));
    (!holders.is_empty()).then(|| Vec::from_iter(named).join("; "))
}
