//! What runs a compiled program: a `gpu`, or for tests the `host`, whose kernels run in a `simulator`.

mod gpu;
#[cfg(any(test, feature = "host-machine"))]
mod host;
#[cfg(any(test, feature = "host-machine"))]
mod simulator;
mod trial;

pub(super) use gpu::GpuMachine;
#[cfg(any(test, feature = "host-machine"))]
pub(super) use host::HostMachine;

use super::executable::Job;
use super::probe::Probe;
use crate::device::Device;
use crate::error::{Result, Site};
use crate::fusion::program::Call;
use crate::fusion::{Code, Target};
use crate::raw::GeneratorHandle;
use crate::raw::cuda::{EventHandle, StreamId};

/// Compiles and loads a program's kernels. It may run on any thread.
pub(super) type Loader = fn(&Code, Site) -> Result<Box<dyn Kernels>>;

/// It is called before each collective of a direct launch, with the number of those before it.
pub(super) type BeforeCollective<'a> = &'a mut dyn FnMut(usize) -> Result<()>;

pub(super) trait Machine {
    fn device(&self) -> Device;
    /// With the backend's present settings.
    fn target(&self) -> Target;
    fn loader(&self) -> Loader;

    /// An address for tensors that have no memory yet.
    fn nowhere(&self) -> usize;
    /// Makes a call on stand-ins, with no effect on any tensor or generator. It fails if a graph could not
    /// hold the call.
    fn probe(&self, call: &Call, generators: &[GeneratorHandle], site: Site) -> Result<Probe>;

    /// The arena's address range. Its start never moves.
    fn arena(&self) -> std::ops::Range<usize>;
    /// Gives the arena at least this size, and frees what it easily can beyond that.
    fn resize_arena(&self, bytes: usize, site: Site) -> Result<()>;
    /// How much memory the arena may take, leaving `others` more bytes for tensors. `budget` limits all that the
    /// process holds on the device.
    fn room(&self, others: usize, budget: Option<usize>, site: Site) -> Result<Room>;

    /// Orders the current stream after the last run, since they share the arena, and returns it.
    fn take_turn(&self, site: Site) -> Result<Option<StreamId>>;
    /// Queues a job's nodes one by one. `marks` is empty, or has a timing event for each of the program's marks.
    fn launch(
        &self,
        job: &Job,
        marks: &[&EventHandle],
        hooks: BeforeCollective<'_>,
        site: Site,
    ) -> Result<()>;
    /// Captures the job as a graph, without running it.
    fn capture(&self, job: &Job, site: Site) -> Result<Box<dyn Graph>>;

    /// The device's name, under which tuning results are cached on disk. `None` if they should not be cached.
    fn name(&self) -> Option<&str>;
    /// For each graph, a figure that grows with the time of a replay.
    fn time(&self, graphs: &[Box<dyn Graph>], site: Site) -> Result<Vec<f32>>;
}

/// A number of bytes that may be divided between an arena and all else.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub total: usize,
    pub taken: usize,
    /// The total is the user's budget, and not what the device has.
    pub is_budget: bool,
}

impl Room {
    pub fn for_arena(&self) -> usize {
        self.total.saturating_sub(self.taken)
    }
}

pub(super) trait Kernels: Send {
    /// Queues the kernel of a node.
    fn launch(&self, node: usize, job: &Job, site: Site) -> Result<()>;
}

pub(super) trait Graph {
    /// `marks` is as for [`Machine::launch`].
    fn replay(&self, marks: &[&EventHandle], site: Site) -> Result<()>;
}
