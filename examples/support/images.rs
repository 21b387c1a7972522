//! Finding and decoding image files.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, ImageResult};

/// What systems leave in folders, besides names that begin with a dot.
const LITTER: [&str; 4] = ["Thumbs.db", "desktop.ini", "__MACOSX", "@eaDir"];

/// What a person put in the folder, in order.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>, String> {
    let list = || fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect();
    let listed: io::Result<Vec<_>> = list();
    let mut names = listed.map_err(|error| format!("{}: {error}", folder.display()))?;
    names.retain(|name| {
        !name.as_encoded_bytes().starts_with(b".")
            && !LITTER.iter().any(|litter| name.eq_ignore_ascii_case(litter))
    });
    names.sort();
    Ok(names.iter().map(|name| folder.join(name)).collect())
}

/// A damaged file with an image's name counts, so that it is reported and not passed over.
pub fn is_image(path: &Path) -> bool {
    let mut start = Vec::new();
    ImageFormat::from_path(path).is_ok()
        || path.is_file()
            && File::open(path).and_then(|file| file.take(16).read_to_end(&mut start)).is_ok()
            && image::guess_format(&start).is_ok()
}

/// Upright. The content tells the format.
pub fn decode(path: &Path) -> ImageResult<DynamicImage> {
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    // A header's claim must not be allocated unseen.
    image::Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}
