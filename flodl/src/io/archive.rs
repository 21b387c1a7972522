//! Zip archives, which hold PyTorch's files and NumPy's sets of arrays.

use std::fs::File;
use std::io::{BufReader, Read};

use zip::ZipArchive;
use zip::result::ZipError;

use super::source::Source;
use crate::error::{Error, Result};

pub(super) struct Archive {
    zip: ZipArchive<BufReader<File>>,
    /// Those of its files, in order.
    pub names: Vec<String>,
    /// That of the whole archive.
    pub length: u64,
}

impl Archive {
    pub fn new(source: &Source<'_>, file: BufReader<File>) -> Result<Self> {
        let length = source.length(&file)?;
        let mut zip = ZipArchive::new(file).map_err(|error| explain(source, error))?;
        let mut names = Vec::new();
        for index in 0..zip.len() {
            let entry = zip.by_index_raw(index).map_err(|error| explain(source, error))?;
            let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
            names.extend((!entry.is_dir()).then_some(name));
        }
        Ok(Self { zip, names, length })
    }

    pub fn entry(&mut self, name: &str, source: &Source<'_>) -> Result<impl Read + use<'_>> {
        self.zip.by_name(name).map_err(|error| match error {
            ZipError::FileNotFound => source.malformed(format!("lacks its part {name}")),
            error => explain(source, error),
        })
    }
}

fn explain(source: &Source<'_>, error: ZipError) -> Error {
    match error {
        ZipError::Io(error) => source.failed(error),
        error => {
            source.malformed(format!("is a zip archive that is cut short or damaged: {error}"))
        }
    }
}
