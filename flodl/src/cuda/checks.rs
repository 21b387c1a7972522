//! The switches of the checks that are too slow to be always on.

use super::is_available;
use crate::raw::cuda::race;
use crate::raw::observe::{self, Event};

/// Switches the stream race check on or off for the whole process. `FLODL_CHECK_STREAMS=1` has it
/// on from the start.
///
/// When two streams touch the same memory, one of them writing, with no event or synchronisation
/// between them, the second operation does not run. It returns
/// [`StreamRace`](crate::ErrorKind::StreamRace), naming both operations, streams and lines. That
/// does not depend on timing. Work queued before the check was on is unknown to it.
#[track_caller]
pub fn set_check_streams(on: bool) {
    observe::mention(Event::HostWork("changes a setting of the process"));
    // Starts CUDA first: it reads `FLODL_CHECK_STREAMS` as it starts, which would otherwise undo this call.
    is_available();
    race::set(on);
}

/// Whether the stream race check is on.
pub fn is_checking_streams() -> bool {
    is_available() && race::is_on()
}

/// Switches the check of indices and labels on a GPU on or off for the whole process.
/// `FLODL_CHECK_INDICES=1` has it on from the start.
///
/// An index that is out of range is then an [`Index`](crate::ErrorKind::Index) error at its own line, as on the CPU,
/// and not a device fault. Each check waits for the GPU, so compiled steps stay eager.
#[track_caller]
pub fn set_check_indices(on: bool) {
    observe::mention(Event::HostWork("changes a setting of the process"));
    crate::tensor::set_check_indices(on);
}

/// Whether the check of indices is on.
pub fn is_checking_indices() -> bool {
    crate::tensor::is_checking_indices()
}
