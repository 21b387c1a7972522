//! Reading a text file, however it was saved.

use std::path::Path;

use crate::command::Fallible;

/// UTF-8, or UTF-16 with a byte order mark, with any line ends.
pub fn read_text(path: &Path) -> Fallible<String> {
    let bytes = std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed || text.contains('\0') {
        Err(format!("{} is not text in UTF-8; save it so", path.display()))?;
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
