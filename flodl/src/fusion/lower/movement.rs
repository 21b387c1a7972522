//! Operators that allocate, fill, copy or convert.

use std::collections::BTreeMap;

use super::signature::wrapped;
use super::{Rule, Signature};
use crate::dtype::DType;
use crate::fusion::loops::{Builder, Loop};
use crate::fusion::program::{Call, Operand, Program};
use crate::scalar::Scalar;

pub(super) fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        // A buffer is allocated when it is first touched.
        "empty" | "empty_like" | "empty_strided" | "new_empty" | "new_empty_strided" => {
            |_, _| Some(Vec::new())
        }
        "zero" | "zeros" | "zeros_like" | "new_zeros" => |call, _| filled(call, Scalar::Int(0)),
        "ones" | "ones_like" | "new_ones" => |call, _| filled(call, Scalar::Int(1)),
        "scalar_tensor" => |call, _| filled(call, call.number("s")?),
        "full" | "full_like" | "new_full" => |call, _| filled(call, call.number("fill_value")?),
        "arange" => counted,
        "fill" => |call, _| assigned(call, "value"),
        "copy" => |call, _| assigned(call, "src"),
        "clone" | "_to_copy" => |call, _| assigned(call, "self"),
        "cat" => |call, _| joined(call, false),
        "stack" => |call, _| joined(call, true),
        "constant_pad_nd" => padded,
        "repeat" => repeated,
        "roll" => rolled,
        "tril" | "triu" => triangle,
        "select_backward" | "slice_backward" => spread,
        _ => return None,
    })
}

pub(super) fn fill(to: &Operand, number: Scalar) -> Option<Loop> {
    let builder = Builder::new(to.sizes());
    builder.store(to, builder.constant(number, to.dtype()?)?)?;
    Some(builder.finish())
}

pub(super) fn copy(to: &Operand, from: &Operand) -> Option<Loop> {
    let builder = Builder::new(to.sizes());
    builder.store(to, builder.load(from)?)?;
    Some(builder.finish())
}

fn filled(call: &Signature<'_>, number: Scalar) -> Option<Vec<Loop>> {
    Some(vec![fill(call.result(0)?, number)?])
}

/// `arange`, if its start and step are integers.
fn counted(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let start = if call.has("start") { call.integer("start")? } else { 0 };
    let step = if call.has("step") { call.integer("step")? } else { 1 };
    let result = call.result(0)?;
    let builder = Builder::new(result.sizes());
    let whole = |number: i64| builder.constant(number.into(), DType::I64);
    builder.store(result, builder.index(0, &[1]).mul_add(whole(step)?, whole(start)?))?;
    Some(vec![builder.finish()])
}

fn assigned(call: &Signature<'_>, from: &str) -> Option<Vec<Loop>> {
    match call.tensor(from) {
        Some(tensor) => Some(vec![copy(call.result(0)?, tensor)?]),
        None => filled(call, call.number(from)?),
    }
}

impl Operand {
    /// `length` indices along an axis, `step` apart.
    pub(in crate::fusion) fn sliced(
        &self,
        axis: usize,
        start: usize,
        length: usize,
        step: usize,
    ) -> Self {
        let mut part = self.clone();
        let layout = &mut part.form.layout;
        layout.offset += start * layout.strides[axis];
        layout.sizes[axis] = length;
        layout.strides[axis] *= step;
        part
    }

    pub(in crate::fusion) fn selected(&self, axis: usize, index: usize) -> Self {
        let mut part = self.sliced(axis, index, 1, 1);
        part.form.layout.sizes.remove(axis);
        part.form.layout.strides.remove(axis);
        part
    }
}

/// One copy for each piece, which can then join the loop that makes the piece.
fn joined(call: &Signature<'_>, on_new_axis: bool) -> Option<Vec<Loop>> {
    /// With more, libtorch's one kernel is likely to beat many that fail to join anything.
    const MOST_PIECES: usize = 64;
    let (whole, pieces) =
        (call.result(0)?, call.list("tensors").filter(|list| list.len() <= MOST_PIECES)?);
    let (axis, mut start, mut loops) = (call.axis("dim", whole.sizes().len())?, 0, Vec::new());
    for piece in pieces {
        let piece = piece.as_tensor()?;
        if piece.numel() > 0 {
            let length = if on_new_axis { 1 } else { *piece.sizes().get(axis)? };
            let part = if on_new_axis {
                whole.selected(axis, start)
            } else {
                whole.sliced(axis, start, length, 1)
            };
            loops.push(copy(&part, piece)?);
            start += length;
        }
    }
    Some(loops)
}

/// The amounts are for both ends of the last axis, and then of the one before. A negative one cuts.
fn padded(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (amounts, whole) = (call.integers("pad")?, call.result(0)?);
    let (mut from, mut to, mut borders) = (call.tensor("self")?.clone(), whole.clone(), Vec::new());
    for (axis, ends) in (0..whole.sizes().len()).rev().zip(amounts.chunks_exact(2)) {
        let [cut, added] =
            [-1, 1].map(|sign| [ends[0], ends[1]].map(|end| (sign * end).max(0) as usize));
        let length =
            from.sizes()[axis].checked_sub(cut[0] + cut[1]).filter(|&length| length > 0)?;
        for (start, width) in [(0, added[0]), (added[0] + length, added[1])] {
            if width > 0 {
                borders.push(fill(&to.sliced(axis, start, width, 1), call.number("value")?));
            }
        }
        (from, to) = (from.sliced(axis, cut[0], length, 1), to.sliced(axis, added[0], length, 1));
    }
    [copy(&to, &from)].into_iter().chain(borders).collect()
}

