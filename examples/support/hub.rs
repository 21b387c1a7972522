//! A pretrained model's files, from a folder or from the Hugging Face Hub.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use flodl::io::ReadOptions;
use flodl::{DType, Tensor};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};

use crate::command::Fallible;

pub enum Repository {
    Folder(PathBuf),
    Hub(HFRepositorySync<RepoTypeModel>),
}

impl Repository {
    /// The folder at this path if there is one, and otherwise the Hub's model of this name.
    pub fn open(model: &Path) -> Fallible<Self> {
        if model.is_dir() {
            return Ok(Self::Folder(model.to_owned()));
        }
        let is_word = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        match model.to_str().and_then(|name| name.split_once('/')) {
            Some((owner, name)) if is_word(owner) && is_word(name) && !model.exists() => {
                Ok(Self::Hub(HFClientSync::new()?.model(owner, name)))
            }
            _ => {
                Err(format!("{} is neither a folder nor a name like owner/model", model.display()))?
            }
        }
    }

    /// The first of these files that the model has. One in the cache is used without the network.
    pub fn find(&self, names: &[&str]) -> Fallible<PathBuf> {
        let lacks = |model: &str| format!("{model} has no {}", names.join(" or ")).into();
        let hub = match self {
            Self::Hub(hub) => hub,
            Self::Folder(folder) => {
                let found = names.iter().map(|name| folder.join(name)).find(|path| path.is_file());
                return found.ok_or_else(|| lacks(&folder.to_string_lossy()));
            }
        };
        let fetch = |name: &str, cached: bool| {
            hub.download_file().filename(name).local_files_only(cached).send()
        };
        if let Some(path) = names.iter().find_map(|name| fetch(name, true).ok()) {
            return Ok(path);
        }
        let model = hub.repo_path();
        for name in names {
            writeln!(io::stderr(), "fetching {name} of {model}")?;
            match fetch(name, false) {
                Ok(path) => return Ok(path),
                Err(HFError::EntryNotFound { .. }) => {}
                Err(error) => Err(format!("{model} is no folder, and the Hub failed: {error}"))?,
            }
        }
        Err(lacks(&format!("{model} is no folder, and the Hub's model, if there is one,")))
    }

    /// All of the model's tensors, on the CPU, with the floating-point ones as `f32`.
    pub fn weights(&self) -> Fallible<Vec<(String, Tensor)>> {
        let options = ReadOptions::default().dtype(DType::F32);
        Ok(match self {
            Self::Folder(folder) => options.read(folder)?,
            Self::Hub(_) => {
                let file = self.find(&["model.safetensors", "pytorch_model.bin"])?;
                // SAFETY: the Hub's clients name a cached file by its content, and never change it.
                unsafe { options.map(file) }?
            }
        })
    }
}
