//! A step as a list of work on buffers. It holds no memory: a buffer is a size and a role.
//!
//! Views are not work: each operand says how it reads its buffer.

mod attention;
mod call;
mod kind;
mod product;

pub(crate) use super::buffers::{Buffer, BufferId, Operand, Role, Touch};
pub(crate) use attention::FusedAttention;
pub(super) use attention::{Slot, Stage};
pub(crate) use call::{Arg, Call};
pub(crate) use kind::{Convolution, Kind, Product};
pub(crate) use product::{Factors, FusedProduct};
pub(super) use product::{Lines, Tiling};

use std::collections::BTreeSet;

use super::loops::{Affine, Loop};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::Site;
use crate::raw::{Form, Layout};

#[derive(Clone)]
pub(crate) struct Program {
    /// Where generated kernels run.
    pub device: Device,
    pub buffers: Vec<Buffer>,
    /// In an order in which they can run one by one.
    pub nodes: Vec<Node>,
    /// For each point at which a span begins or ends, the position of the first node after it.
    pub marks: Vec<usize>,
    pub rng_restores: Vec<RngRestore>,
}

/// A generator's state is saved or restored, as it is for a checkpoint's second run.
#[derive(Clone, PartialEq)]
pub(crate) struct RngRestore {
    /// How many calls that draw random numbers come first. No pass drops one, or changes their order.
    pub draws: usize,
    pub generator: usize,
    /// The earlier entry whose state it restores. With none, it only saves.
    pub back_to: Option<usize>,
}

impl Program {
    pub fn new(device: Device) -> Self {
        let (buffers, nodes, marks, rng_restores) = Default::default();
        Self { device, buffers, nodes, marks, rng_restores }
    }

    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.nodes.iter().filter_map(Node::as_call)
    }

    /// Collectives divide a program into several graphs, and one cannot go back to another's random state.
    pub fn fits_in_graphs(&self) -> bool {
        self.rng_restores.is_empty()
            || !self.calls().any(Call::draws)
            || !self.nodes.iter().any(Node::is_collective)
    }

    /// A new buffer, which nothing outside the program sees.
    pub(super) fn temporary(&mut self, bytes: usize) -> BufferId {
        Buffer::add_temporary(&mut self.buffers, bytes)
    }

    /// A contiguous tensor in a new buffer.
    pub(super) fn scratch(&mut self, dtype: DType, sizes: &[usize]) -> Operand {
        let form = Form::new(dtype, Layout::contiguous(sizes));
        Operand { buffer: self.temporary(form.bytes()), form, device: self.device }
    }

    /// A dense tensor in a new buffer, whose axes lie in memory in the same order as those of `model`.
    pub(super) fn scratch_like(
        &mut self,
        dtype: DType,
        sizes: &[usize],
        model: &Operand,
    ) -> Operand {
        let (mut scratch, mut order) = (self.scratch(dtype, sizes), Vec::from_iter(0..sizes.len()));
        order.sort_by_key(|&axis| {
            std::cmp::Reverse(model.form.layout.strides[axis].wrapping_sub(1))
        });
        scratch.form.layout.strides = Affine::dense(sizes, order.into_iter()).strides;
        scratch
    }

    /// Puts `nodes` where the last of the `members` was. `followers` are the other nodes that need a member first.
    pub(super) fn replace_group(
        &mut self,
        members: &BTreeSet<usize>,
        followers: &BTreeSet<usize>,
        nodes: Vec<Node>,
    ) {
        let (mut late, old) = (Vec::new(), std::mem::take(&mut self.nodes));
        for (at, node) in old.into_iter().enumerate().filter(|(at, _)| !members.contains(at)) {
            let is_late = followers.contains(&at) || members.last().is_some_and(|&last| at > last);
            (if is_late { &mut late } else { &mut self.nodes }).push(node);
        }
        self.nodes.extend(nodes.into_iter().chain(late));
    }

    /// A program of only these nodes. Their buffers are numbered anew, and all are given in the arena.
    pub(super) fn excerpt(&self, places: &[usize]) -> Self {
        let (mut excerpt, mut used) = (Self::new(self.device), Vec::new());
        for mut node in places.iter().map(|&at| self.nodes[at].clone()) {
            for (buffer, _) in node.uses() {
                used.extend((!used.contains(&buffer)).then_some(buffer));
            }
            node.rename(|buffer| used.iter().position(|&own| own == buffer).unwrap_or(buffer));
            excerpt.nodes.push(Node { stream: 0, ..node });
        }
        let given = |&buffer: &BufferId| Buffer {
            role: Role::Given,
            is_staged: true,
            ..self.buffers[buffer]
        };
        Self { buffers: used.iter().map(given).collect(), ..excerpt }
    }

    /// For each buffer, the nodes that touch it, in order.
    pub fn users(&self) -> Vec<Vec<usize>> {
        let mut users = vec![Vec::new(); self.buffers.len()];
        for (at, node) in self.nodes.iter().enumerate() {
            node.buffers().into_iter().for_each(|buffer| users[buffer].push(at));
        }
        users
    }
}

