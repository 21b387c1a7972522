//! Packed sequences and sliding windows by FlashAttention, which skips the keys that a mask would only hide.

use super::AttentionOptions;
use crate::error::{Result, Site};
use crate::raw::aten;
use crate::raw::cuda::Gpu;
use crate::raw::switch::Switch;
use crate::raw::switch::autocast_dtype;
use crate::{DType, Device, Tensor};

/// Some cards have no backward pass for wider heads.
const WIDEST_HEAD: usize = 192;
/// The sequences and the heads are each an axis of the kernel's grid.
const LONGEST_GRID: usize = 65_535;

/// There is no result unless the options call for this kernel and the tensors suit it.
#[track_caller]
pub(super) fn attend(
    operands: [&Tensor; 3],
    options: AttentionOptions<'_>,
    site: Site,
) -> Result<Option<Tensor>> {
    let Some(dtype) = kernels_dtype(operands, options) else { return Ok(None) };
    let [rows, _, length, _] = operands[0].dims()?;
    // To [tokens, heads, width]. The kernel takes its rows to be aligned.
    let [queries, keys, values] = operands.map(|tensor| {
        let tokens = tensor.to_dtype(dtype)?.transpose(1, 2)?.contiguous()?.flatten(0, 1)?;
        if tokens.0.layout().offset.is_multiple_of(8) { Ok(tokens) } else { tokens.copy() }
    });
    let (queries, keys, values) = (queries?, keys?, values?);
    let starts = starts(rows, length, options, &queries)?;
    let AttentionOptions { dropout, scale, window, .. } = options;
    let is_causal = options.causal || options.causal_at_end;
    let before = window.map(|window| window as i64 - 1);
    let after = before.map(|before| if is_causal { 0 } else { before });
    let output: Tensor = aten!(
        site => "_flash_attention_forward",
        queries, keys, values, starts, starts, length, length, dropout, is_causal, false, scale, before, after
    )?;
    output.unflatten(0, &[rows, length])?.transpose(1, 2).map(Some)
}

fn kernels_dtype(
    [queries, keys, values]: [&Tensor; 3],
    options: AttentionOptions<'_>,
) -> Option<DType> {
    let is_wanted =
        (options.packing.is_some() || options.window.is_some()) && options.mask.is_none();
    (is_wanted && queries.device().is_cuda() && Switch::FusedAttention.is_on()).then_some(())?;
    let cast = |tensor: &Tensor| match (autocast_dtype(), tensor.dtype()) {
        (low @ (DType::F16 | DType::BF16), DType::F16 | DType::BF16 | DType::F32) => low,
        (_, own) => own,
    };
    let ([rows, heads, length, width], dtype) = (queries.dims().ok()?, cast(queries));
    let sequences = options.packing.map_or(0, |packing| packing.ends.numel()) + rows;
    let agrees = |tensor: &Tensor| {
        tensor.shape() == [rows, keys.size(1).unwrap_or(0), length, width]
            && (cast(tensor), tensor.device()) == (dtype, queries.device())
    };
    let suits = matches!(dtype, DType::F16 | DType::BF16)
        && agrees(keys)
        && agrees(values)
        && (width.is_multiple_of(8) && width <= WIDEST_HEAD)
        && (length > 1 && sequences.max(heads) <= LONGEST_GRID)
        && (1..=i32::MAX as usize).contains(&queries.numel())
        && options.dropout < 1.0
        && options.scale.is_none_or(|scale| scale > 0.0)
        && has_kernel(queries.device());
    suits.then_some(dtype)
}

fn has_kernel(device: Device) -> bool {
    let site = Site::here("scaled_dot_product_attention");
    Gpu::new(device, site).and_then(|gpu| gpu.properties(site)).is_ok_and(|(_, own)| own.major >= 8)
}

/// Where each sequence starts among all tokens, and then their number, as `i32`. The kernel trusts these, and
/// anything may have been written to a packing's tensor, so they are made to rise within their rows.
#[track_caller]
fn starts(
    rows: usize,
    length: usize,
    options: AttentionOptions<'_>,
    tokens: &Tensor,
) -> Result<Tensor> {
    let rows_starts =
        Tensor::arange(0, (rows + 1) * length, length, tokens.options().dtype(DType::I64))?;
    let Some(packing) = options.packing else { return rows_starts.to_dtype(DType::I32) };
    let firsts = rows_starts.narrow(0, 0, rows)?.unsqueeze(1)?;
    let others = (packing.ends.clamp(0, length)?.cummax(1)?.0 + &firsts)?;
    let all = Tensor::cat(&[firsts, others], 1)?.flatten(0, 1)?;
    Tensor::cat(&[all, rows_starts.narrow(0, -1, 1)?], 0)?.to_dtype(DType::I32)
}
