//! A call of one of libtorch's operators, with tensors named by their buffers.

use std::hash::{Hash, Hasher};

use super::{BufferId, Operand, Touch};
use crate::device::Device;
use crate::raw::{Form, Op, OpInfo, Use};
use crate::scalar::Scalar;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Call {
    pub op: &'static OpInfo,
    /// In the schema's order. Those that are missing at the end keep their defaults.
    pub args: Vec<Arg>,
    /// With lists laid flat, and none for what is no tensor.
    pub results: Vec<Option<Operand>>,
    /// The buffers that it allocates for its results.
    pub makes: Vec<BufferId>,
    /// The bytes that it allocates and frees again.
    pub workspace: usize,
    /// A few kernels save what a backward pass needs only if this is set.
    pub grad_enabled: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Arg {
    None,
    Number(Scalar),
    Device(Device),
    Text(String),
    /// By its place among those that the program is run with.
    Generator(usize),
    List(Vec<Arg>),
    Tensor(Operand, Use),
    /// A tensor on the host, of this form, that stands for this number.
    Constant(Form, Scalar),
}

/// An argument with its numbers as bits, so that NaN equals itself and zero has a sign.
#[derive(PartialEq, Hash)]
enum Identity<'a> {
    None,
    Number(Option<&'a Form>, std::mem::Discriminant<Scalar>, [u64; 2]),
    Device(Device),
    Text(&'a str),
    Generator(usize),
    List(&'a [Arg]),
    Tensor(&'a Operand, Use),
}

impl Arg {
    fn identity(&self) -> Identity<'_> {
        let number = |form, number: Scalar| {
            let bits = match number {
                Scalar::Bool(flag) => [flag.into(), 0],
                Scalar::Int(integer) => [integer as u64, 0],
                Scalar::Float(real) => [real.to_bits(), 0],
                Scalar::Complex(complex) => [complex.re, complex.im].map(f64::to_bits),
            };
            Identity::Number(form, std::mem::discriminant(&number), bits)
        };
        match self {
            Self::None => Identity::None,
            Self::Number(value) => number(None, *value),
            Self::Constant(form, value) => number(Some(form), *value),
            Self::Device(device) => Identity::Device(*device),
            Self::Text(text) => Identity::Text(text),
            Self::Generator(place) => Identity::Generator(*place),
            Self::List(items) => Identity::List(items),
            Self::Tensor(operand, usage) => Identity::Tensor(operand, *usage),
        }
    }

    /// The items of a list, or else itself.
    pub fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { std::slice::from_ref(self) }
    }

    pub fn as_tensor(&self) -> Option<&Operand> {
        if let Self::Tensor(operand, _) = self { Some(operand) } else { None }
    }

    pub fn as_number(&self) -> Option<Scalar> {
        if let Self::Number(number) | Self::Constant(_, number) = self {
            Some(*number)
        } else {
            None
        }
    }
}

impl PartialEq for Arg {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Arg {}

impl Hash for Arg {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl Call {
    /// A call that has no results yet.
    pub fn new(op: &'static OpInfo, args: Vec<Arg>) -> Self {
        let (results, makes) = (Vec::new(), Vec::new());
        Self { op, args, results, makes, workspace: 0, grad_enabled: false }
    }

    /// The same call, with one result in a buffer that it allocates.
    pub fn making(self, result: &Operand) -> Self {
        Self { results: vec![Some(result.clone())], makes: vec![result.buffer], ..self }
    }

    /// The operator's name without its overload.
    pub fn stem(&self) -> &'static str {
        Op::stem(self.op.name())
    }

    /// The argument that the schema calls `name`, if it has one.
    pub fn arg(&self, name: &str) -> Option<&Arg> {
        self.args.get(self.op.position(name)?)
    }

    pub fn arg_mut(&mut self, name: &str) -> Option<&mut Arg> {
        self.args.get_mut(self.op.position(name)?)
    }

    pub fn operands(&self) -> impl Iterator<Item = (&Operand, Use)> {
        self.args.iter().flat_map(Arg::items).filter_map(|arg| match arg {
            Arg::Tensor(operand, usage) => Some((operand, *usage)),
            _ => None,
        })
    }

    /// Its operands, and then its results.
    pub fn tensors(&self) -> impl Iterator<Item = &Operand> {
        self.operands().map(|(operand, _)| operand).chain(self.results.iter().flatten())
    }

    pub fn tensors_mut(&mut self) -> impl Iterator<Item = &mut Operand> {
        let items = self.args.iter_mut().flat_map(|arg| match arg {
            Arg::List(items) => items,
            single => std::slice::from_mut(single),
        });
        let operands = items.filter_map(|arg| match arg {
            Arg::Tensor(operand, _) => Some(operand),
            _ => None,
        });
        operands.chain(self.results.iter_mut().flatten())
    }

    /// The buffers of the arguments that it writes to.
    pub fn changed(&self) -> impl Iterator<Item = BufferId> {
        let written = self.operands().filter(|(_, usage)| *usage == Use::Write);
        written.map(|(operand, _)| operand.buffer)
    }

    pub fn writes_in_place(&self) -> bool {
        self.changed().next().is_some()
    }

    pub(super) fn touches(&self) -> Vec<Touch> {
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
