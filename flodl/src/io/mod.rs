//! Tensors in files.
//!
#![doc = include_str!("../../docs/files.md")]

mod archive;
mod element;
mod idx;
mod map;
mod numpy;
mod object;
mod pickle;
mod pytorch;
mod replace;
mod safetensors;
mod shards;
mod source;

pub(crate) use element::with_bytes;
pub use idx::read_idx;
pub use numpy::{read_npy, write_npy, write_npz};
pub use object::Object;
pub use pytorch::read_pytorch;
pub(crate) use replace::{Draft, not_written};
pub use safetensors::write_safetensors;
pub(crate) use safetensors::{Notes, draft as draft_safetensors};
pub use shards::write_shards;

use std::path::Path;

use crate::error::{Result, Site};
use crate::setters::setters;
use crate::{DType, Device, Tensor};
use safetensors::{COPY, Fetch};
use source::{Format, Source};

/// Tensors and their keys, in order.
type Named = Vec<(String, Tensor)>;

/// All tensors of a safetensors, PyTorch or `.npz` file, of an index of shards, or of a model's
/// folder, on the CPU. The content tells which it is. [`ReadOptions`] has the settings.
///
/// The keys of nested dicts are joined with dots. A PyTorch file that holds anything but tensors is
/// an error here; [`read_pytorch`] gives all of it.
#[track_caller]
pub fn read(path: impl AsRef<Path>) -> Result<Vec<(String, Tensor)>> {
    ReadOptions::default().read(path)
}

/// The tensors and the notes of a file that must be safetensors.
pub(crate) fn read_with_notes(path: &Path, site: Site) -> Result<(Named, Notes)> {
    let source = Source { path, site };
    match source.open()? {
        (file, Format::Safetensors) => safetensors::read(&source, file, COPY, Ok),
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
        self.read_by(COPY, path.as_ref(), Site::here("io::read"))
    }

    fn read_by(self, fetch: Fetch, path: &Path, site: Site) -> Result<Named> {
        let path = shards::weights_in(path, site)?;
        let source = Source { path: &path, site };
        match source.open()? {
            (file, Format::Index) => {
                shards::read(&source, file, |shard| self.read_one(fetch, shard))
            }
            _ => self.read_one(fetch, &source),
        }
    }

    fn read_one(self, fetch: Fetch, source: &Source<'_>) -> Result<Named> {
        let (file, format) = source.open()?;
        let tensors = match format {
            Format::Safetensors => {
                return Ok(safetensors::read(source, file, fetch, |tensor| self.place(&tensor))?.0);
            }
            Format::Zip => match archive::Archive::new(source, file)? {
                archive if pytorch::folder(&archive).is_some() => {
                    pytorch::from_zip(source, archive)?.tensors_of(source)?
                }
                archive => numpy::read_npz(source, archive)?,
            },
            Format::OldPyTorch => pytorch::from_old(source, file)?.tensors_of(source)?,
            Format::Npy => {
                return Err(source.malformed("holds one array with no name; use `read_npy`"));
            }
            Format::Index => {
                return Err(source.malformed("is an index, where a shard was expected"));
            }
        };
        tensors.into_iter().map(|(key, tensor)| Ok((key, self.place(&tensor)?))).collect()
    }

    fn place(self, tensor: &Tensor) -> Result<Tensor> {
        let dtype = self.dtype.filter(|_| tensor.dtype().is_floating_point());
        tensor.to(self.device)?.to_dtype(dtype.unwrap_or(tensor.dtype()))
    }
}
