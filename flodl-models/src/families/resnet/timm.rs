//! How `timm` writes a ResNet down.

use flodl::Result;
use serde_json::{Map, Value};

use super::REDUCTION;
use crate::Config;

/// The same network in the settings of `transformers`.
pub(super) fn translate(config: &Config) -> Result<Config> {
    let (is_basic, depths) = match config.require::<String>("architecture")?.as_str() {
        "resnet18" => (true, [2, 2, 2, 2]),
        "resnet34" => (true, [3, 4, 6, 3]),
        "resnet26" => (false, [2, 2, 2, 2]),
        "resnet50" => (false, [3, 4, 6, 3]),
        "resnet101" => (false, [3, 4, 23, 3]),
        "resnet152" => (false, [3, 8, 36, 3]),
        _ => return Err(config.unsupported("architecture", "resnet18, 26, 34, 50, 101 or 152")),
    };
    config.require_value("global_pool", "avg")?;
    config.require_value("model_args.global_pool", "avg")?;
    for name in config.get_or("model_args", Map::new())?.keys() {
        if !["channels", "global_pool", "in_chans", "num_classes"].contains(&name.as_str()) {
            config.require_value(&format!("model_args.{name}"), Value::Null)?;
        }
    }
    let inner: [u16; 4] = config.get_or("model_args.channels", [64, 128, 256, 512])?;
    let widths = inner.map(|inner| usize::from(inner) * if is_basic { 1 } else { REDUCTION });
    Ok(Config::new("resnet")
        .with("layer_type", if is_basic { "basic" } else { "bottleneck" })
        .with("depths", depths.to_vec())
        .with("hidden_sizes", widths.to_vec())
        .with("num_channels", config.size("model_args.in_chans", 3)?))
}

/// `timm`'s name for a key of `transformers`.
pub(super) fn key(key: &str) -> Option<String> {
    let from_one = |number: &str| number.parse::<usize>().ok().map(|number| number + 1);
    let short = |part| if part == "convolution" { "conv" } else { "bn" };
    Some(match Vec::from_iter(key.split('.'))[..] {
        ["classifier", _, tensor] => format!("fc.{tensor}"),
        [_, "embedder", _, part, tensor] => format!("{}1.{tensor}", short(part)),
        [.., stage, "layers", block, "layer", unit, part, tensor] => {
            format!("layer{}.{block}.{}{}.{tensor}", from_one(stage)?, short(part), from_one(unit)?)
        }
        [.., stage, "layers", block, "shortcut", part, tensor] => {
            format!(
                "layer{}.{block}.downsample.{}.{tensor}",
                from_one(stage)?,
                u8::from(part != "convolution")
            )
        }
        _ => return None,
    })
}
