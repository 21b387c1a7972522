//! Where a model's files are: in a folder, or on the Hub.

use std::fmt;
use std::path::{Path, PathBuf};

use flodl::io::ReadOptions;
use flodl::{Error, ErrorKind, Result, Tensor};

use super::Config;
#[cfg(feature = "hub")]
use super::hub::Hub;
use crate::error::ensure;

pub(crate) struct Source {
    pub name: PathBuf,
    #[cfg(feature = "hub")]
    hub: Option<Hub>,
}

impl Source {
    /// The folder at this path if there is one, and otherwise the Hub's model of this name.
    #[track_caller]
    pub fn open(name: &Path) -> Result<Self> {
        let is_word = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let on_hub =
            name.to_str().filter(|text| !name.exists() && text.splitn(2, '/').all(is_word));
        let shown = name.display();
        ensure!(
            name.is_dir() || on_hub.is_some(),
            "Pretrained",
            Io,
            "{shown} is neither a folder nor a name like owner/model"
        );
        ensure!(
            cfg!(feature = "hub") || on_hub.is_none(),
            "Pretrained",
            Io,
            "{shown} is no folder; a name on the Hugging Face Hub needs the `hub` feature of flodl-models"
        );
        Ok(Self {
            name: name.to_owned(),
            #[cfg(feature = "hub")]
            hub: on_hub.map(Hub::open).transpose()?,
        })
    }

    /// The first of these files that there is.
    pub fn find(&self, names: &[&str]) -> Result<Option<PathBuf>> {
        #[cfg(feature = "hub")]
        if let Some(hub) = &self.hub {
            return hub.find(names);
        }
        Ok(names.iter().map(|name| self.name.join(name)).find(|path| path.is_file()))
    }

    pub fn require(&self, names: &[&str]) -> Result<PathBuf> {
        self.find(names)?.ok_or_else(|| self.lacks(&names.join(" or ")))
    }

    pub fn config(&self, name: &str) -> Result<Option<Config>> {
        self.find(&[name])?.map(Config::read).transpose()
    }

    /// Reads the weights. A local folder's are copied, not mapped: a mapped file that is cut short crashes the process.
    pub fn weights(&self, options: ReadOptions) -> Result<Vec<(String, Tensor)>> {
        #[cfg(feature = "hub")]
        if let Some(hub) = &self.hub {
            return Hub::map(options, &hub.weights()?.ok_or_else(|| self.lacks("weights"))?);
        }
        options.read(&self.name)
    }

    fn lacks(&self, what: &str) -> Error {
        let remark = if self.name.is_dir() {
            ""
        } else {
            " is no folder, and the Hub's model, if there is one,"
        };
        Error::new(
            ErrorKind::Io,
            "Pretrained",
            format!("{}{remark} has no {what}", self.name.display()),
        )
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}
