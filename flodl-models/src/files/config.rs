//! Settings, as a JSON file has them.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::fs;
use std::path::{Path, PathBuf};

use flodl::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::GENERATION;
use crate::error::in_file;

/// A model's settings, with the keys of `transformers`' `config.json`. A key that is left out has the default that
/// `transformers` gives it.
///
/// ```
/// use flodl_models::{Config, Gpt2, Model};
/// let config = Config::new("gpt2").with("n_layer", 2).with("n_embd", 48).with("vocab_size", 100);
/// let untrained = Gpt2::new(&config)?;
/// # Ok::<(), flodl::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Config {
    values: Map<String, Value>,
    /// For errors.
    path: Option<PathBuf>,
    /// Other files of settings that belong to the model, by name.
    pub(crate) companions: BTreeMap<&'static str, Self>,
}

impl Config {
    /// With only a `model_type`, such as `llama`.
    pub fn new(model_type: &str) -> Self {
        Self::default().with("model_type", model_type)
    }

    /// From a file that holds one JSON object.
    #[track_caller]
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = fs::read_to_string(path).map_err(|error| in_file(ErrorKind::Io, path, error))?;
        let values = serde_json::from_str(text.trim_start_matches('\u{feff}'));
        let values = values.map_err(|error| in_file(ErrorKind::Format, path, error))?;
        Ok(Self { values, path: Some(path.to_owned()), ..Self::default() })
    }

    /// The same, with a key set.
    #[must_use]
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.values.insert(key.to_owned(), value.into());
        self
    }

    /// The same, with a key left out.
    #[must_use]
    pub fn without(mut self, key: &str) -> Self {
        self.values.shift_remove(key);
        self
    }

    /// The value of a key, unless it is left out or `null`. Dots lead into objects, as in `rope_scaling.factor`.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.find(key).filter(|value| !value.is_null());
        let read = |value| {
            T::deserialize(value).map_err(|error| self.malformed(format!("{key}: {error}")))
        };
        value.map(read).transpose()
    }

    /// Like `get`, with a default for a key that is left out or `null`.
    pub fn get_or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    /// Like `get`, but a key that is left out or `null` is an error.
    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.malformed(format!("{key} is missing")))
    }

    /// Like `get_or`, for a width or a count, which must be positive.
    pub fn size(&self, key: &str, default: usize) -> Result<usize> {
        const LARGEST: usize = 1 << 30;
        match self.get_or(key, default)? {
            0 => Err(self.malformed(format!("{key} is 0"))),
            size @ ..=LARGEST => Ok(size),
            size => Err(self.malformed(format!("{key} is {size}, which is too large"))),
        }
    }

    /// Fails, naming the key, unless it is left out or has the only value that is implemented.
    pub fn require_value(&self, key: &str, only: impl Into<Value>) -> Result<()> {
        let only = only.into();
        let is_other = |found: &&Value| match (found.as_f64(), only.as_f64()) {
            (Some(found), Some(only)) => found != only,
            _ => **found != only && !found.is_null(),
        };
        match self.find(key).filter(is_other) {
            Some(_) if only.is_null() => Err(self.unsupported(key, "a model without it")),
            Some(_) => Err(self.unsupported(key, only)),
            None => Ok(()),
        }
    }

    /// The names of a classifier's labels, by number.
    pub fn labels(&self) -> Result<Vec<String>> {
        if let Some(names) = self.get("label_names")? {
            return Ok(names);
        }
        let Some(mut names) = self.get::<BTreeMap<String, String>>("id2label")? else {
            let count = self.get::<u16>("num_classes")?.map_or(self.get_or("num_labels", 2), Ok)?;
            return Ok((0..count).map(|label| format!("LABEL_{label}")).collect());
        };
        let lacks = |label| self.malformed(format!("id2label lacks {label}"));
        (0..names.len())
            .map(|label| names.remove(&label.to_string()).ok_or_else(|| lacks(label)))
            .collect()
    }

    /// These settings, changed for a classifier with these labels.
    #[must_use]
    pub fn with_labels(self, labels: &[impl AsRef<str>]) -> Self {
        let names = || labels.iter().map(AsRef::as_ref);
        if self.is_timm() {
            // These would describe the old head.
            let mut config = self.without("label_descriptions");
            if let Some(Value::Object(variant)) = config.values.get_mut("model_args") {
                variant.shift_remove("num_classes");
            }
            return config
                .with("num_classes", labels.len())
                .with("label_names", Vec::from_iter(names()));
        }
        let by_number = names().enumerate().map(|(label, name)| (label.to_string(), json!(name)));
        let by_name = names().enumerate().map(|(label, name)| (name.to_owned(), json!(label)));
        let config = self.without("num_labels").without("problem_type");
        config.with("id2label", Map::from_iter(by_number)).with("label2id", Map::from_iter(by_name))
    }

    /// The tokens that end a generated text: those of `generation_config.json`, or else its own `eos_token_id`.
    pub fn stop_tokens(&self) -> Result<Vec<u32>> {
        const KEY: &str = "eos_token_id";
        let generation = self.companions.get(GENERATION).filter(|own| own.has(KEY)).unwrap_or(self);
        match generation.find(KEY) {
            Some(Value::Array(_)) => generation.require(KEY),
            _ => Ok(Vec::from_iter(generation.get::<u32>(KEY)?)),
        }
    }

    /// Whether the key is there, even as `null`.
    pub(crate) fn mentions(&self, key: &str) -> bool {
        self.find(key).is_some()
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.find(key).is_some_and(|value| !value.is_null())
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.values.iter()
    }

    pub(crate) fn is_timm(&self) -> bool {
        self.has("architecture")
    }

    /// Its `model_type`, which must be one of these.
    pub(crate) fn family(&self, known: &[&'static str]) -> Result<&'static str> {
        let found: String = self.require("model_type")?;
        let family = known.iter().copied().find(|family| *family == found);
        self.require_value("quantization_config", Value::Null)?;
        family.ok_or_else(|| self.unsupported("model_type", known.join(" or ")))
    }

    /// The width of one attention head: `width` divided by the number of heads under `key`.
    pub(crate) fn head_width(&self, width: usize, key: &str, default: usize) -> Result<usize> {
        let heads = self.size(key, default)?;
        let fault = || self.malformed(format!("{key} is {heads}, which does not divide {width}"));
        width.is_multiple_of(heads).then(|| width / heads).ok_or_else(fault)
    }

    /// The number of layers, read as a `u16`: an absurd count would take long to build before the weights refuted it.
    pub(crate) fn layers(&self, key: &str, default: u16) -> Result<usize> {
        self.get_or(key, default).map(usize::from)
    }

    pub(crate) fn unsupported(&self, key: &str, only: impl Display) -> Error {
        let found = self.find(key).unwrap_or(&Value::Null);
        self.error(
            ErrorKind::Unsupported,
            format!("{key} is {found}, and only {only} is implemented"),
        )
    }

    pub(crate) fn malformed(&self, cause: impl Display) -> Error {
        self.error(ErrorKind::Format, cause)
    }

    fn error(&self, kind: ErrorKind, cause: impl Display) -> Error {
        match &self.path {
            Some(path) => in_file(kind, path, cause),
            None => Error::new(kind, "Config", cause.to_string()),
        }
    }

    fn find(&self, key: &str) -> Option<&Value> {
        let mut names = key.split('.');
        let first = self.values.get(names.next()?)?;
        names.try_fold(first, |object, name| object.get(name))
    }
}

/// As JSON.
impl Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", Value::Object(self.values.clone()))
    }
}
