//! Computes the gradient of a depthwise convolution's input as a forward convolution with a flipped weight.
//!
//! ```text
//! before:  dx = convolution_backward(dy, w, padding)
//! after:   dx = convolution(dy, flip(w), dilation · (size - 1) - padding)
//! ```
//!
//! cuDNN's kernel for that gradient takes up to twice as long as its forward kernel does for the same work.

use super::groups::channels_second;
use super::{call_of, list, replace};
use crate::dtype::DType;
use crate::fusion::Trials;
use crate::fusion::program::{Arg, Call, Node, Program, Work};
use crate::raw::{Use, find_op};
use crate::scalar::Scalar;

/// Convolutions must have their channels last by now.
pub(super) fn convolve_gradients(program: &mut Program, trials: &mut dyn Trials) {
    replace(program, |_, node, program| as_forward(node, program, trials));
}

fn as_forward(node: &Node, program: &mut Program, trials: &mut dyn Trials) -> Option<Vec<Node>> {
    let call = Some(call_of(node)).filter(|call| call.stem() == "convolution_backward")?;
    let (weight, gradient) = (call.arg("weight")?.as_tensor()?, call.arg("grad_output")?);
    let ((result, rest), no) = (call.without_gradient(0)?, Scalar::Bool(false));
    let &[channels, 1, rows, columns] = weight.sizes() else { return None };
    let (dilation, padding) = (call.pair("dilation")?, call.pair("padding")?);
    let padding =
        [(0, rows), (1, columns)].map(|(at, size)| dilation[at] * (size as i64 - 1) - padding[at]);
    (matches!(weight.form.plain_dtype(), Some(DType::BF16 | DType::F16))
        && call.arg("transposed")?.as_number()? == no
        && call.pair("stride")? == [1, 1]
        && padding.iter().all(|&own| own >= 0)
        && (result.sizes()[1], result.form.layout.strides[1]) == (channels, 1))
        .then_some(())?;

    let turned =
        channels_second(program.scratch(weight.form.plain_dtype()?, &[channels, rows, columns, 1]));
    let flip = node.helper("turned_weight", "aten::flip", weight, vec![list([2, 3])], &turned)?;
    let args = vec![
        gradient.clone(),
        Arg::Tensor(turned, Use::Read),
        Arg::None,
        list([1, 1]),
        list(padding),
        list(dilation),
        Arg::Number(no),
        list([0, 0]),
        call.arg("groups")?.clone(),
    ];
    let mut forward =
        Call::new(find_op("aten::convolution", node.site).ok()?, args).making(&result);
    forward.workspace = trials.rehearse(&forward)?;
    let calls = [forward].into_iter().chain(rest).map(|call| node.with(Work::Call(call)));
    Some([flip].into_iter().chain(calls).collect())
}
