//! The keys and values of the tokens so far.

use flodl::{AttentionOptions, DType, Result, Tensor, TensorGroup};

use super::LanguageModel;
use crate::error::ensure;

/// Fused attention takes a mask as it is if its rows are a multiple of this.
const ALIGNMENT: usize = 16;
/// Up to this many multiplications, the attention of one new token is faster as loops, which spread over the whole
/// GPU. A fused kernel gives each head one block.
const MOST_FOR_LOOPS: usize = 1 << 24;

/// A key/value cache: what a decoder has worked out for the tokens so far, of each of a batch's sequences.
///
/// Its tensors never change their shape, so it can be the [state](flodl::CompiledStep::run_group) of a compiled
/// step. A token beyond its capacity is an index out of range.
///
/// ```
/// # use flodl_models::{Cache, Config, Context, prelude::*};
/// # let model = CausalLm::new(&Config::new("gpt2").with("n_layer", 1).with("n_embd", 12))?;
/// let cache = Cache::new(&model, 1, 100)?;
/// for piece in [&[5_i64, 6, 7][..], &[8]] {
///     let tokens = Tensor::from_slice(piece, &[1, piece.len()])?;
///     let logits = no_grad(|| model.logits(&tokens, Context::default().cache(&cache)))?;
/// }
/// assert_eq!(cache.lengths().to_vec::<i64>()?, [4]);
/// # Ok::<(), flodl::Error>(())
/// ```
#[derive(Debug)]
pub struct Cache {
    /// Keys and values, each `[batch, heads, slots, width]`. A token's slot is its position, and that of any
    /// padding is `capacity`.
    layers: Vec<[Tensor; 2]>,
    lengths: Tensor,
    capacity: usize,
}

impl Cache {
    /// An empty cache for `rows` sequences of up to `capacity` tokens, on the model's device and in its dtype.
    #[track_caller]
    pub fn new(
        model: &(impl LanguageModel + ?Sized),
        rows: usize,
        capacity: usize,
    ) -> Result<Self> {
        let (sizes, options) = (model.sizes(), model.head().weight.options());
        let context = sizes.context;
        ensure!(
            capacity <= context,
            "Cache::new",
            InvalidArgument,
            "{capacity} tokens exceed the model's context of {context}"
        );
        let zeros = || {
            Tensor::zeros(&[rows, sizes.key_heads, slots_for(capacity), sizes.head_width], options)
        };
        let layers = (0..sizes.layers).map(|_| Ok([zeros()?, zeros()?])).collect::<Result<_>>()?;
        Ok(Self { layers, lengths: Tensor::zeros(&[rows], options.dtype(DType::I64))?, capacity })
    }

    /// The number of tokens in each row, `[rows]`. Lowering a row's length discards its latest tokens.
    pub fn lengths(&self) -> &Tensor {
        &self.lengths
    }

    /// The positions of new tokens, from their positions among themselves.
    #[track_caller]
    pub(super) fn after(&self, positions: &Tensor, [rows, length]: [usize; 2]) -> Result<Tensor> {
        let own = self.lengths.numel();
        ensure!(
            rows == own,
            "Cache",
            Shape,
            "the cache has {own} rows, and the tokens have {rows}"
        );
        ensure!(length > 0, "Cache", Shape, "there is no token to add");
        self.lengths.unsqueeze(1)? + positions
    }

    pub(super) fn slots(&self, positions: &Tensor, is_real: Option<&Tensor>) -> Result<Tensor> {
        // Without this, a token that is just too many would share the padding's slot, and not be refused.
        let slots =
            positions.masked_fill(&positions.ge(self.capacity)?, slots_for(self.capacity))?;
        is_real.map_or(Ok(slots.clone()), |is_real| {
            slots.masked_fill(&is_real.logical_not()?, self.capacity)
        })
    }

    pub(super) fn count(&self, length: usize, is_real: Option<&Tensor>) -> Result<()> {
        match is_real {
            Some(is_real) => self.lengths.add_(is_real.sum(1)),
            None => self.lengths.add_(length),
        }
    }

