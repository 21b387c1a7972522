//! The zip archive that holds a graph and its tensors.

use std::collections::hash_map::{Entry, HashMap};
use std::io::{self, Seek, Write};
use std::path::Path;

use serde_json::{Map, json};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::graph::{Graph, Role};
use super::{json, samples};
use crate::error::{Result, Site};
use crate::io::{Draft, with_bytes};
use crate::raw::{Form, Handle, Layout, aten};
use crate::tensor::Tensor;

pub(super) fn write(path: &Path, graph: &Graph, site: Site) -> Result<()> {
    let draft = Draft::filled(path, site, |out| {
        let mut archive = Archive::new(out);
        archive.add("archive_format", b"pt2")?;
        archive.add("archive_version", b"0")?;
        archive.add(".data/version", b"6\n")?;
        archive.add("models/model.json", json::program(graph).to_string().as_bytes())?;
        archive.add("data/sample_inputs/model.pt", &samples::saved_inputs(graph, site)?)?;
        let state = [Role::Parameter, Role::Buffer];
        add_tensors(&mut archive, graph, state, ("weights", "weight"), site)?;
        let others = [Role::TransientBuffer, Role::Constant];
        add_tensors(&mut archive, graph, others, ("constants", "tensor"), site)?;
        archive.finish()
    });
    draft?.publish()
}

/// A file for each tensor with one of these roles, and their index. Tied ones share a file.
fn add_tensors(
    archive: &mut Archive<impl Write + Seek>,
    graph: &Graph,
    roles: [Role; 2],
    (folder, stem): (&str, &str),
    site: Site,
) -> Result<()> {
    let (mut files, mut index) = (HashMap::new(), Map::new());
    for own in graph.placeholders.iter().filter(|own| roles.contains(&own.role)) {
        let (tensor, is_param) = (&own.tensor, own.role == Role::Parameter);
        let next = format!("{stem}_{}", files.len());
        let (file, stored) = match files.entry(tensor.0.id()) {
            Entry::Occupied(tied) => tied.into_mut(),
            Entry::Vacant(new) => {
                let stored = archive.add_tensor(&format!("data/{folder}/{next}"), tensor, site)?;
                new.insert((next, stored))
            }
        };
        let requires_grad = is_param && tensor.requires_grad();
        let entry = json!({
            "path_name": file,
            "is_param": is_param,
            "use_pickle": false,
            "tensor_meta": json::tensor_meta(tensor.dtype(), &stored.layout, requires_grad),
        });
        index.insert(own.key.clone(), entry);
    }
    let name = format!("data/{folder}/model_{folder}_config.json");
    archive.add(&name, json!({"config": index}).to_string().as_bytes())
}

/// As PyTorch writes them: one folder of uncompressed files, each aligned so that it can be mapped.
pub(super) struct Archive<W: Write + Seek>(ZipWriter<W>);

impl<W: Write + Seek> Archive<W> {
    pub fn new(out: W) -> Self {
        Self(ZipWriter::new(out))
    }

    pub fn add(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::Stored)
            .large_file(bytes.len() >= u32::MAX as usize)
            .with_alignment(64);
        self.0.start_file(format!("archive/{name}"), options).map_err(io::Error::from)?;
        Ok(self.0.write_all(bytes)?)
    }

    /// Adds the memory from a tensor's first element to its last, and tells how to read that. On the CPU, no
    /// copy is made, whatever the strides.
    pub fn add_tensor(&mut self, name: &str, tensor: &Tensor, site: Site) -> Result<Form> {
        let plain: Handle = aten!(site => "resolve_conj", tensor.detach()?)?;
        let plain: Handle = aten!(site => "resolve_neg", plain)?;
        let form = Form::of(&plain);
        let sizes = vec![form.span() / form.element_size()];
        let flat = Layout { sizes, strides: vec![1], offset: form.layout.offset };
        let flat = Tensor(plain.viewed_as(&Form::new(tensor.dtype(), flat), site)?);
        with_bytes(&flat, site, |bytes| self.add(name, bytes))??;
        Ok(form.at_start())
    }

    pub fn finish(mut self) -> Result<()> {
        self.add("byteorder", b"little")?;
        Ok(self.0.finish().map(drop).map_err(io::Error::from)?)
    }
}
