//! A step as a list of work on buffers. Views are not work: each operand says how it reads its buffer.

use std::rc::Rc;

use super::loops::{Affine, Loop};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::Site;
use crate::ordering::Region;
use crate::raw::{Form, GeneratorHandle, Handle, Layout, OpInfo, Use, WeakStorage};
use crate::scalar::Scalar;

/// A place in [`Program::buffers`].
pub(super) type BufferId = usize;

pub(crate) struct Program {
    /// Where generated kernels run.
    pub(super) device: Device,
    pub(super) buffers: Vec<Buffer>,
    /// In an order in which they can run one by one.
    pub(super) nodes: Vec<Node>,
    /// For each mark of a span, the position of the first node after it.
    pub(super) marks: Vec<usize>,
    pub(super) windings: Vec<Winding>,
}

/// A generator's state is saved or restored, as it is for a checkpoint's second run.
pub(super) struct Winding {
    /// How many calls that draw random numbers come first. No pass drops one, or changes their order.
    pub draws: usize,
    pub generator: GeneratorHandle,
    /// The earlier winding whose state it restores. With none, it saves.
    pub back_to: Option<usize>,
}

impl Program {
    /// A new buffer, which nothing outside the program sees.
    pub(super) fn temporary(&mut self, bytes: usize) -> BufferId {
        self.buffers.push(Buffer { bytes, role: Role::Temporary, is_aligned: true });
        self.buffers.len() - 1
    }

    /// A contiguous tensor in a new buffer.
    pub(super) fn scratch(&mut self, dtype: DType, sizes: &[usize]) -> Operand {
        let Affine { strides, offset } = Affine::dense(sizes, 0..sizes.len());
        let form = Form::new(dtype, Layout { sizes: sizes.to_vec(), strides, offset });
        Operand { buffer: self.temporary(form.bytes()), form, device: self.device }
    }

    /// For each buffer, the nodes that touch it, in order.
    pub(super) fn users(&self) -> Vec<Vec<usize>> {
        let mut users = vec![Vec::new(); self.buffers.len()];
        for (at, node) in self.nodes.iter().enumerate() {
            node.buffers().into_iter().for_each(|buffer| users[buffer].push(at));
        }
        users
    }
}

/// A storage.
pub(super) struct Buffer {
    pub bytes: usize,
    pub role: Role,
    /// It starts at a multiple of [`Buffer::ALIGNMENT`].
    pub is_aligned: bool,
}

pub(super) enum Role {
    /// It was there before the step, as a parameter or an input is.
    Given(WeakStorage),
    /// The step made it and it is still in use afterwards, as a result or a gradient is.
    Kept(WeakStorage),
    Temporary,
}

impl Buffer {
    /// The size of a GPU's widest load.
    pub const ALIGNMENT: usize = 16;

    pub fn is_given(&self) -> bool {
        matches!(self.role, Role::Given(_))
    }

    pub fn is_temporary(&self) -> bool {
        matches!(self.role, Role::Temporary)
    }
}

#[derive(Clone)]
pub(super) struct Node {
    pub work: Work,
    /// The traced operators whose work it does.
    pub operators: Vec<&'static str>,
    /// The call that ran the first of them, and that one's place in the trace.
    pub site: Site,
    pub position: usize,
}

#[derive(Clone)]
pub(super) enum Work {
    Call(Call),
    /// One generated kernel. If there are several loops, none depends on another.
    Loops(Vec<Loop>),
}

/// Some bytes that a node reads or writes.
pub(super) struct Touch {
    pub buffer: BufferId,
    pub region: Region,
    pub writes: bool,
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

    /// Has it use `names[buffer]` for each buffer that it does not allocate itself.
    pub fn rename(&mut self, names: &[BufferId]) {
        match &mut self.work {
            Work::Call(call) => {
                call.tensors_mut().for_each(|tensor| tensor.buffer = names[tensor.buffer])
            }
            Work::Loops(loops) => {
                let accesses = loops.iter_mut().flat_map(Loop::accesses_mut);
                accesses.for_each(|access| access.buffer = names[access.buffer]);
            }
        }
    }

