//! Keeping memory until the streams that have used it are idle.
//!
//! libtorch's allocator does that for its own memory. The owner of borrowed memory knows nothing of our streams.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::gpu::{Gpu, Owner, StreamId};
use super::status::check;
use super::{Handle, runtime};
use crate::error::{Result, Site};

pub struct Loan {
    streams: Mutex<Vec<StreamId>>,
    _owner: Mutex<Owner>,
}

/// Each with its storage's identity.
static LOANS: Mutex<Vec<(usize, Weak<Loan>)>> = Mutex::new(Vec::new());

static COUNT: AtomicUsize = AtomicUsize::new(0);

impl Loan {
    pub fn new(owner: Owner) -> Arc<Self> {
        COUNT.fetch_add(1, Relaxed);
        Arc::new(Self { streams: Mutex::default(), _owner: Mutex::new(owner) })
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, Relaxed);
        // This fails only after a device fault, when nothing runs.
        self.streams.get_mut().iter().for_each(|stream| drop(stream.drain(Site::here("drop"))));
    }
}

/// If the tensor's memory is borrowed, its return will wait for the current stream.
#[inline]
fn note_current_stream(tensor: &Handle, site: Site) -> Result<()> {
    if COUNT.load(Relaxed) == 0 || !tensor.device().is_cuda() {
        return Ok(());
    }
    let now = tensor.metadata();
    let loan = LOANS
        .lock()
        .iter()
        .filter(|(own, _)| *own == now.storage)
        .find_map(|(_, loan)| loan.upgrade());
    if let Some(loan) = loan {
        let (stream, mut streams) =
            (StreamId::current(Gpu::new(now.device, site)?, site)?, loan.streams.lock());
        if !streams.contains(&stream) {
            streams.push(stream);
        }
    }
    Ok(())
}

/// Notes that a tensor's storage is on loan, and is in use on the current stream.
pub fn register(loan: Weak<Loan>, tensor: &Handle, site: Site) -> Result<()> {
    let mut loans = LOANS.lock();
    loans.retain(|(_, loan)| loan.strong_count() > 0);
    loans.push((tensor.metadata().storage, loan));
    drop(loans);
    note_current_stream(tensor, site)
}

impl Handle {
    /// Once this tensor is freed, its memory is not reused until the current stream has finished the work queued by
    /// then.
    pub fn keep_for_current_stream(&self, site: Site) -> Result<()> {
        let Some(runtime) = runtime::started() else { return Ok(()) };
        note_current_stream(self, site)?;
        // SAFETY: the tensor is alive. A storage that threads share had its first call before.
        unsafe { check((runtime.api.keep_for_stream)(self.as_ptr()), site) }
    }
}
