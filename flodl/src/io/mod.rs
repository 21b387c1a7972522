//! Tensors in files.
//!
#![doc = include_str!("../../docs/files.md")]

mod archive;
mod contents;
mod element;
mod flatten;
mod idx;
mod map;
mod numpy;
mod object;
mod pickle;
pub(crate) mod pt2;
mod pytorch;
mod safetensors;
mod shards;
mod source;
mod torchscript;
mod unpickle;

pub use crate::replace::Draft;
pub(crate) use crate::replace::not_written;
pub use contents::{Contents, LeftOut};
pub(crate) use element::with_bytes;
pub use idx::read_idx;
pub use numpy::{read_npy, write_npy, write_npz};
pub use object::{Instance, Object};
pub use pytorch::read_pytorch;
pub(crate) use safetensors::{Notes, draft as draft_safetensors};
pub use safetensors::{write_safetensors, write_safetensors_with};
pub use shards::{write_shards, write_shards_with};

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use crate::error::{Result, Site};
use crate::setters::setters;
use crate::{DType, Device, Tensor};
use safetensors::{COPY, Fetch};
use source::{Format, Source};

/// Tensors and their keys, in order.
type Named = Vec<(String, Tensor)>;

/// All tensors of a safetensors, PyTorch, TorchScript, `.pt2` or `.npz` file, of an index of shards, or of a
/// model's folder, on the CPU. The content tells which it is. [`ReadOptions`] has the settings.
///
/// The keys of nested dicts are joined with dots, and a whole model gives its state dict. A notice on
/// standard error names any entry that is left out; [`ReadOptions::contents`] lists those instead.
///
/// A checkpoint that has its state dict beside other values is an error here, which names the entry
/// to take from [`read_pytorch`].
#[track_caller]
pub fn read(path: impl AsRef<Path>) -> Result<Vec<(String, Tensor)>> {
    ReadOptions::default().read(path)
}

/// The named texts in the header of a safetensors file, or of a model's shards. No tensor is read.
///
/// ```
/// # use flodl::{Module, io, nn::Linear};
/// # let path = std::env::temp_dir().join("flodl-metadata.safetensors");
/// io::write_safetensors_with(&path, &Linear::new(2, 2)?.state_dict()?, [("epoch", "12")])?;
/// assert_eq!(io::read_metadata(&path)?["epoch"], "12");
/// # std::fs::remove_file(path)?;
/// # Ok::<(), flodl::Error>(())
/// ```
#[track_caller]
pub fn read_metadata(path: impl AsRef<Path>) -> Result<BTreeMap<String, String>> {
    let site = Site::here("read_metadata");
    let source = Source { path: &shards::weights_in(path.as_ref(), site)?, site };
    let of_one =
        |source: &Source<'_>| safetensors::read_metadata(source, open_safetensors(source)?);
    match source.open()? {
        (file, Format::Index) => shards::read_metadata(&source, file, of_one),
        _ => of_one(&source),
    }
}

/// The tensors and the notes of a file that must be safetensors.
pub(crate) fn read_with_notes(path: &Path, site: Site) -> Result<(Named, Notes)> {
    let source = Source { path, site };
    let (contents, notes) = safetensors::read(&source, open_safetensors(&source)?, COPY, Ok)?;
    match contents.left_out.first() {
        Some(entry) => Err(source.malformed(format!("cannot be read whole: {entry}"))),
        None => Ok((contents.tensors, notes)),
    }
}

/// Its notes alone.
pub(crate) fn read_notes(path: &Path, site: Site) -> Result<Notes> {
    let source = Source { path, site };
    safetensors::read_notes(&source, open_safetensors(&source)?)
}

fn open_safetensors(source: &Source<'_>) -> Result<BufReader<File>> {
    match source.open()? {
        (file, Format::Safetensors) => Ok(file),
        _ => Err(source.malformed("is not a safetensors file")),
    }
}

/// Where [`read`] puts tensors.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// The CPU unless set.
    pub device: Device,
    /// The dtype of floating-point tensors; the file's unless set.
    pub dtype: Option<DType>,
}

impl ReadOptions {
    setters! {
        /// Sets the device.
        device: Device;
        /// Sets the dtype.
        dtype: DType => dtype = Some(dtype);
    }

    /// [`read`], with these settings. Of safetensors, the host holds one tensor at a time.
    #[track_caller]
    pub fn read(self, path: impl AsRef<Path>) -> Result<Vec<(String, Tensor)>> {
        self.state_dict_by(COPY, path.as_ref(), Site::here("io::read"))
    }

    /// Every tensor of a file, even of a whole checkpoint, with a list of what is left out and no notice.
    #[track_caller]
    pub fn contents(self, path: impl AsRef<Path>) -> Result<Contents> {
        self.read_by(COPY, path.as_ref(), Site::here("ReadOptions::contents"))
    }

    fn state_dict_by(self, fetch: Fetch, path: &Path, site: Site) -> Result<Named> {
        let tensors = self.read_by(fetch, path, site)?.into_state_dict(path.display());
        tensors.map_err(|fault| Source { path, site }.malformed(fault))
    }

    fn read_by(self, fetch: Fetch, path: &Path, site: Site) -> Result<Contents> {
        let path = shards::weights_in(path, site)?;
        let source = Source { path: &path, site };
        match source.open()? {
            (file, Format::Index) => {
                shards::read(&source, file, |shard| self.read_one(fetch, shard))
            }
            _ => self.read_one(fetch, &source),
        }
    }

    fn read_one(self, fetch: Fetch, source: &Source<'_>) -> Result<Contents> {
        let (file, format) = source.open()?;
        let mut contents = match format {
            Format::Safetensors => {
                return Ok(safetensors::read(source, file, fetch, |tensor| self.place(&tensor))?.0);
            }
            Format::Zip => match archive::Archive::new(source, file)? {
                archive if pytorch::folder(&archive).is_some() => {
                    pytorch::from_zip(source, archive)?.contents(source)?
                }
                archive if pt2::folder(&archive).is_some() => {
                    pt2::Package::new(*source, archive)?.contents()?
                }
                archive => numpy::read_npz(source, archive)?,
            },
            Format::OldPyTorch => pytorch::from_old(source, file)?.contents(source)?,
            Format::Npy => {
                return Err(source.malformed("holds one array with no name; use `read_npy`"));
            }
            Format::Index => {
                return Err(source.malformed("is an index, where a shard was expected"));
            }
        };
        for (_, tensor) in &mut contents.tensors {
            *tensor = self.place(tensor)?;
        }
        Ok(contents)
    }

    fn place(self, tensor: &Tensor) -> Result<Tensor> {
        let dtype = self.dtype.filter(|_| tensor.dtype().is_floating_point());
        tensor.to(self.device)?.to_dtype(dtype.unwrap_or(tensor.dtype()))
    }
}

/// Fails if a key is there twice.
fn check_keys<T>(named: &[(String, T)], site: Site) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    match named.iter().find(|(key, _)| !seen.insert(key)) {
        Some((key, _)) => {
            Err(site.error(crate::ErrorKind::InvalidArgument, format!("{key} is given twice")))
        }
        None => Ok(()),
    }
}
