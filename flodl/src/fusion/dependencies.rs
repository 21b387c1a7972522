//! Which nodes must come before which.

use std::collections::BTreeMap;

use super::program::{Call, Kind, Node, Program};
use crate::ordering::Region;

/// The touches of one buffer that a later one may still have to wait for.
#[derive(Clone, Default)]
struct History {
    reads: Vec<(usize, Region)>,
    writes: Vec<(usize, Region)>,
}

/// The order that a program's effects impose, apart from what its nodes read and write.
#[derive(Default)]
struct Effects {
    last_draw: Option<usize>,
    last_collective: Option<usize>,
    /// For each of the user's streams: its last barrier (an event record or a stall), and its nodes from that barrier
    /// on.
    streams: BTreeMap<usize, (Option<usize>, Vec<usize>)>,
}

impl Effects {
    /// The nodes that this one must follow.
    fn add(&mut self, at: usize, node: &Node) -> Vec<usize> {
        let (call, mut before) = (node.as_call(), Vec::new());
        if call.is_some_and(Call::draws) {
            before.extend(self.last_draw.replace(at));
        }
        let follows = match call.map(Call::kind) {
            Some(Kind::EventRecord { streams, .. }) => streams,
            Some(Kind::Stall) => 1 << node.stream,
            Some(Kind::Collective) => {
                before.extend(self.last_collective.replace(at));
                0
            }
            _ => 0,
        };
        for (&stream, (barrier, nodes)) in &self.streams {
            if follows >> stream & 1 == 1 {
                before.extend(nodes);
            } else if stream == node.stream || stream == 0 {
                // A fork starts after the work so far on the step's own stream.
                before.extend(barrier);
            }
        }
        let (barrier, nodes) = self.streams.entry(node.stream).or_default();
        if follows != 0 {
            *barrier = Some(at);
            nodes.clear();
        }
        nodes.push(at);
        before
    }
}

/// For each node, the earlier nodes that it must directly follow. Other orderings follow by transitivity.
///
/// Two nodes are ordered if they touch the same bytes and one of them writes, if both draw random
/// numbers or are collectives, or if an event lies between them. It also fills in each buffer's `users`, which saves a second pass over the touches.
fn by_contents(program: &Program, users: &mut [Vec<usize>]) -> Vec<Vec<usize>> {
    let mut histories = vec![History::default(); program.buffers.len()];
    let mut effects = Effects::default();
    let nodes = program.nodes.iter().enumerate();
    nodes
        .map(|(at, node)| {
            let mut before = effects.add(at, node);
            for touch in node.touches() {
                if users[touch.buffer].last() != Some(&at) {
                    users[touch.buffer].push(at);
                }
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

/// The dependencies of `by_contents`, and each buffer's users as from [`Program::users`]. For each buffer of at least
/// `bytes` that the program allocates, all later users also depend on the first user.
pub(super) fn with_users(program: &Program, bytes: usize) -> (Vec<Vec<usize>>, Vec<Vec<usize>>) {
    let mut users = vec![Vec::new(); program.buffers.len()];
    let mut before = by_contents(program, &mut users);
    for (buffer, users) in program.buffers.iter().zip(&users) {
        if !buffer.is_given() && buffer.bytes >= bytes {
            users.iter().skip(1).for_each(|&user| before[user].push(users[0]));
        }
    }
    (before, users)
}
