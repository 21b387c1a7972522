//! The largest or smallest element along some axes, with its index.

use super::reduce::{suits_two_sweeps, way};
use super::{Rule, Signature};
use crate::dtype::DType;
use crate::fusion::loops::{Affine, Builder, Fold, Function, Loop, Mask, axes_of};
use crate::fusion::program::Program;

/// The height and the width of a batch of images.
const PIXELS: Mask = 0b1100;

pub(super) fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "max" => |call, _| extreme(call, Fold::Max, named_axis(call)?),
        "min" => |call, _| extreme(call, Fold::Min, named_axis(call)?),
        "adaptive_max_pool2d" => |call, _| {
            matches!(call.result(0)?.sizes(), [_, _, 1, 1]).then_some(())?;
            extreme(call, Fold::Max, PIXELS)
        },
        "adaptive_max_pool2d_backward" => pool_backward,
        _ => return None,
    })
}

fn named_axis(call: &Signature<'_>) -> Option<Mask> {
    call.has("dim").then_some(())?;
    Some(1 << call.axis("dim", call.tensor("self")?.sizes().len())?)
}

/// The index is that of the first element that equals the extreme. Of several NaNs it is the first, but in pooling the last.
fn extreme(call: &Signature<'_>, fold: Fold, axes: Mask) -> Option<Vec<Loop>> {
    let (input, values, indices) = (call.tensor("self")?, call.result(0)?, call.result(1)?);
    let (sizes, length) = (input.sizes(), input.numel() / values.numel());
    // The indices are compared as `f32`, which holds them exactly.
    let fits = length < 1 << f32::MANTISSA_DIGITS && suits_two_sweeps(length, values.numel());
    input.real_dtype().filter(|_| fits)?;
    let (builder, way) = (Builder::new(sizes), way(input, axes));
    let x = builder.load(input)?;
    let most = x.reduce(fold, axes, way);
    let index = builder.index(0, &Affine::dense(sizes, axes_of(axes)).strides).to(DType::F32);
    let is_nan = !x.eq(x);
    let rank =
        if call.name == "adaptive_max_pool2d" { (-index).if_else(is_nan, index) } else { index };
    let least = rank.if_else(x.eq(most) | is_nan, length as f64).reduce(Fold::Min, axes, way);
    let keeps_axes = values.sizes().len() == sizes.len();
    let places = (0..sizes.len()).filter(|axis| keeps_axes || axes >> axis & 1 == 0);
    builder.write(builder.access(values, places.clone())?, most);
    builder.write(builder.access(indices, places)?, least.apply(Function::Abs));
    Some(vec![builder.finish()])
}

/// Only of pooling to a single pixel.
fn pool_backward(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (grad, result) = (call.tensor("grad_output")?, call.result(0)?);
    matches!(grad.sizes(), [_, _, 1, 1]).then_some(())?;
    let builder = Builder::new(result.sizes());
    let pixel = builder.index(0, &Affine::dense(result.sizes(), axes_of(PIXELS)).strides);
    let is_here = builder.load(call.tensor("indices")?)?.eq(pixel);
    builder.store(result, builder.load(grad)?.if_else(is_here, 0.0))?;
    Some(vec![builder.finish()])
}
