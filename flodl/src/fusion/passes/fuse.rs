//! Joins loops that touch the same elements, those that save the most traffic first.
//!
//! ```text
//! before:  t[i] = x[i] + b[i];  y[i] = relu(t[i])     two loops
//! after:   y[i] = relu(x[i] + b[i])                   one, which stores t until `dead` finds it unread
//! ```

use std::cmp::Reverse;
use std::collections::HashSet;

use super::LITTLE_MEMORY;
use crate::fusion::Target;
use crate::fusion::dependencies::with_users;
use crate::fusion::kernel::Plan;
use crate::fusion::loops::{Access, Loop};
use crate::fusion::program::{Buffer, BufferId, Node, Program};

/// For each of its buffers, a loop is tried with this many of the next loops that use it.
const NEIGHBOURS: usize = 6;

/// Whether to fuse loops that change tensors from outside the step, as an optimizer's do. Fusing such a loop into an
/// earlier one overwrites the old values sooner, so that `recompute` can no longer read them.
#[derive(Clone, Copy, PartialEq)]
pub enum Updates {
    Leave,
    Join,
}

pub fn fuse(program: &mut Program, target: &Target, updates: Updates) {
    // A merge can make another possible that was refused earlier, so repeat until none is left.
    loop {
        let (before, users) = with_users(program, LITTLE_MEMORY + 1);
        let (count, pairs) = (program.nodes.len(), pairs(program, &users, updates));
        let nodes = std::mem::take(&mut program.nodes);
        let mut graph = Graph {
            nodes: nodes.into_iter().map(Some).collect(),
            order: (0..count).collect(),
            place: (0..count).collect(),
            merged_into: (0..count).collect(),
            before,
            users,
            buffers: &program.buffers,
        };
        for pair in pairs {
            graph.try_merge(&pair, target);
        }
        program.nodes = graph.order.iter().filter_map(|&id| graph.nodes[id].take()).collect();
        if program.nodes.len() == count {
            return;
        }
    }
}

struct Pair {
    nodes: [usize; 2],
    buffer: BufferId,
    /// The first loop writes `buffer` and the second uses it. If false, the first loop only reads it.
    is_chain: bool,
}

fn pairs(program: &Program, users: &[Vec<usize>], updates: Updates) -> Vec<Pair> {
    let is_update = |body: &Loop| {
        body.stores.iter().any(|store| program.buffers[store.access.buffer].is_given())
    };
    let mut pairs = Vec::new();
    for (buffer, users) in users.iter().enumerate() {
        let loops: Vec<_> =
            users.iter().filter_map(|&at| Some((at, program.nodes[at].as_loop()?))).collect();
        for (index, &(first, a)) in loops.iter().enumerate() {
            let is_chain = a.stores.iter().any(|store| store.access.buffer == buffer);
            for &(second, b) in loops[index + 1..].iter().take(NEIGHBOURS) {
                let shared = shared_accesses(a, b, buffer, is_chain)
                    .map(|(_, theirs)| b.bytes(theirs))
                    .max();
                if let Some(bytes) = shared.filter(|_| updates == Updates::Join || !is_update(b)) {
                    let saving = if is_chain { 2 * bytes } else { bytes };
                    pairs.push((
                        (Reverse(saving), second - first),
                        Pair { nodes: [first, second], buffer, is_chain },
                    ));
                }
            }
        }
    }
    pairs.sort_by_key(|(rank, _)| *rank);
    pairs.into_iter().map(|(_, pair)| pair).collect()
}

/// Accesses of each loop to the buffer, by which they might be lined up.
fn shared_accesses<'a>(
    first: &'a Loop,
    second: &'a Loop,
    buffer: BufferId,
    is_chain: bool,
) -> impl Iterator<Item = (&'a Access, &'a Access)> {
    // Sharing something that is broadcast saves next to nothing.
    let of = move |body: &'a Loop| {
        body.accesses().filter(move |access| {
            access.buffer == buffer && (is_chain || access.at.axes() == body.all_axes())
        })
    };
    let pairs = of(first).flat_map(move |ours| of(second).map(move |theirs| (ours, theirs)));
    pairs.filter(|(ours, theirs)| ours.at.offset == theirs.at.offset)
}

