//! Sums, means, extremes, variances, norms and running sums along axes.

use super::pointwise::exp;
use super::signature::wrapped;
use super::{Rule, Signature};
use crate::dtype::DType;
use crate::fusion::Target;
use crate::fusion::loops::{Builder, Fold, Function, Loop, Mask, Val, Way, axes_of, mask_of};
use crate::fusion::program::{Operand, Program};

/// One block of threads takes a row, so a few rows that are much longer than this leave a GPU idle.
const LONG_ROW: usize = 4096;

pub(super) fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "sum" => |call, _| along(call, |x| x.sum(x.value)),
        "mean" => |call, _| along(call, |x| Some(x.sum(x.value)? / x.length as f64)),
        "amax" => |call, _| along(call, |x| x.extreme(Fold::Max)),
        "amin" => |call, _| along(call, |x| x.extreme(Fold::Min)),
        "var" => |call, _| along(call, |x| x.variance(call)),
        "std" => |call, _| along(call, |x| Some(x.variance(call)?.apply(Function::Sqrt))),
        "linalg_vector_norm" => |call, _| along(call, |x| x.norm(call.real("ord")?)),
        "norm" => |call, _| along(call, |x| x.norm(call.real("p")?)),
        "logsumexp" => |call, _| along(call, |x| x.log_sum_exp()),
        "cumsum" => scanned,
        _ => return None,
    })
}

/// How a reduction of `input` along `axes` reads memory in order.
pub(super) fn way(input: &Operand, axes: Mask) -> Way {
    if axes >> input.fastest_axis() & 1 == 1 { Way::Across } else { Way::Down }
}

/// A reduction that needs another's result cannot be split into stages, so a few long rows would leave the GPU idle.
pub(super) fn suits_two_sweeps(length: usize, results: usize) -> bool {
    length <= 2 * LONG_ROW || results >= 256
}

/// An input that is being reduced, in the result's dtype.
struct Reducing<'a> {
    value: Val<'a>,
    dtype: DType,
    axes: Mask,
    way: Way,
    /// How many elements each result stands for, and how many results there are.
    length: usize,
    results: usize,
}

impl<'a> Reducing<'a> {
    fn sum(&self, value: Val<'a>) -> Option<Val<'a>> {
        (self.dtype != DType::Bool).then(|| value.reduce(Fold::Sum, self.axes, self.way))
    }

    fn real(&self) -> Option<Val<'a>> {
        self.dtype.is_floating_point().then_some(self.value)
    }

    fn extreme(&self, fold: Fold) -> Option<Val<'a>> {
        Some(self.real()?.reduce(fold, self.axes, self.way))
    }

    /// The elements, for a reduction that needs another reduction's result.
    fn twice(&self) -> Option<Val<'a>> {
        self.real().filter(|_| suits_two_sweeps(self.length, self.results))
    }

    fn variance(&self, call: &Signature<'_>) -> Option<Val<'a>> {
        call.has("correction").then_some(())?;
        let correction = if call.is_unset("correction") { 1.0 } else { call.real("correction")? };
        let (_, squares) = self.real()?.moments(self.axes, self.way);
        Some(squares / (self.length as f64 - correction).max(0.0))
    }

    fn norm(&self, order: f64) -> Option<Val<'a>> {
        let x = self.real()?;
        match order {
            1.0 => self.sum(x.apply(Function::Abs)),
            2.0 => Some(self.sum(x * x)?.apply(Function::Sqrt)),
            _ => None,
        }
    }

    fn log_sum_exp(&self) -> Option<Val<'a>> {
        let most = self.extreme(Fold::Max)?;
        let shift = most.if_else(!most.apply(Function::Abs).eq(f64::INFINITY), 0.0);
        Some(self.sum(exp(self.twice()? - shift, self.dtype))?.apply(Function::Log) + shift)
    }
}

/// Along the axes that `dim` names, or else along all.
fn along(
    call: &Signature<'_>,
    formula: impl for<'a> FnOnce(&Reducing<'a>) -> Option<Val<'a>>,
) -> Option<Vec<Loop>> {
    let (input, result) = (call.tensor("self")?, call.result(0)?);
    let (sizes, dtype) = (input.sizes(), result.dtype()?);
    let named = if call.has("dim") { call.integers("dim") } else { None };
    let axes = match named.filter(|axes| !axes.is_empty() && !sizes.is_empty()) {
        Some(axes) => mask_of(
            axes.iter().map(|&axis| wrapped(axis, sizes.len())).collect::<Option<Vec<_>>>()?,
        ),
        None => mask_of(0..sizes.len()),
    };
    let builder = Builder::new(sizes);
    let value = formula(&Reducing {
        value: builder.load(input)?.to(dtype),
        dtype,
        axes,
        way: way(input, axes),
        length: axes_of(axes).map(|axis| sizes[axis]).product(),
        results: result.numel(),
    })?;
    let keeps_axes = result.sizes().len() == sizes.len();
    let places = (0..sizes.len()).filter(|axis| keeps_axes || axes >> axis & 1 == 0);
    builder.write(builder.access(result, places)?, value);
    Some(vec![builder.finish()])
}

/// Only along the axis whose elements are neighbours.
fn scanned(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (input, result) = (call.tensor("self")?, call.result(0)?);
    let (axis, dtype) = (call.axis("dim", input.sizes().len())?, result.dtype()?);
    (way(input, 1 << axis) == Way::Across && dtype != DType::Bool).then_some(())?;
    let builder = Builder::new(input.sizes());
    builder.store(result, builder.load(input)?.to(dtype).scan(axis))?;
    Some(vec![builder.finish()])
}

/// The same work, in stages if the loop's elements use a total of their column, or if it has a few long rows.
pub(super) fn in_stages(body: Loop, program: &mut Program, target: &Target) -> Vec<Loop> {
    if let Some([first, rest]) = body.with_total_first(&mut program.buffers) {
        return [vec![first], in_stages(rest, program, target)].concat();
    }
    let Some(row) = body.axes_reduced(Way::Across) else { return vec![body] };
    let only_has_totals = body.stores.iter().all(|store| store.access.at.axes() & row == 0);
    let rows = body.extent(body.all_axes() & !row);
    if !only_has_totals || body.extent(row) <= 2 * LONG_ROW || rows >= 2 * target.multiprocessors {
        return vec![body];
    }
    body.in_pieces(LONG_ROW, &mut program.buffers).map_or(vec![body], Vec::from)
}