#[derive(Clone)]
pub(crate) struct Node {
    pub work: Work,
    /// The recorded operators whose work it does.
    pub operators: Vec<&'static str>,
    /// `site` is where the first of `operators` was called, and `origin` is that call's index in the recording.
    pub site: Site,
    pub origin: usize,
    /// The place in the recording at which it counts as running, for the spans.
    pub position: usize,
    /// The user's stream that it was given to. Zero is the one on which the step was called.
    pub stream: usize,
    /// It repeats earlier work to save memory, and so must not be moved back.
    pub is_replica: bool,
}

#[derive(Clone)]
pub(crate) enum Work {
    Call(Call),
    /// One generated kernel. If there are several loops, none depends on another.
    Loops(Vec<Loop>),
    /// A generated matrix product with its epilogue. Only passes that run after `evict` see this variant.
    Product(Box<FusedProduct>),
    Attention(Box<FusedAttention>),
}

impl Node {
    /// Other work for the same operators.
    pub fn with(&self, work: Work) -> Self {
        Self { work, operators: self.operators.clone(), ..*self }
    }

    pub fn with_loop(&self, body: Loop) -> Self {
        self.with(Work::Loops(vec![body]))
    }

    /// Takes on the operators of a node whose work it now does too.
    pub fn absorb(&mut self, other: &Self) {
        for operator in &other.operators {
            if !self.operators.contains(operator) {
                self.operators.push(operator);
            }
        }
    }

    /// Has it use `name(buffer)` for each of its buffers.
    pub(super) fn rename(&mut self, name: impl Fn(BufferId) -> BufferId) {
        match &mut self.work {
            Work::Call(call) => {
                call.tensors_mut().for_each(|tensor| tensor.buffer = name(tensor.buffer));
                call.makes.iter_mut().for_each(|buffer| *buffer = name(*buffer));
            }
            Work::Loops(loops) => {
                let accesses = loops.iter_mut().flat_map(Loop::accesses_mut);
                accesses.for_each(|access| access.buffer = name(access.buffer));
            }
            Work::Product(product) => {
                product
                    .factors
                    .tensors_mut()
                    .for_each(|factor| factor.buffer = name(factor.buffer));
                product
                    .epilogue
                    .accesses_mut()
                    .for_each(|access| access.buffer = name(access.buffer));
            }
            Work::Attention(attention) => {
                attention.tensors.values_mut().for_each(|own| own.buffer = name(own.buffer));
            }
        }
    }

    pub fn as_call(&self) -> Option<&Call> {
        if let Work::Call(call) = &self.work { Some(call) } else { None }
    }

    pub fn is_collective(&self) -> bool {
        self.as_call().is_some_and(|call| matches!(call.kind(), Kind::Collective))
    }

    pub fn loops(&self) -> &[Loop] {
        if let Work::Loops(loops) = &self.work { loops } else { &[] }
    }

    pub fn as_loop(&self) -> Option<&Loop> {
        if let [body] = self.loops() { Some(body) } else { None }
    }

    /// Its reads, and then its writes.
    pub fn touches(&self) -> Vec<Touch> {
        let mut touches: Vec<_> = match &self.work {
            Work::Call(call) => call.touches(),
            Work::Loops(loops) => loops.iter().flat_map(Loop::touches).collect(),
            Work::Product(product) => product.touches(),
            Work::Attention(attention) => attention.touches(),
        };
        touches.sort_by_key(|touch| touch.writes);
        touches
    }

    /// Each buffer that the node touches, and whether it writes there. Much cheaper than `touches`, which finds
    /// regions.
    pub fn uses(&self) -> Vec<(BufferId, bool)> {
        match &self.work {
            Work::Call(call) => {
                let written =
                    call.changed().chain(call.makes.iter().copied()).map(|buffer| (buffer, true));
                call.tensors().map(|tensor| (tensor.buffer, false)).chain(written).collect()
            }
            Work::Loops(loops) => {
                let stores = loops
                    .iter()
                    .flat_map(|body| &body.stores)
                    .map(|store| (store.access.buffer, true));
                loops
                    .iter()
                    .flat_map(Loop::loads)
                    .map(|load| (load.buffer, false))
                    .chain(stores)
                    .collect()
            }
            Work::Product(product) => {
                product.touches().iter().map(|touch| (touch.buffer, touch.writes)).collect()
            }
            Work::Attention(attention) => {
                attention.operands().map(|(tensor, writes)| (tensor.buffer, writes)).collect()
            }
        }
    }

    /// The buffers that the node touches, each once.
    pub fn buffers(&self) -> Vec<BufferId> {
        let mut buffers: Vec<_> = self.uses().into_iter().map(|(buffer, _)| buffer).collect();
        buffers.sort_unstable();
        buffers.dedup();
        buffers
    }

    /// Whether it is known to be safe beside other work, on another stream.
    pub(super) fn is_movable(&self) -> bool {
        self.as_call().is_none_or(|call| {
            matches!(call.kind(), Kind::Product(_) | Kind::Convolution(_))
                || matches!(call.stem(), "embedding_dense_backward" | "randint")
                || call.stem().starts_with("_foreach_")
        })
    }
}
