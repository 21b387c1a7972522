//! Which nodes must come before which.

use super::program::Program;
use crate::ordering::Region;

/// The touches of one buffer that a later one may still have to wait for.
#[derive(Clone, Default)]
struct History {
    reads: Vec<(usize, Region)>,
    writes: Vec<(usize, Region)>,
}

/// For each node, earlier ones that it must follow. The rest of its order follows from theirs.
///
/// Two nodes are ordered if they touch the same bytes and one of them writes, or if both draw random
/// numbers.
fn by_contents(program: &Program) -> Vec<Vec<usize>> {
    let mut histories = vec![History::default(); program.buffers.len()];
    let mut last_draw = None;
    let nodes = program.nodes.iter().enumerate();
    nodes
        .map(|(at, node)| {
            let mut before = Vec::new();
            if node.as_call().is_some_and(|call| call.op.is_random()) {
                before.extend(last_draw.replace(at));
            }
            for touch in node.touches() {
                let History { reads, writes } = &mut histories[touch.buffer];
                let rivals = writes.iter().chain(if touch.writes { &reads[..] } else { &[] });
                let clashes = rivals.filter(|(_, region)| region.overlaps(&touch.region));
                before.extend(clashes.map(|(rival, _)| *rival).filter(|&rival| rival != at));
                if touch.writes {
                    reads.retain(|(_, region)| !touch.region.covers(region));
                    writes.retain(|(_, region)| !touch.region.covers(region));
                }
                (if touch.writes { writes } else { reads }).push((at, touch.region));
            }
            before.sort_unstable();
            before.dedup();
            before
        })
        .collect()
}

/// The same, and each user of a buffer of at least `bytes` follows its first, which allocates it.
pub(super) fn with_allocations(program: &Program, bytes: usize) -> Vec<Vec<usize>> {
    let mut before = by_contents(program);
    for (buffer, users) in program.buffers.iter().zip(program.users()) {
        if !buffer.is_given() && buffer.bytes >= bytes {
            users.iter().skip(1).for_each(|&user| before[user].push(users[0]));
        }
    }
    before
}
