//! The cross-entropy of large logits, a block of rows at a time. `csrc/log_probability.cpp` has the
//! operator.

use super::Reduction;
use crate::autograd::mode::autocast_dtype;
use crate::dtype::DType;
use crate::error::{Result, Site};
use crate::raw::{Op, ToValue, Unset, aten};
use crate::tensor::Tensor;

/// Enough rows of a large vocabulary to fill a GPU.
const BLOCK_BYTES: usize = 64 << 20;
/// With fewer, the memory saved is not worth a second softmax.
const FEWEST_BLOCKS: usize = 4;

/// How many rows a block should have, if these logits are to go in blocks.
pub(super) fn rows(logits: &Tensor, labels: &Tensor) -> Option<usize> {
    let (dtype, device) = (logits.dtype(), logits.device());
    if logits.numel().saturating_mul(dtype.size()) <= FEWEST_BLOCKS * BLOCK_BYTES {
        return None;
    }
    let [samples, classes] = logits.shape()[..] else { return None };
    // Only on the CPU does autocast widen the logits first.
    let is_widened = !device.is_cuda() && autocast_dtype() != DType::F32 && dtype.size() < 4;
    let is_plain = dtype.is_floating_point() && logits.is_contiguous() && !is_widened;
    let has_labels =
        (labels.dtype(), labels.device()) == (DType::I64, device) && labels.shape() == [samples];
    // A kernel's order of summing depends on a row's alignment, which multiples of 8 rows keep.
    (is_plain && has_labels)
        .then(|| BLOCK_BYTES.div_ceil(classes * dtype.size()).next_multiple_of(8))
}

pub(crate) fn cross_entropy(
    logits: &Tensor,
    labels: &Tensor,
    rows: usize,
    reduction: Reduction,
    ignore_index: i64,
    site: Site,
) -> Result<Tensor> {
    static LOG_PROBABILITY: Op = Op::new("flodl::log_probability");
    let is_ignored: Tensor = aten!(site => "eq.Scalar", labels, ignore_index)?;
    let labels: Tensor = aten!(site => "masked_fill.Scalar", labels, is_ignored, 0_i64)?;
    let labels = labels.unsqueeze(1)?;
    let picked: Tensor =
        LOG_PROBABILITY.call(site, &[logits.to_value(), labels.to_value(), rows.to_value()])?;
    // What is left is a loss over one class, in which 1 is the label to ignore.
    let labels: Tensor = aten!(site => "_to_copy", is_ignored, DType::I64)?;
    aten!(site => "nll_loss_nd", picked, labels, Unset, reduction, 1_i64)
}

#[cfg(test)]
mod tests;
