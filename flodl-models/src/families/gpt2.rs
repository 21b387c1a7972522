//! GPT-2 (Radford and others, 2019): a decoder with learnt positions, and a layer norm before each branch.

use flodl::hooks::hookable;
use flodl::nn::{Dropout, Embedding, Layer, LayerNorm, Linear};
use flodl::{Mode, Module, Result, Tensor};
use serde_json::json;

use super::parts::{Activation, Maker, activation, dropout, merge_heads, split_heads};
use crate::error::ensure;
use crate::files::GENERATION;
use crate::{CausalOptions, Config, Context, LanguageModel, Layout, Model, Sizes, Surroundings};

#[derive(Debug, Module)]
struct Block {
    ln_1: LayerNorm,
    #[module(rename = "attn.c_attn")]
    qkv: Linear,
    #[module(rename = "attn.c_proj")]
    mix: Linear,
    ln_2: LayerNorm,
    #[module(rename = "mlp.c_fc")]
    up: Linear,
    #[module(rename = "mlp.c_proj")]
    down: Linear,
    attention_dropout: Dropout,
    dropout: Dropout,
    #[module(skip)]
    activation: Activation,
    #[module(skip)]
    head_width: usize,
}

impl Block {
    fn new(config: &Config, width: usize, sizes: Sizes) -> Result<Self> {
        let (maker, inner) = (Maker::new(config)?, config.size("n_inner", 4 * width)?);
        // The layers that add to the residual stream start smaller, since there are so many.
        let adding = Maker { deviation: maker.deviation / (2.0 * sizes.layers as f64).sqrt() };
        let shape = |from, to| Linear::builder(from, to).transposed(true);
        Ok(Self {
            ln_1: norm(config, width)?,
            qkv: maker.build(shape(width, 3 * width))?,
            mix: adding.build(shape(width, width))?,
            ln_2: norm(config, width)?,
            up: maker.build(shape(width, inner))?,
            down: adding.build(shape(inner, width))?,
            attention_dropout: dropout(config, "attn_pdrop", 0.1)?,
            dropout: dropout(config, "resid_pdrop", 0.1)?,
            activation: activation(config, "activation_function", "gelu_new")?,
            head_width: sizes.head_width,
        })
    }

    #[hookable]
    fn forward(&self, x: &Tensor, around: &Surroundings<'_>, layer: usize) -> Result<Tensor> {
        let parts = self.qkv.forward(&self.ln_1.forward(x)?)?.chunk(3, 2)?;
        let heads = |part: usize| split_heads(&parts[part], self.head_width);
        let operands = [&heads(0)?, &heads(1)?, &heads(2)?];
        let options = CausalOptions::default().dropout(self.attention_dropout.probability());
        let heard = around.attend(layer, operands, options)?;
        let x = (x + self.dropout.forward(&self.mix.forward(&merge_heads(&heard)?)?))?;
        let hidden = (self.activation)(&self.up.forward(&self.ln_2.forward(&x)?)?)?;
        x + self.dropout.forward(&self.down.forward(&hidden)?)
    }
}

fn norm(config: &Config, width: usize) -> Result<LayerNorm> {
    LayerNorm::builder(&[width]).eps(config.get_or("layer_norm_epsilon", 1e-5)?).build()
}

/// GPT-2 and DistilGPT2.
#[derive(Debug, Module)]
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
    lm_head: Linear,
    mode: Mode,
    #[module(skip)]
    sizes: Sizes,
    #[module(skip)]
    config: Config,
}

impl Model for Gpt2 {
    fn new(config: &Config) -> Result<Self> {
        config.family(&["gpt2"])?;
        config.require_value("scale_attn_weights", true)?;
        config.require_value("scale_attn_by_inverse_layer_idx", false)?;
        config.require_value("reorder_and_upcast_attn", false)?;
        config.require_value("add_cross_attention", false)?;
        config.require_value("pruned_heads", json!({}))?;
        let (maker, width) = (Maker::new(config)?, config.size("n_embd", 768)?);
        let head_width = config.head_width(width, "n_head", 12)?;
        let (vocabulary, context) =
            (config.size("vocab_size", 50_257)?, config.size("n_positions", 1024)?);
        let layers = config.layers("n_layer", 12)?;
        let sizes =
            Sizes { vocabulary, context, layers, key_heads: width / head_width, head_width };
        let tokens = maker.embedding(vocabulary, width, None)?;
        Ok(Self {
            places: maker.embedding(context, width, None)?,
            dropout: dropout(config, "embd_pdrop", 0.1)?,
            blocks: (0..layers).map(|_| Block::new(config, width, sizes)).collect::<Result<_>>()?,
            norm: norm(config, width)?,
            lm_head: maker.output(&tokens, config.get_or("tie_word_embeddings", true)?)?,
            tokens,
            mode: Mode::default(),
            sizes,
            config: config.clone(),
        })
    }

    fn config(&self) -> &Config {
        &self.config
    }

    fn layout(&self) -> Layout {
        let unused = &[".attn.bias", ".attn.masked_bias"];
        Layout {
            unused,
            companion: Some(GENERATION),
            ..Layout::new("GPT2LMHeadModel", "transformer")
        }
    }
}

impl Gpt2 {
    #[hookable]
    fn decode(&self, tokens: &Tensor, around: &Surroundings<'_>) -> Result<Tensor> {
        let (length, context) = (tokens.size(1)?, self.sizes.context);
        ensure!(
            length <= context,
            "Gpt2",
            Shape,
            "{length} tokens exceed the model's context of {context}"
        );
        let x = (self.tokens.forward(tokens)? + self.places.forward(around.positions()))?;
        let mut x = self.dropout.forward(&x)?;
        for (layer, block) in self.blocks.iter().enumerate() {
            x = block.forward(&x, around, layer)?;
        }
        self.norm.forward(&x)
    }
}

impl LanguageModel for Gpt2 {
    fn states(&self, tokens: &Tensor, context: Context<'_>) -> Result<Tensor> {
        context.around(tokens, |around| self.decode(tokens, around))
    }

    fn head(&self) -> &Linear {
        &self.lm_head
    }

    fn sizes(&self) -> Sizes {
        self.sizes
    }

    fn stop_tokens(&self) -> Result<Vec<u32>> {
        let stops = self.config.stop_tokens()?;
        Ok(if stops.is_empty() && !self.config.mentions("eos_token_id") {
            vec![50_256]
        } else {
            stops
        })
    }

    fn is_training(&self) -> bool {
        self.mode.is_training()
    }
}

/// From tokens to logits.
impl Layer for Gpt2 {
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        self.logits(tokens, Context::default())
    }
}
