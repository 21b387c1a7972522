//! The memory plan: which results are computed again instead of being kept, and where all lie in the arena.
//!
//! `evict` lowers the peak by giving late readers a `replica` of a buffer. `place` then gives each buffer
//! an offset, and adds the waits that reusing memory across streams needs.

mod evict;
mod place;
mod replica;

pub(super) use evict::Recomputed;

use super::dependencies::with_users;
use super::program::{Buffer, Node, Program};
use super::schedule::{self, MAIN, Step};
use super::{Fusion, Target, Trials, passes};
use crate::profile::attribution::Block;

/// libtorch's allocator aligns its blocks so, and its kernels may count on that.
pub(crate) const BLOCK: usize = 512;
/// How often a lower peak is tried, when gaps between buffers take an arena past its limit.
const MOST_ATTEMPTS: usize = 4;

#[derive(Clone)]
pub(crate) struct MemoryPlan {
    /// One for each node.
    pub steps: Vec<Step>,
    /// For each buffer, its place if it lies in the arena.
    pub offsets: Vec<Option<usize>>,
    /// For each node, the place of its workspace.
    pub workspaces: Vec<usize>,
    /// The size of the arena.
    pub bytes: usize,
    pub(super) recomputed: Recomputed,
}

impl MemoryPlan {
    /// The streams that have work, in ascending order.
    pub fn streams(&self) -> Vec<usize> {
        let mut streams: Vec<_> = self.steps.iter().map(|step| step.stream).collect();
        streams.sort_unstable();
        streams.dedup();
        streams
    }
}

/// What lies in a program's arena, and for how long.
pub(crate) fn blocks(program: &Program) -> Vec<Block> {
    let buffers = program.buffers.iter().zip(program.users()).filter_map(|(buffer, users)| {
        let (first, last) = lifetime(buffer, &users, program.nodes.len())?;
        Some(Block { bytes: buffer.bytes, first, last, is_workspace: false })
    });
    let workspaces = program.nodes.iter().enumerate().map(|(at, node)| Block {
        bytes: workspace(node),
        first: at,
        last: at,
        is_workspace: true,
    });
    buffers.chain(workspaces).collect()
}

/// If no attempt fits `limit`, it returns the plan for a limit of zero. So a limit of that plan's size is always met.
pub(super) fn plan(
    program: &mut Program,
    fusion: Fusion,
    target: &Target,
    limit: usize,
    trials: &mut dyn Trials,
) -> MemoryPlan {
    if limit == usize::MAX {
        return plan_for(program, fusion, target, limit, limit, trials);
    }
    let mut peak = limit;
    for _ in 0..MOST_ATTEMPTS {
        let mut attempt = program.clone();
        let plan = plan_for(&mut attempt, fusion, target, peak, limit, trials);
        if plan.bytes <= limit {
            *program = attempt;
            return plan;
        }
        if plan.recomputed.peak_after > peak {
            break;
        }
        peak = plan.recomputed.peak_after.saturating_sub(plan.bytes - limit);
    }
    plan_for(program, fusion, target, 0, 0, trials)
}

fn plan_for(
    program: &mut Program,
    fusion: Fusion,
    target: &Target,
    peak: usize,
    limit: usize,
    trials: &mut dyn Trials,
) -> MemoryPlan {
    let is_fused = fusion == Fusion::On;
    let recomputed = evict::lower_peak(program, target, peak, is_fused);
    if is_fused {
        // A recomputed product is a libtorch call and must match the original's bits, so the original must stay one
        // too.
        let repeats_calls =
            program.nodes.iter().any(|node| node.is_replica && node.as_call().is_some());
        if !target.is_exact && !repeats_calls && trials.can_time() {
            passes::fuse_products(program, target, limit, trials);
        }
        passes::share_columns(program, target);
        passes::hoist_and_bundle(program, target);
    }
    let recorded = schedule::as_recorded(program);
    let (before, users) = match is_fused || recorded.iter().any(|&stream| stream != MAIN) {
        // Until its first user's turn, a buffer's memory may be another's.
        true => with_users(program, 0),
        false => (vec![Vec::new(); recorded.len()], program.users()),
    };
    let streams = if is_fused { schedule::side_by_side(program, &before) } else { recorded };
    MemoryPlan { recomputed, ..place::place(program, &streams, &before, &users, limit) }
}

/// The first and the last node at which a buffer takes room in the arena, if it ever does. The end of the
/// program counts as a node.
fn lifetime(buffer: &Buffer, users: &[usize], end: usize) -> Option<(usize, usize)> {
    match (users.first().zip(users.last()), buffer.is_staged) {
        (_, true) if buffer.is_given() => Some((0, end)),
        (used, true) => Some((used.map_or(0, |(&first, _)| first), end)),
        (used, false) => {
            used.filter(|_| buffer.is_temporary()).map(|(&first, &last)| (first, last))
        }
    }
}

fn workspace(node: &Node) -> usize {
    node.as_call().map_or(0, |call| call.workspace)
}
