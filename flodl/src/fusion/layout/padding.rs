//! Pads the matrices of a large product in 16 bits with zeros, until their rows are multiples of 16 bytes.
//! With any other length, such as that of GPT-2's vocabulary, cuBLAS takes five times as long.
//!
//! ```text
//! before:  y = mm(x, w)                       w is [768, 50257]
//! after:   y = mm(x, pad(w))[:, ..50257]      pad(w) is [768, 50264]
//! ```

use super::{call_of, replace};
use crate::dtype::DType;
use crate::fusion::Target;
use crate::fusion::program::{Arg, Buffer, Kind, Node, Operand, Product, Program, Work};

const PURPOSE: &str = "padding";
/// The slow kernels lose about as much time on this many multiplications as copying one byte takes.
const PRODUCTS_PER_BYTE: usize = 64;
/// The fixed cost of the copies, in kernel launches.
const LAUNCHES: usize = 8;

pub(super) fn align_products(program: &mut Program, target: &Target) {
    replace(program, |_, node, program| aligned(node, program, target));
}

fn aligned(node: &Node, program: &mut Program, target: &Target) -> Option<Vec<Node>> {
    let call = call_of(node);
    let Kind::Product(Product { bias, left, right }) = call.kind() else { return None };
    let result = call.results.first()?.as_ref().filter(|result| result.sizes().len() == 2)?;
    let dtype =
        result.form.plain_dtype().filter(|dtype| matches!(dtype, DType::BF16 | DType::F16))?;
    let is_plain = |tensor: &Operand| tensor.device == program.device && tensor.numel() > 0;
    let has_row_bias = bias.iter().all(|bias| bias.sizes() == &result.sizes()[1..]);
    (call.tensors().all(is_plain) && has_row_bias).then_some(())?;

    // The product's three lengths, and which two of them each matrix has.
    let mut lengths = [left.sizes()[0], left.sizes()[1], right.sizes()[1]];
    let matrices = [(left, [0, 1]), (right, [1, 2]), (result, [0, 2])];
    for (matrix, axes) in matrices {
        let along = &mut lengths[axes[usize::from(!is_transposed(matrix))]];
        *along = along.next_multiple_of(Buffer::ALIGNMENT / dtype.size());
    }
    let shapes = matrices.map(|(_, axes)| axes.map(|axis| lengths[axis]));
    let growing =
        matrices.iter().zip(shapes).filter(|((matrix, _), shape)| matrix.sizes() != shape);
    let copied: usize = growing.map(|((matrix, _), _)| matrix.form.bytes()).sum();
    let cost = PRODUCTS_PER_BYTE * (copied + LAUNCHES * target.launch_bytes);
    (copied > 0 && lengths.iter().product::<usize>() >= cost).then_some(())?;

    let (mut call, mut nodes) = (call.clone(), Vec::new());
    let shapes = bias.iter().map(|_| &lengths[2..]).chain([&shapes[0][..], &shapes[1]]);
    for (tensor, shape) in
        call.tensors_mut().zip(shapes).filter(|(tensor, shape)| tensor.sizes() != *shape)
    {
        let (pad, padded) = padded(tensor, shape, node, program)?;
        nodes.push(pad);
        *tensor = padded;
    }
    if result.sizes() == [lengths[0], lengths[2]] {
        return Some([nodes, vec![node.with(Work::Call(call))]].concat());
    }
    let whole = program.scratch(dtype, &[lengths[0], lengths[2]]);
    let mut part = whole.clone();
    part.form.layout.sizes = result.sizes().to_vec();
    let call = call.making(&whole);
    nodes.extend([node.with(Work::Call(call)), node.copy(PURPOSE, &part, result)?]);
    Some(nodes)
}

fn is_transposed(tensor: &Operand) -> bool {
    matches!(tensor.form.layout.strides[..], [1, columns] if columns != 1)
}

/// It pads in the order of memory, so that a matrix and its transpose need one copy between them.
fn padded(
    tensor: &Operand,
    shape: &[usize],
    node: &Node,
    program: &mut Program,
) -> Option<(Node, Operand)> {
    let turned = |mut matrix: Operand| {
        if is_transposed(tensor) {
            matrix.form.layout.sizes.reverse();
            matrix.form.layout.strides.reverse();
        }
        matrix
    };
    let (from, mut shape) = (turned(tensor.clone()), shape.to_vec());
    if is_transposed(tensor) {
        shape.reverse();
    }
    let to = program.scratch(tensor.form.plain_dtype()?, &shape);
    let amounts = shape.iter().zip(from.sizes()).rev().flat_map(|(new, old)| [0, new - old]);
    let amounts = Arg::List(amounts.map(|amount| Arg::Number(amount.into())).collect());
    let settings = vec![amounts, Arg::Number(0_i64.into())];
    Some((node.helper(PURPOSE, "aten::constant_pad_nd", &from, settings, &to)?, turned(to)))
}
