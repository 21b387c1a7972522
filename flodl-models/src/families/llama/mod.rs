//! Llama (Touvron and others, 2023): a decoder with RMS norms, rotary positions, grouped queries and a gated MLP.

mod settings;

use flodl::hooks::hookable;
use flodl::nn::{Dropout, Embedding, Layer, Linear, RmsNorm, RotaryEmbedding};
use flodl::{Mode, Module, Result, Tensor};

use super::parts::{Activation, merge_heads, split_heads};
use crate::files::GENERATION;
use crate::{CausalOptions, Config, Context, LanguageModel, Layout, Model, Sizes, Surroundings};
pub(super) use settings::FAMILIES;
use settings::Settings;

#[derive(Debug, Module)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    rotary: RotaryEmbedding,
    dropout: Dropout,
    #[module(skip)]
    head_width: usize,
    #[module(skip)]
    window: Option<usize>,
}

impl Attention {
    fn new(settings: &Settings, layer: usize) -> Result<Self> {
        let Settings { maker, width, heads, sizes: Sizes { key_heads, head_width, .. }, .. } =
            *settings;
        let projection = |heads| maker.linear(width, heads * head_width, settings.input_bias);
        let norm = || settings.norms_heads.then(|| settings.norm(head_width)).transpose();
        Ok(Self {
            q_proj: projection(heads)?,
            k_proj: projection(key_heads)?,
            v_proj: projection(key_heads)?,
            o_proj: maker.linear(heads * head_width, width, settings.output_bias)?,
            q_norm: norm()?,
            k_norm: norm()?,
            rotary: settings.rotary,
            dropout: Dropout::new(settings.dropout)?,
            head_width,
            window: settings.windows[layer],
        })
    }

    #[hookable]
    fn forward(&self, x: &Tensor, around: &Surroundings<'_>, layer: usize) -> Result<Tensor> {
        let heads = |projection: &Linear| split_heads(&projection.forward(x)?, self.head_width);
        let turned = |heads: Tensor, norm: &Option<RmsNorm>| {
            let heads = norm.as_ref().map_or(Ok(heads.clone()), |norm| norm.forward(&heads))?;
            self.rotary.forward_at(&heads, around.positions())
        };
        let queries = turned(heads(&self.q_proj)?, &self.q_norm)?;
        let keys = turned(heads(&self.k_proj)?, &self.k_norm)?;
        let operands = [&queries, &keys, &heads(&self.v_proj)?];
        let options =
            CausalOptions::default().window(self.window).dropout(self.dropout.probability());
        let heard = around.attend(layer, operands, options)?;
        self.o_proj.forward(&merge_heads(&heard)?)
    }
}

#[derive(Debug, Module)]
struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
    #[module(skip)]
    activation: Activation,
}

impl Mlp {
    fn new(settings: &Settings) -> Result<Self> {
        let Settings { maker, width, inner, mlp_bias, activation, .. } = *settings;
        Ok(Self {
            gate_proj: maker.linear(width, inner, mlp_bias)?,
            up_proj: maker.linear(width, inner, mlp_bias)?,
            down_proj: maker.linear(inner, width, mlp_bias)?,
            activation,
        })
    }

    #[hookable]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let gate = (self.activation)(&self.gate_proj.forward(x)?)?;
        self.down_proj.forward(&(gate * self.up_proj.forward(x))?)
    }
}

#[derive(Debug, Module)]
struct Block {
    self_attn: Attention,
    mlp: Mlp,
    input_layernorm: RmsNorm,
    post_attention_layernorm: RmsNorm,
}

impl Block {
    fn new(settings: &Settings, layer: usize) -> Result<Self> {
        Ok(Self {
            self_attn: Attention::new(settings, layer)?,
            mlp: Mlp::new(settings)?,
            input_layernorm: settings.norm(settings.width)?,
            post_attention_layernorm: settings.norm(settings.width)?,
        })
    }

    #[hookable]
    fn forward(&self, x: &Tensor, around: &Surroundings<'_>, layer: usize) -> Result<Tensor> {
        let x = (x + self.self_attn.forward(&self.input_layernorm.forward(x)?, around, layer))?;
        &x + self.mlp.forward(&self.post_attention_layernorm.forward(&x)?)
    }
}

/// The decoder of Llama 2 and 3 and SmolLM2; of Mistral, which adds a sliding window; of Qwen 2, which adds biases;
/// and of Qwen 3, which normalises each head's queries and keys.
#[derive(Debug, Module)]
pub struct Llama {
    #[module(rename = "model.embed_tokens")]
    tokens: Embedding,
    #[module(rename = "model.layers")]
    blocks: Vec<Block>,
    #[module(rename = "model.norm")]
    norm: RmsNorm,
    lm_head: Linear,
    mode: Mode,
    #[module(skip)]
    sizes: Sizes,
    #[module(skip)]
    class: &'static str,
    #[module(skip)]
    config: Config,
}

impl Model for Llama {
    fn new(config: &Config) -> Result<Self> {
        let settings = Settings::read(config)?;
        let Settings { maker, sizes, width, class, .. } = settings;
        let tokens = maker.embedding(sizes.vocabulary, width, settings.padding)?;
        Ok(Self {
            blocks: (0..sizes.layers)
                .map(|layer| Block::new(&settings, layer))
                .collect::<Result<_>>()?,
            norm: settings.norm(width)?,
            lm_head: maker.output(&tokens, settings.is_tied)?,
            tokens,
            mode: Mode::default(),
            sizes,
            class,
            config: config.clone(),
        })
    }

    fn config(&self) -> &Config {
        &self.config
    }

    fn layout(&self) -> Layout {
        let unused = &["rotary_emb.inv_freq"];
        Layout { unused, companion: Some(GENERATION), ..Layout::new(self.class, "model") }
    }
}

impl Llama {
    #[hookable]
    fn decode(&self, tokens: &Tensor, around: &Surroundings<'_>) -> Result<Tensor> {
        let mut x = self.tokens.forward(tokens)?;
        for (layer, block) in self.blocks.iter().enumerate() {
            x = block.forward(&x, around, layer)?;
        }
        self.norm.forward(&x)
    }
}

impl LanguageModel for Llama {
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
        self.config.stop_tokens()
    }

    fn is_training(&self) -> bool {
        self.mode.is_training()
    }
}

/// From tokens to logits.
impl Layer for Llama {
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        self.logits(tokens, Context::default())
    }
}
