//! GPT-2, with the keys and the settings that `transformers` gives it.

use flodl::nn::{Dropout, Embedding, LayerNorm, Linear, init};
use flodl::prelude::*;
use flodl::{AttentionOptions, INFER, LoadOptions, Parameter};
use serde::Deserialize;
use serde_json::json;

use crate::command::Fallible;
use crate::config::read_config;
use crate::hub::Repository;

#[derive(Deserialize)]
#[serde(default)]
pub struct Config {
    pub vocab_size: usize,
    pub n_positions: usize,
    pub bos_token_id: Option<u32>,
    pub eos_token_id: Option<u32>,
    n_layer: u16,
    n_head: usize,
    n_embd: usize,
    n_inner: Option<usize>,
    layer_norm_epsilon: f64,
    embd_pdrop: f64,
    attn_pdrop: f64,
    resid_pdrop: f64,
    tie_word_embeddings: bool,
}

/// What `transformers` takes for a key that is left out.
impl Default for Config {
    fn default() -> Self {
        Self {
            vocab_size: 50257,
            n_positions: 1024,
            bos_token_id: Some(50256),
            eos_token_id: Some(50256),
            n_layer: 12,
            n_head: 12,
            n_embd: 768,
            n_inner: None,
            layer_norm_epsilon: 1e-5,
            embd_pdrop: 0.1,
            attn_pdrop: 0.1,
            resid_pdrop: 0.1,
            tie_word_embeddings: true,
        }
    }
}

impl Config {
    fn read(repository: &Repository) -> Fallible<Self> {
        let fixed = json!({
            "model_type": "gpt2",
            "activation_function": "gelu_new",
            "scale_attn_weights": true,
            "scale_attn_by_inverse_layer_idx": false,
            "reorder_and_upcast_attn": false,
            "add_cross_attention": false,
            "pruned_heads": {},
            "quantization_config": null,
        });
        let config: Self = read_config(&repository.find(&["config.json"])?, fixed)?;
        if config.n_embd.checked_rem(config.n_head) != Some(0) {
            Err(format!("n_head, {}, does not divide n_embd, {}", config.n_head, config.n_embd))?;
        }
        Ok(config)
    }

    fn norm(&self) -> Result<LayerNorm> {
        LayerNorm::builder(&[self.n_embd]).eps(self.layer_norm_epsilon).build()
    }
}

/// A linear layer whose weight is `[in, out]`, as GPT-2's files have it.
#[derive(Module)]
struct Projection {
    weight: Parameter,
    bias: Parameter,
}

