//! Makes a grouped convolution a dense one, whose weight has the groups on its diagonal and zeros elsewhere.
//!
//! ```text
//! before:  y = conv(x, w, groups = g)
//! after:   y = conv(x, block_diagonal(w), groups = 1)
//! ```
//!
//! cuDNN has grouped kernels only for widths that are powers of two. With any other, such as RegNet's 24, it copies
//! each group's channels out and back, which takes longer than multiplying all those zeros.

use super::{call_of, list, replace};
use crate::dtype::DType;
use crate::fusion::Trials;
use crate::fusion::program::{Arg, Call, Convolution, Kind, Node, Operand, Program, Work};
use crate::raw::{Layout, Use};
use crate::scalar::Scalar;

const PURPOSE: &str = "dense_groups";
/// From this many channels on, a group keeps tensor cores busy by itself.
const WIDE_GROUP: usize = 64;
/// On an H100, cuDNN's copies take longer than this many multiplications for each byte of the images.
const PRODUCTS_PER_BYTE: usize = 1200;

/// Convolutions must have their channels last by now.
pub(super) fn make_dense(program: &mut Program, trials: &mut dyn Trials) {
    replace(program, |_, node, program| dense(node, program, trials));
}

/// The number of groups, if the convolution is faster without them.
fn slow_groups(call: &Call) -> Option<usize> {
    let Kind::Convolution(Convolution { weight, output }) = call.kind() else { return None };
    let (input, output) = (call.arg("input")?.as_tensor()?, output?);
    let Scalar::Int(groups @ 2..) = call.arg("groups")?.as_number()? else { return None };
    let &[_, width, rows, columns] = weight.sizes() else { return None };
    let products = output.numel() * groups as usize * width * rows * columns;
    (matches!(weight.form.plain_dtype(), Some(DType::BF16 | DType::F16))
        && call.arg("transposed")?.as_number()? == Scalar::Bool(false)
        && [input, output].iter().all(|image| image.form.layout.strides[1] == 1)
        && (1..WIDE_GROUP).contains(&width)
        && !width.is_power_of_two()
        && products <= PRODUCTS_PER_BYTE * (input.form.bytes() + output.form.bytes()))
    .then_some(groups as usize)
}

fn dense(node: &Node, program: &mut Program, trials: &mut dyn Trials) -> Option<Vec<Node>> {
    let mut call = call_of(node).clone();
    let groups = slow_groups(&call)?;
    let weight = call.arg("weight")?.as_tensor()?.clone();
    let &[outputs, width, rows, columns] = weight.sizes() else { return None };
    let (dtype, in_memory) = (weight.form.plain_dtype()?, [outputs, rows, columns, groups * width]);

    let zeros = program.scratch(dtype, &in_memory);
    let sizes = list(in_memory);
    let mut nodes = vec![node.helper(PURPOSE, "aten::new_zeros", &weight, vec![sizes], &zeros)?];
    let whole = channels_second(zeros);
    nodes.push(node.copy_into(
        PURPOSE,
        &by_group(&weight, groups, 0),
        by_group(&whole, groups, width),
    )?);
    *call.arg_mut("weight")? = Arg::Tensor(whole, Use::Read);
    *call.arg_mut("groups")? = Arg::Number(1_i64.into());

    let mut cut = None;
    if let Some(Some(gradient)) = call.results.get_mut(1) {
        let whole = channels_second(program.scratch(dtype, &in_memory));
        let wanted = std::mem::replace(gradient, whole.clone());
        let [from, to] = [by_group(&whole, groups, width), by_group(&wanted, groups, 0)];
        cut = Some(node.copy(PURPOSE, &from, &to)?);
        call.makes = call.results.iter().flatten().map(|result| result.buffer).collect();
    }
    call.workspace = trials.rehearse(&call)?;
    nodes.push(node.with(Work::Call(call)));
    Some(nodes.into_iter().chain(cut).collect())
}

/// `[outputs, rows, columns, channels]`, seen as a convolution's weight.
pub(super) fn channels_second(mut weight: Operand) -> Operand {
    let Layout { sizes, strides, .. } = &mut weight.form.layout;
    sizes[1..].rotate_right(1);
    strides[1..].rotate_right(1);
    weight
}

/// A weight as `[groups, outputs, width, rows, columns]`. Each group's channels start `shift` after the last one's.
fn by_group(weight: &Operand, groups: usize, shift: usize) -> Operand {
    let mut view = weight.clone();
    let Layout { sizes, strides, .. } = &mut view.form.layout;
    sizes[0] /= groups;
    sizes[1] -= shift * (groups - 1);
    strides.insert(0, sizes[0] * strides[0] + shift * strides[1]);
    sizes.insert(0, groups);
    view
}
