//! Compiles a step's program to move less memory, hold less of it, and take fewer kernels.
//!
//! A `program`'s hand-written `attention` is first replaced, and its tensors get a better `layout`. `lower` turns most operators into `loops`, and the
//! `passes` join and prune those. Matrix products, convolutions, attention and all that has no rule stay
//! calls of libtorch. The `schedule` puts both kinds on streams, `memory` decides what is recomputed and
//! where each buffer lies, and each loop becomes a `kernel`. None of this needs a GPU or holds a tensor.

mod attention;
mod cost;
mod dependencies;
mod kernel;
mod layout;
mod loops;
mod lower;
mod memory;
mod passes;
pub(crate) mod program;
mod report;
mod schedule;
#[cfg(test)]
mod tests;

pub(crate) use kernel::{BOX, KernelSet, Launch, Pointer};
#[cfg(any(test, feature = "host-machine"))]
pub(crate) use kernel::{MOST_PARAMETERS, PRELUDE};
pub(crate) use layout::with_channels_last;
pub(crate) use memory::{BLOCK, MemoryPlan, blocks};
pub(crate) use report::Mebibytes;
pub(crate) use schedule::{COLLECTIVES, MAIN, Step, segments};

use std::collections::HashMap;

use lower::Refusal;
use passes::Updates;
use program::{Call, Kind, Operand, Program, Work};

use crate::Tensor;

/// What a step is compiled for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub multiprocessors: usize,
    /// Moving this many bytes takes about as long as a launch, so it is worth one to move them well.
    pub launch_bytes: usize,
    /// From this many channels on, tensor cores take convolutions of `f32` in any layout. With fewer, a new
    /// layout may bring TF32's rounding where there was none.
    pub tf32_channels: usize,
    /// It has the tensor cores of compute capability 9.0, for which products can be generated.
    pub has_wgmma: bool,
    /// Each result must have the bits that libtorch's own kernels give.
    pub is_exact: bool,
}

impl Target {
    pub const LAUNCH_BYTES: usize = 1 << 20;

