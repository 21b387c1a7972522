//! Finding the images in a folder that has a sub-folder for each class.

use std::path::{Path, PathBuf};

use crate::command::Fallible;
use crate::images::{entries, is_image};

#[derive(Default)]
pub struct Samples {
    pub paths: Vec<PathBuf>,
    pub labels: Vec<i64>,
}

#[derive(Default)]
pub struct ImageFolder {
    pub classes: Vec<String>,
    pub training: Samples,
    /// The second image of each class, in the order of their names, and every fifth from there.
    pub held_out: Samples,
    /// Files among the images that are none by their name or their content.
    pub skipped: Vec<PathBuf>,
}

impl ImageFolder {
    pub fn scan(root: &Path) -> Fallible<Self> {
        let mut found = Self::default();
        for (label, class) in (0..).zip(entries(root)?.iter().filter(|path| path.is_dir())) {
            let (images, others): (Vec<_>, _) =
                files(class)?.into_iter().partition(|path| is_image(path));
            if images.len() < 2 {
                Err(format!(
                    "{} needs two images or more, and has {}",
                    class.display(),
                    images.len()
                ))?;
            }
            for (place, path) in images.into_iter().enumerate() {
                let samples =
                    if place % 5 == 1 { &mut found.held_out } else { &mut found.training };
                samples.paths.push(path);
                samples.labels.push(label);
            }
            found.classes.push(class.file_name().unwrap_or_default().to_string_lossy().into());
            found.skipped.extend::<Vec<_>>(others);
        }
        if found.classes.len() < 2 {
            Err(format!("{} needs a sub-folder for each of two classes or more", root.display()))?;
        }
        Ok(found)
    }
}

/// At any depth.
fn files(folder: &Path) -> Fallible<Vec<PathBuf>> {
    let mut all = Vec::new();
    for path in entries(folder)? {
        all.extend(if path.is_dir() { files(&path)? } else { vec![path] });
    }
    Ok(all)
}
