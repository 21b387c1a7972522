//! Rewrites a step to move less memory, in fewer kernels, on several streams.
//!
//! The `tracer` writes the step down as a `program`, whose tensors get a better `layout`. `lower` turns most
//! operators into `loops`, the `passes` join and prune those, and each that is left becomes a `kernel`.
//! Matrix products, convolutions, attention and all that has no rule stay calls of libtorch. The `schedule`
//! puts both kinds on streams, and `run` queues them. Only `gpu` needs one.

mod dependencies;
mod gpu;
mod kernel;
mod layout;
mod loops;
mod lower;
mod passes;
mod program;
mod report;
mod run;
mod schedule;
#[cfg(test)]
mod tests;
mod tracer;

pub(crate) use gpu::Loaded;
pub(crate) use tracer::{Traced, trace};

use std::collections::HashMap;

use kernel::Launch;
use lower::Refusal;
use passes::Updates;
use program::Program;
use schedule::{LANES, Step};

/// What a step is fused for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub multiprocessors: usize,
    /// Moving this many bytes takes about as long as a launch, so it is worth one to move them well.
    pub launch_bytes: usize,
    /// From this many channels on, tensor cores take convolutions of `f32` in any layout. With fewer, a new
    /// layout may bring TF32's rounding where there was none.
    pub tf32_channels: usize,
    /// Each result must have the bits that libtorch's own kernels give.
    pub is_exact: bool,
}

pub(crate) struct Fused {
    program: Program,
    /// One for each node.
    steps: Vec<Step>,
    /// By their nodes.
    launches: HashMap<usize, Launch>,
    /// How many operators the step had, views aside.
    traced: usize,
    refusals: HashMap<usize, Refusal>,
}

impl Fused {
    /// The error says why not, in words that follow "because".
    pub fn new(traced: Traced, target: &Target) -> Result<Self, String> {
        let mut program = traced?;
        let traced = program.nodes.len();
        passes::drop_dead(&mut program);
        passes::drop_repeated(&mut program);
        if !target.is_exact {
            layout::improve(&mut program, target);
            passes::drop_repeated(&mut program);
        }
        let refusals = lower::lower(&mut program, target);
        passes::narrow_indices(&mut program);
        for updates in [Updates::Leave, Updates::Join] {
            passes::drop_dead(&mut program);
            passes::fuse(&mut program, target, updates);
            passes::drop_dead(&mut program);
            passes::recompute(&mut program, target);
            if updates == Updates::Leave {
                // Not sooner, or a piece would miss the loops that go on with the whole.
                passes::drop_dead(&mut program);
                passes::split_readers(&mut program, target);
            }
        }
        passes::drop_dead(&mut program);
        passes::overwrite_inputs(&mut program, target);
        passes::share_columns(&mut program, target);
        passes::hoist_and_bundle(&mut program, target);

        let mut launches = HashMap::new();
        for (at, node) in
            program.nodes.iter().enumerate().filter(|(_, node)| node.as_call().is_none())
        {
            let launch = Launch::of(node, &program, target);
            launches.insert(
                at,
                launch.ok_or_else(|| format!("no kernel fits the loop of {}", node.site))?,
            );
        }
        Ok(Self { steps: schedule::schedule(&program), program, launches, traced, refusals })
    }

    /// Those that have work.
    fn lanes(&self) -> impl Iterator<Item = usize> {
        (0..LANES).filter(|&lane| self.steps.iter().any(|step| step.lane == lane))
    }

    /// One launch of each of its kernels.
    fn kernels(&self) -> Vec<&Launch> {
        let mut launches: Vec<_> = self.launches.values().collect();
        launches.sort_unstable_by_key(|launch| &launch.source);
        launches.dedup_by(|a, b| a.source == b.source);
        launches
    }
}
