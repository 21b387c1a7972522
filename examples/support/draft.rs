//! A file that takes its name only once it is whole.

use std::fs::{File, Permissions};
use std::io::{BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use image::{ImageFormat, RgbImage};
use tempfile::TempPath;

/// Dropping it leaves whatever had the name.
pub struct Draft {
    temporary: TempPath,
    path: PathBuf,
}

impl Draft {
    pub fn create(path: &Path) -> Result<(Self, BufWriter<File>), String> {
        if path.is_dir() {
            return Err(format!("{} is a folder", path.display()));
        }
        let folder = path.parent().unwrap_or(path);
        if !Path::new(".").join(folder).is_dir() {
            return Err(format!("there is no folder {}", folder.display()));
        }
        let made =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
        let (file, temporary) = made
            .map_err(|error| format!("cannot write {}: {}", path.display(), error.kind()))?
            .into_parts();
        Ok((Self { temporary, path: path.to_owned() }, BufWriter::new(file)))
    }

    pub fn png(image: &RgbImage, path: &Path) -> Result<Self, String> {
        let (draft, mut file) = Self::create(path)?;
        draft.check(image.write_to(&mut file, ImageFormat::Png))?;
        draft.check(file.flush()).map(|()| draft)
    }

    /// Names the file in an error.
    pub fn check<T>(&self, outcome: Result<T, impl ToString>) -> Result<T, String> {
        outcome.map_err(|why| format!("cannot write {}: {}", self.path.display(), why.to_string()))
    }

    pub fn publish(self) -> Result<(), String> {
        let Self { temporary, path } = self;
        temporary.persist(&path).map_err(|why| format!("cannot write {}: {why}", path.display()))
    }
}