    pub fn as_call(&self) -> Option<&Call> {
        if let Work::Call(call) = &self.work { Some(call) } else { None }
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
        };
        touches.sort_by_key(|touch| touch.writes);
        touches
    }

    /// Those that it touches, each once.
    pub fn buffers(&self) -> Vec<BufferId> {
        let mut buffers: Vec<_> = self.touches().iter().map(|touch| touch.buffer).collect();
        buffers.sort_unstable();
        buffers.dedup();
        buffers
    }

    /// Whether it is known to be safe beside other work, on another stream.
    pub fn is_movable(&self) -> bool {
        const CALLS: [&str; 8] = [
            "addmm",
            "baddbmm",
            "bmm",
            "convolution",
            "convolution_backward",
            "embedding_dense_backward",
            "mm",
            "randint",
        ];
        self.as_call()
            .is_none_or(|call| CALLS.contains(&call.stem()) || call.stem().starts_with("_foreach_"))
    }
}

/// One of libtorch's operators.
#[derive(Clone)]
pub(super) struct Call {
    pub op: &'static OpInfo,
    /// All of them, in the schema's order.
    pub args: Vec<Arg>,
    /// With lists laid flat, and none for what is no tensor.
    pub results: Vec<Option<Operand>>,
    /// The buffers that it allocates for its results.
    pub makes: Vec<BufferId>,
    /// A few kernels save what a backward pass needs only if this is set.
    pub grad_enabled: bool,
}

#[derive(Clone)]
pub(super) enum Arg {
    None,
    Number(Scalar),
    Device(Device),
    Text(String),
    Generator(GeneratorHandle),
    List(Vec<Arg>),
    Tensor(Operand, Use),
    /// A tensor on the host that stands for this number.
    Constant(Rc<Handle>, Scalar),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Operand {
    pub buffer: BufferId,
    pub form: Form,
    pub device: Device,
}

impl Operand {
    pub fn sizes(&self) -> &[usize] {
        &self.form.layout.sizes
    }

    pub fn numel(&self) -> usize {
        self.sizes().iter().product()
    }

    fn touch(&self, writes: bool) -> Touch {
        // An empty tensor still needs its buffer to be there.
        Touch { buffer: self.buffer, region: self.form.region().unwrap_or(Region::FIRST), writes }
    }
}

impl Call {
    /// The operator's name without its overload.
    pub fn stem(&self) -> &'static str {
        crate::raw::Op::stem(self.op.name())
    }

    pub fn operands(&self) -> Vec<(&Operand, Use)> {
        fn collect<'a>(args: &'a [Arg], found: &mut Vec<(&'a Operand, Use)>) {
            for arg in args {
                match arg {
                    Arg::Tensor(operand, usage) => found.push((operand, *usage)),
                    Arg::List(items) => collect(items, found),
                    _ => {}
                }
            }
        }
        let mut found = Vec::new();
        collect(&self.args, &mut found);
        found
    }

    /// Its operands, and then its results.
    pub fn tensors(&self) -> impl Iterator<Item = &Operand> {
        self.operands().into_iter().map(|(operand, _)| operand).chain(self.results.iter().flatten())
    }

    pub fn tensors_mut(&mut self) -> impl Iterator<Item = &mut Operand> {
        fn collect(arg: &mut Arg) -> Vec<&mut Operand> {
            match arg {
                Arg::Tensor(operand, _) => vec![operand],
                Arg::List(items) => items.iter_mut().flat_map(collect).collect(),
                _ => Vec::new(),
            }
        }
        self.args.iter_mut().flat_map(collect).chain(self.results.iter_mut().flatten())
    }

    /// The buffers of the arguments that it writes to.
    pub fn changed(&self) -> impl Iterator<Item = BufferId> {
        let written = self.operands().into_iter().filter(|(_, usage)| *usage == Use::Write);
        written.map(|(operand, _)| operand.buffer)
    }

    pub fn writes_in_place(&self) -> bool {
        self.changed().next().is_some()
    }

    /// Whether it must run even if nothing uses its results: it moves a generator on, or it has
    /// nothing to show for itself and so is some kind of check.
    pub fn has_effects(&self) -> bool {
        self.op.is_random() || (self.results.is_empty() && !self.writes_in_place())
    }

    fn touches(&self) -> Vec<Touch> {
        let mut touches = Vec::new();
        let mut written = self.makes.clone();
        for (operand, usage) in self.operands() {
            touches.push(operand.touch(false));
            if usage == Use::Write {
                touches.push(operand.touch(true));
                written.push(operand.buffer);
            }
        }
        // An argument that is written may have been resized first.
        let results = self.results.iter().flatten();
        touches.extend(results.map(|result| result.touch(written.contains(&result.buffer))));
        touches
    }
}