/// A node's id is its place at the start of the round. `merged_into` leads from a node that is gone to the
/// one that now does its work.
struct Graph<'a> {
    nodes: Vec<Option<Node>>,
    order: Vec<usize>,
    place: Vec<usize>,
    merged_into: Vec<usize>,
    before: Vec<Vec<usize>>,
    users: Vec<Vec<usize>>,
    buffers: &'a [Buffer],
}

impl Graph<'_> {
    fn living(&self, mut id: usize) -> usize {
        while self.merged_into[id] != id {
            id = self.merged_into[id];
        }
        id
    }

    fn is_call(&self, id: usize) -> bool {
        self.nodes[id].as_ref().is_some_and(|node| node.loops().is_empty())
    }

    fn try_merge(&mut self, pair: &Pair, target: &Target) -> Option<()> {
        let mut ids = pair.nodes.map(|id| self.living(id));
        ids.sort_by_key(|&id| self.place[id]);
        let [first, second] = ids;
        let needed = self.needed_between(first, second).filter(|_| first != second)?;
        let window = self.place[first] + 1..self.place[second];
        let (early, late): (Vec<_>, Vec<_>) =
            self.order[window].iter().partition(|id| needed.contains(id));

        // The merged loop runs after `early` and before `late`. Delaying the first loop past a call keeps its
        // inputs in memory for longer, and advancing the second allocates its results sooner.
        let passes_call = |ids: &[usize]| ids.iter().any(|&id| self.is_call(id));
        let is_over = |id: usize| id == second || self.place[id] <= self.place[first];
        let delay_costs_memory = passes_call(&early)
            && (!pair.is_chain
                || self.growth(first, |id| self.place[id] <= self.place[first])
                    < -(LITTLE_MEMORY as isize));
        let advance_costs_memory = passes_call(&late)
            && self.growth(second, |id| is_over(id) || needed.contains(&id))
                > LITTLE_MEMORY as isize;
        if delay_costs_memory || advance_costs_memory {
            return None;
        }

        let (a, b) = (self.nodes[first].as_ref()?, self.nodes[second].as_ref()?);
        let (ours, theirs) = (a.as_loop()?, b.as_loop().filter(|_| a.stream == b.stream)?);
        let body = shared_accesses(ours, theirs, pair.buffer, pair.is_chain)
            .filter_map(|(own, other)| ours.merged(own, theirs, other))
            .find(|body| Plan::of(body, target).is_some())?;
        let mut node = a.with_loop(body);
        node.absorb(b);

        (self.nodes[first], self.nodes[second], self.merged_into[second]) =
            (Some(node), None, first);
        let inherited = std::mem::take(&mut self.before[second]);
        self.before[first].extend(inherited);
        let start = self.place[first];
        for (place, id) in (start..).zip(early.into_iter().chain(ids).chain(late)) {
            (self.order[place], self.place[id]) = (id, place);
        }
        Some(())
    }

    /// The nodes between `first` and `second` that `second` depends on. `None` if any of them depends on `first`, since
    /// the two loops then cannot be merged.
    fn needed_between(&self, first: usize, second: usize) -> Option<HashSet<usize>> {
        let (mut needed, mut open) = (HashSet::new(), vec![second]);
        while let Some(id) = open.pop() {
            for earlier in self.before[id].iter().map(|&earlier| self.living(earlier)) {
                if earlier == first && id != second {
                    return None;
                }
                if earlier != id
                    && self.place[earlier] > self.place[first]
                    && needed.insert(earlier)
                {
                    open.push(earlier);
                }
            }
        }
        Some(needed)
    }

    /// The bytes that a loop allocates, less those that are free once it and all that `is_over` are done.
    fn growth(&self, id: usize, is_over: impl Fn(usize) -> bool) -> isize {
        let accesses = self.nodes[id].iter().flat_map(Node::loops).flat_map(Loop::accesses);
        let buffers = HashSet::<_>::from_iter(accesses.map(|access| access.buffer));
        let each =
            buffers.into_iter().filter(|&buffer| !self.buffers[buffer].is_given()).map(|buffer| {
                let mut users = self.users[buffer].iter().map(|&user| self.living(user));
                let is_made = users.clone().all(|user| self.place[user] >= self.place[id]);
                let is_freed = self.buffers[buffer].is_temporary() && users.all(&is_over);
                (isize::from(is_made) - isize::from(is_freed)) * self.buffers[buffer].bytes as isize
            });
        each.sum()
    }
}
