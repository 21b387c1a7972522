//! Two encoders: one with a padding mask, and one whose attention is written out by hand.

use flodl::nn::{Embedding, Layer, LayerNorm, Linear, Masks, Sequential, TransformerEncoderLayer};
use flodl::prelude::*;
use flodl::{INFER, Parameter};

const HEAD: usize = 64;

/// Sorts sequences into two classes, as BERT does. The token 0 is padding.
#[derive(Module)]
pub struct Encoder {
    tokens: Embedding,
    places: Embedding,
    layers: Vec<TransformerEncoderLayer>,
    head: Linear,
}

impl Encoder {
    pub fn new(
        vocabulary: usize,
        length: usize,
        width: usize,
        layers: usize,
        has_dropout: bool,
    ) -> Result<Self> {
        let layer = |_| {
            let layer = TransformerEncoderLayer::builder(width, width / HEAD).batch_first(true);
            let layer = if has_dropout { layer } else { layer.dropout(0.0) };
            layer.feedforward(4 * width).activation(Tensor::gelu).build()
        };
        Ok(Self {
            tokens: Embedding::new(vocabulary, width)?,
            places: Embedding::new(length, width)?,
            layers: (0..layers).map(layer).collect::<Result<_>>()?,
            head: Linear::new(width, 2)?,
        })
    }
}

impl Layer for Encoder {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let (is_padding, mut x) = (ids.eq(0)?, (self.tokens.forward(ids)? + &*self.places.weight)?);
        for layer in &self.layers {
            x = layer.forward(&x, Masks::default().key_padding(&is_padding))?;
        }
        self.head.forward(&x.select(1, 0)?)
    }
}

#[derive(Module)]
struct Biased {
    norms: [LayerNorm; 2],
    qkv: Linear,
    out: Linear,
    up: Linear,
    down: Linear,
    /// `[heads, length, length]`
    bias: Parameter,
}

impl Layer for Biased {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let [batch, length, width] = x.dims()?;
        let parts = self.qkv.forward(&self.norms[0].forward(x)?)?.split(width, 2)?;
        let heads = |at: usize| parts[at].view(&[batch, length, INFER, HEAD])?.transpose(1, 2);
        let scores = (heads(0)?.matmul(&heads(1)?.transpose(2, 3)?)? / (HEAD as f64).sqrt())?;
        let mixed = (scores + &*self.bias)?.softmax(-1)?.matmul(&heads(2)?)?;
        let x = (x + self.out.forward(&mixed.transpose(1, 2)?.reshape(&[batch, length, width])?))?;
        &x + self.down.forward(&self.up.forward(&self.norms[1].forward(&x)?)?.relu()?)
    }
}

/// Each layer learns a bias for each pair of places.
pub fn biased_attention(
    vocabulary: usize,
    length: usize,
    width: usize,
    layers: usize,
) -> Result<Sequential> {
    let block = |_| {
        Ok(Biased {
            norms: [LayerNorm::new(&[width])?, LayerNorm::new(&[width])?],
            qkv: Linear::new(width, 3 * width)?,
            out: Linear::new(width, width)?,
            up: Linear::new(width, 4 * width)?,
            down: Linear::new(4 * width, width)?,
            bias: Parameter::new(Tensor::zeros(
                &[width / HEAD, length, length],
                Default::default(),
            )?)?,
        })
    };
    let blocks: Sequential = (0..layers).map(block).collect::<Result<_>>()?;
    Ok(Sequential::new()
        .with(Embedding::new(vocabulary, width)?)
        .with(blocks)
        .with(Linear::new(width, vocabulary)?)
        .with_fn(|logits| logits.flatten(0, 1)))
}
