//! Takes a short-lived, very large result in blocks of rows, so that it never exists as a whole. That is mostly
//! a language model's logits, when the gradient of the loss needs nothing from other rows.
//!
//! ```text
//! before:  z = mm(x, wᵀ);  z = loss'(z);  dx = mm(z, w);  dw = mm(zᵀ, x)
//! after:   for each block b:  z = mm(x[b], wᵀ);  z = loss'(z);  dx[b] = mm(z, w);  dw += mm(zᵀ, x[b])
//! ```

use std::collections::BTreeSet;

use crate::fusion::Target;
use crate::fusion::dependencies::with_users;
use crate::fusion::kernel::Plan;
use crate::fusion::loops::{Builder, Loop, axes_of, held_as};
use crate::fusion::program::{BufferId, Call, Kind, Node, Operand, Product, Program, Work};

/// Products of smaller blocks would leave part of a GPU idle.
const BLOCK_IN_LAUNCHES: usize = 1024;

/// Says whether it changed anything.
pub fn take_in_blocks(program: &mut Program, target: &Target) -> bool {
    let most = BLOCK_IN_LAUNCHES * target.launch_bytes;
    let is_large = |program: &Program, buffer: BufferId| {
        program.buffers[buffer].is_temporary() && program.buffers[buffer].bytes > most
    };
    let mut open =
        BTreeSet::from_iter((0..program.buffers.len()).filter(|&buffer| is_large(program, buffer)));
    let (mut graph, mut has_changed) = (None, false);
    while let Some(first) = open.pop_first() {
        let (before, users) = graph.get_or_insert_with(|| with_users(program, usize::MAX));
        let (mut buffers, mut members, mut next) = (vec![first], BTreeSet::new(), 0);
        while let Some(&buffer) = buffers.get(next) {
            members.extend(&users[buffer]);
            let met = users[buffer].iter().flat_map(|&user| program.nodes[user].buffers());
            buffers.extend(met.filter(|other| open.remove(other)));
            next += 1;
        }
        let Some(followers) = followers(&members, before) else { continue };
        let least = buffers
            .iter()
            .map(|&buffer| program.buffers[buffer].bytes.div_ceil(most))
            .max()
            .unwrap_or(1);
        let pieces = (least..=2 * least)
            .find_map(|count| Blocks { buffers: &buffers, count }.nodes(&members, program, target));
        let Some(pieces) = pieces else { continue };
        program.replace_group(&members, &followers, pieces);
        (graph, has_changed) = (None, true);
    }
    has_changed
}

/// The non-members between the first and the last member that depend on a member. `None` if a member depends on one of
/// them in turn.
fn followers(members: &BTreeSet<usize>, before: &[Vec<usize>]) -> Option<BTreeSet<usize>> {
    let mut followers = BTreeSet::new();
    for (at, before) in before.iter().enumerate().take(members.last()? + 1).skip(*members.first()?)
    {
        let follows =
            |nodes: &BTreeSet<usize>| before.iter().any(|earlier| nodes.contains(earlier));
        if members.contains(&at) {
            (!follows(&followers)).then_some(())?;
        } else if follows(members) || follows(&followers) {
            followers.insert(at);
        }
    }
    Some(followers)
}

/// Each of these buffers is to be cut into `count` equal pieces.
struct Blocks<'a> {
    buffers: &'a [BufferId],
    count: usize,
}

/// A node's work for each block, and then what is left to do.
type Divided = (Vec<Vec<Work>>, Option<Loop>);

