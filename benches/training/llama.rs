//! Llama's architecture: RMS norm, rotary embeddings, grouped queries and SwiGLU.

use flodl::nn::{Embedding, Layer, Linear, RmsNorm, RotaryEmbedding, Sequential};
use flodl::prelude::*;
use flodl::{AttentionOptions, INFER};

const HEAD: usize = 64;
const QUERIES_PER_KEY: usize = 4;

fn linear(from: usize, to: usize) -> Result<Linear> {
    Linear::builder(from, to).bias(false).build()
}

#[derive(Module)]
struct Block {
    norms: [RmsNorm; 2],
    rotary: RotaryEmbedding,
    query: Linear,
    key: Linear,
    value: Linear,
    out: Linear,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(width: usize, hidden: usize) -> Result<Self> {
        Ok(Self {
            norms: [RmsNorm::new(&[width])?, RmsNorm::new(&[width])?],
            rotary: RotaryEmbedding::new(HEAD)?,
            query: linear(width, width)?,
            key: linear(width, width / QUERIES_PER_KEY)?,
            value: linear(width, width / QUERIES_PER_KEY)?,
            out: linear(width, width)?,
            gate: linear(width, hidden)?,
            up: linear(width, hidden)?,
            down: linear(hidden, width)?,
        })
    }
}

impl Layer for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let ([batch, length, width], normal) = (x.dims()?, self.norms[0].forward(x)?);
        let heads = |layer: &Linear| {
            layer.forward(&normal)?.view(&[batch, length, INFER, HEAD])?.transpose(1, 2)
        };
        let turned = |layer: &Linear| self.rotary.forward(&heads(layer)?);
        let (query, key, value) = (turned(&self.query)?, turned(&self.key)?, heads(&self.value)?);
        let options = AttentionOptions::default().causal(true);
        let mixed = query.scaled_dot_product_attention(&key, &value, options)?;
        let x = (x + self.out.forward(&mixed.transpose(1, 2)?.reshape(&[batch, length, width])?))?;
        let normal = self.norms[1].forward(&x)?;
        x + self.down.forward(&(self.gate.forward(&normal)?.silu()? * self.up.forward(&normal))?)
    }
}

pub fn llama(vocabulary: usize, width: usize, hidden: usize, layers: usize) -> Result<Sequential> {
    let blocks: Sequential =
        (0..layers).map(|_| Block::new(width, hidden)).collect::<Result<_>>()?;
    Ok(Sequential::new()
        .with(Embedding::new(vocabulary, width)?)
        .with(blocks)
        .with(RmsNorm::new(&[width])?)
        .with(linear(width, vocabulary)?)
        .with_fn(|logits| logits.flatten(0, 1)))
}
