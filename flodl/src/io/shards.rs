//! A model's folder as Hugging Face lays it out: one file of weights, or several and an index.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{BufReader, Write};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::check_keys;
use super::source::{Source, without_mark};
use super::{Contents, Named, Notes, safetensors};
use crate::Tensor;
use crate::error::{ErrorKind, Result, Site, ensure};
use crate::raw::observe::{self, Event};
use crate::replace::replace;

const INDEX: &str = "model.safetensors.index.json";
/// In the order in which they are looked for.
const NAMES: [&str; 4] =
    ["model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"];
const LONGEST_INDEX: usize = 100_000_000;

/// The path itself, unless it is a folder.
pub(super) fn weights_in(path: &Path, site: Site) -> Result<PathBuf> {
    if !path.is_dir() {
        return Ok(path.to_owned());
    }
    let none = || {
        site.error(ErrorKind::Io, format!("{} has none of {}", path.display(), NAMES.join(", ")))
    };
    NAMES.iter().map(|name| path.join(name)).find(|file| file.exists()).ok_or_else(none)
}

/// For each key of an index, the name of its shard, which is a file beside the index.
fn homes(index: &Source<'_>, mut file: BufReader<File>) -> Result<BTreeMap<String, String>> {
    let text = index.up_to(LONGEST_INDEX, &mut file)?;
    let parse = || {
        let map = serde_json::from_slice::<Value>(without_mark(&text))?["weight_map"].take();
        serde_json::from_value::<BTreeMap<String, String>>(map)
    };
    let homes = parse().map_err(|error| {
        index.malformed(format!("is JSON with no `weight_map` of shards: {error}"))
    })?;
    match homes
        .values()
        .find(|name| Path::new(name).file_name().is_none_or(|file| *file != ***name))
    {
        Some(name) => Err(index.malformed(format!("names a shard outside its folder: {name}"))),
        None => Ok(homes),
    }
}

fn each_shard<T>(
    index: &Source<'_>,
    homes: &BTreeMap<String, String>,
    read_shard: impl Fn(&Source<'_>) -> Result<T>,
) -> Result<Vec<T>> {
    let read =
        |name| read_shard(&Source { path: &index.path.with_file_name(name), site: index.site });
    BTreeSet::from_iter(homes.values()).into_iter().map(read).collect()
}

/// Where shards differ, the first one counts.
pub(super) fn read_metadata(
    index: &Source<'_>,
    file: BufReader<File>,
    read_shard: impl Fn(&Source<'_>) -> Result<Notes>,
) -> Result<Notes> {
    let mut all = Notes::new();
    all.extend(each_shard(index, &homes(index, file)?, read_shard)?.into_iter().rev().flatten());
    Ok(all)
}

pub(super) fn read(
    index: &Source<'_>,
    file: BufReader<File>,
    read_shard: impl Fn(&Source<'_>) -> Result<Contents>,
) -> Result<Contents> {
    let (mut homes, mut all) = (homes(index, file)?, Contents::default());
    each_shard(index, &homes, read_shard)?.into_iter().for_each(|shard| all.append(shard));
    check_keys(&all.tensors, index.site)
        .map_err(|error| index.malformed(format!("has shards in which {}", error.message())))?;
    all.tensors.iter().for_each(|(key, _)| drop(homes.remove(key)));
    all.left_out.iter().for_each(|entry| drop(homes.remove(&entry.key)));
    match homes.first_key_value() {
        Some((key, name)) => Err(index.malformed(format!("puts {key} in {name}, which lacks it"))),
        None => Ok(all),
    }
}

/// Writes tensors into a folder as safetensors shards of about `shard_bytes` at most, and their index.
///
/// Several files cannot be replaced as one, so the folder must hold no weights yet. The index comes
/// last: a folder that has it is whole.
#[track_caller]
pub fn write_shards(
    folder: impl AsRef<Path>,
    tensors: &[(String, Tensor)],
    shard_bytes: usize,
) -> Result<()> {
    write(folder.as_ref(), tensors, shard_bytes, &Notes::new(), Site::here("write_shards"))
}

/// [`write_shards`], with metadata in each shard as [`write_safetensors_with`](super::write_safetensors_with) puts it.
#[track_caller]
pub fn write_shards_with(
    folder: impl AsRef<Path>,
    tensors: &[(String, Tensor)],
    shard_bytes: usize,
    metadata: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
) -> Result<()> {
    let site = Site::here("write_shards_with");
    write(folder.as_ref(), tensors, shard_bytes, &safetensors::users_notes(metadata, site)?, site)
}

fn write(
    folder: &Path,
    tensors: &[(String, Tensor)],
    shard_bytes: usize,
    notes: &Notes,
    site: Site,
) -> Result<()> {
    observe::report(site, Event::HostWork("writes a file"))?;
    let vacant = !NAMES[..2].iter().any(|name| fs::exists(folder.join(name)).unwrap_or(false));
    ensure!(vacant, site, Io, "{} holds weights already; choose another folder", folder.display());
    check_keys(tensors, site)?;
    let (originals, mut shards) = (safetensors::originals(tensors), Vec::<Named>::new());
    let (mut homes, mut room, mut total) = (Vec::new(), 0, 0_usize);
    for (place, entry @ (_, tensor)) in tensors.iter().enumerate() {
        let bytes = tensor.numel().saturating_mul(tensor.dtype().size());
        if originals[place] == place {
            if shards.is_empty() || bytes > room {
                shards.push(Vec::new());
                room = shard_bytes;
            }
            (room, total) = (room.saturating_sub(bytes), total.saturating_add(bytes));
        }
        // A tied key goes where its tensor is.
        homes.push(homes.get(originals[place]).copied().unwrap_or(shards.len() - 1));
        shards[homes[place]].push(entry.clone());
    }
    let name = |shard: usize| format!("model-{:05}-of-{:05}.safetensors", shard + 1, shards.len());
    for (shard, tensors) in shards.iter().enumerate() {
        safetensors::draft(&folder.join(name(shard)), tensors, notes.clone(), site)?.publish()?;
    }
    let stored = (0..tensors.len()).filter(|&place| originals[place] == place);
    let map = BTreeMap::from_iter(stored.map(|place| (&tensors[place].0, name(homes[place]))));
    let index = json!({ "metadata": { "total_size": total }, "weight_map": map });
    replace(&folder.join(INDEX), site, |out| Ok(writeln!(out, "{index:#}")?))
}