impl Blocks<'_> {
    fn nodes(
        &self,
        members: &BTreeSet<usize>,
        program: &mut Program,
        target: &Target,
    ) -> Option<Vec<Node>> {
        let members = Vec::from_iter(members.iter().map(|&at| program.nodes[at].clone()));
        // A block's rows of any other buffer might be needed by another block.
        let small = |node: &Node| {
            node.uses().into_iter().filter(|(buffer, _)| !self.buffers.contains(buffer))
        };
        let shares_writes = members.iter().enumerate().any(|(at, node)| {
            let others = || {
                members
                    .iter()
                    .enumerate()
                    .filter(|(other, _)| *other != at)
                    .flat_map(|(_, other)| small(other))
            };
            small(node).any(|(buffer, writes)| writes && others().any(|(other, _)| other == buffer))
        });
        (!shares_writes && members.iter().any(|node| node.as_call().is_some())).then_some(())?;

        let divided = members.iter().map(|node| match node.as_call() {
            Some(call) => self.of_product(call, program),
            None => self.of_loop(node.as_loop()?, program),
        });
        let (divided, mut nodes) = (divided.collect::<Option<Vec<_>>>()?, Vec::new());
        for block in 0..self.count {
            let pieces = Vec::from_iter(
                self.buffers
                    .iter()
                    .map(|&buffer| program.temporary(program.buffers[buffer].bytes / self.count)),
            );
            for (member, (blocks, _)) in members.iter().zip(&divided) {
                for work in &blocks[block] {
                    nodes.push(self.moved(member.with(work.clone()), block, &pieces, program)?);
                }
            }
        }
        let finishes = members
            .iter()
            .zip(divided)
            .filter_map(|(member, (_, finish))| Some(member.with_loop(finish?)));
        nodes.extend(finishes);
        let have_plans =
            nodes.iter().flat_map(Node::loops).all(|body| Plan::of(body, target).is_some());
        have_plans.then_some(nodes)
    }

    /// The node with `pieces` in place of the whole buffers, if it keeps within that block of each.
    fn moved(
        &self,
        mut node: Node,
        block: usize,
        pieces: &[BufferId],
        program: &Program,
    ) -> Option<Node> {
        let piece_of =
            |buffer: BufferId| Some(pieces[self.buffers.iter().position(|&own| own == buffer)?]);
        // The offset in elements from the piece's start, for `span` bytes.
        let within = |buffer: BufferId, offset: usize, size: usize, span: usize| {
            let Some(bytes) = piece_of(buffer).map(|piece| program.buffers[piece].bytes) else {
                return Some(offset);
            };
            let start = (offset * size).checked_sub(block * bytes)?;
            (start.is_multiple_of(size) && start + span <= bytes).then_some(start / size)
        };
        match &mut node.work {
            Work::Call(call) => {
                for Operand { buffer, form, .. } in call.tensors_mut() {
                    form.layout.offset =
                        within(*buffer, form.layout.offset, form.element_size(), form.span())?;
                }
            }
            Work::Loops(loops) => {
                let sizes = loops[0].sizes.clone();
                for access in loops[0].accesses_mut() {
                    let size = access.dtype.size();
                    access.at.offset = within(
                        access.buffer,
                        access.at.offset,
                        size,
                        (access.reach(&sizes) + 1) * size,
                    )?;
                }
            }
            Work::Product(_) | Work::Attention(_) => return None,
        }
        node.rename(|buffer| piece_of(buffer).unwrap_or(buffer));
        Some(node)
    }

    /// Divides a loop along the axis on which its access to a large buffer has the largest stride.
    fn of_loop(&self, body: &Loop, program: &mut Program) -> Option<Divided> {
        let large = &body.accesses().find(|access| self.buffers.contains(&access.buffer))?.at;
        let axis = axes_of(large.axes()).max_by_key(|&axis| large.strides[axis])?;
        let (blocks, finish) = body.in_blocks(axis, self.count, &mut program.buffers)?;
        let finishes_large =
            finish.iter().flat_map(Loop::accesses).any(|own| self.buffers.contains(&own.buffer));
        (!finishes_large)
            .then(|| (blocks.into_iter().map(|own| vec![Work::Loops(vec![own])]).collect(), finish))
    }

    /// Divides a product by the rows of its result, or else along its inner dimension.
    fn of_product(&self, call: &Call, program: &mut Program) -> Option<Divided> {
        let Kind::Product(Product { bias, left, right }) = call.kind() else { return None };
        let result =
            call.results.first()?.as_ref().filter(|_| matches!(call.op.name(), "mm" | "addmm"))?;
        let is_large = |matrix: &Operand| self.buffers.contains(&matrix.buffer);
        let by_rows = is_large(result) || (is_large(left) && left.fastest_axis() == 1);
        let length = left.sizes()[usize::from(!by_rows)];
        let has_room_for_bias = bias.is_none_or(|bias| by_rows && bias.sizes().len() == 1);
        let size = (has_room_for_bias && length.is_multiple_of(self.count))
            .then(|| length / self.count)?;
        let dtype = result.form.plain_dtype()?;
        let total = program.scratch(held_as(dtype), result.sizes());

        let each = (0..self.count).map(|block| {
            let part = |matrix: &Operand, axis| matrix.sliced(axis, block * size, size, 1);
            let (factors, to) = match by_rows {
                true => ([part(left, 0), right.clone()], part(result, 0)),
                false => (
                    [part(left, 1), part(right, 0)],
                    if block + 1 < self.count { &total } else { result }.clone(),
                ),
            };
            let made =
                if is_large(result) { to.clone() } else { program.scratch(dtype, to.sizes()) };
            let mut call = call.clone().making(&made);
            call.tensors_mut()
                .skip(usize::from(bias.is_some()))
                .zip(factors)
                .for_each(|(old, new)| *old = new);
            if is_large(result) {
                return Some(vec![Work::Call(call)]);
            }
            let builder = Builder::new(to.sizes());
            let value = builder.load(&made)?;
            builder.store(
                &to,
                if by_rows || block == 0 { value } else { builder.load(&total)? + value },
            )?;
            Some(vec![Work::Call(call), Work::Loops(vec![builder.finish()])])
        });
        Some((each.collect::<Option<_>>()?, None))
    }
}