    #[cfg(any(test, feature = "host-machine"))]
    pub const H100: Self = Self {
        multiprocessors: 132,
        launch_bytes: Self::LAUNCH_BYTES,
        tf32_channels: 64,
        has_wgmma: true,
        is_exact: false,
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fusion {
    /// Each call stays as it was recorded.
    Off,
    /// Likewise, except that dropout draws the masks that it would in the fused step.
    DropoutOnly,
    On,
}

/// What only the device can tell the compiler. The defaults are for a thread that has none.
pub(crate) trait Trials {
    /// The workspace of a call, if libtorch lays its results out as the call says.
    fn rehearse(&mut self, _: &Call) -> Option<usize> {
        None
    }

    /// The calls that `body` would make on the device, where a graph can hold them all. It runs none.
    fn record(&mut self, _body: &dyn Fn() -> crate::Result<Vec<Tensor>>) -> Option<Fragment> {
        None
    }

    /// The value of an operand after a program that needs no input, on the host.
    fn evaluate(&mut self, _: &Program, _: &Operand) -> Option<Tensor> {
        None
    }

    fn can_time(&self) -> bool {
        false
    }

    /// For each list of ways to do the same work, the place of the fastest. The first is the usual way.
    fn fastest(&mut self, _contests: &[Vec<Code>]) -> Vec<usize> {
        Vec::new()
    }
}

/// Some calls, and the tensors that their code returned.
pub(crate) struct Fragment {
    pub program: Program,
    pub tensors: Vec<Operand>,
}

pub(crate) struct NoTrials;

impl Trials for NoTrials {}

/// All that is needed to run a program, but for its memory.
#[derive(Clone)]
pub(crate) struct Code {
    pub program: Program,
    pub fusion: Fusion,
    pub plan: MemoryPlan,
    /// By their nodes.
    pub launches: HashMap<usize, Launch>,
    target: Target,
    /// How many operators the step had, views aside.
    recorded: usize,
    /// By the operators' positions in the recording.
    refusals: HashMap<usize, Refusal>,
}

fn fuse(
    program: &mut Program,
    target: &Target,
    trials: &mut dyn Trials,
) -> HashMap<usize, Refusal> {
    passes::drop_dead(program);
    passes::drop_repeated(program);
    if !target.is_exact {
        passes::add_slices_in_place(program);
        passes::drop_dead(program);
        layout::improve(program, target, trials);
        passes::drop_repeated(program);
    }
    let refusals = lower::lower(program, target);
    for node in &mut program.nodes {
        if let Work::Call(call) = &mut node.work
            && matches!(call.kind(), Kind::Convolution(_))
        {
            call.workspace = trials.rehearse(call).unwrap_or(call.workspace);
        }
    }
    passes::narrow_indices(program);
    for updates in [Updates::Leave, Updates::Join] {
        passes::drop_dead(program);
        passes::fuse(program, target, updates);
        passes::drop_dead(program);
        passes::recompute(program, target);
        if updates == Updates::Leave {
            // Not sooner, or a piece would miss the loops that go on with the whole.
            passes::drop_dead(program);
            passes::split_readers(program, target);
        }
    }
    passes::drop_dead(program);
    passes::overwrite_inputs(program, target);
    if !target.is_exact && passes::take_in_blocks(program, target) {
        passes::fuse(program, target, Updates::Join);
        passes::drop_dead(program);
    }
    refusals
}

impl Code {
    /// It has no launches yet. Its arena has at most `limit` bytes if recomputing can achieve that, and
    /// otherwise as few as it can.
    pub fn new(
        mut program: Program,
        fusion: Fusion,
        target: Target,
        limit: usize,
        trials: &mut dyn Trials,
    ) -> Self {
        let (recorded, mut refusals) = (program.nodes.len(), HashMap::new());
        if fusion == Fusion::On && !target.is_exact {
            attention::fuse(&mut program, &target, trials);
            attention::drop_constant_masks(&mut program, &target, trials);
        }
        if fusion != Fusion::Off && !target.is_exact {
            lower::seed_dropouts(&mut program, &target);
        }
        match fusion {
            Fusion::Off => {}
            Fusion::DropoutOnly => lower::lower_dropouts(&mut program, &target),
            Fusion::On => refusals = fuse(&mut program, &target, trials),
        }
        let plan = memory::plan(&mut program, fusion, &target, limit, trials);
        Self { program, fusion, plan, launches: HashMap::new(), target, recorded, refusals }
    }

    /// For a few nodes of a program that has been fused.
    fn for_trial(mut program: Program, target: Target) -> Self {
        let (fusion, recorded) = (Fusion::On, program.nodes.len());
        let plan = memory::plan(&mut program, fusion, &target, usize::MAX, &mut NoTrials);
        let (launches, refusals) = Default::default();
        Self { program, fusion, plan, launches, target, recorded, refusals }
    }

    /// Writes the source of each loop's kernel. The error says why it could not.
    pub fn with_kernels(mut self, kernels: &KernelSet) -> Result<Self, String> {
        let (program, target, sizing) = (&self.program, &self.target, kernels.add_program());
        for (at, node) in
            program.nodes.iter().enumerate().filter(|(_, node)| node.as_call().is_none())
        {
            let launch = Launch::of(node, program, target, kernels, sizing);
            let launch =
                launch.ok_or_else(|| format!("no kernel fits the loop of {}", node.site))?;
            self.launches.insert(at, launch);
        }
        Ok(self)
    }

    /// It cannot run, but loading it loads the kernels of all these, of which there must be one.
    pub fn with_kernels_of(codes: &[&Self]) -> Self {
        let launches = codes.iter().flat_map(|code| code.kernels()).cloned().enumerate().collect();
        Self { launches, ..codes[0].clone() }
    }

    /// One launch of each of its kernels.
    pub fn kernels(&self) -> Vec<&Launch> {
        let mut launches: Vec<_> = self.launches.values().collect();
        launches.sort_unstable_by_key(|launch| &launch.source);
        launches.dedup_by(|a, b| a.source == b.source);
        launches
    }
}
