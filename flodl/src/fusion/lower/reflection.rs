//! Padding with a mirror image of the edges.

use super::indexing::looked_up;
use super::{Rule, Signature};
use crate::dtype::DType;
use crate::fusion::loops::{Builder, Function, Loop};
use crate::fusion::program::{Operand, Program};

pub(super) fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "reflection_pad1d" | "reflection_pad2d" | "reflection_pad3d" => forward,
        "reflection_pad1d_backward" | "reflection_pad2d_backward" | "reflection_pad3d_backward" => {
            backward
        }
        _ => return None,
    })
}

struct Padded {
    axis: usize,
    before: f64,
    after: f64,
    /// The last index of the input.
    last: f64,
}

/// `None` if an amount is negative, or if both mirrors of an axis show the same element.
fn padded_axes(call: &Signature<'_>, input: &Operand) -> Option<Vec<Padded>> {
    let (amounts, axes) = (call.integers("padding")?, input.sizes().iter().enumerate().rev());
    let each = axes.zip(amounts.chunks_exact(2)).map(|((axis, &size), ends)| {
        let [before, after, last] = [ends[0] as f64, ends[1] as f64, size as f64 - 1.0];
        let padded = Padded { axis, before, after, last };
        (before.min(after) >= 0.0 && before + after < last).then_some(padded)
    });
    each.collect()
}

fn forward(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (input, result) = (call.tensor("self")?, call.result(0)?);
    let builder = Builder::new(result.sizes());
    let places =
        padded_axes(call, input)?.into_iter().map(|Padded { axis, before, last, .. }| {
            let at = builder.index_along(axis) - before;
            (axis, at.with(Function::Maximum, -at).with(Function::Minimum, 2.0 * last - at))
        });
    builder.store(result, looked_up(input, &Vec::from_iter(places), &builder)?)?;
    Some(vec![builder.finish()])
}

/// Along each axis, an element has its own gradient and perhaps that of one mirror image.
fn backward(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (grad, result) = (call.tensor("grad_output")?, call.result(0)?);
    let builder = Builder::new(result.sizes());
    let mut terms = vec![(Vec::new(), builder.constant(true.into(), DType::Bool)?)];
    for Padded { axis, before, after, last } in padded_axes(call, result)? {
        let at = builder.index_along(axis);
        let (is_early, is_late) = (at.gt(0.0) & at.le(before), at.ge(last - after) & at.lt(last));
        let image = (-at).if_else(is_early, (2.0 * last - at).if_else(is_late, at));
        let finer = terms.into_iter().flat_map(|(places, counts)| {
            [(at, counts), (image, counts & (is_early | is_late))]
                .map(|(place, counts)| ([&places[..], &[(axis, place + before)]].concat(), counts))
        });
        terms = finer.collect();
    }
    let mut total = builder.constant(0.into(), result.real_dtype()?)?;
    for (places, counts) in terms {
        total = (total + looked_up(grad, &places, &builder)?).if_else(counts, total);
    }
    builder.store(result, total)?;
    Some(vec![builder.finish()])
}
