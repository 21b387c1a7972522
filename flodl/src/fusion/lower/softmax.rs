//! Softmax and its logarithm, along any axis.

use super::pointwise::exp;
use super::{Rule, Signature};
use crate::dtype::DType;
use crate::fusion::kernel::SECTOR;
use crate::fusion::loops::{Builder, Fold, Function, Loop, Mask, Val, Way};
use crate::fusion::program::{Operand, Program};

pub(super) fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "_softmax" | "_log_softmax" => forward,
        "_softmax_backward_data" | "_log_softmax_backward_data" => backward,
        _ => return None,
    })
}

/// The axis that `dim` names. It goes across a row if all the tensors have its elements close together.
fn axis_and_way(call: &Signature<'_>, tensors: [&Operand; 2]) -> Option<(Mask, Way)> {
    let axis = call.axis("dim", tensors[0].sizes().len())?;
    let is_close = |tensor: &&Operand| {
        tensor.fastest_axis() == axis
            || tensor.form.layout.strides[axis] * tensor.form.element_size() < SECTOR
    };
    Some((1 << axis, if tensors.iter().all(is_close) { Way::Across } else { Way::Down }))
}

/// The parts of a softmax, whose result has `dtype`.
pub(super) struct Odds<'a> {
    lowered: Val<'a>,
    each: Val<'a>,
    total: Val<'a>,
}

impl<'a> Odds<'a> {
    pub fn new(x: Val<'a>, axis: Mask, way: Way, dtype: DType) -> Self {
        let lowered = x - x.reduce(Fold::Max, axis, way);
        let each = exp(lowered, dtype);
        Self { lowered, each, total: each.reduce(Fold::Sum, axis, way) }
    }

    pub fn logarithm(&self) -> Val<'a> {
        self.lowered - self.total.apply(Function::Log)
    }
}

fn forward(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (input, result) = (call.tensor("self")?, call.result(0)?);
    let ((axis, way), builder) =
        (axis_and_way(call, [input, result])?, Builder::new(input.sizes()));
    let odds = Odds::new(builder.load(input)?, axis, way, result.real_dtype()?);
    let is_log = call.name == "_log_softmax";
    let value = if is_log { odds.logarithm() } else { odds.each * (1.0 / odds.total) };
    builder.store(result, value)?;
    Some(vec![builder.finish()])
}

fn backward(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (output, result) = (call.tensor("output")?, call.result(0)?);
    let ((axis, way), builder) =
        (axis_and_way(call, [output, result])?, Builder::new(output.sizes()));
    let (y, grad) = (builder.load(output)?, builder.load(call.tensor("grad_output")?)?);
    let value = match call.name {
        "_softmax_backward_data" => y * (grad - (y * grad).reduce(Fold::Sum, axis, way)),
        _ => exp(y, result.real_dtype()?).mul_add(-grad.reduce(Fold::Sum, axis, way), grad),
    };
    builder.store(result, value)?;
    Some(vec![builder.finish()])
}
