//! The nodes that make a buffer's contents again, bit for bit, at a later point of the program.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::workspace;
use crate::fusion::Target;
use crate::fusion::kernel::Plan;
use crate::fusion::loops::{Expr, Loop, Values, held_as};
use crate::fusion::program::{Buffer, BufferId, Node, Operand, Program, Role, Work};

/// The most nodes that are run again for one buffer.
const MOST_NODES: usize = 24;
/// An input is kept, and not itself recomputed, if it has at most this share of the evicted bytes.
const SMALL_SHARE: usize = 16;

/// For each buffer, the nodes that touch it and those that write to it, in order.
#[derive(Default)]
pub(super) struct Uses {
    pub users: Vec<Vec<usize>>,
    writers: Vec<Vec<usize>>,
}

impl Uses {
    pub fn of(program: &Program) -> Self {
        let mut uses = Self::default();
        uses.add(program, 0..program.nodes.len());
        uses
    }

    fn add(&mut self, program: &Program, nodes: std::ops::Range<usize>) {
        self.users.resize(program.buffers.len(), Vec::new());
        self.writers.resize(program.buffers.len(), Vec::new());
        for at in nodes {
            let note = |list: &mut Vec<usize>| {
                list.binary_search(&at).map_err(|place| list.insert(place, at))
            };
            for (buffer, writes) in program.nodes[at].uses() {
                let _ = note(&mut self.users[buffer]);
                let _ = writes.then(|| note(&mut self.writers[buffer]));
            }
        }
    }

    /// Catches up with a replica that has been inserted.
    pub fn follow(&mut self, replica: &Replica, program: &Program) {
        let &Replica { at, evicted, copy, .. } = replica;
        let end = at + replica.nodes.len();
        for lists in [&mut self.users, &mut self.writers] {
            lists
                .iter_mut()
                .flatten()
                .filter(|node| **node >= at)
                .for_each(|node| *node += end - at);
            lists.resize(program.buffers.len(), Vec::new());
            let first_late = lists[evicted].partition_point(|&node| node < at);
            lists[copy] = lists[evicted].split_off(first_late);
        }
        self.add(program, at..end);
    }
}

/// What a replica is made for.
pub(super) struct Scope<'a> {
    pub program: &'a Program,
    pub uses: &'a Uses,
    pub target: &'a Target,
    /// The node at which memory is to be saved.
    pub peak: usize,
    /// If set, the most estimated time that the replica may take. It must then consist only of loops.
    pub allowance: Option<usize>,
}

pub(super) struct Replica {
    /// The replica's nodes are inserted before this node. From there on, `copy` replaces `evicted`.
    pub at: usize,
    evicted: BufferId,
    copy: BufferId,
    pub nodes: Vec<Node>,
    buffers: Vec<Buffer>,
    pub cost: usize,
    /// The bytes saved at the peak, less those of the inputs that must now live past it.
    pub saving: usize,
    /// The most that its nodes hold at once.
    pub own_bytes: usize,
}

impl Replica {
    /// For a buffer's first use after the peak. There is none unless it saves something.
    pub fn of(evicted: BufferId, scope: &Scope<'_>) -> Option<Self> {
        let at = *scope.uses.users[evicted].iter().find(|&&user| user > scope.peak)?;
        let bytes = scope.program.buffers[evicted].bytes;
        let mut draft = Draft { scope, at, small: bytes / SMALL_SHARE, state: State::default() };
        let copy = draft.rebuild(evicted, at)?;
        let State { nodes, buffers, mut kept, .. } = draft.state;
        kept.sort_unstable();
        kept.dedup();
        let kept = kept.into_iter().map(|buffer| scope.program.buffers[buffer].bytes).sum();
        let saving = bytes.checked_sub(kept).filter(|&saving| saving > bytes / SMALL_SHARE)?;
        let cost = nodes.iter().map(|node| node.estimated_time(scope.target)).sum();
        let is_affordable = scope.allowance.is_none_or(|allowance| cost <= allowance);
        let own_bytes = most_held(&nodes, &buffers, copy);
        is_affordable.then_some(Self { at, evicted, copy, nodes, cost, buffers, saving, own_bytes })
    }

