//! Sums, means and extremes along axes.

use super::signature::wrapped;
use super::{Rule, Signature};
use crate::dtype::DType;
use crate::fusion::Target;
use crate::fusion::loops::{Builder, Fold, Loop, Mask, Way, axes_of, mask_of};
use crate::fusion::program::{Operand, Program};

/// libtorch's codes for the reduction of a loss.
pub(super) const EACH: i64 = 0;
pub(super) const MEAN: i64 = 1;

pub(super) fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "sum" | "mean" => |call, _| total(call, Fold::Sum),
        "mse_loss" => squared_error,
        "amax" => |call, _| total(call, Fold::Max),
        "amin" => |call, _| total(call, Fold::Min),
        _ => return None,
    })
}

/// How a reduction of `input` along `axes` reads memory in order.
pub(super) fn way(input: &Operand, axes: Mask) -> Way {
    if axes >> input.fastest_axis() & 1 == 1 { Way::Across } else { Way::Down }
}

fn total(call: &Signature<'_>, fold: Fold) -> Option<Vec<Loop>> {
    let (input, result) = (call.tensor(0)?, call.result(0)?);
    let (sizes, dtype) = (input.sizes(), result.dtype()?);
    if fold == Fold::Sum && dtype == DType::Bool || fold != Fold::Sum && !dtype.is_floating_point()
    {
        return None;
    }
    let axes = match call.integers(1).filter(|axes| !axes.is_empty() && !sizes.is_empty()) {
        Some(axes) => mask_of(
            axes.iter().map(|&axis| wrapped(axis, sizes.len())).collect::<Option<Vec<_>>>()?,
        ),
        None => mask_of(0..sizes.len()),
    };
    let builder = Builder::new(sizes);
    let mut value = builder.load(input)?.to(dtype).reduce(fold, axes, way(input, axes));
    if call.name == "mean" {
        value = value / axes_of(axes).map(|axis| sizes[axis]).product::<usize>() as f64;
    }
    let keeps_axes = result.sizes().len() == sizes.len();
    let places = (0..sizes.len()).filter(|axis| keeps_axes || axes >> axis & 1 == 0);
    builder.write(builder.access(result, places)?, value);
    Some(vec![builder.finish()])
}

fn squared_error(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (input, result, reduction) = (call.tensor(0)?, call.result(0)?, call.integer(2)?);
    let (builder, dtype) = (Builder::new(input.sizes()), result.real_dtype()?);
    let error = call.value(0, dtype, &builder)? - call.value(1, dtype, &builder)?;
    let axes = if reduction == EACH { 0 } else { mask_of(0..input.sizes().len()) };
    let total = (error * error).reduce(Fold::Sum, axes, Way::Across);
    builder.store(result, if reduction == MEAN { total / input.numel() as f64 } else { total })?;
    Some(vec![builder.finish()])
}

/// The same work, in two stages if the loop has a few long rows, since one block of threads takes each.
pub(super) fn in_stages(body: Loop, program: &mut Program, target: &Target) -> Vec<Loop> {
    const LONG_ROW: usize = 4096;
    let Some(row) = body.axes_reduced(Way::Across) else { return vec![body] };
    let only_has_totals = body.stores.iter().all(|store| store.access.at.axes() & row == 0);
    let rows = body.extent(body.all_axes() & !row);
    if !only_has_totals || body.extent(row) <= 2 * LONG_ROW || rows >= 2 * target.multiprocessors {
        return vec![body];
    }
    body.in_pieces(LONG_ROW, program).map_or(vec![body], Vec::from)
}
