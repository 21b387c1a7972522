//! Named ranges, and libtorch's Kineto profiler.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::{CStr, c_void};

use flodl_sys::{self as sys, flodl_activity};
use parking_lot::Mutex;

use super::failure::Failure;
use super::status::check;
use super::{library, loaded, thread_log};
use crate::error::{ErrorKind, Result, Site};
use crate::on_drop::OnDrop;

/// Runs `body` in a range that NVTX and the profiler see.
pub fn in_range<R>(name: &str, site: Site, body: impl FnOnce() -> R) -> Result<R> {
    let (core, mut range) = (&library(site)?.core, std::ptr::null_mut());
    // SAFETY: the name has that length.
    unsafe { check((core.range_begin)(name.as_ptr().cast(), name.len(), &mut range), site) }?;
    // SAFETY: it ends the range above, on the same thread, after any that `body` began.
    let _end = OnDrop(|| unsafe { (core.range_end)(range) });
    Ok(thread_log::around(name, true, site, body))
}

/// Runs `body`, which waits for a GPU in a way that the profiler would not see.
pub fn waiting<R>(site: Site, body: impl FnOnce() -> Result<R>) -> Result<R> {
    if CURRENT.get().is_none() {
        return body();
    }
    note_call(site);
    in_range(WAIT, site, body)?
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Op,
    Range,
    /// The thread begins a call of the user's.
    Call(Site),
    /// What [`waiting`] ran.
    Wait,
    /// A call into CUDA's runtime or driver.
    Api,
    Kernel,
    Copy,
    Fill,
}

/// Something that the profiler saw. Times are nanoseconds.
#[derive(Clone, Debug)]
pub struct Activity {
    pub kind: Kind,
    pub name: String,
    pub device: i32,
    /// A thread or a stream.
    pub track: i64,
    pub start: u64,
    pub end: u64,
    /// Operators are numbered in one series. A CUDA call and the GPU work that it queued share an id from another.
    pub id: u64,
    /// The id of the operator that caused this activity, or zero.
    pub op_id: u64,
}

const WAIT: &str = "flodl::wait";
const CALL: &str = "flodl::call ";

thread_local! {
    /// While profiling, the latest call.
    static CURRENT: Cell<Option<Site>> = const { Cell::new(None) };
    /// A number for each call site. A profiler mark holds only a name, so the name carries this number.
    static SITES: RefCell<HashMap<Site, usize>> = RefCell::default();
}

/// Lets the profiler tell whose line the next operators and waits belong to.
#[inline]
pub(super) fn note_call(site: Site) {
    #[cold]
    fn leave_note(site: Site) {
        let number = SITES.with_borrow_mut(|sites| {
            let next = sites.len();
            *sites.entry(site).or_insert(next)
        });
        let name = format!("{CALL}{number}");
        // SAFETY: the name has that length.
        unsafe { Failure::take((loaded().profiler_mark)(name.as_ptr().cast(), name.len())) };
    }
    if CURRENT.get().is_some() {
        CURRENT.set(Some(site));
        leave_note(site);
    }
}

/// Runs code that libtorch called, and then goes on with the outer call.
pub(super) fn nested<R>(body: impl FnOnce() -> R) -> R {
    let outer = CURRENT.get();
    let _back = OnDrop(|| outer.filter(|_| CURRENT.get() != outer).into_iter().for_each(note_call));
    body()
}

/// What happens while `body` runs: this thread's operators and, with CUDA, all threads' work there.
pub fn profile(
    with_cuda: bool,
    site: Site,
    body: impl FnOnce() -> Result<()>,
) -> Result<Vec<Activity>> {
    static PROFILER: Mutex<()> = Mutex::new(());
    let busy = || site.error(ErrorKind::InvalidArgument, "another trace is being recorded");
    let (start, _alone) =
        (library(site)?.core.profiler_start, PROFILER.try_lock().ok_or_else(busy)?);
    // SAFETY: no other thread is profiling.
    unsafe { check(start(with_cuda), site) }?;
    CURRENT.set(Some(site));
    let abandon = OnDrop(|| drop(stop(site)));
    body()?;
    abandon.cancel();
    stop(site)
}

fn stop(site: Site) -> Result<Vec<Activity>> {
    struct Found {
        sites: HashMap<usize, Site>,
        activities: Vec<Activity>,
    }

    unsafe extern "C" fn receive(found: *mut c_void, activity: *const flodl_activity) {
        // SAFETY: the context is the value below, and the shim lends an activity with a C string.
        let (found, activity, name) =
            unsafe { (&mut *found.cast::<Found>(), *activity, CStr::from_ptr((*activity).name)) };
        let flodl_activity { kind, device, track, start_ns: start, end_ns, id, op_id, .. } =
            activity;
        let name = name.to_string_lossy().into_owned();
        let call = || found.sites.get(&name.strip_prefix(CALL)?.parse().ok()?).copied();
        let kind = match kind {
            sys::FLODL_ACTIVITY_OP => call().map_or(Kind::Op, Kind::Call),
            sys::FLODL_ACTIVITY_RANGE if name == WAIT => Kind::Wait,
            sys::FLODL_ACTIVITY_RANGE => Kind::Range,
            sys::FLODL_ACTIVITY_COPY => Kind::Copy,
            sys::FLODL_ACTIVITY_FILL => Kind::Fill,
            sys::FLODL_ACTIVITY_KERNEL => Kind::Kernel,
            sys::FLODL_ACTIVITY_RUNTIME_CALL | sys::FLODL_ACTIVITY_DRIVER_CALL => Kind::Api,
            _ => return,
        };
        let end = end_ns.max(start);
        found.activities.push(Activity { kind, name, device, track, start, end, id, op_id });
    }

    CURRENT.set(None);
    let sites = SITES.take().into_iter().map(|(site, number)| (number, site)).collect();
    let mut found = Found { sites, activities: Vec::new() };
    // SAFETY: this thread started the profiler, and the context is what `receive` expects.
    unsafe { check((loaded().profiler_stop)(receive, (&raw mut found).cast()), site) }?;
    Ok(found.activities)
}