    pub fn insert(&self, program: &mut Program) {
        for node in &mut program.nodes[self.at..] {
            node.rename(|buffer| if buffer == self.evicted { self.copy } else { buffer });
        }
        program.buffers.extend(&self.buffers);
        program.nodes.splice(self.at..self.at, self.nodes.iter().cloned());
    }
}

/// The peak bytes of a replica's own buffers and workspaces. `buffers` are numbered from `copy`, which lives to the
/// end.
fn most_held(nodes: &[Node], buffers: &[Buffer], copy: BufferId) -> usize {
    let used: Vec<_> = nodes.iter().map(Node::buffers).collect();
    let held_at = |at: usize| {
        let is_in = |nodes: &[Vec<BufferId>], buffer| nodes.iter().any(|own| own.contains(&buffer));
        let living = (copy..).zip(buffers).filter(|&(own, _)| {
            is_in(&used[..=at], own) && (own == copy || is_in(&used[at..], own))
        });
        living.map(|(_, buffer)| buffer.bytes).sum::<usize>() + workspace(&nodes[at])
    };
    (0..nodes.len()).map(held_at).max().unwrap_or(0)
}

struct Draft<'a> {
    scope: &'a Scope<'a>,
    at: usize,
    small: usize,
    state: State,
}

#[derive(Default)]
struct State {
    nodes: Vec<Node>,
    buffers: Vec<Buffer>,
    /// The buffers that would have been free at the peak, and are now read after it.
    kept: Vec<BufferId>,
    /// The buffers rebuilt so far: the original, its number of writes at that point, and the copy.
    copies: Vec<(BufferId, usize, BufferId)>,
}

