//! What the families of the Llama decoder mean by their `config.json`.

use flodl::Result;
use flodl::nn::{RmsNorm, RotaryEmbedding, RotaryScaling};
use serde_json::Value;

use crate::families::parts::{Activation, Maker, activation, padding_row};
use crate::{Config, Sizes};

pub(in crate::families) const FAMILIES: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];

pub(super) struct Settings {
    pub class: &'static str,
    pub maker: Maker,
    pub sizes: Sizes,
    pub width: usize,
    pub inner: usize,
    pub heads: usize,
    /// Whether the query, key and value projections have biases.
    pub input_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub norms_heads: bool,
    pub is_tied: bool,
    pub padding: Option<usize>,
    pub activation: Activation,
    pub rotary: RotaryEmbedding,
    /// The size of each layer's sliding window, if it has one.
    pub windows: Vec<Option<usize>>,
    pub dropout: f64,
    eps: f64,
}

impl Settings {
    pub fn read(config: &Config) -> Result<Self> {
        let family = config.family(&FAMILIES)?;
        let (class, vocabulary, inner, key_heads, context) = match family {
            "llama" => ("LlamaForCausalLM", 32_000, 11_008, None, 2048),
            "mistral" => ("MistralForCausalLM", 32_000, 14_336, Some(8), 131_072),
            "qwen2" => ("Qwen2ForCausalLM", 151_936, 22_016, Some(32), 32_768),
            _ => ("Qwen3ForCausalLM", 151_936, 22_016, Some(32), 32_768),
        };
        let (width, heads) =
            (config.size("hidden_size", 4096)?, config.size("num_attention_heads", 32)?);
        let key_heads =
            key_heads.filter(|_| !config.mentions("num_key_value_heads")).unwrap_or(heads);
        config.head_width(heads, "num_key_value_heads", key_heads)?;
        let head_width =
            config.size("head_dim", if family == "qwen3" { 128 } else { width / heads })?;
        let (rotary, context) =
            rotary(config, head_width, config.size("max_position_embeddings", context)?)?;
        let (layers, vocabulary) =
            (config.layers("num_hidden_layers", 32)?, config.size("vocab_size", vocabulary)?);
        let key_heads = config.size("num_key_value_heads", key_heads)?;
        let has_bias =
            matches!(family, "llama" | "qwen3") && config.get_or("attention_bias", false)?;
        Ok(Self {
            class,
            maker: Maker::new(config)?,
            sizes: Sizes { vocabulary, context, layers, key_heads, head_width },
            width,
            inner: config.size("intermediate_size", inner)?,
            heads,
            input_bias: has_bias || family == "qwen2",
            output_bias: has_bias,
            mlp_bias: family == "llama" && config.get_or("mlp_bias", false)?,
            norms_heads: family == "qwen3",
            is_tied: config.get_or("tie_word_embeddings", false)?,
            padding: padding_row(config, None, vocabulary)?,
            activation: activation(config, "hidden_act", "silu")?,
            rotary,
            windows: windows(config, family, layers)?,
            dropout: config.get_or("attention_dropout", 0.0)?,
            eps: config.get_or("rms_norm_eps", 1e-6)?,
        })
    }

    pub fn norm(&self, width: usize) -> Result<RmsNorm> {
        RmsNorm::builder(&[width]).eps(self.eps).build()
    }
}

fn windows(config: &Config, family: &str, layers: usize) -> Result<Vec<Option<usize>>> {
    const WINDOW: &str = "sliding_window";
    let is_qwen = family.starts_with("qwen");
    let slides = family == "mistral" || (is_qwen && config.get_or("use_sliding_window", false)?);
    let is_null = config.mentions(WINDOW) && !config.has(WINDOW);
    let window = (slides && !is_null).then(|| config.size(WINDOW, 4096)).transpose()?;
    if family == "llama" {
        config.require_value(WINDOW, Value::Null)?;
    }
    let Some(kinds) = config.get::<Vec<String>>("layer_types")? else {
        let first = if is_qwen { config.get_or("max_window_layers", 28)? } else { 0 };
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first)).collect());
    };
    let windows = kinds.iter().map(|kind| match kind.as_str() {
        "full_attention" => Some(None),
        "sliding_attention" => window.map(Some),
        _ => None,
    });
    let only = "full_attention, or sliding_attention with a window, for each layer";
    let windows = Option::<Vec<_>>::from_iter(windows).filter(|windows| windows.len() == layers);
    windows.ok_or_else(|| config.unsupported("layer_types", only))
}

/// The rotary embedding, and the context length that it supports. Version 5 of `transformers` renamed `rope_scaling` to
/// `rope_parameters`, and moved the base into it.
fn rotary(
    config: &Config,
    head_width: usize,
    mut context: usize,
) -> Result<(RotaryEmbedding, usize)> {
    let object = if config.has("rope_scaling") { "rope_scaling" } else { "rope_parameters" };
    let key = |name: &str| format!("{object}.{name}");
    let number = |name, default| config.get_or(&key(name), default);
    config.require_value("rope_interleaved", false)?;
    config.require_value("dual_chunk_attention_config", Value::Null)?;
    config.require_value("partial_rotary_factor", 1.0)?;
    config.require_value(&key("partial_rotary_factor"), 1.0)?;
    let base = number("rope_theta", config.get_or("rope_theta", 10_000.0)?)?;
    let builder = RotaryEmbedding::builder(head_width).base(base);

    let kind_key = key(if config.has(&key("rope_type")) { "rope_type" } else { "type" });
    let original_length = config.size(&key("original_max_position_embeddings"), context)?;
    let factor = || config.require::<f64>(&key("factor"));
    let scaling = match config.get_or(&kind_key, "default".to_owned())?.as_str() {
        "default" => None,
        "linear" => Some(RotaryScaling::Linear { factor: factor()? }),
        "llama3" => {
            let turns = [
                config.require(&key("low_freq_factor"))?,
                config.require(&key("high_freq_factor"))?,
            ];
            Some(RotaryScaling::Llama3 { factor: factor()?, original_length, turns })
        }
        "yarn" => {
            config.require_value(&key("mscale_all_dim"), Value::Null)?;
            config.require_value(&key("truncate"), true)?;
            let (factor, turns) =
                (factor()?, [number("beta_slow", 1.0)?, number("beta_fast", 32.0)?]);
            let gain = number("attention_factor", 1.0 + 0.1 * factor.max(1.0).ln())?;
            Some(RotaryScaling::Yarn { factor, original_length, turns, gain })
        }
        _ => return Err(config.unsupported(&kind_key, "default, linear, llama3 or yarn")),
    };
    // Files with linear or YaRN scaling may give the unscaled training length as their context.
    if let Some(RotaryScaling::Linear { factor } | RotaryScaling::Yarn { factor, .. }) = scaling {
        context = context.max((original_length as f64 * factor) as usize);
    }
    let layer = scaling.map_or(builder, |scaling| builder.scaling(scaling)).build();
    Ok((
        layer.map_err(|error| config.malformed(format!("{object}: {}", error.message())))?,
        context,
    ))
}