/// `repeat`. Each axis of the result is split in two: the number of the copy, and the index within the copy.
fn repeated(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (input, mut copies) = (call.tensor("self")?, call.result(0)?.clone());
    let layout = &mut copies.form.layout;
    let added = layout.sizes.len() - input.sizes().len();
    let lengths = [vec![1; added], input.sizes().to_vec()].concat();
    let axes = layout.sizes.iter().zip(&layout.strides).zip(lengths);
    (layout.sizes, layout.strides) = axes
        .flat_map(|((size, &stride), length)| [(size / length, stride * length), (length, stride)])
        .unzip();
    let builder = Builder::new(copies.sizes());
    builder.store(&copies, builder.read(builder.access(input, (2 * added + 1..).step_by(2))?))?;
    Some(vec![builder.finish()])
}

/// Each axis that it rolls doubles the number of copies.
fn rolled(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    const MOST_AXES: usize = 3;
    let (input, shifts, axes) =
        (call.tensor("self")?, call.integers("shifts")?, call.integers("dims")?);
    (shifts.len() == axes.len()).then_some(())?;
    let mut totals = BTreeMap::new();
    for (shift, axis) in shifts.into_iter().zip(axes) {
        let axis = wrapped(axis, input.sizes().len())?;
        *totals.entry(axis).or_insert(0) += shift.rem_euclid(input.sizes()[axis] as i64) as usize;
    }
    (1..=MOST_AXES).contains(&totals.len()).then_some(())?;
    let mut pieces = vec![(call.result(0)?.clone(), input.clone())];
    for (axis, total) in totals {
        let (length, shift) = (input.sizes()[axis], total % input.sizes()[axis]);
        let runs = [(0, length - shift, shift), (shift, 0, length - shift)];
        let halves = pieces.iter().flat_map(|(result, input)| {
            runs.map(|(to, from, count)| {
                (result.sliced(axis, to, count, 1), input.sliced(axis, from, count, 1))
            })
        });
        pieces = halves.filter(|(result, _)| result.numel() > 0).collect();
    }
    pieces.iter().map(|(to, from)| copy(to, from)).collect()
}

fn triangle(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let result = call.result(0)?;
    let (builder, rank) = (Builder::new(result.sizes()), result.sizes().len());
    let index = |axis| builder.index_along(axis);
    let (diagonal, last) =
        (index(rank - 1) - index(rank - 2), call.value("diagonal", DType::I64, &builder)?);
    let stays = if call.name == "tril" { diagonal.le(last) } else { diagonal.ge(last) };
    builder.store(result, builder.load(call.tensor("self")?)?.if_else(stays, 0.0))?;
    Some(vec![builder.finish()])
}

/// The backward pass of `select` or `slice`: zeros, with the gradient copied into the selected part.
fn spread(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let whole = call.result(0).filter(|whole| whole.numel() > 0)?;
    if call.tensor("grad_output")?.numel() == 0 {
        return filled(call, Scalar::Int(0));
    }
    let (axis, start, length, step) = spread_range(call, whole)?;
    let rest = [(0, start), (start + length, whole.sizes()[axis].checked_sub(start + length)?)];
    let zeros = match step {
        1 => Vec::from_iter(rest.map(|(start, length)| whole.sliced(axis, start, length, 1))),
        _ => vec![whole.clone()],
    };
    let zeros = zeros.iter().filter(|own| own.numel() > 0).map(|own| fill(own, Scalar::Int(0)));
    zeros.chain([copy(&part_of(call, whole)?, call.tensor("grad_output")?)]).collect()
}

/// The axis, the start, the length and the step of that part.
fn spread_range(call: &Signature<'_>, whole: &Operand) -> Option<(usize, usize, usize, usize)> {
    let axis = call.axis("dim", whole.sizes().len())?;
    if call.name == "select_backward" {
        return Some((axis, call.axis("index", whole.sizes()[axis])?, 1, 1));
    }
    let length = *call.tensor("grad_output")?.sizes().get(axis)?;
    Some((
        axis,
        call.axis("start", whole.sizes()[axis])?,
        length,
        call.integer("step")?.try_into().ok()?,
    ))
}

fn part_of(call: &Signature<'_>, whole: &Operand) -> Option<Operand> {
    let (axis, start, length, step) = spread_range(call, whole)?;
    Some(match call.name {
        "select_backward" => whole.selected(axis, start),
        _ => whole.sliced(axis, start, length, step),
    })
}

/// If the call is the backward pass of `select` or `slice`, the same part of `whole`, which has its result's shape.
pub(in crate::fusion) fn spread_part(call: &Call, whole: &Operand) -> Option<Operand> {
    matches!(call.stem(), "select_backward" | "slice_backward").then_some(())?;
    part_of(&Signature::new(call.op, call.args.clone(), call.results.clone()), whole)
}