impl Projection {
    fn new(from: usize, to: usize) -> Result<Self> {
        Ok(Self {
            weight: Linear::new(to, from)?.weight,
            bias: Parameter::new(Tensor::zeros(&[to], TensorOptions::default())?)?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.linear(&self.weight.transpose(0, 1)?, Some(&self.bias))
    }
}

/// What the blocks have worked out for the tokens so far.
#[derive(Default)]
pub struct Cache {
    length: usize,
    blocks: Vec<Option<KeysAndValues>>,
}

/// Each `[batch, heads, length, width / heads]`.
type KeysAndValues = (Tensor, Tensor);

#[derive(Module)]
struct Block {
    ln_1: LayerNorm,
    #[module(rename = "attn.c_attn")]
    qkv: Projection,
    #[module(rename = "attn.c_proj")]
    mix: Projection,
    ln_2: LayerNorm,
    #[module(rename = "mlp.c_fc")]
    up: Projection,
    #[module(rename = "mlp.c_proj")]
    down: Projection,
    attention_dropout: Dropout,
    dropout: Dropout,
    #[module(skip)]
    heads: usize,
}

impl Block {
    fn new(config: &Config) -> Result<Self> {
        let (width, inner) = (config.n_embd, config.n_inner.unwrap_or(4 * config.n_embd));
        Ok(Self {
            ln_1: config.norm()?,
            qkv: Projection::new(width, 3 * width)?,
            mix: Projection::new(width, width)?,
            ln_2: config.norm()?,
            up: Projection::new(width, inner)?,
            down: Projection::new(inner, width)?,
            attention_dropout: Dropout::new(config.attn_pdrop)?,
            dropout: Dropout::new(config.resid_pdrop)?,
            heads: config.n_head,
        })
    }

    fn forward(
        &self,
        x: &Tensor,
        options: AttentionOptions<'_>,
        past: &mut Option<KeysAndValues>,
    ) -> Result<Tensor> {
        let qkv = self.qkv.forward(&self.ln_1.forward(x)?)?; // [batch, length, 3 · width]
        let qkv = qkv.unflatten(2, &[3 * self.heads, INFER])?.transpose(1, 2)?.chunk(3, 1)?;
        let all = match past.take() {
            Some((keys, values)) => {
                (Tensor::cat(&[&keys, &qkv[1]], 2)?, Tensor::cat(&[&values, &qkv[2]], 2)?)
            }
            None => (qkv[1].clone(), qkv[2].clone()),
        };
        let (keys, values) = past.insert(all);
        let options = options.dropout(self.attention_dropout.probability());
        let heard = qkv[0].scaled_dot_product_attention(keys, values, options)?;
        let heard = self.mix.forward(&heard.transpose(1, 2)?.flatten(2, 3)?)?;
        let x = (x + self.dropout.forward(&heard))?;
        let hidden = self.up.forward(&self.ln_2.forward(&x)?)?.gelu_tanh()?;
        x + self.dropout.forward(&self.down.forward(&hidden)?)
    }
}

#[derive(Module)]
pub struct Gpt2 {
    #[module(rename = "transformer.wte")]
    tokens: Embedding,
    #[module(rename = "transformer.wpe")]
    places: Embedding,
    dropout: Dropout,
    #[module(rename = "transformer.h")]
    blocks: Vec<Block>,
    #[module(rename = "transformer.ln_f")]
    norm: LayerNorm,
    pub lm_head: Linear,
    #[module(skip)]
    pub config: Config,
}

impl Gpt2 {
    fn new(config: Config) -> Result<Self> {
        let tokens = Embedding::new(config.vocab_size, config.n_embd)?;
        let mut lm_head = Linear::builder(config.n_embd, config.vocab_size).bias(false).build()?;
        if config.tie_word_embeddings {
            lm_head.weight = tokens.weight.clone();
        }
        Ok(Self {
            tokens,
            places: Embedding::new(config.n_positions, config.n_embd)?,
            dropout: Dropout::new(config.embd_pdrop)?,
            blocks: (0..config.n_layer).map(|_| Block::new(&config)).collect::<Result<_>>()?,
            norm: config.norm()?,
            lm_head,
            config,
        })
    }

    /// The model, in evaluation mode. It keeps the memory that the weights were read into.
    pub fn load(repository: &Repository, device: Device) -> Fallible<Self> {
        let config = Config::read(repository)?;
        let mut weights = repository.weights()?;
        // Older files hold the causal mask.
        weights.retain(|(key, _)| !key.ends_with(".attn.bias") && !key.ends_with(".masked_bias"));
        let find = |end: &str| weights.iter().find(|(key, _)| key.ends_with(end));
        if let (Some((_, head)), Some((_, tokens))) = (find("lm_head.weight"), find("wte.weight"))
            && config.tie_word_embeddings
            && !head.equal(tokens)?
        {
            Err(
                "lm_head.weight is not wte.weight; set tie_word_embeddings to false in config.json",
            )?;
        }
        let mut options = LoadOptions::default().assign(true);
        if !weights.iter().any(|(key, _)| key.starts_with("transformer.")) {
            options = options.rename("lm_head.", "lm_head.").rename("", "transformer.");
        }
        let model = init::skip(|| Self::new(config))?;
        model.load_state_dict_with(&weights, &options)?;
        model.move_to(device)?;
        model.eval();
        Ok(model)
    }

    pub fn device(&self) -> Device {
        self.tokens.weight.device()
    }

    /// From tokens `[batch, length]`, which follow those in `cache` and are added to it, to
    /// `[batch, length, width]`. `lm_head` makes the scores of each next token from that.
    pub fn forward(&self, tokens: &Tensor, cache: &mut Cache) -> Result<Tensor> {
        let (past, length) = (cache.length, tokens.size(1)?);
        let places = self.places.weight.narrow(0, past as isize, length)?;
        let mut x = self.dropout.forward(&(self.tokens.forward(tokens)? + places)?)?;

        // `causal` lines the first query up with the first key, which is wrong after a past.
        let mut options = AttentionOptions::default().causal(past == 0);
        let mask;
        if past > 0 && length > 1 {
            let flags = x.options().dtype(DType::Bool);
            mask = Tensor::ones(&[length, past + length], flags)?.tril(past as isize)?;
            options = options.mask(&mask);
        }
        cache.blocks.resize(self.blocks.len(), None);
        for (block, past) in self.blocks.iter().zip(&mut cache.blocks) {
            x = block.forward(&x, options, past)?;
        }
        cache.length += length;
        self.norm.forward(&x)
    }
}
