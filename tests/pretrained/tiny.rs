//! The tiny models, which the binary holds so that it runs anywhere.

use std::fs;
use std::path::PathBuf;

use flodl::testing::assert_close_within;
use flodl::{Tensor, backend, io};
use serde_json::Value;
use tempfile::TempDir;

use crate::command::Fallible;
use crate::hub::Repository;

macro_rules! files {
    ($($name:literal),* $(,)?) => { &[$(($name, include_bytes!(concat!("tiny/", $name)))),*] };
}

const FILES: &[(&str, &[u8])] = files![
    "expected.safetensors",
    "bert/1_Pooling/config.json",
    "bert/config.json",
    "bert/config_sentence_transformers.json",
    "bert/model.safetensors",
    "bert/modules.json",
    "bert/sentence_bert_config.json",
    "bert/tokenizer.json",
    "bert/tokenizer_config.json",
    "gpt2/config.json",
    "gpt2/generation_config.json",
    "gpt2/model.safetensors",
    "gpt2/tokenizer.json",
    "gpt2/tokenizer_config.json",
    "resnet/config.json",
    "resnet/model.safetensors",
    "resnet/sideways.jpg",
    "resnet/tall.png",
    "resnet/wide.png",
];

/// A model's folder, which the test may change.
pub struct Tiny {
    root: TempDir,
    model: &'static str,
}

impl Tiny {
    pub fn new(model: &'static str) -> Fallible<Self> {
        backend::set_cudnn_tf32(false)?;
        let root = tempfile::tempdir()?;
        for (name, bytes) in FILES {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap())?;
            fs::write(path, bytes)?;
        }
        Ok(Self { root, model })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(self.model).join(name)
    }

    pub fn repository(&self) -> Repository {
        Repository::open(&self.path("")).unwrap()
    }

    pub fn json(&self, name: &str) -> Fallible<Value> {
        Ok(serde_json::from_slice(&fs::read(self.path(name))?)?)
    }

    /// Sets a value in a JSON file, at a key whose parts are joined with dots.
    pub fn set(&self, name: &str, key: &str, value: impl Into<Value>) -> Fallible<()> {
        let mut all = self.json(name)?;
        *key.split('.').fold(&mut all, |object, part| &mut object[part]) = value.into();
        Ok(fs::write(self.path(name), all.to_string())?)
    }

    pub fn edit_weights(&self, edit: impl FnOnce(&mut Vec<(String, Tensor)>)) -> Fallible<()> {
        let mut weights = io::read(self.path("model.safetensors"))?;
        edit(&mut weights);
        Ok(io::write_safetensors(self.path("model.safetensors"), &weights)?)
    }

    /// What Python computed.
    pub fn expected(&self, name: &str) -> Tensor {
        let all = io::read(self.root.path().join("expected.safetensors")).unwrap();
        all.into_iter().find(|(key, _)| *key == format!("{}.{name}", self.model)).unwrap().1
    }
}

/// Within 10⁻⁴ of the largest expected value.
#[track_caller]
pub fn assert_matches(actual: &Tensor, expected: &Tensor) {
    let largest: f32 = expected.abs().unwrap().amax(..).unwrap().item().unwrap();
    assert_close_within(actual, expected, 0.0, 1e-4 * f64::from(largest));
}

#[track_caller]
pub fn assert_refused<T>(outcome: Result<T, impl ToString>, words: &str) {
    let error = outcome.err().unwrap_or_else(|| panic!("no error about {words}")).to_string();
    assert!(error.contains(words), "{error:?} lacks {words:?}");
}