    #[track_caller]
    pub(super) fn store(&self, layer: usize, slots: &Tensor, new: [&Tensor; 2]) -> Result<()> {
        ensure!(layer < self.layers.len(), "Cache", Index, "the cache has no layer {layer}");
        for (all, new) in self.layers[layer].iter().zip(new) {
            ensure!(
                !new.requires_grad(),
                "Cache",
                Autograd,
                "a cache keeps no gradients; use `no_grad`"
            );
            let slots = slots.unsqueeze(1)?.unsqueeze(3)?.expand_as(new)?;
            all.scatter_(2, &slots, &new.to_dtype(all.dtype())?)?;
        }
        Ok(())
    }

    /// Each query sees the slots up to its position.
    pub(super) fn attend(
        &self,
        layer: usize,
        queries: &Tensor,
        positions: &Tensor,
        window: Option<usize>,
        dropout: f64,
    ) -> Result<Tensor> {
        let ([keys, values], [rows, heads, length, width]) = (&self.layers[layer], queries.dims()?);
        let (key_heads, slots) = (keys.size(1)?, keys.size(2)?);
        let all = Tensor::arange(0, slots, 1, positions.options())?;
        let distances = (positions.reshape(&[rows, 1, length, 1])? - all)?;
        let mut is_seen = distances.ge(0)?;
        if let Some(window) = window {
            is_seen = is_seen.logical_and(&distances.lt(window)?)?;
        }
        // The queries that share a head of keys become that head's rows, which every kernel can take.
        let group = heads / key_heads;
        let grouped = queries.reshape(&[rows, key_heads, group * length, width])?;
        let is_few = length == 1 && queries.numel() * slots <= MOST_FOR_LOOPS;
        let heard = if is_few && dropout == 0.0 && queries.device().is_cuda() {
            attend_by_loops([&grouped, keys, values], &is_seen)?
        } else {
            let mask = if length == 1 { is_seen } else { is_seen.repeat(&[1, 1, group, 1])? };
            let options = AttentionOptions::default().mask(&mask).dropout(dropout);
            grouped.scaled_dot_product_attention(keys, values, options)?
        };
        heard.reshape(&[rows, heads, length, width])
    }
}

fn slots_for(capacity: usize) -> usize {
    (capacity + 1).next_multiple_of(ALIGNMENT)
}

/// Attention with no matrix product, so that a compiled step fuses all of it.
fn attend_by_loops([queries, keys, values]: [&Tensor; 3], is_seen: &Tensor) -> Result<Tensor> {
    let dtype = if queries.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    // To [batch, heads, queries, slots, width].
    let spread = |tensor: &Tensor, axis| tensor.to_dtype(dtype)?.unsqueeze(axis);
    let scale = (queries.size(3)? as f64).sqrt();
    let scores = ((spread(queries, 3)? * spread(keys, 2))?.sum(4)? / scale)?;
    let weights = scores.masked_fill(&is_seen.logical_not()?, f64::NEG_INFINITY)?.softmax(3)?;
    (spread(&weights, 4)? * spread(values, 2))?.sum(3)?.to_dtype(queries.dtype())
}

impl TensorGroup for Cache {
    fn map_tensors(&self, f: &mut dyn FnMut(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self { layers: self.layers.map_tensors(f)?, lengths: f(&self.lengths)?, ..*self })
    }

    fn push_lengths(&self, lengths: &mut Vec<usize>) {
        lengths.extend([self.layers.len(), self.capacity]);
    }
}

#[cfg(test)]
mod tests {
    use flodl::testing::assert_close;

    use super::*;

    #[test]
    fn attention_by_loops_is_attention() -> Result<()> {
        let random = |length| Tensor::randn(&[2, 3, length, 8], Default::default());
        let (queries, keys, values) = (random(4)?, random(5)?, random(5)?);
        let is_seen = Tensor::ones(&[2, 5], DType::Bool.into())?.tril(2)?.reshape(&[2, 1, 1, 5])?;
        let expected = queries.scaled_dot_product_attention(
            &keys,
            &values,
            AttentionOptions::default().mask(&is_seen),
        )?;
        assert_close(&attend_by_loops([&queries, &keys, &values], &is_seen)?, &expected);
        Ok(())
    }
}
