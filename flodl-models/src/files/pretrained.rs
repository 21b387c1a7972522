//! Loading a model from its name or its folder.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use flodl::io::ReadOptions;
use flodl::nn::{init, linear_layers};
use flodl::{DType, Device, LoadOptions, Module, Result, Tensor, cuda};

use super::{Config, Model, Source, matching};
use crate::error::ensure;

const LOAD: &str = "Pretrained::load";

/// A model's files, and how to load them.
///
/// ```no_run
/// use flodl_models::prelude::*;
/// let files = Pretrained::open("HuggingFaceTB/SmolLM2-135M-Instruct")?.device(Device::best());
/// let model: CausalLm = files.load()?;
/// # Ok::<(), flodl::Error>(())
/// ```
#[derive(Debug)]
pub struct Pretrained {
    pub(crate) source: Source,
    device: Device,
    dtype: Option<DType>,
    four_bits: bool,
    new_labels: Option<Vec<String>>,
}

impl Pretrained {
    /// The folder at this path if there is one. Otherwise, with the `hub` feature, it is the model of this name on
    /// the Hugging Face Hub, whose files are fetched as they are needed.
    #[track_caller]
    pub fn open(name_or_folder: impl AsRef<Path>) -> Result<Self> {
        let source = Source::open(name_or_folder.as_ref())?;
        Ok(Self { source, device: Device::Cpu, dtype: None, four_bits: false, new_labels: None })
    }

    /// Sets the model's device; the CPU unless set.
    #[must_use]
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Sets the model's dtype; that of the stored weights unless set.
    #[must_use]
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Sets whether the linear layers, other than a head's, are [frozen in 4 bits](flodl::nn::LinearRef::quantize);
    /// false unless set. The device never holds more than one of them in full.
    #[must_use]
    pub fn four_bits(self, four_bits: bool) -> Self {
        Self { four_bits, ..self }
    }

    /// Gives the model an untrained classifier for these labels, in place of any that the files have. Without
    /// this, a missing head is an error.
    #[must_use]
    pub fn new_head(self, labels: &[impl AsRef<str>]) -> Self {
        Self {
            new_labels: Some(labels.iter().map(|label| label.as_ref().to_owned()).collect()),
            ..self
        }
    }

    /// The path of one of its files.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        self.source.require(&[name])
    }

    /// What its `config.json` says.
    pub fn config(&self) -> Result<Config> {
        Config::read(self.file("config.json")?)
    }

    /// The model, in evaluation mode. Each of its tensors must be in the files.
    #[track_caller]
    pub fn load<M: Model>(&self) -> Result<M> {
        self.load_with(&self.config()?)
    }

    /// Like `load`, with `config` in place of the model's own settings, such as for another dropout.
    #[track_caller]
    pub fn load_with<M: Model>(&self, config: &Config) -> Result<M> {
        let mut config = config.clone();
        if let Some(labels) = &self.new_labels {
            ensure!(!labels.is_empty(), LOAD, InvalidArgument, "a new head needs a label");
            config = config.with_labels(labels);
        }
        // This takes next to no memory, and finds a bad setting before gigabytes are fetched.
        let layout = init::skip(|| M::new(&config))?.layout();
        let has_head = self.new_labels.is_none() || !layout.head.is_empty();
        ensure!(has_head, LOAD, InvalidArgument, "{} has no classifier to make anew", layout.class);
        if let Some(name) = layout.companion {
            config.companions.extend(self.source.config(name)?.map(|companion| (name, companion)));
        }

        let (weights, dtype) = self.weights()?;
        let keys = Vec::from_iter(weights.iter().map(|(key, _)| key.as_str()));
        let model = init::with_options(dtype, || init::skip(|| M::for_keys(&config, &keys)))?;
        let mut weights = matching::for_model(&model, weights)?;
        if self.new_labels.is_some() {
            renew_head(&model, &mut weights)?;
        }
        model.load_state_dict_with(&weights, &LoadOptions::default().assign(true))?;
        drop(weights);
        if self.four_bits {
            quantize_body(&model, self.device)?;
        }
        model.move_to(self.device)?;
        model.eval();
        Ok(model)
    }

    /// The weights on the CPU, and the one dtype to which all floating-point weights were converted.
    fn weights(&self) -> Result<(Vec<(String, Tensor)>, DType)> {
        let options =
            self.dtype.map_or_else(ReadOptions::default, |own| ReadOptions::default().dtype(own));
        let mut weights = self.source.weights(options)?;
        let mut real =
            Vec::from_iter(weights.iter_mut().filter(|(_, own)| own.dtype().is_floating_point()));
        let largest = real.iter().max_by_key(|(_, tensor)| tensor.numel());
        let dtype = largest.map_or(DType::F32, |(_, tensor)| tensor.dtype());
        for (_, tensor) in &mut real {
            *tensor = tensor.to_dtype(dtype)?;
        }
        Ok((weights, dtype))
    }
}

/// Draws the head's weights as `transformers` does. A part of it that is within the body, as BERT's pooler is,
/// stays if the files have it.
fn renew_head(model: &impl Model, weights: &mut Vec<(String, Tensor)>) -> Result<()> {
    let layout = model.layout();
    let is_of_head = |key: &str| layout.head.iter().any(|start| key.starts_with(start));
    weights.retain(|(key, _)| !is_of_head(key) || key.starts_with(layout.body));
    let given = HashSet::<String>::from_iter(weights.iter().map(|(key, _)| key.clone()));
    for (key, parameter) in model.named_parameters() {
        if is_of_head(&key) && !given.contains(&key) {
            let values = parameter.detach()?.zeros_like()?;
            if values.ndim() > 1 {
                init::normal(&values, 0.0, model.config().get_or("initializer_range", 0.02)?)?;
            }
            weights.push((key, values));
        }
    }
    Ok(())
}

fn quantize_body(model: &impl Model, device: Device) -> Result<()> {
    let layout = model.layout();
    for layer in linear_layers(model, &["*"])? {
        let path = layer.path();
        let is_of_head =
            path == "lm_head" || layout.head.iter().any(|start| path.starts_with(start));
        if !is_of_head && !layer.is_tied() {
            layer.move_to(device)?;
            layer.quantize()?;
        }
    }
    if device.is_cuda() { cuda::empty_cache() } else { Ok(()) }
}
