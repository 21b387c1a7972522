//! A model's files on the Hugging Face Hub, through the cache that Python uses too.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use flodl::io::ReadOptions;
use flodl::{Error, ErrorKind, Result, Tensor};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};

use super::Config;
use crate::error::notice;

/// In the order in which they are looked for.
const WEIGHTS: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];

pub(crate) struct Hub {
    model: HFRepositorySync<RepoTypeModel>,
    /// The commit of the first file fetched. All other files must come from it, even if they are fetched years later.
    commit: OnceLock<String>,
}

impl Hub {
    pub fn open(name: &str) -> Result<Self> {
        let (owner, model) = name.split_once('/').unwrap_or(("", name));
        let client = HFClientSync::new().map_err(|error| failure(name, &error))?;
        Ok(Self { model: client.model(owner, model), commit: OnceLock::new() })
    }

    /// The first of these files that the model has. What the cache knows needs no network.
    pub fn find(&self, names: &[&str]) -> Result<Option<PathBuf>> {
        let fetch = |name: &str, is_cached| {
            let request = self.model.download_file().filename(name).local_files_only(is_cached);
            let path = request.maybe_revision(self.commit.get().cloned()).send()?;
            // The cache has a file at `snapshots/COMMIT/NAME`.
            if let Some(commit) = path.iter().nth_back(Path::new(name).iter().count()) {
                self.commit.get_or_init(|| commit.to_string_lossy().into_owned());
            }
            Ok(path)
        };
        let mut unknown = Vec::new();
        for name in names {
            match fetch(name, true) {
                Ok(path) => return Ok(Some(path)),
                Err(HFError::EntryNotFound { .. }) => {}
                Err(_) => unknown.push(name),
            }
        }
        let model = self.model.repo_path();
        for name in unknown {
            notice(format_args!("asking the Hub for {name} of {model}"));
            match fetch(name, false) {
                Ok(path) => return Ok(Some(path)),
                Err(HFError::EntryNotFound { .. }) => {}
                Err(error) => return Err(failure(&model, &error)),
            }
        }
        Ok(None)
    }

    /// The file of weights or the index, once all shards are there.
    pub fn weights(&self) -> Result<Option<PathBuf>> {
        let Some(path) = self.find(&WEIGHTS)? else { return Ok(None) };
        if path.extension().is_some_and(|extension| extension == "json") {
            let index = Config::read(&path)?;
            let homes: std::collections::BTreeMap<String, String> = index.require("weight_map")?;
            for shard in std::collections::BTreeSet::from_iter(homes.values()) {
                if Path::new(shard).file_name().is_none_or(|name| name != &**shard) {
                    return Err(
                        index.malformed(format!("names a shard outside its folder: {shard}"))
                    );
                }
                self.find(&[shard])?
                    .ok_or_else(|| index.malformed(format!("{shard} is missing")))?;
            }
        }
        Ok(Some(path))
    }

    /// Maps a file that [`find`](Self::find) gave.
    #[allow(unsafe_code)]
    pub fn map(options: ReadOptions, path: &Path) -> Result<Vec<(String, Tensor)>> {
        // SAFETY: the Hub's clients name a cached file by its content, and never change it.
        unsafe { options.map(path) }
    }
}

fn failure(model: &str, error: &HFError) -> Error {
    Error::new(
        ErrorKind::Io,
        "Pretrained",
        format!("{model} is no folder, and the Hub failed: {error}"),
    )
}
