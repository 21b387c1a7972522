//! A `.npy` file of events that grows with each interval, since a long video's would fill the memory.

use std::io::{self, Seek, Write};
use std::path::Path;

use flodl::Tensor;
use flodl::io::Draft;

use crate::command::Fallible;

pub struct RowFile {
    draft: Draft,
    rows: usize,
}

impl RowFile {
    pub fn create(path: &Path) -> Fallible<Self> {
        let mut draft = Draft::create(path)?;
        write_header(&mut draft, 0)?;
        Ok(Self { draft, rows: 0 })
    }

    /// Adds `i64[events, 4]`.
    pub fn write(&mut self, rows: &Tensor) -> Fallible<()> {
        self.rows += rows.size(0)?;
        let mut values = rows.to_vec::<i64>()?.into_iter();
        Ok(values.try_for_each(|value| self.draft.write_all(&value.to_le_bytes()))?)
    }

    pub fn finish(mut self) -> Fallible<Draft> {
        self.draft.rewind()?;
        write_header(&mut self.draft, self.rows)?;
        Ok(self.draft)
    }
}

/// It takes 128 bytes for any number of rows, of which 118 are text.
fn write_header(file: &mut impl Write, rows: usize) -> io::Result<()> {
    let text = format!("{{'descr': '<i8', 'fortran_order': False, 'shape': ({rows}, 4), }}");
    file.write_all(b"\x93NUMPY\x01\x00")?;
    file.write_all(&118_u16.to_le_bytes())?;
    writeln!(file, "{text:117}")?;
    file.flush()
}
