//! Compiled kernels on the disk, and which of some alternatives was the fastest.
//!
//! A file holds a checksum, the whole recipe, and the output. A file that is damaged or has another recipe is a cache
//! miss, and a failure to write one is ignored.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// Machine code, and lines of text.
pub(crate) type Output = (Vec<u8>, Vec<String>);

pub(crate) struct Entry<'a> {
    path: PathBuf,
    recipe: &'a str,
}

impl<'a> Entry<'a> {
    pub fn new(folder: &Path, recipe: &'a str) -> Self {
        let mut hasher = DefaultHasher::new();
        recipe.hash(&mut hasher);
        Self { path: folder.join(format!("{:016x}", hasher.finish())), recipe }
    }

    pub fn read(&self) -> Option<Output> {
        let bytes = fs::read(&self.path).ok()?;
        let (_, body) = bytes.split_first_chunk().filter(|(sum, body)| **sum == checksum(body))?;
        let mut parts = body.strip_prefix(self.recipe.as_bytes())?.splitn(3, |&byte| byte == 0);
        parts.next().filter(|rest| rest.is_empty())?;
        let symbols = str::from_utf8(parts.next()?).ok()?.lines().map(str::to_owned).collect();
        Some((parts.next()?.to_vec(), symbols))
    }

    pub fn write(&self, (cubin, symbols): &Output) -> io::Result<()> {
        let body = [self.recipe.as_bytes(), symbols.join("\n").as_bytes(), cubin].join(&0);
        let folder = self.path.parent().unwrap_or(&self.path);
        fs::create_dir_all(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(&[&checksum(&body)[..], &body].concat())?;
        Ok(draft.persist(&self.path).map(drop)?)
    }
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    let mut sum = flate2::Crc::new();
    sum.update(bytes);
    sum.sum().to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_file_of_the_same_recipe_is_used() -> io::Result<()> {
        let (folder, output) =
            (tempfile::tempdir()?, (vec![0, 1, 0], vec!["a".into(), "b".into()]));
        let entry = Entry::new(&folder.path().join("new"), "recipe");
        assert_eq!(entry.read(), None);
        entry.write(&output)?;
        assert_eq!(entry.read(), Some(output));
        assert_eq!(Entry { path: entry.path.clone(), recipe: "rec" }.read(), None);
        let whole = fs::read(&entry.path)?;
        for length in 0..whole.len() {
            fs::write(&entry.path, &whole[..length])?;
            assert_eq!(entry.read(), None);
        }
        Ok(())
    }
}
