//! The streams that have been made. None can be destroyed, so unused ones are lent out again.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::StreamPriority;
use crate::error::{Result, Site};
use crate::raw::cuda::{Gpu, StreamId};

/// After this many unused streams are found busy, the next is lent even if it is busy too. The allocator caches memory
/// for each stream, so the number of streams must not grow with the GPU's backlog.
const MOST_BUSY_UNUSED: usize = 8;

/// While a lease exists, its stream is lent to nobody else.
#[derive(Debug)]
pub(super) struct Lease {
    pub priority: StreamPriority,
}

struct Entry {
    stream: StreamId,
    priority: StreamPriority,
    lease: Weak<Lease>,
    /// The thread that last borrowed the stream. It dangles once that thread has ended.
    borrower: Weak<()>,
}

impl Entry {
    fn lease(&mut self) -> Arc<Lease> {
        let lease =
            self.lease.upgrade().unwrap_or_else(|| Arc::new(Lease { priority: self.priority }));
        self.lease = Arc::downgrade(&lease);
        lease
    }
}

thread_local! {
    static THIS_THREAD: Arc<()> = Arc::new(());
}

static POOL: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

/// A stream that nobody else holds, and an idle one if there is any.
///
/// A stream stays with one thread for as long as that lives, because cuBLAS keeps a workspace of
/// tens of megabytes for every pair of thread and stream that it has seen.
pub(super) fn borrow(
    gpu: Gpu,
    priority: StreamPriority,
    site: Site,
) -> Result<(StreamId, Arc<Lease>)> {
    let borrower = THIS_THREAD.try_with(Arc::downgrade).unwrap_or_default();
    let mut pool = POOL.lock();
    let unused = pool.iter_mut().filter(|entry| {
        entry.stream.gpu() == gpu
            && entry.priority == priority
            && entry.lease.strong_count() == 0
            && (entry.borrower.ptr_eq(&borrower) || entry.borrower.strong_count() == 0)
    });
    for (passed_over, entry) in unused.enumerate() {
        if passed_over == MOST_BUSY_UNUSED || entry.stream.peek(site)? {
            entry.borrower = borrower;
            return Ok((entry.stream, entry.lease()));
        }
    }
    let stream = StreamId::create(gpu, priority == StreamPriority::High, site)?;
    let mut entry = Entry { stream, priority, lease: Weak::new(), borrower };
    let lease = entry.lease();
    pool.push(entry);
    Ok((stream, lease))
}

/// The lease of a stream that is in use. `None` for a stream that is not from the pool, such as the default one.
pub(super) fn share(stream: StreamId) -> Option<Arc<Lease>> {
    POOL.lock().iter_mut().find(|entry| entry.stream == stream).map(Entry::lease)
}
