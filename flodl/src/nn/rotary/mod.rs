//! Rotary position embeddings.

mod scaling;

pub use scaling::RotaryScaling;

use super::layer::layers;
use crate::error::{Site, ensure};
use crate::hooks::hookable;
use crate::setters::setters;
use crate::{DType, Module, Result, Tensor};

/// Turns each pair of features of `[..., length, width]` by an angle that grows with its position
/// (Su and others, 2021). Apply it to queries and keys. It has no state, and works in at least `f32`.
///
/// ```
/// # use flodl::{Tensor, nn::RotaryEmbedding};
/// let queries = Tensor::randn(&[2, 4, 16, 64], Default::default())?;
/// assert_eq!(RotaryEmbedding::new(64)?.forward(&queries)?.shape(), queries.shape());
/// # Ok::<(), flodl::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Module)]
pub struct RotaryEmbedding(#[module(skip)] RotaryEmbeddingBuilder);

impl RotaryEmbedding {
    /// A layer that turns this many features, an even number. Any further ones stay as they are.
    #[track_caller]
    pub fn new(features: usize) -> Result<Self> {
        Self::builder(features).build()
    }

    /// Starts from the layer that [`new`](Self::new) makes.
    pub fn builder(features: usize) -> RotaryEmbeddingBuilder {
        RotaryEmbeddingBuilder { features, base: 10_000.0, interleaved: false, scaling: None }
    }

    /// Applies the layer, with positions that count from zero.
    #[hookable]
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let options = input.options().dtype(DType::I64);
        self.forward_at(input, &Tensor::arange(0, input.size(-2)?, 1, options)?)
    }

    /// Applies the layer at these positions: `[length]` for all samples, `[batch, length]` for each, whatever
    /// axes of heads lie between, or with all axes of the input but the last, where a size of one is repeated.
    #[hookable]
    #[track_caller]
    pub fn forward_at(&self, input: &Tensor, positions: &Tensor) -> Result<Tensor> {
        let RotaryEmbeddingBuilder { features, base, interleaved, scaling } = self.0;
        let (site, width, got) =
            (Site::here("RotaryEmbedding"), input.size(-1)?, input.0.summary());
        ensure!(width >= features, site, Shape, "expected at least {features} features; got {got}");
        ensure!(input.dtype().is_floating_point(), site, DType, "expected real numbers; got {got}");
        let dtype = if input.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let exponents = (Tensor::arange(0, features, 2, input.options().dtype(dtype))? / features)?;
        let mut speeds = exponents.full_like(base)?.pow(&exponents)?.reciprocal()?;
        if let Some(scaling) = scaling {
            speeds = scaling.slow(&speeds, base)?;
        }
        let positions = aligned(positions, input, site)?;
        let angles = (positions.to_dtype(dtype)?.unsqueeze(-1)? * speeds)?; // [..., length, pairs]
        let (mut cos, mut sin) = (angles.cos()?, angles.sin()?);
        if let Some(RotaryScaling::Yarn { gain, .. }) = scaling {
            (cos, sin) = ((cos * gain)?, (sin * gain)?);
        }

        let (sizes, axis) =
            if interleaved { ([features / 2, 2], -1) } else { ([2, features / 2], -2) };
        // Even a slice of the whole would cost the backward pass a copy.
        let part = if width == features { input.clone() } else { input.narrow(-1, 0, features)? };
        let pairs = part.unflatten(-1, &sizes)?.unbind(axis)?;
        let (x, y) = (&pairs[0], &pairs[1]);
        let turned = [((x * &cos)? - y * &sin)?, ((y * &cos)? + x * &sin)?];
        let turned = Tensor::stack(&turned, axis)?.flatten(-2, -1)?.to_dtype(input.dtype())?;
        if width == features {
            return Ok(turned);
        }
        Tensor::cat(&[turned, input.narrow(-1, features as isize, width - features)?], -1)
    }
}

layers!(RotaryEmbedding);

/// A view of the positions that broadcasts to the input's `[..., length]`.
#[track_caller]
fn aligned(positions: &Tensor, input: &Tensor, site: Site) -> Result<Tensor> {
    let (mut shape, mut rows) = (positions.shape(), input.shape());
    rows.pop();
    // Broadcasting alone would take the batch for the heads. A column, `[length, 1]`, is left to it, since
    // that is for an input whose heads come after the length.
    if let ([first, .., length], [batch, .., last]) = (&shape[..], &rows[..])
        && length == last
        && (*length != 1 || first == batch)
    {
        while shape.len() < rows.len() {
            shape.insert(shape.len() - 1, 1);
        }
    }
    let mut sizes = shape.iter().rev().zip(rows.iter().rev());
    ensure!(
        shape.len() <= rows.len() && sizes.all(|(&size, &wanted)| size == 1 || size == wanted),
        site,
        Shape,
        "expected positions [length] or [batch, length] for {}; got {}",
        input.0.summary(),
        positions.0.summary()
    );
    if shape.len() == positions.ndim() { Ok(positions.clone()) } else { positions.reshape(&shape) }
}

/// The settings of a new [`RotaryEmbedding`].
#[derive(Clone, Copy, Debug)]
pub struct RotaryEmbeddingBuilder {
    features: usize,
    base: f64,
    interleaved: bool,
    scaling: Option<RotaryScaling>,
}

impl RotaryEmbeddingBuilder {
    setters! {
        /// Pair `i` turns by `base^(-2i / features)` radians a position; 10,000 unless set.
        base: f64;
        /// Whether neighbours are paired, as in GPT-J. Unless set, the first half is paired with the
        /// second, as in GPT-NeoX and the `transformers` library's Llama.
        interleaved: bool;
        /// How the pairs are slowed for a longer context; not at all unless set.
        scaling: RotaryScaling => scaling = Some(scaling);
    }

    /// Makes the layer.
    #[track_caller]
    pub fn build(self) -> Result<RotaryEmbedding> {
        let (site, Self { features, base, .. }) = (Site::here("RotaryEmbedding::new"), self);
        let paired = features > 0 && features.is_multiple_of(2);
        ensure!(paired, site, InvalidArgument, "{features} features do not make pairs");
        ensure!(base > 0.0, site, InvalidArgument, "the base is {base}, and must be positive");
        self.scaling.map_or(Ok(()), |scaling| scaling.check(site))?;
        Ok(RotaryEmbedding(self))
    }
}
