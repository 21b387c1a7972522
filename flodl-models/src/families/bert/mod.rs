//! BERT (Devlin and others, 2019): an encoder with learnt positions and segments, and a layer norm after each sum.
//! RoBERTa (Liu and others, 2019) differs in how it counts positions, and in its heads.

#[path = "heads.rs"]
pub mod bert_heads;
mod with_head;

pub use with_head::{
    BertForMaskedLm, BertForQuestionAnswering, BertForSequenceClassification,
    BertForTokenClassification, BertWith,
};

use flodl::hooks::hookable;
use flodl::nn::{Dropout, Embedding, LayerNorm, Linear};
use flodl::{AttentionOptions, DType, Device, Module, Result, Tensor, TensorGroup};

use super::parts::{Activation, Maker, SelfAttention, activation, dropout, padding_row};
use crate::error::ensure;
use crate::{Config, Layout, Model};

/// A batch for [`Bert`]. Each tensor is `[batch, length]`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BertInput {
    /// The tokens.
    pub tokens: Tensor,
    /// False or 0 at the padding; there is none unless set.
    pub mask: Option<Tensor>,
    /// 0 for the first text of a pair and 1 for the second; all 0 unless set.
    pub segments: Option<Tensor>,
}

impl BertInput {
    /// With no padding, and one text in each row.
    pub fn new(tokens: &Tensor) -> Self {
        Self { tokens: tokens.clone(), mask: None, segments: None }
    }

    /// Sets the mask.
    #[must_use]
    pub fn mask(self, mask: &Tensor) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// Sets the segments.
    #[must_use]
    pub fn segments(self, segments: &Tensor) -> Self {
        Self { segments: Some(segments.clone()), ..self }
    }

    /// This batch, on `device`.
    pub fn to(&self, device: Device) -> Result<Self> {
        self.map_tensors(&mut |tensor| tensor.to(device))
    }
}

impl TensorGroup for BertInput {
    fn map_tensors(&self, f: &mut dyn FnMut(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let tokens = f(&self.tokens)?;
        Ok(Self {
            tokens,
            mask: self.mask.map_tensors(f)?,
            segments: self.segments.map_tensors(f)?,
        })
    }

    fn push_lengths(&self, lengths: &mut Vec<usize>) {
        self.mask.push_lengths(lengths);
        self.segments.push_lengths(lengths);
    }
}

/// How both halves of a block end.
#[derive(Debug, Module)]
struct Output {
    dense: Linear,
    #[module(rename = "LayerNorm")]
    norm: LayerNorm,
    dropout: Dropout,
}

impl Output {
    fn new(config: &Config, from: usize, width: usize) -> Result<Self> {
        let dense = Maker::new(config)?.linear(from, width, true)?;
        Ok(Self { dense, norm: norm(config, width)?, dropout: hidden_dropout(config)? })
    }

    #[hookable]
    fn forward(&self, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        self.norm.forward(&(self.dropout.forward(&self.dense.forward(x)?)? + residual)?)
    }
}

#[derive(Debug, Module)]
struct Block {
    #[module(rename = "attention.self")]
    attention: SelfAttention,
    #[module(rename = "attention.output")]
    mix: Output,
    #[module(rename = "intermediate.dense")]
    up: Linear,
    output: Output,
    #[module(skip)]
    activation: Activation,
}

impl Block {
    fn new(config: &Config, width: usize) -> Result<Self> {
        let inner = config.size("intermediate_size", 3072)?;
        Ok(Self {
            attention: SelfAttention::new(config, width, true, 0.1)?,
            mix: Output::new(config, width, width)?,
            up: Maker::new(config)?.linear(width, inner, true)?,
            output: Output::new(config, inner, width)?,
            activation: activation(config, "hidden_act", "gelu")?,
        })
    }

