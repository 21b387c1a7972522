//! A count of the times that this thread's models have changed their tensors.

use std::cell::Cell;

thread_local! {
    static STATE_EPOCH: Cell<u64> = const { Cell::new(0) };
}

/// Says that a parameter, a buffer or an optimizer was made or moved, so that the same code may
/// now reach other tensors.
pub fn note_new_state() {
    STATE_EPOCH.set(STATE_EPOCH.get() + 1);
}

/// Changes at each [`note_new_state`] on this thread.
pub fn state_epoch() -> u64 {
    STATE_EPOCH.get()
}
