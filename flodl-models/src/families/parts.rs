//! What the transformers have in common.

use flodl::nn::{Dropout, Embedding, Linear, LinearBuilder, init};
use flodl::{AttentionOptions, INFER, Result, Tensor};

use crate::Config;

/// Makes layers with the initial values that `transformers` gives them: normal weights, and biases of zero.
#[derive(Clone, Copy)]
pub(super) struct Maker {
    pub deviation: f64,
}

impl Maker {
    pub fn new(config: &Config) -> Result<Self> {
        Ok(Self { deviation: config.get_or("initializer_range", 0.02)? })
    }

    pub fn linear(self, from: usize, to: usize, bias: bool) -> Result<Linear> {
        self.build(Linear::builder(from, to).bias(bias))
    }

    pub fn build(self, builder: LinearBuilder) -> Result<Linear> {
        let layer = init::skip(|| builder.build())?;
        init::normal(&layer.weight, 0.0, self.deviation).map(|()| layer)
    }

    /// The row of the padding starts as zeros, and is not trained.
    pub fn embedding(self, rows: usize, width: usize, padding: Option<usize>) -> Result<Embedding> {
        let builder = Embedding::builder(rows, width);
        let table = init::skip(|| padding.map_or(builder, |row| builder.padding_idx(row)).build())?;
        init::normal(&table.weight, 0.0, self.deviation)?;
        if let Some(row) = padding {
            table.weight.detach()?.select(0, row as isize)?.zero_()?;
        }
        Ok(table)
    }

    /// From a model's width to its vocabulary.
    pub fn output(self, tokens: &Embedding, is_tied: bool) -> Result<Linear> {
        let [vocabulary, width] = tokens.weight.dims()?;
        if !is_tied {
            return self.linear(width, vocabulary, false);
        }
        let mut layer = init::skip(|| self.linear(0, 0, false))?;
        layer.weight = tokens.weight.clone();
        Ok(layer)
    }
}

/// The row that `pad_token_id` names, which some files count from the end.
pub(super) fn padding_row(
    config: &Config,
    default: Option<i64>,
    rows: usize,
) -> Result<Option<usize>> {
    let row = if config.mentions("pad_token_id") { config.get("pad_token_id")? } else { default };
    let fault = || config.malformed(format!("pad_token_id is not among the {rows} tokens"));
    let within = |row: i64| {
        (-(rows as i64)..rows as i64).contains(&row).then(|| row.rem_euclid(rows as i64))
    };
    row.map(|row| within(row).map(|row| row as usize).ok_or_else(fault)).transpose()
}

pub(super) type Activation = fn(&Tensor) -> Result<Tensor>;

pub(super) fn activation(config: &Config, key: &str, default: &str) -> Result<Activation> {
    Ok(match config.get_or(key, default.to_owned())?.as_str() {
        "gelu" => Tensor::gelu,
        "gelu_new" | "gelu_pytorch_tanh" => Tensor::gelu_tanh,
        "relu" => Tensor::relu,
        "silu" | "swish" => Tensor::silu,
        _ => return Err(config.unsupported(key, "gelu, gelu_new, gelu_pytorch_tanh, relu or silu")),
    })
}

pub(super) fn dropout(config: &Config, key: &str, default: f64) -> Result<Dropout> {
    Dropout::new(config.get_or(key, default)?)
        .map_err(|error| config.malformed(format!("{key}: {}", error.message())))
}

/// From `[batch, length, heads · width]` to `[batch, heads, length, width]`.
pub(super) fn split_heads(x: &Tensor, width: usize) -> Result<Tensor> {
    x.unflatten(2, &[INFER, width])?.transpose(1, 2)
}

pub(super) fn merge_heads(x: &Tensor) -> Result<Tensor> {
    x.transpose(1, 2)?.flatten(2, 3)
}

/// The attention of BERT and ViT, in which each token sees all, before its last linear layer.
#[derive(Debug)]
pub(super) struct SelfAttention {
    query: Linear,
    key: Linear,
    value: Linear,
    /// The names of the query, key and value layers.
    names: [&'static str; 3],
    dropout: Dropout,
    head_width: usize,
}

impl flodl::Module for SelfAttention {
    fn visit(&self, visitor: &mut flodl::Visitor<'_>) {
        for (name, layer) in self.names.into_iter().zip([&self.query, &self.key, &self.value]) {
            visitor.field(name, layer);
        }
        visitor.field("dropout", &self.dropout);
    }
}

impl SelfAttention {
    pub fn new(config: &Config, width: usize, bias: bool, usual_dropout: f64) -> Result<Self> {
        let maker = Maker::new(config)?;
        config.require_value("pruned_heads", serde_json::json!({}))?;
        Ok(Self {
            query: maker.linear(width, width, bias)?,
            key: maker.linear(width, width, bias)?,
            value: maker.linear(width, width, bias)?,
            names: ["query", "key", "value"],
            dropout: dropout(config, "attention_probs_dropout_prob", usual_dropout)?,
            head_width: config.head_width(width, "num_attention_heads", 12)?,
        })
    }

    pub fn named(self, names: [&'static str; 3]) -> Self {
        Self { names, ..self }
    }

    #[flodl::hooks::hookable]
    pub fn forward(&self, x: &Tensor, options: AttentionOptions<'_>) -> Result<Tensor> {
        let heads = |layer: &Linear| split_heads(&layer.forward(x)?, self.head_width);
        let (queries, keys, values) = (heads(&self.query)?, heads(&self.key)?, heads(&self.value)?);
        let options = options.dropout(self.dropout.probability());
        merge_heads(&queries.scaled_dot_product_attention(&keys, &values, options)?)
    }
}
