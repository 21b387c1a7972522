//! Packs the CUDA headers that kernels may include and PyTorch's wheels lack, for the binary to carry.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use zip::ZipWriter;
use zip::write::SimpleFileOptions;

/// Writes `headers.zip`, unless an earlier build has.
pub fn pack(include: &Path, out: &Path) -> io::Result<()> {
    let (archive, draft) = (out.join("headers.zip"), out.join("headers.partial"));
    if archive.exists() {
        return Ok(());
    }
    let mut zip = ZipWriter::new(io::BufWriter::new(File::create(&draft)?));
    add(&mut zip, &include.join("crt"), "crt/")?;
    add(&mut zip, &include.join("cccl"), "")?;
    io::Write::flush(&mut zip.finish()?)?;
    fs::rename(draft, archive)
}

fn add(zip: &mut ZipWriter<io::BufWriter<File>>, folder: &Path, prefix: &str) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let name = format!("{prefix}{}", path.file_name().unwrap_or_default().display());
        if path.is_dir() {
            add(zip, &path, &format!("{name}/"))?;
        } else {
            zip.start_file(name, SimpleFileOptions::default().compression_level(Some(3)))?;
            io::copy(&mut File::open(path)?, zip)?;
        }
    }
    Ok(())
}
