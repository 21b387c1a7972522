//! safetensors: the length of a header, that header as JSON, and then the tensors' bytes.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{BufReader, Write};
use std::path::Path;

use ::safetensors::Dtype;
use ::safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Value, json};

use super::Contents;
use super::check_keys;
use super::element::{Stored, with_bytes};
use super::source::Source;
use crate::error::{Error, ErrorKind, Result, Site, ensure};
use crate::raw::observe::{self, Event};
use crate::replace::Draft;
use crate::{DType, Tensor};

/// The format's own limit.
const LONGEST_HEADER: usize = 100_000_000;
/// The note that maps each key which was left out to the key of the same tensor, as JSON.
const TIED: &str = "flodl.tied";
/// How the names of flodl's own notes start.
const RESERVED: &str = "flodl.";

/// The texts that a header has beside its tensors.
pub(crate) type Notes = BTreeMap<String, String>;

const TYPES: [(Dtype, Stored); 16] = [
    (Dtype::BOOL, Stored::Plain(DType::Bool)),
    (Dtype::U8, Stored::Plain(DType::U8)),
    (Dtype::I8, Stored::Plain(DType::I8)),
    (Dtype::I16, Stored::Plain(DType::I16)),
    (Dtype::I32, Stored::Plain(DType::I32)),
    (Dtype::I64, Stored::Plain(DType::I64)),
    (Dtype::F16, Stored::Plain(DType::F16)),
    (Dtype::BF16, Stored::Plain(DType::BF16)),
    (Dtype::F32, Stored::Plain(DType::F32)),
    (Dtype::F64, Stored::Plain(DType::F64)),
    (Dtype::C64, Stored::Plain(DType::Complex64)),
    (Dtype::U16, Stored::Unsigned(DType::I16)),
    (Dtype::U32, Stored::Unsigned(DType::I32)),
    (Dtype::U64, Stored::Unsigned(DType::I64)),
    (Dtype::F8_E4M3, Stored::Float8(DType::F8E4M3)),
    (Dtype::F8_E5M2, Stored::Float8(DType::F8E5M2)),
];

