//! A call's arguments and results, as rules ask for them. Each getter gives none for another kind.

use crate::dtype::DType;
use crate::fusion::loops::{Builder, Val};
use crate::fusion::program::{Arg, Operand};
use crate::scalar::Scalar;

pub(super) struct Signature<'a> {
    /// Without the overload, or the underscore of an operator that works in place.
    pub name: &'a str,
    pub in_place: bool,
    pub args: Vec<Arg>,
    pub results: Vec<Option<Operand>>,
}

impl<'a> Signature<'a> {
    pub fn new(stem: &'a str, args: Vec<Arg>, results: Vec<Option<Operand>>) -> Self {
        let name = stem.strip_suffix('_').unwrap_or(stem);
        Self { name, in_place: name != stem, args, results }
    }

    pub fn is_unset(&self, at: usize) -> bool {
        matches!(self.args.get(at), None | Some(Arg::None))
    }

    pub fn tensor(&self, at: usize) -> Option<&Operand> {
        self.args.get(at)?.as_tensor()
    }

    /// An argument that may be unset; none if it is set to something else.
    pub fn optional(&self, at: usize) -> Option<Option<&Operand>> {
        if self.is_unset(at) { Some(None) } else { self.tensor(at).map(Some) }
    }

    pub fn list(&self, at: usize) -> Option<&[Arg]> {
        if let Arg::List(items) = self.args.get(at)? { Some(items) } else { None }
    }

    pub fn number(&self, at: usize) -> Option<Scalar> {
        self.args.get(at)?.as_number()
    }

    pub fn real(&self, at: usize) -> Option<f64> {
        match self.number(at)? {
            Scalar::Bool(flag) => Some(flag.into()),
            Scalar::Int(number) => Some(number as f64),
            Scalar::Float(number) => Some(number),
            Scalar::Complex(_) => None,
        }
    }

    pub fn integer(&self, at: usize) -> Option<i64> {
        self.args.get(at)?.as_integer()
    }

    pub fn integers(&self, at: usize) -> Option<Vec<i64>> {
        self.list(at)?.iter().map(Arg::as_integer).collect()
    }

    /// A setting for two axes, which may be given once for both.
    pub fn pair(&self, at: usize) -> Option<[usize; 2]> {
        let list = self.integers(at)?;
        Some([usize::try_from(*list.first()?).ok()?, usize::try_from(*list.last()?).ok()?])
    }

    pub fn flag(&self, at: usize) -> Option<bool> {
        if let Scalar::Bool(flag) = self.number(at)? { Some(flag) } else { None }
    }

    pub fn text(&self, at: usize) -> Option<&str> {
        if let Arg::Text(text) = self.args.get(at)? { Some(text) } else { None }
    }

    /// An axis of a tensor with `rank` of them.
    pub fn axis(&self, at: usize, rank: usize) -> Option<usize> {
        wrapped(self.integer(at)?, rank)
    }

    pub fn result(&self, at: usize) -> Option<&Operand> {
        self.results.get(at)?.as_ref()
    }

    /// A tensor's elements as `dtype` would hold them, or a number with no such rounding.
    pub fn value<'b>(&self, at: usize, dtype: DType, builder: &'b Builder) -> Option<Val<'b>> {
        match self.tensor(at) {
            Some(tensor) => Some(builder.load(tensor)?.to(dtype)),
            None => builder.constant(self.number(at)?, dtype),
        }
    }
}

/// An axis that may count from the end.
pub(super) fn wrapped(axis: i64, rank: usize) -> Option<usize> {
    usize::try_from(if axis < 0 { axis + rank as i64 } else { axis })
        .ok()
        .filter(|&axis| axis < rank)
}

impl Arg {
    pub(super) fn as_tensor(&self) -> Option<&Operand> {
        if let Self::Tensor(operand, _) = self { Some(operand) } else { None }
    }

    fn as_number(&self) -> Option<Scalar> {
        if let Self::Number(number) | Self::Constant(_, number) = self {
            Some(*number)
        } else {
            None
        }
    }

    fn as_integer(&self) -> Option<i64> {
        if let Scalar::Int(number) = self.as_number()? { Some(number) } else { None }
    }
}

impl Operand {
    pub(super) fn dtype(&self) -> Option<DType> {
        self.form.plain_dtype()
    }

    pub(super) fn real_dtype(&self) -> Option<DType> {
        self.dtype().filter(|dtype| dtype.is_floating_point())
    }

    /// The axis along which its elements lie closest, or its last if nothing tells.
    pub(in crate::fusion) fn fastest_axis(&self) -> usize {
        let layout = &self.form.layout;
        let long = (0..layout.sizes.len()).filter(|&axis| layout.sizes[axis] > 1);
        long.rev().min_by_key(|&axis| layout.strides[axis].wrapping_sub(1)).unwrap_or(0)
    }
}
