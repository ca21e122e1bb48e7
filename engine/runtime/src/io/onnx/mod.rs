//! Reads an ONNX model into a graph, in which the calls of local functions are written out.
//!
//! What is wrong ends the reading. What is merely not supported is noted in the graph.

mod function;
mod node;
mod outline;
mod proto;
mod sparse;
mod store;
mod subgraph;
mod tensor;
#[cfg(test)]
mod tests;
mod value;

use std::collections::{HashMap, HashSet};
use std::{fmt, mem};

use prost::Message;
use prost::bytes::Bytes;

use self::function::Library;
use self::store::Store;
use self::value::{declared_input, declared_output, optional_input};
use super::location::Location;
use crate::base::{Error, ErrorKind, Result};
use crate::graph::extent::{Extent, check_node_count};
use crate::graph::{Graph, ValueInfo};
use crate::tensor::Tensor;

/// Before this version of the format, every initializer had to be listed as an input.
const OPTIONAL_INPUTS_SINCE: i64 = 4;

pub(super) fn read(location: &Location) -> Result<Graph> {
    let (store, outline) = Store::open(location)?;
    let proto::Model { ir_version, graph, opset_import, functions } = decode(outline)?;
    let source = graph.ok_or_else(|| Error::invalid("not an ONNX model: it has no graph"))?;
    check_node_count(source.node.len())?;
    let library = Library::new(&opset_import, &functions)?;
    let (graph, extent, nesting) = Default::default();
    let mut reader = Reader { store, library, graph, extent, nesting };

    reader.initializers(source.initializer, source.sparse_initializer)?;
    reader.inputs(source.input, ir_version >= OPTIONAL_INPUTS_SINCE)?;
    let mut expected = Extent::default();
    for (index, node) in source.node.into_iter().enumerate() {
        let parsed = reader.parse_node(node, index, None)?;
        expected.add(parsed.extent).map_err(blame("node", &parsed.node.name))?;
        reader.add(parsed)?;
    }
    value::note_output_types(&mut reader.graph, source.value_info.iter().chain(&source.output));
    reader.outputs(source.output)?;
    Ok(Graph { names_are_hints: true, files: reader.store.into_files(), ..reader.graph })
}

struct Reader<'m> {
    store: Store<'m>,
    library: Library<'m>,
    /// The graph or subgraph that is being read.
    graph: Graph,
    /// That of the nodes and calls so far, with the names and attributes that they were given.
    extent: Extent,
    /// How many subgraphs are being read.
    nesting: usize,
}

impl Reader<'_> {
    fn initializers(&mut self, dense: Vec<Bytes>, sparse: Vec<Bytes>) -> Result<()> {
        for initializer in dense {
            let mut initializer: proto::Tensor = decode(initializer)?;
            let name = mem::take(&mut initializer.name);
            let value = tensor::convert(initializer, &mut self.store);
            self.initializer(name, value)?;
        }
        for initializer in sparse {
            let initializer: proto::SparseTensor = decode(initializer)?;
            let proto::Tensor { name, .. } = decode(initializer.values.clone())?;
            let value = sparse::convert(&initializer, &mut self.store);
            self.initializer(name, value)?;
        }
        Ok(())
    }

    fn initializer(&mut self, name: String, value: Result<Tensor>) -> Result<()> {
        match self.supported(value, format_args!("initializer `{name}`"))? {
            Some(value) => self.graph.constants.push((name, value)),
            None => self.graph.unsupported.constants.push(name),
        }
        Ok(())
    }

    fn inputs(&mut self, inputs: Vec<Bytes>, may_be_optional: bool) -> Result<()> {
        let supported =
            self.graph.constants.iter().map(|(name, it)| (name.clone(), Some(it.clone())));
        let others = self.graph.unsupported.constants.iter().map(|name| (name.clone(), None));
        let mut constants: HashMap<_, _> = supported.chain(others).collect();
        for info in inputs {
            let info: proto::ValueInfo = decode(info)?;
            if let Some(default) = constants.get_mut(&info.name) {
                // Taken, so that one which is listed twice counts once.
                let default = default.take().filter(|_| may_be_optional);
                self.graph.optional_inputs.extend(default.map(|it| optional_input(&info, &it)));
                continue;
            }
            match self.supported(declared_input(&info), format_args!("input `{}`", info.name))? {
                Some(input) => self.graph.inputs.push(input),
                None => self.graph.unsupported.inputs.push(info.name),
            }
        }
        Ok(())
    }

    fn outputs(&mut self, outputs: Vec<Bytes>) -> Result<()> {
        let mut seen = HashSet::new();
        for info in outputs {
            let info: proto::ValueInfo = decode(info)?;
            if !seen.insert(info.name.clone()) {
                continue;
            }
            let declared =
                self.supported(declared_output(&info), format_args!("output `{}`", info.name))?;
            let unknown = || ValueInfo { name: info.name.clone(), ..ValueInfo::default() };
            self.graph.declared.push(declared.unwrap_or_else(unknown));
            self.graph.outputs.push((info.name.clone(), info.name));
        }
        Ok(())
    }

    /// Notes what is not supported in the graph, and passes on any other error with its place.
    fn supported<T>(&mut self, result: Result<T>, place: impl fmt::Display) -> Result<Option<T>> {
        match result {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                let reasons = &mut self.graph.unsupported.reasons;
                reasons.entry(error.to_string()).or_insert_with(|| place.to_string());
                Ok(None)
            }
            result => result.map(Some).map_err(|error| error.context(place)),
        }
    }
}

/// The version of each domain that a model or a function imports.
type Opsets<'m> = HashMap<&'m str, i64>;

fn opsets(imports: &[proto::OperatorSet]) -> Opsets<'_> {
    imports.iter().map(|set| (domain(&set.domain), set.version)).collect()
}

fn domain(name: &str) -> &str {
    if name == "ai.onnx" { "" } else { name }
}

fn decode<M: Message + Default>(bytes: Bytes) -> Result<M> {
    M::decode(bytes).map_err(damaged)
}

fn damaged(cause: impl fmt::Display) -> Error {
    Error::invalid(format_args!("not an ONNX model, or damaged or cut short ({cause})"))
}

fn blame(what: &str, name: &str) -> impl Fn(Error) -> Error {
    move |error| error.context(format_args!("{what} `{name}`"))
}

fn unsupported(things: &str) -> Error {
    Error::unsupported(format_args!("{things} are not supported"))
}
