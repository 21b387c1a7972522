//! NumPy's `.npy`: a magic string, a version, a Python dict that describes the array, and its bytes.
//! An `.npz` is a zip archive of those.

use std::io::{self, Read, Write};
use std::path::Path;

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::archive::Archive;
use super::check_keys;
use super::contents::{Contents, Readable};
use super::element::{Stored, with_bytes};
use super::source::{Format, Source};
use crate::error::{ErrorKind, Result, Site, ensure};
use crate::replace::replace;
use crate::{DType, Tensor};

const MAGIC: &[u8] = b"\x93NUMPY";
/// The limit of the format's first version. NumPy itself refuses far shorter ones.
const LONGEST_HEADER: usize = u16::MAX as usize;

const TYPES: [(&str, Stored); 14] = [
    ("b1", Stored::Plain(DType::Bool)),
    ("u1", Stored::Plain(DType::U8)),
    ("i1", Stored::Plain(DType::I8)),
    ("i2", Stored::Plain(DType::I16)),
    ("i4", Stored::Plain(DType::I32)),
    ("i8", Stored::Plain(DType::I64)),
    ("f2", Stored::Plain(DType::F16)),
    ("f4", Stored::Plain(DType::F32)),
    ("f8", Stored::Plain(DType::F64)),
    ("c8", Stored::Plain(DType::Complex64)),
    ("c16", Stored::Plain(DType::Complex128)),
    ("u2", Stored::Unsigned(DType::I16)),
    ("u4", Stored::Unsigned(DType::I32)),
    ("u8", Stored::Unsigned(DType::I64)),
];

/// Reads an array of numbers, in either byte order and in C or Fortran order, to the CPU.
#[track_caller]
pub fn read_npy(path: impl AsRef<Path>) -> Result<Tensor> {
    let source = Source { path: path.as_ref(), site: Site::here("read_npy") };
    match source.open()? {
        (mut file, Format::Npy) => {
            let length = source.length(&file)?;
            read_array(&source, &mut file, length)?
                .map_err(|what| source.malformed(format!("cannot be read: it is {what}")))
        }
        _ => Err(source.malformed("is not one array; `io::read` reads files of several tensors")),
    }
}

pub(super) fn read_npz(source: &Source<'_>, mut archive: Archive) -> Result<Contents> {
    let (mut contents, names, length) =
        (Contents::default(), archive.names.clone(), archive.length);
    if let Some(name) = names.first().filter(|_| !names.iter().any(|name| name.ends_with(".npy"))) {
        return Err(source.malformed(format!(
            "is a zip archive with {name}, which is no array; unpack it first"
        )));
    }
    for name in names {
        let Some(key) = name.strip_suffix(".npy") else {
            contents.add(name, Err("a file that is no array".to_owned()));
            continue;
        };
        let array = read_array(source, &mut archive.entry(&name, source)?, length);
        contents.add(key.to_owned(), array.map_err(|error| error.within(&name))?);
    }
    Ok(contents)
}

/// The type of a code such as `f4`.
pub(super) fn stored_as(code: &str) -> Option<Stored> {
    TYPES.iter().find(|(known, _)| *known == code).map(|&(_, stored)| stored)
}

/// How an array of numbers lies in its bytes.
pub(super) struct Layout {
    pub stored: Stored,
    pub big_endian: bool,
    pub fortran: bool,
    pub shape: Vec<usize>,
}

impl Layout {
    pub fn tensor(mut self, bytes: Tensor, source: &Source<'_>) -> Result<Readable> {
        let elements = match self.stored.decode(bytes, self.big_endian, source)? {
            Ok(elements) => elements,
            unreadable => return Ok(unreadable),
        };
        if !self.fortran {
            return source.shaped(&elements, &self.shape).map(Ok);
        }
        self.shape.reverse();
        let axes = Vec::from_iter((0..self.shape.len() as isize).rev());
        source.shaped(&elements, &self.shape)?.permute(&axes).map(Ok)
    }
}

