//! What `torch.save` writes: a pickle whose tensors refer to storages outside it.
//!
//! Since version 1.6 the two are parts of a zip archive. Before, the storages followed the pickle.

use std::collections::HashMap;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use super::Object;
use super::archive::Archive;
use super::element::Stored;
use super::pickle::{self, Id, Node, Pickle};
use super::source::{Format, Source};
use crate::error::{Error, Result, Site};
use crate::raw::aten;
use crate::{DType, Scalar, Tensor};

const DEEPEST: usize = 100;
const LONGEST_NAME: usize = 200;
/// A few bytes of pickle can repeat a value without end. Each value counts as this many bytes, and
/// text as its own length more.
const VALUE_BYTES: usize = 64;
const TENSOR_BYTES: usize = 512;
const MOST_BYTES: usize = 256 << 20;

const STORAGES: [(&str, DType); 12] = [
    ("torch.BoolStorage", DType::Bool),
    ("torch.ByteStorage", DType::U8),
    ("torch.CharStorage", DType::I8),
    ("torch.ShortStorage", DType::I16),
    ("torch.IntStorage", DType::I32),
    ("torch.LongStorage", DType::I64),
    ("torch.HalfStorage", DType::F16),
    ("torch.BFloat16Storage", DType::BF16),
    ("torch.FloatStorage", DType::F32),
    ("torch.DoubleStorage", DType::F64),
    ("torch.ComplexFloatStorage", DType::Complex64),
    ("torch.ComplexDoubleStorage", DType::Complex128),
];

/// All of a file from `torch.save`: tensors, numbers and strings in dicts and lists. Tensors that
/// shared memory still do.
///
/// Nothing in the file is run. If it holds an object of any other class, the error names that.
#[track_caller]
pub fn read_pytorch(path: impl AsRef<Path>) -> Result<Object> {
    let source = Source { path: path.as_ref(), site: Site::here("read_pytorch") };
    match source.open()? {
        (file, Format::Zip) => from_zip(&source, Archive::new(&source, file)?),
        (file, Format::OldPyTorch) => from_old(&source, file),
        _ => {
            Err(source
                .malformed("is not from `torch.save`; `io::read` reads other files of tensors"))
        }
    }
}

/// The archive's one folder, if PyTorch wrote it.
pub(super) fn folder(archive: &Archive) -> Option<&str> {
    archive.names.iter().find_map(|name| name.strip_suffix("/data.pkl"))
}

pub(super) fn from_zip(source: &Source<'_>, mut archive: Archive) -> Result<Object> {
    let foreign = || source.malformed("is a zip archive that `torch.save` did not write");
    let (folder, length) = (folder(&archive).ok_or_else(foreign)?.to_owned(), archive.length);
    let order = format!("{folder}/byteorder");
    let big_endian = archive.names.contains(&order)
        && source.up_to(3, &mut archive.entry(&order, source)?)? == b"big";
    let mut entry = BufReader::new(archive.entry(&format!("{folder}/data.pkl"), source)?);
    let pickle = pickle::read(source, &mut entry)?;
    source.expect_end(&mut entry)?;
    drop(entry);

    let mut reader = Reader::new(source, &pickle);
    for (key, (stored, count)) in reader.storages_wanted()? {
        let mut entry = archive.entry(&format!("{folder}/data/{key}"), source)?;
        let bytes = source.tensor_of(stored.bytes_for(&[count], source)?, &mut entry, length)?;
        source.expect_end(&mut entry)?;
        reader.storages.insert(key, stored.decode(bytes, big_endian, source)?);
    }
    reader.finish()
}

pub(super) fn from_old(source: &Source<'_>, mut file: BufReader<File>) -> Result<Object> {
    let length = source.length(&file)?;
    let mut next = || pickle::read(source, &mut file);
    let magic = next()?;
    if !matches!(magic.nodes[magic.root], Node::Huge(_)) {
        return Err(source.malformed("is a pickle that `torch.save` did not write"));
    }
    let (_version, _system, pickle, keys) = (next()?, next()?, next()?, next()?);
    let (mut reader, keys) = (Reader::new(source, &pickle), Reader::new(source, &keys));
    let wanted = reader.storages_wanted()?;
    for &key in keys.list(keys.pickle.root)? {
        let (&key, &(stored, count)) =
            wanted.get_key_value(keys.text(key)?).ok_or_else(|| reader.damaged())?;
        if source.exactly(8, &mut file)? != count.to_le_bytes() {
            return Err(reader.damaged());
        }
        let bytes = source.tensor_of(stored.bytes_for(&[count], source)?, &mut file, length)?;
        reader.storages.insert(key, stored.decode(bytes, false, source)?);
    }
    reader.finish()
}

