//! The hook in libtorch's dispatcher. It serves the observers, the race check and the tracking of tensors across
//! streams, and is installed only while one of those needs it.

use std::cell::Cell;

use flodl_sys::{flodl_answer, flodl_observer, flodl_op, flodl_value};

use super::call_site::{latest_call, name_call};
use super::gpu::race;
use super::observe::{Answer, Event, has_observers, report};
use super::{OpInfo, Use, callback, loaded, profiler, slice};
use crate::error::{Result, Site};
use crate::on_drop::OnDrop;

thread_local! {
    static TRACKS_STREAMS: Cell<bool> = const { Cell::new(false) };
    static UNHOOKED: Cell<bool> = const { Cell::new(false) };
    static HOOKED: Cell<bool> = const { Cell::new(false) };
}

pub fn tracks_streams() -> bool {
    TRACKS_STREAMS.get()
}

/// From now on, this thread's tensors are kept from reuse for every stream that touches them. It
/// is never switched off, since a tensor made on one stream can reach another at any later time.
pub fn track_streams() {
    TRACKS_STREAMS.set(true);
}

/// Must come before each call into libtorch that runs operators, and names it.
#[inline]
pub(super) fn enter(site: Site) {
    profiler::note_call(site);
    install_hook(site);
}

#[inline]
fn install_hook(site: Site) {
    name_call(site);
    let wanted = (has_observers() || TRACKS_STREAMS.get() || race::is_on()) && !UNHOOKED.get();
    if wanted || HOOKED.get() {
        HOOKED.set(wanted);
        // SAFETY: `on_operator` keeps the contract of `flodl_observer`.
        unsafe { (loaded().observe)(wanted.then_some(on_operator as flodl_observer)) };
    }
}

/// Runs `body` with no observers, no race check and no tracking of tensors across streams. It
/// answers for the order of its work and of the reuse of its memory.
pub fn unhooked<R>(body: impl FnOnce() -> R) -> R {
    let (outer, site) = (UNHOOKED.replace(true), latest_call());
    // This may be inside a backward pass, which goes on with no further call from Rust.
    let _resume = OnDrop(|| {
        UNHOOKED.set(outer);
        install_hook(site);
    });
    body()
}

unsafe extern "C" fn on_operator(
    op: *const flodl_op,
    slot: *mut flodl_answer,
    values: *const flodl_value,
    count: usize,
) -> bool {
    // SAFETY: the shim passes one of its operators, and lends `count` values.
    let (op, values) = unsafe { (OpInfo::from_raw(op), slice(values.cast(), count)) };
    let answer = Answer { slot, is_given: Cell::new(false) };
    let event =
        if slot.is_null() { Event::Return(values) } else { Event::Call(op, values, &answer) };
    callback::run(|| handle(latest_call(), event))
}

fn handle(site: Site, event: Event<'_>) -> Result<()> {
    report(site, event)?;
    match event {
        Event::Call(op, args, answer) if !answer.is_given.get() => {
            if race::is_on() {
                race::before_operator(op, args, site)?;
            }
            let mut kept = Ok(());
            if TRACKS_STREAMS.get() {
                op.each_use(args, |tensor, usage| {
                    if usage != Use::Shape && kept.is_ok() {
                        kept = tensor.keep_for_current_stream(site);
                    }
                });
            }
            kept
        }
        Event::Return(results) if race::is_on() => race::after_operator(results, site),
        _ => Ok(()),
    }
}

/// Runs code that libtorch called, and then names the outer call again.
pub(super) fn nested<R>(body: impl FnOnce() -> R) -> R {
    let outer = latest_call();
    let _back = OnDrop(|| name_call(outer));
    profiler::nested(body)
}
