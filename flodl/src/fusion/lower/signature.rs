//! A call's arguments and results, as rules ask for them. Arguments go by their names in the operator's
//! schema, and each getter gives none for an argument of another kind.

use crate::dtype::DType;
use crate::error::Site;
use crate::fusion::loops::{Builder, Val};
use crate::fusion::program::{Arg, Operand};
use crate::raw::{Op, OpInfo, find_op};
use crate::scalar::Scalar;

pub(super) struct Signature<'a> {
    /// Without the overload, or the underscore of an operator that works in place.
    pub name: &'a str,
    pub in_place: bool,
    pub op: &'static OpInfo,
    /// In the schema's order. Those that are missing at the end are unset.
    pub args: Vec<Arg>,
    pub results: Vec<Option<Operand>>,
}

impl Signature<'_> {
    pub fn new(op: &'static OpInfo, args: Vec<Arg>, results: Vec<Option<Operand>>) -> Self {
        let stem = Op::stem(op.name());
        let name = stem.strip_suffix('_').unwrap_or(stem);
        Self { name, in_place: name != stem, op, args, results }
    }

    /// A call that was not traced, of an operator such as `aten::add.Tensor`.
    pub fn of(op: &str, args: Vec<Arg>, result: &Operand) -> Option<Self> {
        let op = find_op(op, Site::here("fusion"));
        debug_assert!(op.is_ok(), "{:?}", op.as_ref().err());
        Some(Self::new(op.ok()?, args, vec![Some(result.clone())]))
    }

    /// Whether this overload has the argument. A rule must ask before it reads one that some lack.
    pub fn has(&self, name: &str) -> bool {
        self.op.position(name).is_some()
    }

    /// A name that the schema lacks is the rule's mistake. A release build then leaves the call to libtorch.
    fn arg(&self, name: &str) -> Option<&Arg> {
        debug_assert!(self.has(name), "{} has no argument `{name}`", self.op.name());
        Some(self.args.get(self.op.position(name)?).unwrap_or(&Arg::None))
    }

    pub fn is_unset(&self, name: &str) -> bool {
        matches!(self.arg(name), Some(Arg::None))
    }

    pub fn tensor(&self, name: &str) -> Option<&Operand> {
        self.arg(name)?.as_tensor()
    }

    /// An argument that may be unset; none if it is set to something else.
    pub fn optional(&self, name: &str) -> Option<Option<&Operand>> {
        if self.is_unset(name) { Some(None) } else { self.tensor(name).map(Some) }
    }

    pub fn list(&self, name: &str) -> Option<&[Arg]> {
        if let Arg::List(items) = self.arg(name)? { Some(items) } else { None }
    }

    pub fn number(&self, name: &str) -> Option<Scalar> {
        self.arg(name)?.as_number()
    }

    pub fn real(&self, name: &str) -> Option<f64> {
        match self.number(name)? {
            Scalar::Bool(flag) => Some(flag.into()),
            Scalar::Int(number) => Some(number as f64),
            Scalar::Float(number) => Some(number),
            Scalar::Complex(_) => None,
        }
    }

    pub fn integer(&self, name: &str) -> Option<i64> {
        self.arg(name)?.as_integer()
    }

    pub fn integers(&self, name: &str) -> Option<Vec<i64>> {
        self.list(name)?.iter().map(Arg::as_integer).collect()
    }

    /// A setting for two axes, which may be given once for both.
    pub fn pair(&self, name: &str) -> Option<[usize; 2]> {
        let list = self.integers(name)?;
        Some([usize::try_from(*list.first()?).ok()?, usize::try_from(*list.last()?).ok()?])
    }

    /// One axis's value of a setting, which may be given once for all axes.
    pub fn for_axis(&self, name: &str, axis: usize) -> Option<usize> {
        let list = self.integers(name)?;
        usize::try_from(*list.get(axis).or(list.first())?).ok()
    }

    pub fn flag(&self, name: &str) -> Option<bool> {
        if let Scalar::Bool(flag) = self.number(name)? { Some(flag) } else { None }
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        if let Arg::Text(text) = self.arg(name)? { Some(text) } else { None }
    }

    /// An axis of a tensor with `rank` of them.
    pub fn axis(&self, name: &str, rank: usize) -> Option<usize> {
        wrapped(self.integer(name)?, rank)
    }

    pub fn result(&self, at: usize) -> Option<&Operand> {
        self.results.get(at)?.as_ref()
    }

    /// The argument as `dtype` would hold it, except that a number is not rounded to 16 bits. So -5 is 251
    /// as a `u8`.
    pub fn value<'b>(&self, name: &str, dtype: DType, builder: &'b Builder) -> Option<Val<'b>> {
        match self.tensor(name) {
            Some(tensor) => Some(builder.load(tensor)?.to(dtype)),
            None if dtype.is_floating_point() => builder.constant(self.number(name)?, dtype),
            None => Some(builder.constant(self.number(name)?, dtype)?.to(dtype)),
        }
    }
}

/// An axis that may count from the end.
pub(super) fn wrapped(axis: i64, rank: usize) -> Option<usize> {
    usize::try_from(if axis < 0 { axis + rank as i64 } else { axis })
        .ok()
        .filter(|&axis| axis < rank)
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

#[cfg(test)]
#[cfg(debug_assertions)]
mod tests {
    use super::*;

    #[test]
    #[should_panic = "clamp has no argument `least`"]
    fn a_misspelt_name_does_not_read_as_unset() {
        let op = find_op("aten::clamp", Site::here("test")).unwrap();
        let call = Signature::new(op, Vec::new(), Vec::new());
        assert!(call.is_unset("min"));
        call.is_unset("least");
    }
}
