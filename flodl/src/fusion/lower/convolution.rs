//! Takes convolutions apart. The bias can then join other loops, and the gradient of the weights can
//! run beside the rest of the backward pass.

use super::{Pieces, Signature};
use crate::fusion::program::{Arg, Call, Operand, Program};
use crate::raw::Use;
use crate::scalar::Scalar;

pub(super) fn without_bias(
    call: &Call,
    whole: &Signature<'_>,
    program: &mut Program,
) -> Option<Pieces> {
    let (mut bias, result) = (whole.tensor(2)?.clone(), whole.result(0)?);
    // cuDNN is given no bias in any case. The kernels for many groups add it themselves, and so does a
    // CPU's, before it rounds to 16 bits.
    (whole.integer(8)? == 1 && (result.device.is_cuda() || result.dtype()?.size() > 2))
        .then_some(())?;
    let buffer = program.temporary(program.buffers[result.buffer].bytes);
    let bare = Operand { buffer, ..result.clone() };
    let mut call = Call { results: vec![Some(bare.clone())], makes: vec![buffer], ..call.clone() };
    call.args[2] = Arg::None;

    bias.form.layout.sizes.resize(result.sizes().len() - 1, 1);
    bias.form.layout.strides.resize(result.sizes().len() - 1, 0);
    let terms = [bare, bias].map(|term| Arg::Tensor(term, Use::Read));
    Some((vec![call], Some(Signature::new("add", terms.into(), vec![Some(result.clone())]))))
}

pub(super) fn by_gradient(call: &Call, whole: &Signature<'_>) -> Option<Pieces> {
    let only = |wanted: usize| {
        let result = whole.result(wanted).filter(|result| call.makes.contains(&result.buffer))?;
        let results = (0..3).map(|at| (at == wanted).then(|| result.clone())).collect();
        let mut call = Call { results, makes: vec![result.buffer], ..call.clone() };
        call.args[10] =
            Arg::List((0..3).map(|at| Arg::Number(Scalar::Bool(at == wanted))).collect());
        Some(call)
    };
    let others = (0..whole.tensor(0)?.sizes().len() as i64).filter(|&axis| axis != 1);
    let args =
        vec![call.args[0].clone(), Arg::List(others.map(|at| Arg::Number(at.into())).collect())];
    let bias = whole.result(2).map(|bias| Signature::new("sum", args, vec![Some(bias.clone())]));
    // Some of libtorch's kernels give gradients that nobody asked for.
    let is_asked = |at: &usize| {
        matches!(
            whole.list(10).and_then(|mask| mask.get(*at)),
            Some(Arg::Number(Scalar::Bool(true)))
        )
    };
    let calls = (0..2).filter(is_asked).map(only).collect::<Option<_>>()?;
    Some((calls, bias.filter(|_| is_asked(&2))))
}
