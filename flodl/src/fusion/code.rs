//! The passes in their order, and what they leave.

use std::collections::HashMap;

use super::kernel::{KernelSet, Launch};
use super::lower::Refusal;
use super::memory::MemoryPlan;
use super::passes::Updates;
use super::program::{Kind, Program, Work};
use super::{Fusion, NoTrials, Target, Trials, attention, layout, lower, memory, passes};

/// All that is needed to run a program, but for its memory.
#[derive(Clone)]
pub(crate) struct Code {
    pub program: Program,
    pub fusion: Fusion,
    pub plan: MemoryPlan,
    /// The launch of each generated kernel, by node index.
    pub launches: HashMap<usize, Launch>,
    pub(super) target: Target,
    /// How many operators the step had, views aside.
    pub(super) recorded: usize,
    /// Why each operator was not lowered, by its position in the recording.
    pub(super) refusals: HashMap<usize, Refusal>,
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
        if attention::generate(program, target) {
            attention::skip_copies(program);
        }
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
            // Split only after a round of fusion, or the pieces could not join later loops that use the whole result.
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

    /// Compiles each alternative of a tuning contest. `None` if any needs more than `limit` bytes.
    pub fn for_contest(ways: Vec<Program>, target: Target, limit: usize) -> Option<Vec<Self>> {
        let codes = ways.into_iter().map(|way| Self::for_trial(way, target));
        codes.map(|code| (code.plan.bytes <= limit).then_some(code)).collect()
    }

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

    /// A `Code` that cannot run, and serves to load the kernels of all `codes` at once. `codes` must not be empty.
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
