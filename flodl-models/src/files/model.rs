//! What a model must say of itself to be loaded and saved.

use std::fs;
use std::path::Path;

use flodl::nn::linear_layers;
use flodl::{DType, Module, Result};

use super::{Config, write, write_weights};
use crate::error::ensure;

/// A model with a folder in the format of `transformers`. [`Pretrained`](crate::Pretrained) loads any such.
pub trait Model: Module + Sized {
    /// An untrained model, in training mode, on the device and in the dtype of
    /// [`init::with_options`](flodl::nn::init::with_options). A setting that is not implemented is an error that
    /// names it.
    fn new(config: &Config) -> Result<Self>;

    /// Like [`new`](Self::new), for a model whose optional parts depend on the keys that a file has.
    fn for_keys(config: &Config, _keys: &[&str]) -> Result<Self> {
        Self::new(config)
    }

    /// The settings that it was made with.
    fn config(&self) -> &Config;

    /// How its files are arranged.
    fn layout(&self) -> Layout;

    /// The name that weight files use for one of the model's keys.
    fn key_in_files(&self, key: &str) -> String {
        key.to_owned()
    }

    /// Writes a folder that `transformers` loads too, with the weights in their present dtype. It may be the
    /// folder that the model came from. Adapters must have been merged, and all weights must be finite.
    #[track_caller]
    fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (folder, op) = (folder.as_ref(), "Model::save");
        for layer in linear_layers(self, &["*"])? {
            let path = layer.path();
            ensure!(
                !layer.is_quantized(),
                op,
                Unsupported,
                "`{path}` is in 4 bits; save its adapter instead"
            );
            ensure!(
                !layer.is_replaced(),
                op,
                Unsupported,
                "`{path}` has an adapter; merge that, or save it alone"
            );
        }
        let mut weights = self.state_dict()?;
        weights.iter_mut().for_each(|(key, _)| *key = self.key_in_files(key));
        let mut config = self.config().clone();
        if !config.is_timm() {
            let dtype = match self.parameters().first().map(|first| first.dtype()) {
                Some(DType::BF16) => "bfloat16",
                Some(DType::F16) => "float16",
                Some(DType::F64) => "float64",
                _ => "float32",
            };
            config = config.without("torch_dtype").with("dtype", dtype);
            config = config.with("architectures", vec![self.layout().class]);
        }
        write_weights(folder, "model.safetensors", &weights)?;
        write(folder, "config.json", &format!("{config}\n"))?;
        for (name, companion) in &config.companions {
            write(folder, name, &format!("{companion}\n"))?;
        }
        // Some readers would prefer it to the new file.
        let _ = fs::remove_file(folder.join("model.safetensors.index.json"));
        Ok(())
    }
}

/// How a [`Model`]'s files are arranged.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Layout {
    /// Its class in `transformers`, such as `LlamaForCausalLM`.
    pub class: String,
    /// The name under which a model with a head has its body, such as `model` or `bert`. A file may be of the
    /// body alone, or have another head, which is passed over.
    pub body: &'static str,
    /// The starts of the keys of its classifier, which [`Pretrained::new_head`](crate::Pretrained::new_head)
    /// makes anew.
    pub head: &'static [&'static str],
    /// The ends of keys that a file may have although the model does not, such as those of stored masks.
    pub unused: &'static [&'static str],
    /// The name of another file of settings, which is kept and saved again.
    pub companion: Option<&'static str>,
}

impl Layout {
    /// With no classifier, no unused keys and no other file.
    pub fn new(class: impl Into<String>, body: &'static str) -> Self {
        Self { class: class.into(), body, ..Self::default() }
    }
}
