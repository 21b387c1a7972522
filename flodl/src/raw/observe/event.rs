//! What an observer is told.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use flodl_sys::flodl_answer;

use crate::error::{Result, Site};
use crate::raw::gpu::{EventHandle, StreamId};
use crate::raw::status::check;
use crate::raw::{GeneratorHandle, Handle, OpInfo, Value, loaded};

#[derive(Clone, Copy)]
pub enum Event<'a> {
    /// An operator is about to run with these arguments, unless it is given an answer.
    Call(&'static OpInfo, &'a [Value<'a>], &'a Answer),
    /// That operator gave these results.
    Return(&'a [Value<'a>]),
    /// Whether this tensor requires a gradient is about to be read or set.
    RequiresGrad(&'a Handle),
    GradRead(&'a Handle),
    /// This tensor's gradient is about to be replaced or unset.
    GradWrite(&'a Handle),
    /// This flag, such as a layer's mode, is about to be read or set.
    Flag(&'a Rc<Cell<bool>>),
    /// Work that only the host can do, described as a verb phrase such as "takes a checkpoint".
    HostWork(&'static str),
    /// Other code gets a stream or a tensor's address, and may queue work that is no operator.
    ForeignWork,
    /// `Setup(true)` and `Setup(false)` bracket work that creates state which later steps go on using.
    Setup(bool),
    /// GPU work that can be replayed, provided that the host runs this hook for each replay.
    ReplayHook(&'a Rc<dyn ReplayHook>),
    /// A span begins or ends. An observer that defers work puts the number of this point in the cell.
    Mark(&'a Cell<Option<usize>>),
    Stream(StreamEvent<'a>),
    /// This generator's state has been saved as this tensor.
    StateSaved(&'a GeneratorHandle, &'a Handle),
    /// This generator is about to be set to that state.
    StateRestored(&'a GeneratorHandle, &'a Handle),
}

/// What the user does with streams and events. The waits and records are not made while work is deferred.
#[derive(Clone, Copy)]
pub enum StreamEvent<'a> {
    Made(StreamId),
    /// It is about to become the current one.
    Entered(StreamId),
    /// The first stream waits for the second.
    WaitsForStream(StreamId, StreamId),
    WaitsForEvent(StreamId, &'a Arc<EventHandle>),
    Records(StreamId, &'a Arc<EventHandle>),
}

/// What the host must do around each run of a recorded step.
pub trait ReplayHook {
    /// Identifies the hook when two recordings are compared.
    fn name(&self) -> &str;
    /// Fails if the step must not run.
    fn check(&self) -> Result<()>;
    /// Comes in its place among the step's collectives, and may wait for other ranks.
    fn run(&self) -> Result<()>;
    /// An alternative to `run`, called before any of the step's work. It does not wait; the next `check` has the
    /// outcome.
    fn start(&self) -> Result<()>;
    /// The step has failed with only a part of its work queued.
    fn abandon(&self, error: &crate::Error);
}

/// The way to give an operator's results without running it.
pub struct Answer {
    pub(in crate::raw) slot: *mut flodl_answer,
    pub(in crate::raw) is_given: Cell<bool>,
}

impl Answer {
    /// They must have the types of the operator's schema.
    pub fn give(&self, results: &[Value<'_>], site: Site) -> Result<()> {
        let give = loaded().answer_give;
        // SAFETY: an answer lives no longer than its slot, and the values borrow what they point to.
        unsafe { check(give(self.slot, results.as_ptr().cast(), results.len()), site) }?;
        self.is_given.set(true);
        Ok(())
    }
}
