//! Starts work as early as it can where that costs no memory, and gives loops that can then start
//! together one kernel.
//!
//! ```text
//! before:  a = cast(w1);  h = mm(x, a);  b = cast(w2);  y = mm(h, b)
//! after:   {a = cast(w1), b = cast(w2)};  h = mm(x, a);  y = mm(h, b)
//! ```
//!
//! So a parameter is updated as soon as its gradient is there, or, if all wait for the same norm, by one
//! kernel for all.

use std::cmp::Reverse;

use crate::fusion::Target;
use crate::fusion::dependencies::with_users;
use crate::fusion::kernel::Plan;
use crate::fusion::program::{Node, Program, Work};

/// A node that allocates more than this stays where it is.
const MOST_BYTES: usize = 1 << 17;
/// A kernel takes 512 parameters, and this leaves room for sizes.
const MOST_POINTERS: usize = 400;
/// Each distinct loop adds to the time that the kernel takes to compile.
const MOST_SHAPES: usize = 8;

/// Where a node can start: after which of the nodes that are not moved, and after how long a chain of
/// moved ones.
type Start = (usize, usize);

pub fn hoist_and_bundle(program: &mut Program, target: &Target) {
    let (before, users) = with_users(program, MOST_BYTES + 1);
    let mut allocated = vec![0; program.nodes.len()];
    for (buffer, users) in program.buffers.iter().zip(users) {
        if let Some(&first) = users.first().filter(|_| !buffer.is_given()) {
            allocated[first] += buffer.bytes;
        }
    }
    let (mut starts, mut is_awaited) = (Vec::<Start>::new(), vec![false; program.nodes.len()]);
    let (is_collective, mut after_collectives) =
        (|at: &usize| program.nodes[*at].is_collective(), (0, 0));
    for (at, before) in before.into_iter().enumerate() {
        // A node that waits for a collective stays after the latest collective so far. Any earlier, its wait would
        // stall the work that is meant to overlap the communication.
        let least = if before.iter().any(is_collective) { after_collectives } else { (0, 0) };
        let (anchor, depth) = before.iter().map(|&earlier| starts[earlier]).fold(least, Start::max);
        if is_collective(&at) {
            after_collectives = (at + 1, 0);
        }
        let node = &program.nodes[at];
        let moves = allocated[at] <= MOST_BYTES && node.is_movable() && !node.is_replica;
        starts.push(if moves { (anchor, depth + 1) } else { (at + 1, 0) });
        before.into_iter().for_each(|earlier| is_awaited[earlier] = true);
    }

    // Nodes that others depend on are bundled apart from the rest, whose inputs could delay them.
    let kinds = starts.into_iter().zip(is_awaited.into_iter().map(Reverse));
    let mut nodes: Vec<_> = kinds.zip(std::mem::take(&mut program.nodes)).collect();
    nodes.sort_by_key(|(kind, _)| *kind);
    for together in nodes.chunk_by(|(a, _), (b, _)| a == b) {
        let mut bundles: Vec<(Node, Option<usize>)> = Vec::new();
        for (_, node) in together {
            let threads = node.as_loop().and_then(|body| Some(Plan::of(body, target)?.threads()));
            let mut alike =
                bundles.iter_mut().filter(|(_, own)| threads.is_some() && *own == threads);
            if !alike.any(|(bundle, _)| join(bundle, node).is_some()) {
                bundles.push((node.clone(), threads));
            }
        }
        program.nodes.extend(bundles.into_iter().map(|(bundle, _)| bundle));
    }
}

fn join(bundle: &mut Node, node: &Node) -> Option<()> {
    let (Work::Loops(loops), body) = (&mut bundle.work, node.as_loop()?) else { return None };
    (bundle.stream == node.stream).then_some(())?;
    let all = || loops.iter().chain([body]);
    let pointers: usize = all().map(|body| body.accesses().count()).sum();
    let mut shapes: Vec<_> = all().map(|body| (&body.sizes, body.values.len())).collect();
    shapes.sort_unstable();
    shapes.dedup();
    (pointers <= MOST_POINTERS && shapes.len() <= MOST_SHAPES).then_some(())?;
    loops.push(body.clone());
    bundle.absorb(node);
    Some(())
}
