//! Keeps threads out of libtorch and CUDA while the process tears them down.
//!
//! flodl's own threads hold a read lock (`GATE`) during each job, and an exit takes the write lock. A user's thread may
//! be anywhere inside libtorch, so while a user's thread that has used libtorch lives, an exit skips the teardown.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread;
use std::time::Duration;

use parking_lot::{RwLock, RwLockReadGuard};

/// How long an exit waits for a thread that is at work.
const PATIENCE: Duration = Duration::from_secs(5);

static GATE: RwLock<()> = RwLock::new(());

/// The living threads, other than flodl's own, that have used libtorch.
static USER_THREADS: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Holds up an exit until the guard is dropped. Once an exit has begun, it never returns.
pub fn postpone() -> RwLockReadGuard<'static, ()> {
    GATE.read()
}

/// Makes an exit lock `GATE` before it destroys any state that libtorch or CUDA has created so far.
pub fn guard_present_state() {
    extern "C" fn handler() {
        close_gate();
    }
    flodl_sys::at_exit(handler);
}

/// Locks `GATE` for good, and returns whether all of flodl's threads finished their jobs in time.
fn close_gate() -> bool {
    static IS_CLOSED: OnceLock<bool> = OnceLock::new();
    *IS_CLOSED.get_or_init(|| GATE.try_write_for(PATIENCE).map(std::mem::forget).is_some())
}

/// Runs a function when its thread ends. For the thread that exits, that is before any exit handler.
struct AtThreadEnd(fn());

impl Drop for AtThreadEnd {
    fn drop(&mut self) {
        self.0();
    }
}

thread_local! {
    static USES: Cell<u64> = const { Cell::new(0) };
    static RUNS_THE_EXIT: Cell<bool> = const { Cell::new(false) };
    static COUNTED: AtThreadEnd = {
        USER_THREADS.fetch_add(1, SeqCst);
        AtThreadEnd(|| {
            USER_THREADS.fetch_sub(1, SeqCst);
            // This may be the thread that exits.
            flodl_sys::at_exit_with_status(on_exit);
        })
    };
    static MAIN: AtThreadEnd = const { AtThreadEnd(|| flodl_sys::at_exit_with_status(on_exit)) };
}

/// Exit handlers run newest first, and libtorch keeps adding destructors, so ours is added as the main thread ends. The
/// main thread may never call flodl, so this static arranges that before `main`.
#[used]
#[unsafe(link_section = ".init_array")]
static WATCH_MAIN_THREAD: extern "C" fn() = {
    extern "C" fn watch() {
        MAIN.with(|_| ());
    }
    watch
};

/// Comes before each call into libtorch.
#[inline]
pub(super) fn note_use() {
    let uses = USES.get() + 1;
    USES.set(uses);
    if uses.is_power_of_two() {
        note_doubled_use(uses);
    }
}

#[cold]
fn note_doubled_use(uses: u64) {
    static MOST_USES: AtomicU64 = AtomicU64::new(0);
    // For an exit from a thread that never used libtorch, the handler is added anew now and then.
    if MOST_USES.fetch_max(uses, SeqCst) < uses {
        flodl_sys::at_exit_with_status(on_exit);
    }
    let is_ours = || thread::current().name().is_some_and(|name| name.starts_with("flodl-"));
    if uses == 1 && !RUNS_THE_EXIT.get() && !is_ours() {
        let _ = COUNTED.try_with(|_| ());
        // The teardown may have begun without counting this thread.
        while IS_EXITING.load(SeqCst) {
            thread::sleep(PATIENCE);
        }
    }
}

extern "C" fn on_exit(status: c_int, _: *mut c_void) {
    RUNS_THE_EXIT.set(true);
    IS_EXITING.store(true, SeqCst);
    // What libtorch has made since `guard_present_state` is destroyed before that handler runs.
    if !close_gate() || USER_THREADS.load(SeqCst) > 0 {
        flodl_sys::exit_without_teardown(status);
    }
}