/// Gives the next so many bytes, which the file is known to have.
pub(super) type Fetch = fn(&Source<'_>, &mut BufReader<File>, usize) -> Result<Tensor>;

pub(super) const COPY: Fetch = |source, file, count| source.tensor_of(count, file, u64::MAX);

/// All that comes before the tensors' bytes.
struct Header {
    metadata: Metadata,
    /// The dtypes that are newer than the `safetensors` crate, by key. `metadata` has them as bytes.
    newer: HashMap<String, String>,
}

impl Header {
    fn parse(text: &[u8]) -> serde_json::Result<Self> {
        if let Ok(metadata) = serde_json::from_slice(text) {
            return Ok(Self { metadata, newer: HashMap::new() });
        }
        let (mut entries, mut newer) =
            (serde_json::from_slice::<serde_json::Map<_, _>>(text)?, HashMap::new());
        for (key, entry) in entries.iter_mut().filter(|(key, _)| *key != "__metadata__") {
            let offset = |at: usize| entry["data_offsets"][at].as_u64();
            if let (Some(dtype), Some(start), Some(end)) =
                (entry["dtype"].as_str(), offset(0), offset(1))
                && serde_json::from_value::<Dtype>(json!(dtype)).is_err()
            {
                newer.insert(key.clone(), format!("{dtype:.20}"));
                *entry = json!({ "dtype": "U8", "shape": [end.saturating_sub(start)], "data_offsets": [start, end] });
            }
        }
        Ok(Self { metadata: serde_json::from_value(Value::Object(entries))?, newer })
    }

    fn notes(&self) -> Notes {
        Notes::from_iter(self.metadata.metadata().clone().unwrap_or_default())
    }
}

fn read_header(source: &Source<'_>, file: &mut BufReader<File>) -> Result<Header> {
    let length = source.length(file)?;
    let claimed =
        source.exactly(8, file)?.into_iter().rev().fold(0, |n, byte| n << 8 | usize::from(byte));
    if claimed > LONGEST_HEADER {
        return Err(source.malformed(format!(
            "claims a header of {claimed} bytes, and the most is {LONGEST_HEADER}"
        )));
    }
    let header =
        Header::parse(&source.exactly(claimed, file)?).map_err(|error| damaged(source, &error))?;
    let (expected, found) =
        (header.metadata.data_len() as u64, length.saturating_sub(8 + claimed as u64));
    if expected != found {
        let fault = if found < expected { "is cut short" } else { "is too long" };
        return Err(source.malformed(format!(
            "{fault}: its tensors take {expected} bytes, and {found} are there"
        )));
    }
    Ok(header)
}

fn damaged(source: &Source<'_>, error: &serde_json::Error) -> Error {
    source.malformed(format!("has a damaged header: {error}"))
}

pub(super) fn read_notes(source: &Source<'_>, mut file: BufReader<File>) -> Result<Notes> {
    Ok(read_header(source, &mut file)?.notes())
}

/// The notes that are not flodl's own.
pub(super) fn read_metadata(source: &Source<'_>, file: BufReader<File>) -> Result<Notes> {
    let mut notes = read_notes(source, file)?;
    notes.retain(|name, _| !name.starts_with(RESERVED));
    Ok(notes)
}

/// Each tensor goes to `place` before the next is read.
pub(super) fn read(
    source: &Source<'_>,
    mut file: BufReader<File>,
    fetch: Fetch,
    place: impl Fn(Tensor) -> Result<Tensor>,
) -> Result<(Contents, Notes)> {
    let header = read_header(source, &mut file)?;
    let mut infos = Vec::from_iter(header.metadata.tensors());
    infos.sort_by(|(a, first), (b, second)| (first.data_offsets, a).cmp(&(second.data_offsets, b)));
    let (mut contents, mut entries) = (Contents::default(), HashMap::new());
    for (key, TensorInfo { dtype, shape, data_offsets: (start, end) }) in infos {
        let newer = header.newer.get(&key);
        let entry = match TYPES.iter().find(|(known, _)| known == dtype && newer.is_none()) {
            Some((_, stored)) => {
                match stored.decode(fetch(source, &mut file, end - start)?, false, source)? {
                    Ok(elements) => Ok(place(source.shaped(&elements, shape)?)?),
                    unreadable => unreadable,
                }
            }
            None => {
                file.seek_relative((end - start) as i64).map_err(|error| source.failed(error))?;
                Err(format!(
                    "a tensor of `{}`",
                    newer.cloned().unwrap_or_else(|| format!("{dtype:?}"))
                ))
            }
        };
        entries.insert(key.clone(), entry.clone());
        contents.add(key, entry);
    }

    let notes = header.notes();
    let tied: BTreeMap<String, String> =
        serde_json::from_str(notes.get(TIED).map_or("{}", String::as_str))
            .map_err(|error| damaged(source, &error))?;
    for (key, original) in tied {
        let missing = || source.malformed(format!("ties {key} to {original}, which it lacks"));
        let entry = entries.get(&original).ok_or_else(missing)?.clone();
        contents.add(key, entry);
    }
    Ok((contents, notes))
}

/// Writes tensors, from any device, as one safetensors file. The file is replaced only once the new
/// one is whole and on the disk.
///
/// Tied weights are stored once, under their first key, as `transformers` expects.
#[track_caller]
pub fn write_safetensors(path: impl AsRef<Path>, tensors: &[(String, Tensor)]) -> Result<()> {
    draft(path.as_ref(), tensors, Notes::new(), Site::here("write_safetensors"))?.publish()
}

/// [`write_safetensors`], with named texts in the header, which Python calls its `metadata`.
/// [`read_metadata`](super::read_metadata) gives them back. No name may start with `flodl.`.
#[track_caller]
pub fn write_safetensors_with(
    path: impl AsRef<Path>,
    tensors: &[(String, Tensor)],
    metadata: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
) -> Result<()> {
    let site = Site::here("write_safetensors_with");
    draft(path.as_ref(), tensors, users_notes(metadata, site)?, site)?.publish()
}

pub(super) fn users_notes(
    metadata: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    site: Site,
) -> Result<Notes> {
    let notes: Vec<(String, String)> =
        metadata.into_iter().map(|(name, text)| (name.into(), text.into())).collect();
    check_keys(&notes, site)?;
    for (name, _) in &notes {
        ensure!(
            !name.starts_with(RESERVED),
            site,
            InvalidArgument,
            "names that start with {RESERVED:?} are flodl's own; choose another than {name:?}"
        );
    }
    Ok(Notes::from_iter(notes))
}

/// For each tensor, the place of the first that is the same view of the same memory.
pub(super) fn originals(tensors: &[(String, Tensor)]) -> Vec<usize> {
    let mut seen = HashMap::new();
    let original = |(place, (_, tensor)): (usize, &(String, Tensor))| {
        // A conjugate view, or its imaginary part, has the same layout and other values.
        let is_plain = !tensor.dtype().is_complex() && tensor.0.metadata().is_dense;
        if tensor.numel() <= 1 || !is_plain || tensor.0.is_absent() {
            return place;
        }
        *seen
            .entry((tensor.address(), tensor.options(), tensor.shape(), tensor.strides()))
            .or_insert(place)
    };
    tensors.iter().enumerate().map(original).collect()
}

pub(crate) fn draft(
    path: &Path,
    tensors: &[(String, Tensor)],
    mut notes: Notes,
    site: Site,
) -> Result<Draft> {
    // Before `originals` compares addresses.
    observe::report(site, Event::HostWork("writes a file"))?;
    check_keys(tensors, site)?;
    let (mut kept, mut tied) = (Vec::new(), BTreeMap::new());
    for (place, original) in originals(tensors).into_iter().enumerate() {
        match place == original {
            true => kept.push(&tensors[place]),
            false => drop(tied.insert(&tensors[place].0, &tensors[original].0)),
        }
    }
    // The widest first, so that each is aligned for readers that map the file.
    kept.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().size()));
    let (mut infos, mut end) = (Vec::new(), 0_usize);
    for (key, tensor) in &kept {
        ensure!(
            key != "__metadata__",
            site,
            InvalidArgument,
            "the format keeps the key {key} for itself"
        );
        let unknown = || {
            site.error(
                ErrorKind::DType,
                format!("safetensors has no {}, which {key} is", tensor.dtype()),
            )
        };
        let (dtype, _) = TYPES
            .iter()
            .find(|(_, stored)| {
                [Stored::Plain, Stored::Float8].iter().any(|kind| *stored == kind(tensor.dtype()))
            })
            .ok_or_else(unknown)?;
        let start = end;
        end = end.saturating_add(tensor.numel().saturating_mul(tensor.dtype().size()));
        infos.push((
            key.clone(),
            TensorInfo { dtype: *dtype, shape: tensor.shape(), data_offsets: (start, end) },
        ));
    }
    notes.entry("format".to_owned()).or_insert_with(|| "pt".to_owned());
    notes.extend((!tied.is_empty()).then(|| (TIED.to_owned(), json!(tied).to_string())));
    let invalid = |error: &dyn ToString| site.error(ErrorKind::InvalidArgument, error.to_string());
    let header = Metadata::new(None, infos).map_err(|error| invalid(&error))?;
    let mut header = serde_json::to_value(&header).map_err(|error| invalid(&error))?;
    // The crate would put the notes in a random order, and equal tensors should give equal files.
    header["__metadata__"] = json!(notes);
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    ensure!(
        header.len() <= LONGEST_HEADER,
        site,
        InvalidArgument,
        "the keys and the metadata take more than the format's {LONGEST_HEADER} bytes"
    );

    Draft::filled(path, site, |out| {
        out.write_all(&(header.len() as u64).to_le_bytes())?;
        out.write_all(&header)?;
        kept.iter().try_for_each(|(_, tensor)| {
            Ok(with_bytes(tensor, site, |bytes| out.write_all(bytes))??)
        })
    })
}
