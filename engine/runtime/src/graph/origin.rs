//! What a predictor remembers of its graph.

use std::fs;
use std::path::{self, Path, PathBuf};
use std::time::SystemTime;

use xxhash_rust::xxh64::Xxh64;

use super::{Attr, Body, Graph};
use crate::tensor::{DType, Tensor};

/// A file's size and time, if it exists.
type Version = Option<(u64, SystemTime)>;

pub(crate) fn version(file: &Path) -> Version {
    fs::metadata(file).and_then(|it| Ok((it.len(), it.modified()?))).ok()
}

#[derive(Default)]
#[cfg_attr(not(feature = "parquet"), allow(dead_code))]
pub(crate) struct Origin {
    /// Those that it and its models were read from. They are hashed only if a job needs that.
    pub(crate) files: Vec<(PathBuf, Version)>,
    /// A hash of the parts that were built in code.
    pub(crate) built: u64,
    /// The names of its nodes that are models.
    pub(crate) models: Vec<String>,
}

impl Origin {
    pub(crate) fn of(graph: &Graph) -> Self {
        let (mut files, mut digest, mut open) = (vec![], Digest::default(), vec![graph]);
        while let Some(graph) = open.pop() {
            let paths = graph.files.iter().flat_map(path::absolute);
            files.extend(paths.map(|it| (it.clone(), version(&it))));
            if graph.files.is_empty() || graph.is_extended {
                digest.add_graph(graph, &mut open);
            }
        }
        let models = graph.nodes.iter().filter(|node| matches!(node.body, Body::Graph(_)));
        Self { files, built: digest.finish(), models: models.map(|it| it.name.clone()).collect() }
    }
}

/// A hash that is the same in every process and version.
#[derive(Default)]
pub(crate) struct Digest(Xxh64);

impl Digest {
    pub(crate) fn add(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.update(&(bytes.as_ref().len() as u64).to_le_bytes());
        self.0.update(bytes.as_ref());
        self
    }

    pub(crate) fn add_tensor(&mut self, tensor: &Tensor) {
        self.add(tensor.to_string());
        match tensor.dtype() {
            DType::String => tensor.strings().into_iter().flatten().for_each(|it| _ = self.add(it)),
            DType::Map | DType::Sequence => {
                tensor.all_parts().iter().for_each(|it| self.add_tensor(it))
            }
            _ => _ = self.add(tensor.bytes().unwrap_or_default()),
        }
    }

    fn add_attr(&mut self, attr: &Attr) {
        match attr {
            Attr::Bool(it) => _ = self.add([u8::from(*it)]),
            Attr::Int(it) => _ = self.add(it.to_le_bytes()),
            Attr::Float(it) => _ = self.add(it.to_le_bytes()),
            Attr::String(it) => _ = self.add(it),
            Attr::Tensor(it) | Attr::Numbers(it) => self.add_tensor(it),
            Attr::List(all) => all.iter().for_each(|it| self.add_attr(it)),
        }
    }

    /// It leaves the graphs inside it in `open`.
    fn add_graph<'g>(&mut self, graph: &'g Graph, open: &mut Vec<&'g Graph>) {
        graph.inputs.iter().for_each(|input| _ = self.add(input.name()).add(input.dtype().name()));
        graph.constants.iter().for_each(|(name, value)| self.add(name).add_tensor(value));
        graph.outputs.iter().for_each(|(name, source)| _ = self.add(name).add(source));
        for node in &graph.nodes {
            self.add(&node.name).add(node.opset.unwrap_or(0).to_le_bytes());
            match &node.body {
                Body::Operator { domain, name } => _ = self.add(domain).add(name),
                Body::Graph(model) => open.push(model),
            }
            for (port, value) in &node.inputs {
                self.add(port.as_deref().unwrap_or("")).add(value);
            }
            node.attrs.iter().for_each(|(name, attr)| self.add(name).add_attr(attr));
            open.extend(node.subgraphs.values().map(|it| &**it));
        }
    }

    pub(crate) fn finish(&self) -> u64 {
        self.0.digest()
    }
}
