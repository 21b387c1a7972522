//! Rust code that libtorch calls. Its errors and panics wait here until the C++ frames have
//! returned.

use std::any::Any;
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

use crate::error::{Error, Result};

enum Refusal {
    Error(Error),
    Panic(Box<dyn Any + Send>),
}

thread_local! {
    static REFUSAL: Cell<Option<Refusal>> = const { Cell::new(None) };
}

/// Returns whether `body` succeeded. If not, the caller must make libtorch fail.
pub(super) fn run(body: impl FnOnce() -> Result<()>) -> bool {
    let refusal = match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return true,
        Ok(Err(error)) => Refusal::Error(error),
        Err(payload) => Refusal::Panic(payload),
    };
    let _ = REFUSAL.try_with(|parked| parked.set(Some(refusal)));
    false
}

/// The error with which a callback stopped the call that just failed. Its panic resumes here.
pub(super) fn take_refusal() -> Option<Error> {
    match REFUSAL.try_with(Cell::take).ok()?? {
        Refusal::Error(error) => Some(error),
        Refusal::Panic(payload) => panic::resume_unwind(payload),
    }
}
