//! BERT's encoder, for inference, with the keys and the settings that `transformers` gives it.

use flodl::nn::{Embedding, LayerNorm, Linear, init};
use flodl::prelude::*;
use flodl::{AttentionOptions, INFER, LoadOptions};
use serde::Deserialize;
use serde_json::json;

use crate::command::Fallible;
use crate::config::read_config;
use crate::hub::Repository;

#[derive(Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub max_position_embeddings: usize,
    type_vocab_size: usize,
    num_hidden_layers: u16,
    num_attention_heads: usize,
    hidden_size: usize,
    intermediate_size: usize,
    layer_norm_eps: f64,
}

impl Config {
    fn norm(&self) -> Result<LayerNorm> {
        LayerNorm::builder(&[self.hidden_size]).eps(self.layer_norm_eps).build()
    }
}

/// How both halves of a block end.
#[derive(Module)]
struct Output {
    dense: Linear,
    #[module(rename = "LayerNorm")]
    norm: LayerNorm,
}

impl Output {
    fn new(from: usize, config: &Config) -> Result<Self> {
        Ok(Self { dense: Linear::new(from, config.hidden_size)?, norm: config.norm()? })
    }

    fn forward(&self, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        self.norm.forward(&(self.dense.forward(x)? + residual)?)
    }
}

#[derive(Module)]
struct Block {
    #[module(rename = "attention.self.query")]
    query: Linear,
    #[module(rename = "attention.self.key")]
    key: Linear,
    #[module(rename = "attention.self.value")]
    value: Linear,
    #[module(rename = "attention.output")]
    mix: Output,
    #[module(rename = "intermediate.dense")]
    up: Linear,
    output: Output,
}

impl Block {
    fn new(config: &Config) -> Result<Self> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        Ok(Self {
            query: Linear::new(width, width)?,
            key: Linear::new(width, width)?,
            value: Linear::new(width, width)?,
            mix: Output::new(width, config)?,
            up: Linear::new(width, inner)?,
            output: Output::new(inner, config)?,
        })
    }

    fn forward(&self, x: &Tensor, heads: usize, options: AttentionOptions<'_>) -> Result<Tensor> {
        // To [batch, heads, length, width / heads].
        let split =
            |layer: &Linear| layer.forward(x)?.unflatten(2, &[heads, INFER])?.transpose(1, 2);
        let (keys, values) = (split(&self.key)?, split(&self.value)?);
        let heard = split(&self.query)?.scaled_dot_product_attention(&keys, &values, options)?;
        let x = self.mix.forward(&heard.transpose(1, 2)?.flatten(2, 3)?, x)?;
        self.output.forward(&self.up.forward(&x)?.gelu()?, &x)
    }
}

#[derive(Module)]
pub struct Bert {
    #[module(rename = "embeddings.word_embeddings")]
    tokens: Embedding,
    #[module(rename = "embeddings.position_embeddings")]
    places: Embedding,
    #[module(rename = "embeddings.token_type_embeddings")]
    segments: Embedding,
    #[module(rename = "embeddings.LayerNorm")]
    norm: LayerNorm,
    #[module(rename = "encoder.layer")]
    blocks: Vec<Block>,
    #[module(skip)]
    pub config: Config,
}

impl Bert {
    fn new(config: Config) -> Result<Self> {
        let table = |rows| Embedding::new(rows, config.hidden_size);
        let blocks = (0..config.num_hidden_layers).map(|_| Block::new(&config));
        Ok(Self {
            tokens: table(config.vocab_size)?,
            places: table(config.max_position_embeddings)?,
            segments: table(config.type_vocab_size)?,
            norm: config.norm()?,
            blocks: blocks.collect::<Result<_>>()?,
            config,
        })
    }

    pub fn load(repository: &Repository, device: Device) -> Fallible<Self> {
        let fixed = json!({
            "model_type": "bert",
            "hidden_act": "gelu",
            "position_embedding_type": "absolute",
            "is_decoder": false,
            "add_cross_attention": false,
            "pruned_heads": {},
            "quantization_config": null,
        });
        let config = read_config(&repository.find(&["config.json"])?, fixed)?;
        let model = init::skip(|| Self::new(config))?;
        let mut weights = repository.weights()?;
        // The pooler serves classifiers, and the other only counts from zero.
        weights.retain(|(key, _)| !key.starts_with("pooler.") && key != "embeddings.position_ids");
        model.load_state_dict_with(&weights, &LoadOptions::default().assign(true))?;
        model.move_to(device)?;
        Ok(model)
    }

    /// From tokens of one segment, `[batch, length]`, to `[batch, length, width]`. `real` is false
    /// at the padding.
    pub fn forward(&self, tokens: &Tensor, real: &Tensor) -> Result<Tensor> {
        let places = self.places.weight.narrow(0, 0, tokens.size(1)?)?;
        let x = (self.tokens.forward(tokens)? + self.segments.weight.get(0))?;
        let x = self.norm.forward(&(x + places)?)?;
        let mask = real.unsqueeze(1)?.unsqueeze(1)?; // the same for each head and query
        let (heads, options) =
            (self.config.num_attention_heads, AttentionOptions::default().mask(&mask));
        self.blocks.iter().try_fold(x, |x, block| block.forward(&x, heads, options))
    }
}
