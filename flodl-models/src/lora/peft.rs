//! An adapter's folder, as `peft` reads and writes it.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use flodl::nn::{init, linear_layers};
use flodl::{DType, ErrorKind, Module, Result, io};
use serde_json::{Value, json};

use super::{Lora, LoraBuilder};
use crate::Config;
use crate::error::in_file;
use crate::files::{Source, write, write_weights};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";

/// The settings that are read, that only choose layers, which the weights show anyway, or that change nothing in a
/// trained adapter. Any other one that is set turns on a variant of LoRA.
const UNDERSTOOD: [&str; 23] = [
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "modules_to_save",
    "base_model_name_or_path",
    "peft_type",
    "bias",
    "init_lora_weights",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "fan_in_fan_out",
    "task_type",
    "auto_mapping",
    "peft_version",
    "revision",
    "inference_mode",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "runtime_config",
];

impl Lora {
    /// Writes a folder that `peft` loads too. A weight that is not finite is an error, and nothing is replaced.
    #[track_caller]
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (folder, settings) = (folder.as_ref(), &self.settings);
        let layers = || self.adapters.iter().map(|(layer, _)| layer);
        let config = json!({
            "peft_type": "LORA",
            "base_model_name_or_path": settings.base_model,
            "r": settings.rank,
            "lora_alpha": settings.alpha,
            "lora_dropout": settings.dropout,
            "use_rslora": settings.rank_stabilized,
            "fan_in_fan_out": layers().any(|layer| layer.is_transposed()),
            "target_modules": Vec::from_iter(layers().map(|layer| layer.path())),
            "modules_to_save": settings.also_train.as_ref().filter(|names| !names.is_empty()),
        });
        let mut weights = self.state_dict()?;
        weights.iter_mut().for_each(|(key, _)| key.insert_str(0, PREFIX));
        write_weights(folder, WEIGHTS, &weights)?;
        write(folder, CONFIG, &format!("{config:#}\n"))
    }

    /// Puts the adapters of a folder, or of a name on the Hub, on the model, and freezes the rest of it. They can
    /// be trained further. After an error the model is as it was.
    #[track_caller]
    pub fn load(model: &(impl Module + ?Sized), name_or_folder: impl AsRef<Path>) -> Result<Self> {
        let source = Source::open(name_or_folder.as_ref())?;
        let settings = settings(&Config::read(source.require(&[CONFIG])?)?)?;
        let path = source.require(&[WEIGHTS, "adapter_model.bin"])?;
        let mismatch = |cause| in_file(ErrorKind::StateMismatch, &path, cause);
        let mut weights = io::read(&path)?;
        for (key, _) in &mut weights {
            *key = key.strip_prefix(PREFIX).unwrap_or(key).replace(".base_layer.", ".");
        }

        let adapted = HashSet::<_>::from_iter(
            weights.iter().filter_map(|(key, _)| key.strip_suffix("lora_A.weight")),
        );
        let mut layers = linear_layers(model, &["*"])?;
        layers
            .retain(|layer| adapted.contains(format!("{}.", layer.path()).trim_start_matches('.')));
        if layers.is_empty() {
            return Err(mismatch(
                "none of its adapters is for a linear layer of this model".to_owned(),
            ));
        }

        // Where peft has a copy of a tied weight, changing ours would change the other layer too.
        let (own, tied) =
            (HashMap::<_, _>::from_iter(model.state_dict()?), model.tied_keys().concat());
        for (key, values) in weights.extract_if(.., |(key, _)| tied.contains(key)) {
            let present = own[&key].to(values.device())?.to_dtype(DType::F32)?;
            if !present.equal(&values.to_dtype(DType::F32)?)? {
                return Err(mismatch(format!("it changes {key}, which is tied in this model")));
            }
        }
        let given = HashSet::<_>::from_iter(weights.iter().map(|(key, _)| key));
        let mut others = model.named_parameters();
        others.retain(|(key, _)| given.contains(key));

        let lora = init::skip(|| settings.prepare(layers, others))?;
        lora.load_state_dict(&weights).map_err(|error| mismatch(error.message().to_owned()))?;
        lora.attach(model).map(|()| lora)
    }
}

fn settings(config: &Config) -> Result<LoraBuilder> {
    config.require_value("peft_type", "LORA")?;
    config.require_value("bias", "none")?;
    // The other ways to start, such as PiSSA, change the model's own weights.
    let start = config.get_or("init_lora_weights", Value::Bool(true))?;
    if start.as_str().is_some_and(|start| !["gaussian", "eva", "orthogonal"].contains(&start)) {
        return Err(
            config.unsupported("init_lora_weights", "a start that leaves the model as it is")
        );
    }
    let is_unset =
        |value: &Value| [Value::Null, json!(false), json!({}), json!([])].contains(value);
    if let Some((key, _)) = config
        .entries()
        .find(|(key, value)| !is_unset(value) && !UNDERSTOOD.contains(&key.as_str()))
    {
        return Err(config.unsupported(key, "an adapter without it"));
    }
    let mut settings = Lora::builder(config.size("r", 8)?)
        .alpha(config.get_or("lora_alpha", 8.0)?)
        .dropout(config.get_or("lora_dropout", 0.0)?)
        .rank_stabilized(config.get_or("use_rslora", false)?);
    settings.also_train = config.get("modules_to_save")?;
    settings.base_model = config.get("base_model_name_or_path")?;
    Ok(settings)
}
