//! Puts nodes on lanes, which are streams, and says when each buffer can be freed.
//!
//! The longest chain of nodes stays on the main lane, and the others go
//! beside it. libtorch's allocator hands a freed block to the next work on the stream that allocated
//! it, so a buffer is freed only once that lane has waited for all its other users.

use std::collections::VecDeque;

use super::dependencies::with_allocations;
use super::program::{BufferId, Node, Program};

pub(super) const LANES: usize = 3;
pub(super) const MAIN: usize = 0;
/// Calls have only one, since cuBLAS keeps a workspace of up to 32 MiB for each stream that it works on.
const SIDE_CALLS: usize = 1;
const SIDE_LOOPS: usize = 2;

/// A lane waits for others, to get memory back, once it holds this share of the step's peak for them.
const HELD_SHARE: usize = 16;
const LEAST_HELD: usize = 32 << 20;

/// What to do for one node, in this order.
#[derive(Debug, Default)]
pub(super) struct Step {
    pub lane: usize,
    /// How many of the spans' marks come now.
    pub marks: usize,
    /// Nodes of other lanes to wait for.
    pub waits: Vec<usize>,
    pub releases: Vec<BufferId>,
    /// Some later node waits for this one.
    pub signals: bool,
}

/// For each lane, how many of the program's nodes are known to be over as far as that lane has them.
type Clock = [usize; LANES];

/// A buffer after its last use.
struct Spent {
    buffer: BufferId,
    uses: Clock,
}

pub(super) fn schedule(program: &Program) -> Vec<Step> {
    // Until its first user's turn, a buffer's memory may be another's.
    let (users, before) = (program.users(), with_allocations(program, 0));
    let mut ending = vec![Vec::new(); program.nodes.len()];
    for (buffer, users) in users.iter().enumerate() {
        if let Some(&last) = users.last().filter(|_| program.buffers[buffer].is_temporary()) {
            ending[last].push(buffer);
        }
    }
    let lanes = lanes(program, &before);
    let budget = LEAST_HELD.max(peak_bytes(program) / HELD_SHARE);
    let mut steps: Vec<_> = lanes.iter().map(|&lane| Step { lane, ..Step::default() }).collect();
    let (mut clocks, mut now) = (Vec::<Clock>::new(), [Clock::default(); LANES]);
    let mut spent: [VecDeque<Spent>; LANES] = Default::default();

    for (at, &lane) in lanes.iter().enumerate() {
        let mut wanted = Clock::default();
        before[at]
            .iter()
            .for_each(|&earlier| wanted[lanes[earlier]] = wanted[lanes[earlier]].max(earlier + 1));
        let mut held: usize =
            spent[lane].iter().map(|spent| program.buffers[spent.buffer].bytes).sum();
        for oldest in &spent[lane] {
            if held > budget {
                held -= program.buffers[oldest.buffer].bytes;
                wanted = latest(wanted, oldest.uses);
            }
        }
        wanted.sort_unstable();
        for earlier in wanted.into_iter().rev().filter_map(|count| count.checked_sub(1)) {
            if now[lane][lanes[earlier]] <= earlier {
                now[lane] = latest(now[lane], clocks[earlier]);
                steps[at].waits.push(earlier);
                steps[earlier].signals = true;
            }
        }
        for (spent, known) in spent.iter_mut().zip(now) {
            let is_free = |spent: &Spent| latest(known, spent.uses) == known;
            steps[at]
                .releases
                .extend(spent.iter().filter(|spent| is_free(spent)).map(|spent| spent.buffer));
            spent.retain(|spent| !is_free(spent));
        }
        now[lane][lane] = at + 1;
        clocks.push(now[lane]);
        for &buffer in &ending[at] {
            let mut uses = Clock::default();
            users[buffer].iter().for_each(|&user| uses[lanes[user]] = user + 1);
            let owner = lanes[users[buffer][0]];
            // What only its own lane has used is free at once, and must not count as held.
            match steps.get_mut(at + 1).filter(|_| latest(now[owner], uses) == now[owner]) {
                Some(next) => next.releases.push(buffer),
                None => spent[owner].push_back(Spent { buffer, uses }),
            }
        }
    }
    place_marks(program, &mut steps);
    steps
}

fn latest(a: Clock, b: Clock) -> Clock {
    std::array::from_fn(|lane| a[lane].max(b[lane]))
}

/// The most that the program's own buffers take at once, on one lane.
pub(super) fn peak_bytes(program: &Program) -> usize {
    let mut changes = vec![0; program.nodes.len() + 1];
    for (buffer, users) in
        program.buffers.iter().zip(program.users()).filter(|(buffer, _)| !buffer.is_given())
    {
        let (Some(&first), Some(&last)) = (users.first(), users.last()) else { continue };
        changes[first] += buffer.bytes as isize;
        changes[if buffer.is_temporary() { last + 1 } else { program.nodes.len() }] -=
            buffer.bytes as isize;
    }
    let held = changes.into_iter().scan(0, |held, change| {
        *held += change;
        Some(*held)
    });
    held.max().unwrap_or(0) as usize
}

/// Lengths are counted in nodes, not in time. All lanes share one GPU, so a large node with no successors is
/// no more urgent for being large, while each link of a long chain costs a launch that nothing else hides.
fn lanes(program: &Program, before: &[Vec<usize>]) -> Vec<usize> {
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

    let (mut lanes, mut ends, mut free) = (Vec::<usize>::new(), Vec::<usize>::new(), [0; LANES]);
    for (at, before) in before.iter().enumerate() {
        let last = before.iter().copied().max_by_key(|&earlier| ends[earlier]);
        let start = |lane: usize| free[lane].max(last.map_or(0, |last| ends[last]));
        let own = if program.nodes[at].as_call().is_some() { SIDE_CALLS } else { SIDE_LOOPS };
        let side = Some(own).filter(|_| may_go_aside[at]);
        // Behind a queue of other work, it would hold the main lane up for longer than it takes there.
        let spare = whole - heads[at] - tails[at];
        let lane = side.filter(|&side| start(side) <= start(MAIN) + spare).unwrap_or(MAIN);
        ends.push(start(lane) + 1);
        free[lane] = ends[at];
        lanes.push(lane);
    }
    lanes
}

/// A mark comes once the main lane has nothing left from before it. Those that get no step come last.
fn place_marks(program: &Program, steps: &mut [Step]) {
    for &mark in &program.marks {
        let is_before = |at: &usize| steps[*at].lane == MAIN && program.nodes[*at].position < mark;
        let next = (0..steps.len()).rfind(is_before).map_or(0, |last| last + 1);
        if let Some(step) =
            steps.get_mut(next).filter(|_| program.nodes.iter().any(|node| node.position >= mark))
        {
            step.marks += 1;
        }
    }
}
