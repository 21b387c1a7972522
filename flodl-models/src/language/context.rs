//! Which tokens each token of a decoder sees, and where it stands.

use flodl::{AttentionOptions, DType, Packing, Result, Tensor};

use super::Cache;
use crate::error::ensure;

/// What a decoder needs to know beside its tokens. By default each row is one whole sequence.
#[derive(Clone, Copy, Debug, Default)]
pub struct Context<'a> {
    mask: Option<&'a Tensor>,
    packing: Option<&'a Packing>,
    cache: Option<&'a Cache>,
}

impl<'a> Context<'a> {
    /// Sets a mask, `[batch, length]`, that is false or 0 at the padding. That may be on either side, and takes up
    /// no positions.
    #[must_use]
    pub fn mask(self, mask: &'a Tensor) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Sets the sequences that share each row. It goes with neither a mask nor a cache.
    #[must_use]
    pub fn packing(self, packing: &'a Packing) -> Self {
        Self { packing: Some(packing), ..self }
    }

    /// Sets a cache. The new tokens follow the cached tokens, and are added to the cache. It needs `no_grad`.
    #[must_use]
    pub fn cache(self, cache: &'a Cache) -> Self {
        Self { cache: Some(cache), ..self }
    }

    /// Runs a decoder's `layers` on these tokens, and then counts them into the cache.
    #[track_caller]
    pub fn around<T>(
        self,
        tokens: &Tensor,
        layers: impl FnOnce(&Surroundings<'_>) -> Result<T>,
    ) -> Result<T> {
        let [rows, length] = tokens.dims()?;
        let is_real = self.mask.map(|mask| mask.to_dtype(DType::Bool)).transpose()?;
        if let Some(shape) = is_real.as_ref().map(Tensor::shape) {
            ensure!(
                shape == [rows, length],
                "Context",
                Shape,
                "expected a mask of [{rows}, {length}]; got {shape:?}"
            );
        }
        let is_alone = self.packing.is_none() || (self.mask.is_none() && self.cache.is_none());
        ensure!(
            is_alone,
            "Context",
            InvalidArgument,
            "a packing goes with neither a mask nor a cache"
        );
        let mut positions = match (self.packing, &is_real) {
            (Some(packing), _) => packing.positions()?,
            (_, Some(is_real)) => (is_real.cumsum(1)? - 1)?,
            _ => Tensor::arange(0, length, 1, tokens.options().dtype(DType::I64))?,
        };
        if let Some(cache) = self.cache {
            positions = cache.after(&positions, [rows, length])?;
        }
        if is_real.is_some() {
            positions = positions.clamp_min(0)?;
        }
        let sight = match (self.cache, self.packing, &is_real) {
            (Some(cache), ..) => Sight::Cached(cache, cache.slots(&positions, is_real.as_ref())?),
            (_, Some(packing), _) => Sight::Packed(packing),
            (.., Some(is_real)) => {
                // Padding sees itself, so that no query is without a key.
                let itself = Tensor::eye(length, is_real.options())?;
                Sight::Masked(is_real.reshape(&[rows, 1, 1, length])?.logical_or(&itself)?)
            }
            _ => Sight::Whole,
        };
        let result = layers(&Surroundings { positions, sight })?;
        self.cache.map_or(Ok(()), |cache| cache.count(length, is_real.as_ref()))?;
        Ok(result)
    }
}

/// The positions and attention pattern that a [`Context`] gives for one batch of tokens.
#[derive(Debug)]
pub struct Surroundings<'a> {
    positions: Tensor,
    sight: Sight<'a>,
}

#[derive(Debug)]
enum Sight<'a> {
    Whole,
    Masked(Tensor),
    Packed(&'a Packing),
    /// With the slot of each token.
    Cached(&'a Cache, Tensor),
}

impl Surroundings<'_> {
    /// Each token's position in its sequence: `[length]` for all rows, or `[batch, length]`.
    pub fn positions(&self) -> &Tensor {
        &self.positions
    }

    /// The causal attention of one layer, for queries, keys and values of `[batch, heads, length, width]`.
    #[track_caller]
    pub fn attend(
        &self,
        layer: usize,
        operands: [&Tensor; 3],
        options: CausalOptions,
    ) -> Result<Tensor> {
        let CausalOptions { window, dropout } = options;
        let causal = AttentionOptions::default().causal(true).dropout(dropout);
        let causal = window.map_or(causal, |window| causal.window(window));
        let [queries, keys, values] = operands;
        let options = match &self.sight {
            Sight::Whole => causal,
            Sight::Masked(mask) => causal.mask(mask),
            Sight::Packed(packing) => causal.packing(packing),
            Sight::Cached(cache, slots) => {
                cache.store(layer, slots, [keys, values])?;
                return cache.attend(layer, queries, &self.positions, window, dropout);
            }
        };
        queries.scaled_dot_product_attention(keys, values, options)
    }
}

/// The settings of [`Surroundings::attend`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct CausalOptions {
    /// The size of the sliding window; there is none unless set.
    pub window: Option<usize>,
    /// The probability of dropping each weight; 0 unless set.
    pub dropout: f64,
}

impl CausalOptions {
    /// Sets the window.
    #[must_use]
    pub fn window(self, window: impl Into<Option<usize>>) -> Self {
        Self { window: window.into(), ..self }
    }

    /// Sets the probability of dropout.
    #[must_use]
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }
}
