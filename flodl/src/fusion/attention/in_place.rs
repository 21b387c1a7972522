//! Has attention's kernels read and write through the copies around them, since they take any strides.
//!
//! ```text
//! before:  q = clone(qkv[..a]);  dq = query_gradient(q, …);  dqkv = cat(dq, dk, dv)
//! after:   dqkv[..a] = query_gradient(qkv[..a], …)
//! ```

use std::collections::HashMap;

use crate::fusion::passes::drop_dead;
use crate::fusion::program::{Node, Operand, Program, Work};

/// A source is kept in place of its copy only if it is at most this many times as large, as a joint projection of the
/// query, the key and the value is.
const MOST_GROWTH: usize = 3;

pub(in crate::fusion) fn skip_copies(program: &mut Program) {
    let flow = Flow::of(program);
    let sources = operands(program, false).filter_map(|own| Some((own.clone(), flow.source(own)?)));
    replace(sources.collect(), program);
    drop_dead(program);

    let flow = Flow::of(program);
    let (mut destinations, mut done) = (HashMap::new(), HashMap::<usize, Vec<usize>>::new());
    for tensor in operands(program, true) {
        if let Some((destination, copy, piece)) = flow.destination(tensor) {
            destinations.insert(tensor.clone(), destination);
            done.entry(copy).or_default().push(piece);
        }
    }
    replace(destinations, program);
    for (at, node) in std::mem::take(&mut program.nodes).into_iter().enumerate() {
        let Some(done) = done.get(&at) else {
            program.nodes.push(node);
            continue;
        };
        let left = pieces(&node).into_iter().enumerate().filter(|(at, _)| !done.contains(at));
        let copy =
            |(_, (from, to))| node.copy_into("cat", &from, to).expect("libtorch has `copy_`");
        program.nodes.extend(left.map(copy));
    }
    drop_dead(program);
}

/// What the attention kernels write, or else what they read.
fn operands(program: &Program, are_written: bool) -> impl Iterator<Item = &Operand> {
    let kernels = program.nodes.iter().filter_map(|node| match &node.work {
        Work::Attention(attention) => Some(attention.operands()),
        _ => None,
    });
    kernels.flatten().filter(move |(_, writes)| *writes == are_written).map(|(tensor, _)| tensor)
}

fn replace(new: HashMap<Operand, Operand>, program: &mut Program) {
    for node in &mut program.nodes {
        if let Work::Attention(attention) = &mut node.work {
            for tensor in attention.tensors.values_mut() {
                *tensor = new.get(tensor).unwrap_or(tensor).clone();
            }
        }
    }
}

/// For each buffer, the nodes that touch it and those that write to it, in order.
struct Flow<'a> {
    program: &'a Program,
    users: Vec<Vec<usize>>,
    writers: Vec<Vec<usize>>,
}

impl<'a> Flow<'a> {
    fn of(program: &'a Program) -> Self {
        let mut writers = vec![Vec::new(); program.buffers.len()];
        for (at, node) in program.nodes.iter().enumerate() {
            let written = node.uses().into_iter().filter(|(_, writes)| *writes);
            written.for_each(|(buffer, _)| writers[buffer].push(at));
        }
        Self { program, users: program.users(), writers }
    }

    /// The earliest tensor that a kernel could read in place of this one.
    fn source(&self, tensor: &Operand) -> Option<Operand> {
        let earlier = |tensor: &Operand| {
            let &[copy] = &self.writers[tensor.buffer][..] else { return None };
            let [(from, to)] = &pieces(&self.program.nodes[copy])[..] else { return None };
            let stays = self.writers[from.buffer].last().is_none_or(|&last| last < copy);
            let bytes = self.program.buffers[from.buffer].bytes;
            (stays && bytes <= MOST_GROWTH * to.form.bytes()).then_some(())?;
            self.carried(tensor, to, from)
        };
        let all = std::iter::successors(earlier(tensor), earlier);
        all.filter(|own| own.has_tensor_map(self.program)).last()
    }

    /// The latest tensor that a kernel could write in place of this one, with the node and the piece that copy there.
    fn destination(&self, tensor: &Operand) -> Option<(Operand, usize, usize)> {
        let later = |own: &Operand| {
            // The backward kernels follow the forward one's result to its new place.
            let follows = |&user: &usize| match &self.program.nodes[user].work {
                Work::Attention(attention) => {
                    attention.operands().all(|(its, _)| its.buffer != own.buffer || its == tensor)
                }
                _ => false,
            };
            let (&[writer], users) = (&self.writers[own.buffer][..], &self.users[own.buffer])
            else {
                return None;
            };
            let mut others = users.iter().filter(|&user| *user != writer && !follows(user));
            let (&copy, None) = (others.next()?, others.next()) else { return None };
            let all = pieces(&self.program.nodes[copy]).into_iter().enumerate();
            let mut reading = all.filter(|(_, (from, _))| from.buffer == own.buffer);
            let ((piece, (from, to)), None) = (reading.next()?, reading.next()) else {
                return None;
            };
            (self.program.buffers[own.buffer].is_temporary() && self.writers[to.buffer] == [copy])
                .then_some((self.carried(own, &from, &to)?, copy, piece))
        };
        let all = std::iter::successors(later(tensor), |(own, ..)| later(own));
        all.filter(|(own, ..)| own.has_tensor_map(self.program)).last()
    }

    /// Where `tensor`'s elements lie if those of `old`, another view of its buffer, lie as `new` has them. `None` unless
    /// both views fill that buffer, and each axis of `tensor` lies within one of `old`.
    fn carried(&self, tensor: &Operand, old: &Operand, new: &Operand) -> Option<Operand> {
        let bytes = self.program.buffers[tensor.buffer].bytes;
        let fills = |view: &Operand| view.is_dense() && view.form.bytes() == bytes;
        (fills(tensor) && fills(old) && tensor.form.plain_dtype() == old.form.plain_dtype())
            .then_some(())?;
        let mut moved = new.clone();
        let (layout, own) = (&mut moved.form.layout, &tensor.form.layout);
        let old_axes = old.sizes().iter().zip(&old.form.layout.strides).zip(&layout.strides);
        let stride_of = |(&size, &stride): (&usize, &usize)| {
            let within = old_axes.clone().find(|&((&length, &step), _)| {
                stride.is_multiple_of(step) && (length * step).is_multiple_of(size * stride)
            });
            if size == 1 { Some(0) } else { within.map(|((_, step), new)| stride / step * new) }
        };
        layout.strides =
            own.sizes.iter().zip(&own.strides).map(stride_of).collect::<Option<_>>()?;
        layout.sizes = own.sizes.clone();
        Some(moved)
    }
}

/// What the node copies from and to, if that is all that it does.
fn pieces(node: &Node) -> Vec<(Operand, Operand)> {
    let find = || {
        let call = node.as_call()?;
        let (sources, whole) = (call.args.first()?.items(), call.results.first()?.as_ref()?);
        let axis = match call.op.name() {
            "clone" => 0,
            "cat" => {
                call.arg("dim")?.as_integer()?.checked_rem_euclid(whole.sizes().len() as i64)?
            }
            _ => return None,
        };
        let mut start = 0;
        let each = sources.iter().map(|source| {
            let (from, axis) = (source.as_tensor()?, axis as usize);
            let length = *from.sizes().get(axis)?;
            let to = whole.sliced(axis, start, length, 1);
            start += length;
            let is_copy =
                from.sizes() == to.sizes() && from.form.plain_dtype()? == to.form.plain_dtype()?;
            is_copy.then(|| (from.clone(), to))
        });
        each.collect()
    };
    find().unwrap_or_default()
}
