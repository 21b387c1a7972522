//! Gives each buffer an offset in the arena: the largest first, each in the lowest gap that is free for all
//! of its life.
//!
//! A node that reuses memory must wait for its earlier users on other streams. That can cost time, so a
//! little memory is spent on avoiding it.

use std::cmp::Reverse;

use super::{BLOCK, MemoryPlan, Recomputed, lifetime, workspace};
use crate::fusion::program::Program;
use crate::fusion::schedule::{self, Clock, MAIN};

/// What may be spent on avoiding waits: this share of the arena, and at least so many bytes.
const SLACK_SHARE: usize = 6;
const LEAST_SLACK: usize = 64 << 20;

/// Which waits a block's place is to avoid.
#[derive(Clone, Copy)]
struct WaitPolicy {
    /// Avoid only waits by the main stream, since side streams have time to spare.
    is_for_main_only: bool,
    /// Ignore a block whose last use is more than this many nodes back, since that use has likely finished.
    distance: usize,
    /// The most of the slack that this may take, in halves.
    halves: usize,
}

const WAIT_POLICIES: [WaitPolicy; 4] = [
    WaitPolicy { is_for_main_only: false, distance: usize::MAX, halves: 1 },
    WaitPolicy { is_for_main_only: true, distance: usize::MAX, halves: 2 },
    WaitPolicy { is_for_main_only: true, distance: 16, halves: 2 },
    WaitPolicy { is_for_main_only: true, distance: 4, halves: 2 },
];

/// A buffer or a workspace.
struct Block {
    bytes: usize,
    first: usize,
    last: usize,
    starts_on_main: bool,
    /// When all its users are over.
    free: Clock,
}

pub(super) fn place(
    program: &Program,
    streams: &[usize],
    before: &[Vec<usize>],
    users: &[Vec<usize>],
    limit: usize,
) -> MemoryPlan {
    let mut blocks = Vec::new();
    let mut add = |bytes: usize, (first, last): (usize, usize), users: &[usize]| {
        let (free, starts_on_main) =
            (Clock::after(users, streams), streams.get(first) == Some(&MAIN));
        blocks.push(Block {
            bytes: bytes.next_multiple_of(BLOCK),
            first,
            last,
            starts_on_main,
            free,
        });
        blocks.len() - 1
    };
    let buffers = program.buffers.iter().zip(users).map(|(buffer, users)| {
        lifetime(buffer, users, streams.len()).map(|life| add(buffer.bytes, life, users))
    });
    let buffers: Vec<_> = buffers.collect();
    let nodes = program.nodes.iter().enumerate();
    let workspaces: Vec<_> =
        nodes.map(|(at, node)| add(workspace(node), (at, at), &[at])).collect();

    let mut wanted: Vec<_> = before.iter().map(|before| Clock::after(before, streams)).collect();
    let (mut offsets, mut bytes) = pack(&blocks, |_, lowest_gap| lowest_gap(&|_, _| false));
    if streams.iter().any(|&stream| stream != streams[0]) {
        let slack = LEAST_SLACK.max(bytes / SLACK_SHARE).min(limit.saturating_sub(bytes));
        let starts = schedule::order(program, streams, &wanted).1;
        let spaced = pack(&blocks, |block, lowest_gap| {
            let mut gaps = WAIT_POLICIES.iter().filter_map(|policy| {
                let gap = lowest_gap(&|early, late| policy.minds(early, late, &starts));
                (gap + block.bytes <= bytes + slack * policy.halves / 2).then_some(gap)
            });
            gaps.next().unwrap_or_else(|| lowest_gap(&|_, _| false))
        });
        // Blocks that found no gap within the slack may have been pushed past it.
        if spaced.1 <= (bytes + 2 * slack).min(limit.max(bytes)) {
            (offsets, bytes) = spaced;
        }
        wait_for_reuse(&blocks, &offsets, &mut wanted);
    }
    MemoryPlan {
        steps: schedule::order(program, streams, &wanted).0,
        offsets: buffers.into_iter().map(|block| Some(offsets[block?])).collect(),
        workspaces: workspaces.into_iter().map(|block| offsets[block]).collect(),
        bytes,
        recomputed: Recomputed::default(),
    }
}

impl WaitPolicy {
    /// Whether `late` must keep out of `early`'s memory, given the clocks at which the nodes start.
    fn minds(&self, early: &Block, late: &Block, starts: &[Clock]) -> bool {
        (late.starts_on_main || !self.is_for_main_only)
            && late.first - early.last <= self.distance
            && !starts[late.first].has_passed(&early.free)
    }
}

/// Whether two blocks whose lifetimes do not overlap (the earlier is passed first) must still not share memory.
type Apart<'a> = &'a dyn Fn(&Block, &Block) -> bool;

/// The blocks' offsets, and the end of the highest. `choose` gets each block, and the means to find its
/// lowest gap.
fn pack(
    blocks: &[Block],
    choose: impl Fn(&Block, &dyn Fn(Apart<'_>) -> usize) -> usize,
) -> (Vec<usize>, usize) {
    let mut order: Vec<_> = (0..blocks.len()).filter(|&at| blocks[at].bytes > 0).collect();
    order.sort_by_key(|&at| {
        (Reverse(blocks[at].bytes), Reverse(blocks[at].last - blocks[at].first))
    });
    let (mut offsets, mut end) = (vec![0; blocks.len()], 0);
    // By offset.
    let mut placed: Vec<(usize, &Block)> = Vec::new();
    for at in order {
        let block = &blocks[at];
        let lowest_gap = |apart: Apart<'_>| {
            let is_in_the_way = |other: &Block| {
                let (early, late) =
                    if other.first < block.first { (other, block) } else { (block, other) };
                late.first <= early.last || apart(early, late)
            };
            let mut gap = 0;
            for &(offset, other) in &placed {
                if offset >= gap + block.bytes {
                    break;
                }
                if offset + other.bytes > gap && is_in_the_way(other) {
                    gap = offset + other.bytes;
                }
            }
            gap
        };
        offsets[at] = choose(block, &lowest_gap);
        end = end.max(offsets[at] + block.bytes);
        placed.insert(
            placed.partition_point(|&(offset, _)| offset <= offsets[at]),
            (offsets[at], block),
        );
    }
    (offsets, end)
}

fn wait_for_reuse(blocks: &[Block], offsets: &[usize], wanted: &mut [Clock]) {
    let mut placed: Vec<_> =
        offsets.iter().zip(blocks).filter(|(_, block)| block.bytes > 0).collect();
    placed.sort_by_key(|(offset, _)| **offset);
    for (at, &(offset, block)) in placed.iter().enumerate() {
        for (_, other) in
            placed[at + 1..].iter().take_while(|(own, _)| **own < offset + block.bytes)
        {
            let (early, late) =
                if other.first < block.first { (*other, block) } else { (block, *other) };
            wanted[late.first] = wanted[late.first].latest(early.free);
        }
    }
}