    #[hookable]
    fn forward(&self, x: &Tensor, options: AttentionOptions<'_>) -> Result<Tensor> {
        let x = self.mix.forward(&self.attention.forward(x, options)?, x)?;
        self.output.forward(&(self.activation)(&self.up.forward(&x)?)?, &x)
    }
}

fn norm(config: &Config, width: usize) -> Result<LayerNorm> {
    LayerNorm::builder(&[width]).eps(config.get_or("layer_norm_eps", 1e-12)?).build()
}

fn hidden_dropout(config: &Config) -> Result<Dropout> {
    dropout(config, "hidden_dropout_prob", 0.1)
}

/// The encoder of BERT, RoBERTa and XLM-RoBERTa, without a head.
#[derive(Debug, Module)]
pub struct Bert {
    #[module(rename = "embeddings.word_embeddings")]
    tokens: Embedding,
    #[module(rename = "embeddings.position_embeddings")]
    places: Embedding,
    #[module(rename = "embeddings.token_type_embeddings")]
    segments: Embedding,
    #[module(rename = "embeddings.LayerNorm")]
    norm: LayerNorm,
    dropout: Dropout,
    #[module(rename = "encoder.layer")]
    blocks: Vec<Block>,
    #[module(rename = "pooler.dense")]
    pooler: Option<Linear>,
    /// Only RoBERTa has this: the token of its padding, after whose number its positions start.
    #[module(skip)]
    last_unused_position: Option<usize>,
    /// How the names of its classes start.
    #[module(skip)]
    family: &'static str,
    #[module(skip)]
    config: Config,
}

impl Bert {
    fn build(config: &Config, has_pooler: bool) -> Result<Self> {
        let (family, vocabulary, padding) =
            match config.family(&["bert", "roberta", "xlm-roberta"])? {
                "bert" => ("Bert", 30_522, 0),
                "roberta" => ("Roberta", 50_265, 1),
                _ => ("XLMRoberta", 30_522, 1),
            };
        config.require_value("position_embedding_type", "absolute")?;
        config.require_value("is_decoder", false)?;
        config.require_value("add_cross_attention", false)?;
        let (maker, width) = (Maker::new(config)?, config.size("hidden_size", 768)?);
        let vocabulary = config.size("vocab_size", vocabulary)?;
        let padding = padding_row(config, Some(padding), vocabulary)?;
        let no_padding = || config.malformed("pad_token_id is null");
        let unused = (family != "Bert").then(|| padding.ok_or_else(no_padding)).transpose()?;
        let blocks =
            (0..config.layers("num_hidden_layers", 12)?).map(|_| Block::new(config, width));
        Ok(Self {
            tokens: maker.embedding(vocabulary, width, padding)?,
            places: maker.embedding(config.size("max_position_embeddings", 512)?, width, unused)?,
            segments: maker.embedding(config.size("type_vocab_size", 2)?, width, None)?,
            norm: norm(config, width)?,
            dropout: hidden_dropout(config)?,
            blocks: blocks.collect::<Result<_>>()?,
            pooler: has_pooler.then(|| maker.linear(width, width, true)).transpose()?,
            last_unused_position: unused,
            family,
            config: config.clone(),
        })
    }

    /// The most tokens in a row.
    pub fn longest_input(&self) -> usize {
        self.places.weight.shape()[0] - self.last_unused_position.map_or(0, |last| last + 1)
    }

    /// Each token's state, `[batch, length, width]`.
    #[hookable]
    pub fn forward(&self, input: &BertInput) -> Result<Tensor> {
        let BertInput { tokens, mask, segments } = input;
        let ([_, length], longest) = (tokens.dims()?, self.longest_input());
        ensure!(length <= longest, "Bert", Shape, "{length} tokens exceed the model's {longest}");
        for other in [mask, segments].into_iter().flatten() {
            let [shape, wanted] = [other, tokens].map(Tensor::shape);
            ensure!(
                shape == wanted,
                "Bert",
                Shape,
                "expected a mask and segments of {wanted:?}; got {shape:?}"
            );
        }
        let positions = match self.last_unused_position {
            None => Tensor::arange(0, length, 1, tokens.options())?,
            Some(padding) => {
                let is_real = tokens.ne(padding)?;
                ((is_real.cumsum(1)? * &is_real)? + padding)?
            }
        };
        let segments =
            self.segments.forward(&segments.clone().map_or_else(|| tokens.zeros_like(), Ok)?)?;
        let x = ((self.tokens.forward(tokens)? + segments)? + self.places.forward(&positions))?;
        let x = self.dropout.forward(&self.norm.forward(&x)?)?;

        // The same for each head and query.
        let mask =
            mask.map_tensors(&mut |mask| mask.to_dtype(DType::Bool)?.unsqueeze(1)?.unsqueeze(1))?;
        let options = mask.iter().fold(AttentionOptions::default(), AttentionOptions::mask);
        self.blocks.iter().try_fold(x, |x, block| block.forward(&x, options))
    }

    /// The pooler's summary of each row of states, `[batch, width]`. It is an error if its files had no pooler.
    pub fn pool(&self, states: &Tensor) -> Result<Tensor> {
        let lacks = || {
            flodl::Error::new(
                flodl::ErrorKind::Unsupported,
                "Bert::pool",
                "this model has no pooler",
            )
        };
        self.pooler.as_ref().ok_or_else(lacks)?.forward(&states.select(1, 0)?)?.tanh()
    }

    fn is_roberta(&self) -> bool {
        self.last_unused_position.is_some()
    }

    fn width(&self) -> usize {
        self.tokens.weight.shape()[1]
    }

    fn layout_as(&self, class: &str) -> Layout {
        let layout = Layout::new(
            format!("{}{class}", self.family),
            if self.is_roberta() { "roberta" } else { "bert" },
        );
        Layout { unused: &["position_ids", "pooler.dense.weight", "pooler.dense.bias"], ..layout }
    }
}

impl Model for Bert {
    fn new(config: &Config) -> Result<Self> {
        Self::build(config, true)
    }

    fn for_keys(config: &Config, keys: &[&str]) -> Result<Self> {
        Self::build(config, keys.iter().any(|key| key.ends_with("pooler.dense.weight")))
    }

    fn config(&self) -> &Config {
        &self.config
    }

    fn layout(&self) -> Layout {
        self.layout_as("Model")
    }
}