fn read_array(source: &Source<'_>, input: &mut dyn Read, length: u64) -> Result<Readable> {
    let width = match source.exactly(8, input)?.strip_prefix(MAGIC) {
        Some([1, _]) => 2,
        Some([2 | 3, _]) => 4,
        _ => return Err(source.malformed("is not an array of version 1, 2 or 3")),
    };
    let claimed = source
        .exactly(width, input)?
        .into_iter()
        .rev()
        .fold(0, |n, byte| n << 8 | usize::from(byte));
    if claimed > LONGEST_HEADER {
        return Err(source.malformed(format!(
            "claims a header of {claimed} bytes, and the most is {LONGEST_HEADER}"
        )));
    }
    let header = String::from_utf8_lossy(&source.exactly(claimed, input)?).into_owned();
    let damaged = || source.malformed(format!("is damaged: its header is {:.200}", header.trim()));
    let layout = match parse_header(&header).ok_or_else(damaged)? {
        Ok(layout) => layout,
        Err(what) => return Ok(Err(what)),
    };
    let bytes = source.tensor_of(layout.stored.bytes_for(&layout.shape, source)?, input, length)?;
    source.expect_end(input)?;
    layout.tensor(bytes, source)
}

/// From such as `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }` to a layout, or to what
/// the array is if it has no numbers.
fn parse_header(header: &str) -> Option<Result<Layout, String>> {
    const MOST_AXES: usize = 64;
    let header = String::from_iter(header.split_whitespace()).replace('"', "'");
    let value = |key: &str| Some(header.split_once(&format!("'{key}':"))?.1);
    if value("descr")?.starts_with('[') {
        return Some(Err("an array of records".to_owned()));
    }
    let descr = value("descr")?.strip_prefix('\'')?.split_once('\'')?.0;
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    let Some(stored) = stored_as(code) else {
        let kind = match code.chars().next()? {
            'U' | 'S' => "strings",
            'O' => "Python objects",
            'M' | 'm' => "times",
            _ => "a dtype that flodl lacks",
        };
        return Some(Err(format!("an array of {kind}, `{descr:.20}`")));
    };
    let order = value("fortran_order")
        .filter(|order| order.starts_with("True") || order.starts_with("False"))?;
    let sizes = value("shape")?.strip_prefix('(')?.split_once(')')?.0.split_terminator(',');
    // Python 2 wrote an L after each.
    let shape: Vec<_> =
        sizes.map(|size| size.trim_end_matches('L').parse().ok()).collect::<Option<_>>()?;
    let (big_endian, fortran) = (descr.starts_with('>'), order.starts_with("True"));
    (shape.len() <= MOST_AXES).then_some(Ok(Layout { stored, big_endian, fortran, shape }))
}

/// Writes a tensor, from any device, as a little-endian array in C order. The file is replaced only
/// once the new one is whole.
#[track_caller]
pub fn write_npy(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    let site = Site::here("write_npy");
    replace(path.as_ref(), site, |out| write_array(out, tensor, site))
}

/// Writes tensors as `numpy.savez` does, likewise.
#[track_caller]
pub fn write_npz(path: impl AsRef<Path>, tensors: &[(String, Tensor)]) -> Result<()> {
    let site = Site::here("write_npz");
    check_keys(tensors, site)?;
    replace(path.as_ref(), site, |out| {
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::Stored)
            .large_file(true);
        let mut zip = ZipWriter::new(out);
        for (key, tensor) in tensors {
            zip.start_file(format!("{key}.npy"), options).map_err(io::Error::from)?;
            write_array(&mut zip, tensor, site)?;
        }
        Ok(zip.finish().map(drop).map_err(io::Error::from)?)
    })
}

fn write_array(out: &mut dyn Write, tensor: &Tensor, site: Site) -> Result<()> {
    let unknown = || {
        site.error(
            ErrorKind::DType,
            format!("NumPy has no {}; convert it with `to_dtype`", tensor.dtype()),
        )
    };
    let (code, _) = TYPES
        .iter()
        .find(|(_, stored)| *stored == Stored::Plain(tensor.dtype()))
        .ok_or_else(unknown)?;
    let sizes = String::from_iter(tensor.shape().iter().map(|size| format!("{size}, ")));
    let mut header =
        format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({sizes}), }}")
            .into_bytes();
    // The data starts at a multiple of 64, after a newline.
    let before = MAGIC.len() + 4;
    header.resize((before + header.len() + 1).next_multiple_of(64) - before - 1, b' ');
    header.push(b'\n');
    ensure!(header.len() <= LONGEST_HEADER, site, Shape, "{} axes are too many", tensor.ndim());
    out.write_all(&[MAGIC, &[1, 0], &(header.len() as u16).to_le_bytes(), &header].concat())?;
    Ok(with_bytes(tensor, site, |bytes| out.write_all(bytes))??)
}
