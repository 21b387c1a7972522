//! What flodl's own threads do during a trace. libtorch's profiler could follow them too, but then could not stop
//! safely while one is at work.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, Thread};
use std::time::Instant;

use parking_lot::Mutex;

use crate::error::Site;
use crate::on_drop::OnDrop;

static IS_ON: AtomicBool = AtomicBool::new(false);
static ENTRIES: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

thread_local! {
    /// libtorch's profiler follows the thread that traces.
    static IS_COLLECTING: Cell<bool> = const { Cell::new(false) };
}

/// An operation or a span.
pub struct Entry {
    pub thread: Thread,
    pub is_span: bool,
    pub name: String,
    pub site: Site,
    pub start: Instant,
    pub end: Instant,
}

/// What workers' jobs and loaders began and ended while `body` ran. There must be one call at a time.
pub fn collect<R>(body: impl FnOnce() -> R) -> (R, Vec<Entry>) {
    let set = |is_on| {
        IS_COLLECTING.set(is_on);
        IS_ON.store(is_on, Relaxed);
    };
    let (start, off) = (Instant::now(), OnDrop(|| set(false)));
    set(true);
    let result = body();
    drop(off);
    let mut entries = std::mem::take(&mut *ENTRIES.lock());
    entries.retain(|entry| entry.start >= start);
    (result, entries)
}

#[inline]
pub(super) fn around<R>(name: &str, is_span: bool, site: Site, body: impl FnOnce() -> R) -> R {
    let start = IS_ON.load(Relaxed).then(Instant::now);
    let result = body();
    if let Some(start) = start {
        note(name, is_span, site, start);
    }
    result
}

#[cold]
fn note(name: &str, is_span: bool, site: Site, start: Instant) {
    let (end, thread) = (Instant::now(), thread::current());
    let kinds = ["flodl-worker", "flodl-loader", "flodl-reader"];
    if thread.name().is_some_and(|own| kinds.iter().any(|kind| own.starts_with(kind)))
        && !IS_COLLECTING.get()
    {
        ENTRIES.lock().push(Entry { thread, is_span, name: name.to_owned(), site, start, end });
    }
}
