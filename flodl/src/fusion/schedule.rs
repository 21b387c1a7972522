//! Puts nodes on streams, and says which must wait for which.
//!
//! The longest chain of nodes stays on the main stream, and the others go beside it. Collectives have a
//! stream to themselves, and so has the work that the user forked.

use std::ops::Range;

use super::program::{Node, Program};

pub(crate) const MAIN: usize = 0;
/// libtorch calls get only one side stream, since cuBLAS keeps a workspace of up to 32 MiB for each stream.
const SIDE_CALLS: usize = 1;
const SIDE_LOOPS: usize = 2;
pub(crate) const COLLECTIVES: usize = 3;
/// The streams for work that the user forked. If the user has more streams than these, some share.
const FORKS: Range<usize> = 4..STREAMS;
const STREAMS: usize = 8;

/// What to do for one node, in this order.
#[derive(Clone, Debug, Default)]
pub(crate) struct Step {
    pub stream: usize,
    /// How many of the spans' marks come now, on the main stream.
    pub marks: usize,
    /// Nodes of other streams to wait for.
    pub waits: Vec<usize>,
    /// Some later node waits for this one.
    pub signals: bool,
}

impl Step {
    /// The node's stream when side streams are not used. Forks and collectives keep theirs; the rest go on `MAIN`.
    pub fn essential_stream(&self) -> usize {
        if self.stream < COLLECTIVES { MAIN } else { self.stream }
    }

    pub fn is_collective(&self) -> bool {
        self.stream == COLLECTIVES
    }
}

/// Splits the nodes into ranges that can each be one graph, with each collective in a range of its own. Only the first
/// node of a range may wait for a collective.
pub(crate) fn segments(steps: &[Step]) -> Vec<Range<usize>> {
    let starts_one = |&at: &usize| {
        [at - 1, at].iter().chain(&steps[at].waits).any(|&own| steps[own].is_collective())
    };
    let ends = (1..steps.len()).filter(starts_one).chain([steps.len()]);
    ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end)).collect()
}

/// For each stream, a position in the program: all of that stream's nodes before it are over.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Clock([usize; STREAMS]);

impl Clock {
    /// The earliest at which these nodes are over.
    pub fn after(nodes: &[usize], streams: &[usize]) -> Self {
        let mut clock = Self::default();
        for &node in nodes {
            clock.0[streams[node]] = clock.0[streams[node]].max(node + 1);
        }
        clock
    }

    pub fn latest(self, other: Self) -> Self {
        Self(std::array::from_fn(|stream| self.0[stream].max(other.0[stream])))
    }

    pub fn has_passed(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).all(|(now, then)| now >= then)
    }
}

/// The fewest waits with which each node starts after its `wanted` clock, and its clock when it does.
pub(super) fn order(
    program: &Program,
    streams: &[usize],
    wanted: &[Clock],
) -> (Vec<Step>, Vec<Clock>) {
    let mut steps: Vec<_> =
        streams.iter().map(|&stream| Step { stream, ..Step::default() }).collect();
    let (mut starts, mut ends) = (Vec::new(), Vec::<Clock>::new());
    let mut now = [Clock::default(); STREAMS];
    for (at, (&stream, &Clock(mut wanted))) in streams.iter().zip(wanted).enumerate() {
        // Latest first, since waiting for that may cover the others.
        wanted.sort_unstable();
        for earlier in wanted.into_iter().rev().filter_map(|end| end.checked_sub(1)) {
            if now[stream].0[streams[earlier]] <= earlier {
                now[stream] = now[stream].latest(ends[earlier]);
                steps[at].waits.push(earlier);
                steps[earlier].signals = true;
            }
        }
        starts.push(now[stream]);
        now[stream].0[stream] = at + 1;
        ends.push(now[stream]);
    }
    place_marks(program, &mut steps);
    (steps, starts)
}

/// The stream of a node that has no choice.
fn fixed_stream(node: &Node) -> Option<usize> {
    match node.is_collective() {
        true => Some(COLLECTIVES),
        false => Some(FORKS.start + node.stream.checked_sub(1)? % FORKS.len()),
    }
}

/// The streams as the user had them.
pub(super) fn as_recorded(program: &Program) -> Vec<usize> {
    program.nodes.iter().map(|node| fixed_stream(node).unwrap_or(MAIN)).collect()
}

/// Chooses each node's stream, keeping the critical path on the main stream. Paths are measured in nodes, not time: all
/// streams share one GPU, so a large node is no more urgent for being large, while each node of a long chain costs a
/// launch that nothing else hides.
pub(super) fn side_by_side(program: &Program, before: &[Vec<usize>]) -> Vec<usize> {
    // The longest chain up to each node's end, and the longest after that.
    let (mut heads, mut tails) = (Vec::<usize>::new(), vec![0; before.len()]);
    for before in before {
        heads.push(1 + before.iter().map(|&earlier| heads[earlier]).max().unwrap_or(0));
    }
    for (at, before) in before.iter().enumerate().rev() {
        before.iter().for_each(|&earlier| tails[earlier] = tails[earlier].max(1 + tails[at]));
    }
    let whole = heads.iter().copied().max().unwrap_or(0);
    let mut may_go_aside: Vec<_> = program.nodes.iter().map(Node::is_movable).collect();
    let mut link = heads.iter().rposition(|&head| head == whole);
    while let Some(at) = link {
        may_go_aside[at] = false;
        link = before[at].iter().copied().max_by_key(|&earlier| heads[earlier]);
    }

    let (mut streams, mut ends, mut free) = (Vec::new(), Vec::<usize>::new(), [0; STREAMS]);
    for (at, (node, before)) in program.nodes.iter().zip(before).enumerate() {
        let last = before.iter().copied().max_by_key(|&earlier| ends[earlier]);
        let start = |stream: usize| free[stream].max(last.map_or(0, |last| ends[last]));
        let own = if node.loops().is_empty() { SIDE_CALLS } else { SIDE_LOOPS };
        // A node goes to a side stream only if the queue there delays it by no more than its slack, `spare`.
        let spare = whole - heads[at] - tails[at];
        let side = Some(own).filter(|&side| may_go_aside[at] && start(side) <= start(MAIN) + spare);
        let stream = fixed_stream(node).or(side).unwrap_or(MAIN);
        ends.push(start(stream) + 1);
        free[stream] = ends[at];
        streams.push(stream);
    }
    streams
}

/// Puts each mark after the last main-stream node that was recorded before it. Marks given to no step come at the end.
fn place_marks(program: &Program, steps: &mut [Step]) {
    for &mark in &program.marks {
        let is_before =
            |at: &usize| steps[*at].stream == MAIN && program.nodes[*at].position < mark;
        let next = (0..steps.len()).rfind(is_before).map_or(0, |last| last + 1);
        if let Some(step) =
            steps.get_mut(next).filter(|_| program.nodes.iter().any(|node| node.position >= mark))
        {
            step.marks += 1;
        }
    }
}