impl Draft<'_> {
    /// How many nodes before `reader` have written to the buffer.
    fn version(&self, buffer: BufferId, reader: usize) -> usize {
        self.scope.uses.writers[buffer].partition_point(|&writer| writer < reader)
    }

    /// Whether the buffer still holds what it held for `reader`, if it is kept.
    fn is_intact(&self, buffer: BufferId, reader: usize) -> bool {
        self.version(buffer, reader) == self.version(buffer, self.at)
    }

    fn is_alive_at_peak(&self, buffer: BufferId) -> bool {
        !self.scope.program.buffers[buffer].is_temporary()
            || self.scope.uses.users[buffer].last().is_some_and(|&last| last >= self.scope.peak)
    }

    fn is_at_hand(&self, buffer: BufferId, reader: usize) -> bool {
        let is_small = self.scope.program.buffers[buffer].bytes <= self.small;
        self.is_intact(buffer, reader) && (is_small || self.is_alive_at_peak(buffer))
    }

    fn keep(&mut self, buffer: BufferId) -> BufferId {
        if !self.is_alive_at_peak(buffer) {
            self.state.kept.push(buffer);
        }
        buffer
    }

    fn new_like(&mut self, buffer: BufferId) -> BufferId {
        let Buffer { bytes, role, .. } = self.scope.program.buffers[buffer];
        let role = if role == Role::Unplaced { role } else { Role::Temporary };
        self.state.buffers.push(Buffer::new(bytes, role));
        self.scope.program.buffers.len() + self.state.buffers.len() - 1
    }

    /// A buffer that has what `buffer` held for `reader`.
    fn source(&mut self, buffer: BufferId, reader: usize) -> Option<BufferId> {
        if self.is_at_hand(buffer, reader) {
            return Some(self.keep(buffer));
        }
        let wanted = (buffer, self.version(buffer, reader));
        let State { nodes, buffers, kept, copies } = &self.state;
        if let Some(&(.., copy)) =
            copies.iter().find(|&&(own, version, _)| (own, version) == wanted)
        {
            return Some(copy);
        }
        let lengths = (nodes.len(), buffers.len(), kept.len(), copies.len());
        self.rebuild(buffer, reader).or_else(|| {
            self.state.nodes.truncate(lengths.0);
            self.state.buffers.truncate(lengths.1);
            self.state.kept.truncate(lengths.2);
            self.state.copies.truncate(lengths.3);
            self.is_intact(buffer, reader).then(|| self.keep(buffer))
        })
    }

    /// Repeats, in a new buffer, all the writes that came before `reader`.
    fn rebuild(&mut self, buffer: BufferId, reader: usize) -> Option<BufferId> {
        let (Scope { program, uses, .. }, version) = (self.scope, self.version(buffer, reader));
        // Each buffer stands for a node to come, so this bounds the depth too.
        let has_room = self.state.buffers.len().max(self.state.nodes.len() + version) <= MOST_NODES;
        (program.buffers[buffer].is_temporary() && version > 0 && has_room).then_some(())?;
        let copy = self.new_like(buffer);
        for &writer in &uses.writers[buffer][..version] {
            let mut names = HashMap::from([(buffer, copy)]);
            let work = self.work_for(buffer, writer, &mut names)?;
            let Node { position, stream, .. } = program.nodes[self.at];
            let mut node =
                Node { position, stream, is_replica: true, ..program.nodes[writer].with(work) };
            for input in node.buffers() {
                if let Entry::Vacant(name) = names.entry(input) {
                    name.insert(self.source(input, writer)?);
                }
            }
            node.rename(|buffer| names[&buffer]);
            self.state.nodes.push(node);
        }
        self.state.copies.push((buffer, version, copy));
        Some(copy)
    }

    /// The part of the node `writer`'s work that writes `buffer`. It adds to `names` the other buffers that the work
    /// uses and that need no rebuilding, such as a call's other results.
    fn work_for(
        &mut self,
        buffer: BufferId,
        writer: usize,
        names: &mut HashMap<BufferId, BufferId>,
    ) -> Option<Work> {
        let Scope { program, allowance, .. } = self.scope;
        let node = &program.nodes[writer];
        let made = match &node.work {
            Work::Call(call) => {
                let only_writes_it = call.changed().all(|changed| changed == buffer);
                (only_writes_it && !call.has_effects()).then(|| call.makes.clone())?
            }
            Work::Attention(attention) => {
                let written = attention.operands().filter(|(_, writes)| *writes);
                let made = Vec::from_iter(written.map(|(tensor, _)| tensor.buffer));
                // The other results get new buffers, which would lack an input that lies beside one of them.
                let is_lost = |(tensor, writes): (&Operand, bool)| {
                    !writes && tensor.buffer != buffer && made.contains(&tensor.buffer)
                };
                (!attention.operands().any(is_lost)).then_some(made)?
            }
            _ => {
                return Some(Work::Loops(vec![self.pruned(
                    node.as_loop()?,
                    buffer,
                    writer,
                    names,
                )?]));
            }
        };
        allowance.is_none().then_some(())?;
        for other in made.into_iter().filter(|&other| other != buffer) {
            names.insert(other, self.new_like(other));
        }
        Some(node.work.clone())
    }

    /// The loop with only its stores to `buffer`. It loads what the original stored elsewhere, such as a
    /// norm's statistics, instead of working that out again.
    fn pruned(
        &mut self,
        body: &Loop,
        buffer: BufferId,
        writer: usize,
        names: &mut HashMap<BufferId, BufferId>,
    ) -> Option<Loop> {
        let is_loaded = |other: BufferId| body.loads().any(|load| load.buffer == other);
        let others = body.stores.iter().filter(|store| {
            let other = store.access.buffer;
            other != buffer
                && store.scatter.is_none()
                && !is_loaded(other)
                && self.is_at_hand(other, writer + 1)
        });
        let stored: HashMap<_, _> = others.map(|store| (store.value, &store.access)).collect();
        let mut values = Values::default();
        let ids = values.import(body, |values, id, expr| {
            let access =
                stored.get(&id).filter(|_| !expr.inputs().is_empty() && !expr.is_spread())?;
            Some(values.add(Expr::Load((*access).clone()), held_as(access.dtype)))
        });
        let own = body.stores.iter().filter(|store| store.access.buffer == buffer);
        let pruned =
            values.into_loop(body.sizes.clone(), own.map(|store| store.renumbered(&ids)).collect());
        for load in pruned.loads().filter(|load| !is_loaded(load.buffer)) {
            names.insert(load.buffer, self.keep(load.buffer));
        }
        // The order of a scatter, and with it the result, may differ from run to run.
        let plan = Plan::of(&pruned, self.scope.target).filter(|_| !pruned.has_scatter())?;
        let sums_alike = || {
            Some(pruned.sizes == body.sizes && plan.sums_like(&Plan::of(body, self.scope.target)?))
        };
        (pruned.reductions().next().is_none() || sums_alike()?).then_some(pruned)
    }
}
