//! Ctrl-C and SIGTERM as a request to save and stop.

use crate::raw::observe::{self, Event};
use crate::raw::stop_signals;

/// While this lives, Ctrl-C and SIGTERM do not end the process. They set a flag, which the training
/// loop asks for between steps.
///
/// Another Ctrl-C, a second or more after the first signal, ends the process at once. Once the last
/// `StopSignal` is dropped, the signals do what they did before.
///
/// ```no_run
/// # use flodl::checkpoint::{Saver, StopSignal};
/// # let (mut saver, mut steps) = (Saver::new("run.safetensors"), 0_u64);
/// let stop = StopSignal::catch();
/// while steps < 1000 && !stop.is_requested() {
///     steps += 1;
/// }
/// saver.save(&mut steps)?;
/// # Ok::<(), flodl::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "the signals are caught only while it lives"]
pub struct StopSignal(());

impl StopSignal {
    /// Starts to catch both signals.
    #[track_caller]
    pub fn catch() -> Self {
        observe::mention(Event::HostWork("changes a setting of the process"));
        stop_signals::catch();
        Self(())
    }

    /// Whether Ctrl-C or SIGTERM has arrived. Ranks must stop at the same step, so they ask
    /// [`Group::should_stop`](crate::distributed::Group::should_stop) instead.
    #[track_caller]
    pub fn is_requested(&self) -> bool {
        observe::mention(Event::HostWork("asks whether to stop"));
        stop_signals::has_come()
    }
}

impl Drop for StopSignal {
    fn drop(&mut self) {
        stop_signals::release();
    }
}
