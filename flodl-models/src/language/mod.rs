//! Models that predict the next token, and their batches.

mod cache;
mod context;
mod example;
mod packed;

pub use cache::Cache;
pub use context::{CausalOptions, Context, Surroundings};
pub use example::Example;
pub use packed::{Packed, PackedBatch, PackedRow};

use std::rc::Rc;

use flodl::nn::{CrossEntropyLoss, Linear, Reduction};
use flodl::optim::accumulate_weighted;
use flodl::{DType, Module, Result, Tensor, TensorGroup};

/// The label of a token that no loss counts.
const IGNORED: i64 = -100;

/// What a cache and a generator must know of a [`LanguageModel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    /// The number of different tokens.
    pub vocabulary: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    /// The layers of attention.
    pub layers: usize,
    /// The heads of keys and values in each.
    pub key_heads: usize,
    /// The width of a head.
    pub head_width: usize,
}

/// A decoder that predicts each next token. One of your own gets packing, caches and generation by attending
/// through [`Context::around`].
pub trait LanguageModel: Module {
    /// From tokens, `[batch, length]`, to the last layer's states, `[batch, length, width]`.
    fn states(&self, tokens: &Tensor, context: Context<'_>) -> Result<Tensor>;

    /// The layer that makes logits of states.
    fn head(&self) -> &Linear;

    /// Its sizes.
    fn sizes(&self) -> Sizes;

    /// The tokens that end its texts.
    fn stop_tokens(&self) -> Result<Vec<u32>>;

    /// Whether it is in training mode.
    fn is_training(&self) -> bool;

    /// The logits of the token that follows each, `[batch, length, vocabulary]`.
    fn logits(&self, tokens: &Tensor, context: Context<'_>) -> Result<Tensor> {
        self.head().forward(&self.states(tokens, context)?)
    }

    /// The sum of the cross-entropies of the batch's counted tokens, in at least `f32`.
    fn summed_loss(&self, batch: &PackedBatch) -> Result<Tensor> {
        let logits = self
            .logits(&batch.tokens, Context::default().packing(&batch.packing))?
            .flatten(0, 1)?;
        let logits =
            if logits.dtype() == DType::F64 { logits } else { logits.to_dtype(DType::F32)? };
        CrossEntropyLoss::default()
            .reduction(Reduction::Sum)
            .forward(&logits, &batch.labels.flatten(0, 1)?)
    }

    /// The mean cross-entropy of the batch's counted tokens, or zero if none is counted.
    fn loss(&self, batch: &PackedBatch) -> Result<Tensor> {
        self.summed_loss(batch)? / batch.token_count()?.clamp_min(1)
    }

    /// Accumulates the gradients of `loss`, and returns that loss. The rows are split into about `parts` micro-batches,
    /// which run one at a time and are weighted by their numbers of counted tokens.
    fn accumulate(&self, batch: &PackedBatch, parts: usize) -> Result<Tensor> {
        let all = [&batch.tokens, &batch.labels, batch.packing.ends()];
        let summed_loss = |[tokens, labels, ends]: [&Tensor; 3]| {
            let packing = batch.packing.map_tensors(&mut |_| Ok(ends.clone()))?;
            self.summed_loss(&PackedBatch::new(tokens, labels, packing))
        };
        accumulate_weighted(all, parts, |[_, labels, _]| labels.ne(IGNORED), summed_loss)
    }
}

macro_rules! pointers {
    ($($pointer:ty),*) => {$(
        impl<M: LanguageModel + ?Sized> LanguageModel for $pointer {
            fn states(&self, tokens: &Tensor, context: Context<'_>) -> Result<Tensor> {
                M::states(self, tokens, context)
            }

            fn head(&self) -> &Linear {
                M::head(self)
            }

            fn sizes(&self) -> Sizes {
                M::sizes(self)
            }

            fn stop_tokens(&self) -> Result<Vec<u32>> {
                M::stop_tokens(self)
            }

            fn is_training(&self) -> bool {
                M::is_training(self)
            }
        }
    )*};
}

pointers!(&M, Box<M>, Rc<M>);
