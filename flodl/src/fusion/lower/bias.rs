//! Takes the bias out of a convolution or a matrix product, so that it can join other loops.
//!
//! ```text
//! before:  y = addmm(b, x, w)
//! after:   t = mm(x, w);  y[i][j] = t[i][j] + b[j]
//! ```

use super::{Pieces, Signature};
use crate::error::Site;
use crate::fusion::program::{Arg, Call, Operand, Program};
use crate::raw::{Use, find_op};

pub(super) fn of_convolution(
    call: &Call,
    whole: &Signature<'_>,
    program: &mut Program,
) -> Option<Pieces> {
    let (mut bias, result) = (whole.tensor("bias")?.clone(), whole.result(0)?);
    // cuDNN is given no bias in any case. The kernels for many groups add it themselves, and so does a
    // CPU's, before it rounds to 16 bits.
    let is_cudnn =
        result.device.is_cuda() && (whole.integer("groups")? == 1 || result.fastest_axis() == 1);
    (is_cudnn || (whole.integer("groups")? == 1 && result.dtype()?.size() > 2)).then_some(())?;
    let mut call = call.clone();
    *call.arg_mut("bias")? = Arg::None;
    bias.form.layout.sizes.resize(result.sizes().len() - 1, 1);
    bias.form.layout.strides.resize(result.sizes().len() - 1, 0);
    followed_by(call, bias, result, program)
}

/// cuBLAS has few `f32` kernels that add a bias, and for small products they take two or three times as
/// long. Its 16-bit kernels add it at no cost, and before they round.
pub(super) fn of_product(
    call: &Call,
    whole: &Signature<'_>,
    program: &mut Program,
) -> Option<Pieces> {
    let (bias, result) = (whole.tensor("self")?.clone(), whole.result(0)?);
    let is_plain = (whole.real("beta")?, whole.real("alpha")?) == (1.0, 1.0);
    (is_plain && result.real_dtype()?.size() > 2).then_some(())?;
    let op = find_op("aten::mm", Site::here("addmm")).ok()?;
    let args = vec![call.arg("mat1")?.clone(), call.arg("mat2")?.clone()];
    followed_by(Call { op, args, ..call.clone() }, bias, result, program)
}

fn followed_by(
    call: Call,
    bias: Operand,
    result: &Operand,
    program: &mut Program,
) -> Option<Pieces> {
    let buffer = program.temporary(program.buffers[result.buffer].bytes);
    let bare = Operand { buffer, ..result.clone() };
    let call = call.making(&bare);
    let terms = [bare, bias].map(|term| Arg::Tensor(term, Use::Read));
    Some((vec![call], Some(Signature::of("aten::add.Tensor", terms.into(), result)?)))
}
