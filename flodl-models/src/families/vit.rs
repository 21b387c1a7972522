//! The vision transformer (Dosovitskiy and others, 2021): an encoder over an image's patches and one class token.

use flodl::hooks::hookable;
use flodl::nn::{Conv2d, Dropout, Layer, LayerNorm, Linear, init};
use flodl::{AttentionOptions, Module, Parameter, Result, Tensor};

use super::parts::{Activation, Maker, SelfAttention, activation, dropout};
use crate::error::ensure;
use crate::files::PREPROCESSOR;
use crate::{Config, Layout, Model};

/// Modules have the paths of `transformers` 5, which adapters refer to. Weight files still use the older names.
const OLDER_NAMES: [(&str, &str); 7] = [
    (".layers.", ".encoder.layer."),
    (".q_proj.", ".attention.query."),
    (".k_proj.", ".attention.key."),
    (".v_proj.", ".attention.value."),
    (".o_proj.", ".output.dense."),
    (".mlp.fc1.", ".intermediate.dense."),
    (".mlp.fc2.", ".output.dense."),
];

#[derive(Debug, Module)]
struct Block {
    layernorm_before: LayerNorm,
    attention: SelfAttention,
    #[module(rename = "attention.o_proj")]
    mix: Linear,
    layernorm_after: LayerNorm,
    #[module(rename = "mlp.fc1")]
    up: Linear,
    #[module(rename = "mlp.fc2")]
    down: Linear,
    dropout: Dropout,
    #[module(skip)]
    activation: Activation,
}

impl Block {
    fn new(config: &Config, width: usize) -> Result<Self> {
        let (maker, inner) = (Maker::new(config)?, config.size("intermediate_size", 3072)?);
        Ok(Self {
            layernorm_before: norm(config, width)?,
            attention: SelfAttention::new(config, width, config.get_or("qkv_bias", true)?, 0.0)?
                .named(["q_proj", "k_proj", "v_proj"]),
            mix: maker.linear(width, width, true)?,
            layernorm_after: norm(config, width)?,
            up: maker.linear(width, inner, true)?,
            down: maker.linear(inner, width, true)?,
            dropout: dropout(config, "hidden_dropout_prob", 0.0)?,
            activation: activation(config, "hidden_act", "gelu")?,
        })
    }

    #[hookable]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let heard = self
            .attention
            .forward(&self.layernorm_before.forward(x)?, AttentionOptions::default())?;
        let x = (x + self.dropout.forward(&self.mix.forward(&heard)?))?;
        let hidden = (self.activation)(&self.up.forward(&self.layernorm_after.forward(&x)?)?)?;
        x + self.dropout.forward(&self.down.forward(&hidden)?)
    }
}

fn norm(config: &Config, width: usize) -> Result<LayerNorm> {
    LayerNorm::builder(&[width]).eps(config.get_or("layer_norm_eps", 1e-12)?).build()
}

/// ViT with its classifier. It takes normalised images of the size that it was trained on.
#[derive(Debug, Module)]
pub struct Vit {
    #[module(rename = "vit.embeddings.cls_token")]
    class_token: Parameter,
    #[module(rename = "vit.embeddings.position_embeddings")]
    places: Parameter,
    #[module(rename = "vit.embeddings.patch_embeddings.projection")]
    patches: Conv2d,
    dropout: Dropout,
    #[module(rename = "vit.layers")]
    blocks: Vec<Block>,
    #[module(rename = "vit.layernorm")]
    norm: LayerNorm,
    /// From [`features`](Self::features) to logits.
    pub classifier: Linear,
    #[module(skip)]
    side: usize,
    #[module(skip)]
    config: Config,
}

impl Vit {
    /// From images, `[batch, channels, height, width]`, to logits.
    #[hookable]
    pub fn forward(&self, images: &Tensor) -> Result<Tensor> {
        self.classifier.forward(&self.features(images)?)
    }

    /// The state of the class token, `[batch, width]`.
    pub fn features(&self, images: &Tensor) -> Result<Tensor> {
        self.states(images)?.select(1, 0)
    }

    /// The states of the class token and then of each patch, `[batch, 1 + patches, width]`.
    pub fn states(&self, images: &Tensor) -> Result<Tensor> {
        let ([batch, _, height, width], side) = (images.dims()?, self.side);
        ensure!(
            [height, width] == [side; 2],
            "Vit",
            Shape,
            "expected images of {side} × {side}; got {height} × {width}"
        );
        let patches = self.patches.forward(images)?.flatten(2, 3)?.transpose(1, 2)?;
        let class_tokens = self.class_token.expand(&[batch, 1, patches.size(2)?])?;
        let x =
            self.dropout.forward(&(Tensor::cat(&[class_tokens, patches], 1)? + &self.places)?)?;
        self.norm.forward(&self.blocks.iter().try_fold(x, |x, block| block.forward(&x))?)
    }
}

impl Model for Vit {
    fn new(config: &Config) -> Result<Self> {
        config.family(&["vit"])?;
        let (maker, width) = (Maker::new(config)?, config.size("hidden_size", 768)?);
        let (side, patch) = (config.size("image_size", 224)?, config.size("patch_size", 16)?);
        let patches = Conv2d::builder(config.size("num_channels", 3)?, width, patch).stride(patch);
        let patches = init::skip(|| patches.build())?;
        init::normal(&patches.weight, 0.0, maker.deviation)?;
        let rows = |count| {
            let table = maker.embedding(count, width, None)?;
            Parameter::new(table.weight.unsqueeze(0)?)
        };
        let blocks =
            (0..config.layers("num_hidden_layers", 12)?).map(|_| Block::new(config, width));
        Ok(Self {
            class_token: rows(1)?,
            places: rows(1 + (side / patch).pow(2))?,
            patches,
            dropout: dropout(config, "hidden_dropout_prob", 0.0)?,
            blocks: blocks.collect::<Result<_>>()?,
            norm: norm(config, width)?,
            classifier: maker.linear(width, config.labels()?.len(), true)?,
            side,
            config: config.clone(),
        })
    }

    fn config(&self) -> &Config {
        &self.config
    }

    fn key_in_files(&self, key: &str) -> String {
        OLDER_NAMES.iter().fold(key.to_owned(), |key, (new, old)| key.replace(new, old))
    }

    fn layout(&self) -> Layout {
        Layout {
            head: &["classifier"],
            unused: &["pooler.dense.weight", "pooler.dense.bias", "mask_token"],
            companion: Some(PREPROCESSOR),
            ..Layout::new("ViTForImageClassification", "vit")
        }
    }
}

impl Layer for Vit {
    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        Self::forward(self, images)
    }
}
