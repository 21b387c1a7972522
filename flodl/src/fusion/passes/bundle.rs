//! Starts work as early as it can where that costs no memory, and gives loops that can then start
//! together one kernel.
//!
//! So a parameter is updated as soon as its gradient is there, or, if all wait for the same norm, by one
//! kernel for all.

use std::cmp::Reverse;

use crate::fusion::Target;
use crate::fusion::dependencies::with_allocations;
use crate::fusion::kernel::Plan;
use crate::fusion::program::{Node, Program, Work};

/// A node that allocates more than this stays where it is.
const MOST_BYTES: usize = 1 << 17;
/// All of CUDA's versions take 4 KiB of parameters.
const MOST_POINTERS: usize = 400;
/// Each loop that is like no other adds to the time that the kernel takes to compile.
const MOST_SHAPES: usize = 8;

/// After which node that stays a node can start, and after how many others that have moved there.
type Start = (usize, usize);

pub fn hoist_and_bundle(program: &mut Program, target: &Target) {
    let mut allocated = vec![0; program.nodes.len()];
    for (buffer, users) in program.buffers.iter().zip(program.users()) {
        if let Some(&first) = users.first().filter(|_| !buffer.is_given()) {
            allocated[first] += buffer.bytes;
        }
    }
    let (mut starts, mut is_awaited) = (Vec::<Start>::new(), vec![false; program.nodes.len()]);
    for (at, before) in with_allocations(program, MOST_BYTES + 1).into_iter().enumerate() {
        let (anchor, depth) = before.iter().map(|&earlier| starts[earlier]).max().unwrap_or((0, 0));
        let moves = allocated[at] <= MOST_BYTES && program.nodes[at].is_movable();
        starts.push(if moves { (anchor, depth + 1) } else { (at + 1, 0) });
        before.into_iter().for_each(|earlier| is_awaited[earlier] = true);
    }

    // What others wait for must not itself wait for the inputs of work that can be late.
    let kinds = starts.into_iter().zip(is_awaited.into_iter().map(Reverse));
    let mut nodes: Vec<_> = kinds.zip(std::mem::take(&mut program.nodes)).collect();
    nodes.sort_by_key(|(kind, _)| *kind);
    for together in nodes.chunk_by(|(a, _), (b, _)| a == b) {
        let first = program.nodes.len();
        for (_, node) in together {
            if !program.nodes[first..].iter_mut().any(|bundle| join(bundle, node, target).is_some())
            {
                program.nodes.push(node.clone());
            }
        }
    }
}

fn join(bundle: &mut Node, node: &Node, target: &Target) -> Option<()> {
    let (Work::Loops(loops), body) = (&mut bundle.work, node.as_loop()?) else { return None };
    let all = || loops.iter().chain([body]);
    let pointers: usize = all().map(|body| body.accesses().count()).sum();
    let mut shapes: Vec<_> = all().map(|body| (&body.sizes, body.values.len())).collect();
    shapes.sort_unstable();
    shapes.dedup();
    let threads = |body| Some(Plan::of(body, target)?.threads());
    (pointers <= MOST_POINTERS
        && shapes.len() <= MOST_SHAPES
        && threads(body)? == threads(&loops[0])?)
    .then_some(())?;
    loops.push(body.clone());
    bundle.absorb(node);
    Some(())
}