/// Makes objects of a pickle's nodes.
struct Reader<'a> {
    source: &'a Source<'a>,
    pickle: &'a Pickle,
    storages: HashMap<&'a str, Tensor>,
    bytes: usize,
    tensors: usize,
}

impl<'a> Reader<'a> {
    fn new(source: &'a Source<'a>, pickle: &'a Pickle) -> Self {
        Self { source, pickle, storages: HashMap::new(), bytes: 0, tensors: 0 }
    }

    fn damaged(&self) -> Error {
        self.source.malformed("is damaged: it does not describe its tensors as PyTorch does")
    }

    fn refused(&self, what: &str) -> Error {
        self.source.malformed(format!(
            "holds {what}, which cannot be read; save plain tensors, numbers and strings"
        ))
    }

    fn list(&self, id: Id) -> Result<&'a [Id]> {
        if let Node::List(items) = &self.pickle.nodes[id] { Ok(items) } else { Err(self.damaged()) }
    }

    fn text(&self, id: Id) -> Result<&'a str> {
        match &self.pickle.nodes[id] {
            Node::Text(text) | Node::Name(text) => Ok(text),
            _ => Err(self.damaged()),
        }
    }

    fn size(&self, id: Id) -> Result<usize> {
        match self.pickle.nodes[id] {
            Node::Number(Scalar::Int(size @ 0..)) => Ok(size as usize),
            _ => Err(self.damaged()),
        }
    }

    fn sizes(&self, id: Id) -> Result<Vec<usize>> {
        const MOST_AXES: usize = 64;
        let items = Some(self.list(id)?).filter(|items| items.len() <= MOST_AXES);
        items.ok_or_else(|| self.damaged())?.iter().map(|&item| self.size(item)).collect()
    }

    /// A storage's key, its type and its number of elements.
    fn storage(&self, id: Id) -> Result<(&'a str, (Stored, usize))> {
        let Node::Outside(reference) = self.pickle.nodes[id] else { return Err(self.damaged()) };
        let &[_, class, key, _device, count, ref view @ ..] = self.list(reference)? else {
            return Err(self.refused("a class's source code"));
        };
        if view.len() > 1 || view.iter().any(|&view| !matches!(self.pickle.nodes[view], Node::None))
        {
            return Err(self.refused("a view of a storage, from before PyTorch 0.4"));
        }
        if self.text(class)?.len().max(self.text(key)?.len()) > LONGEST_NAME {
            return Err(self.damaged());
        }
        let class = self.text(class)?.replace(".cuda.", ".");
        let (_, dtype) =
            STORAGES.iter().find(|(name, _)| *name == class).ok_or_else(|| self.refused(&class))?;
        Ok((self.text(key)?, (Stored::Plain(*dtype), self.size(count)?)))
    }

    fn storages_wanted(&self) -> Result<HashMap<&'a str, (Stored, usize)>> {
        let outside = (0..self.pickle.nodes.len())
            .filter(|&id| matches!(self.pickle.nodes[id], Node::Outside(_)));
        outside.map(|id| self.storage(id)).collect()
    }

    fn finish(mut self) -> Result<Object> {
        let root = self.object(self.pickle.root, 0)?;
        self.pickle.attributes.iter().try_for_each(|&state| self.pass_over(state, 0))?;
        Ok(root)
    }

    /// Python's attributes are notes, such as a state dict's versions, unless they hold tensors.
    fn pass_over(&mut self, attributes: Id, depth: usize) -> Result<()> {
        let before = self.tensors;
        self.object(attributes, depth + 1)?;
        if self.tensors == before { Ok(()) } else { Err(self.refused("a tensor as an attribute")) }
    }

    fn charge(&mut self, bytes: usize, depth: usize) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        if depth > DEEPEST || self.bytes > MOST_BYTES {
            let limits =
                format!("{DEEPEST} levels, or {} MiB besides its storages", MOST_BYTES >> 20);
            return Err(self.source.malformed(format!("holds itself, or has more than {limits}")));
        }
        Ok(())
    }

    fn object(&mut self, id: Id, depth: usize) -> Result<Object> {
        let node = &self.pickle.nodes[id];
        let text = if let Node::Text(text) | Node::Name(text) = node { text.len() } else { 0 };
        self.charge(VALUE_BYTES + text, depth)?;
        Ok(match node {
            Node::None => Object::None,
            Node::Number(number) => Object::Number(*number),
            Node::Text(text) => Object::Text(text.clone()),
            Node::List(items) => Object::List(
                items.iter().map(|&item| self.object(item, depth + 1)).collect::<Result<_>>()?,
            ),
            Node::Dict(entries) => self.dict(entries, depth)?,
            Node::Call(callee, arguments, entries) => {
                self.call(self.text(*callee)?, self.list(*arguments)?, entries, depth)?
            }
            Node::Name(name) if is_dtype(name) => Object::Text(name.clone()),
            Node::Name(name) => return Err(self.refused(name)),
            Node::Huge(number) => Object::Text(number.to_string()),
            Node::Bytes | Node::Outside(_) => return Err(self.refused("raw bytes")),
        })
    }

    fn dict(&mut self, entries: &[Id], depth: usize) -> Result<Object> {
        let entry = |&[key, value]: &[Id; 2]| match self.object(key, depth + 1)? {
            Object::Text(key) => Ok((key, self.object(value, depth + 1)?)),
            Object::Number(key) => Ok((key.to_string(), self.object(value, depth + 1)?)),
            _ => Err(self.refused("a key that is neither a string nor a number")),
        };
        entries.as_chunks().0.iter().map(entry).collect::<Result<_>>().map(Object::Dict)
    }

    fn call(
        &mut self,
        name: &str,
        arguments: &[Id],
        entries: &[Id],
        depth: usize,
    ) -> Result<Object> {
        self.charge(0, depth)?;
        match (name, arguments) {
            ("collections.OrderedDict", []) | ("collections.defaultdict", _) => {
                self.dict(entries, depth)
            }
            ("torch._utils._rebuild_parameter_with_state", &[inner, _, _, attributes]) => {
                self.pass_over(attributes, depth)?;
                self.object(inner, depth + 1)
            }
            ("torch._tensor._rebuild_from_type_v2", &[make, class, arguments, attributes]) => {
                if self.text(class)? != "torch.Tensor" {
                    return Err(self.refused(&format!("a {:.200}", self.text(class)?)));
                }
                self.pass_over(attributes, depth)?;
                self.call(self.text(make)?, self.list(arguments)?, &[], depth + 1)
            }
            // Python 2 passed the entries as a list of pairs.
            ("collections.OrderedDict", &[pairs]) if entries.is_empty() => {
                let pair = |&pair: &Id| self.list(pair)?.try_into().map_err(|_| self.damaged());
                let pairs: Vec<[Id; 2]> =
                    self.list(pairs)?.iter().map(pair).collect::<Result<_>>()?;
                self.dict(pairs.as_flattened(), depth)
            }
            ("torch._utils._rebuild_tensor_v2", &[_, _, _, _, _, _, _]) => {
                Err(self.refused("a conjugate or negated view"))
            }
            (
                "torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_tensor",
                &[storage, offset, sizes, strides, ..],
            ) => {
                self.tensor(storage, self.size(offset)?, &self.sizes(sizes)?, &self.sizes(strides)?)
            }
            (
                "torch._utils._rebuild_parameter"
                | "collections.Counter"
                | "torch.Size"
                | "builtins.set"
                | "__builtin__.set",
                &[inner, ..],
            ) => self.object(inner, depth + 1),
            ("torch.device", &[kind]) => self.object(kind, depth + 1),
            ("torch.device", &[kind, index]) => {
                Ok(Object::Text(format!("{:.20}:{}", self.text(kind)?, self.size(index)?)))
            }
            _ => Err(self.refused(&format!("a {name:.200}"))),
        }
    }

    fn tensor(
        &mut self,
        storage: Id,
        offset: usize,
        sizes: &[usize],
        strides: &[usize],
    ) -> Result<Object> {
        let elements =
            self.storages.get(self.storage(storage)?.0).cloned().ok_or_else(|| self.damaged())?;
        let reach = |last: usize, (size, stride): (&usize, &usize)| {
            last.checked_add(size.saturating_sub(1).checked_mul(*stride)?)
        };
        let last = sizes.iter().zip(strides).try_fold(offset, reach);
        if sizes.len() != strides.len()
            || !(sizes.contains(&0) || last.is_some_and(|last| last < elements.numel()))
        {
            return Err(self.source.malformed(format!(
                "is damaged: a tensor of {sizes:?} reaches outside its storage"
            )));
        }
        // An expanded tensor takes memory for all of its elements once it is converted.
        let count = sizes.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
        let repeated =
            count.saturating_sub(elements.numel()).saturating_mul(elements.dtype().size());
        self.charge(repeated.saturating_add(TENSOR_BYTES), 0)?;
        self.tensors += 1;
        let view = aten!(self.source.site => "as_strided", elements, sizes, strides, offset);
        view.map(Object::Tensor).map_err(|_| self.damaged())
    }
}

fn is_dtype(name: &str) -> bool {
    let kinds = ["float", "bfloat", "int", "uint", "complex"];
    let has_bits = |name: &str| {
        kinds
            .iter()
            .any(|kind| name.strip_prefix(kind).is_some_and(|bits| bits.parse::<u8>().is_ok()))
    };
    name.strip_prefix("torch.").is_some_and(|name| name == "bool" || has_bits(name))
}
