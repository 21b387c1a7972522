//! Takes a convolution's backward pass apart, so that the gradient of the weights can run beside the rest.
//!
//! ```text
//! before:  dx, dw, db = convolution_backward(dy, x, w)
//! after:   dx = convolution_backward(dy, x, w);  dw = convolution_backward(dy, x, w);  db = sum(dy)
//! ```

use super::{Pieces, Signature};
use crate::fusion::program::{Arg, Call};
use crate::scalar::Scalar;

pub(super) fn by_gradient(call: &Call, whole: &Signature<'_>) -> Option<Pieces> {
    let only = |wanted: usize| {
        let result = whole.result(wanted).filter(|result| call.makes.contains(&result.buffer))?;
        let results = (0..3).map(|at| (at == wanted).then(|| result.clone())).collect();
        let mut call = Call { results, makes: vec![result.buffer], ..call.clone() };
        *call.arg_mut("output_mask")? =
            Arg::List((0..3).map(|at| Arg::Number(Scalar::Bool(at == wanted))).collect());
        Some(call)
    };
    let others = (0..whole.tensor("grad_output")?.sizes().len() as i64).filter(|&axis| axis != 1);
    let others = Arg::List(others.map(|at| Arg::Number(at.into())).collect());
    let args = vec![call.arg("grad_output")?.clone(), others];
    let bias = whole.result(2).and_then(|bias| Signature::of("aten::sum.dim_IntList", args, bias));
    // Some of libtorch's kernels give gradients that nobody asked for.
    let is_asked = |at: &usize| {
        matches!(
            whole.list("output_mask").and_then(|mask| mask.get(*at)),
            Some(Arg::Number(Scalar::Bool(true)))
        )
    };
    let calls = (0..2).filter(is_asked).map(only).collect::<Option<_>>()?;
    Some((calls, bias.filter(|_| is_asked(&2))))
}
