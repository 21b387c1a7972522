//! Reading a model's settings, and refusing those that an example does not implement.

use std::fmt::Display;
use std::fs;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::command::Fallible;

/// Reads a JSON file in which each key of `fixed` is absent, or has the value that it has there.
pub fn read_config<T: DeserializeOwned>(path: &Path, fixed: Value) -> Fallible<T> {
    let fault = |error: &dyn Display| format!("{}: {error}", path.display());
    let text = fs::read_to_string(path).map_err(|error| fault(&error))?;
    let text = text.trim_start_matches('\u{feff}');
    let all: Value = serde_json::from_str(text).map_err(|error| fault(&error))?;
    for (key, only) in fixed.as_object().into_iter().flatten() {
        if let Some(found) = all.get(key).filter(|found| *found != only) {
            Err(fault(&format!("{key} is {found}, and only {only} is implemented")))?;
        }
    }
    // From the text, so that an error has a line.
    Ok(serde_json::from_str(text).map_err(|error| fault(&error))?)
}
