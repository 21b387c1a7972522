//! Makes a convolution of sequences one of images that are one row high.
//!
//! ```text
//! before:  y[n, c, l] = conv1d(x[n, c, l], w)
//! after:   y[n, c, 1, l] = conv2d(x[n, c, 1, l], w)
//! ```
//!
//! libtorch does that too, but first makes the input contiguous, so a sequence could never have its channels last.

use super::is_dense;
use crate::fusion::program::{Arg, Call, Convolution, Kind};

/// The axis that is added.
pub(super) const HEIGHT: usize = 2;

/// `None` for any other call.
pub(super) fn as_images(call: &Call) -> Option<Call> {
    let Kind::Convolution(Convolution { weight, .. }) = call.kind() else { return None };
    let mut call = (weight.sizes().len() == 3 && is_dense(call)).then(|| call.clone())?;
    for layout in call.tensors_mut().map(|tensor| &mut tensor.form.layout) {
        if let [_, _, length] = layout.sizes[..] {
            layout.sizes.insert(HEIGHT, 1);
            layout.strides.insert(HEIGHT, length * layout.strides[HEIGHT]);
        }
    }
    for (name, neutral) in
        [("stride", 1_i64), ("padding", 0), ("dilation", 1), ("output_padding", 0)]
    {
        let Arg::List(setting) = call.arg_mut(name)? else { return None };
        (setting.len() == 1).then(|| setting.insert(0, Arg::Number(neutral.into())))?;
    }
    Some(call)
}
