//! Reads an ONNX model into a graph, in which the calls of local functions are written out.
//!
//! What is wrong ends the reading. What is merely not supported is noted in the graph.

mod function;
mod node;
mod outline;
mod proto;
mod store;
mod tensor;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::{fmt, mem};

use prost::Message;
use prost::bytes::Bytes;

use self::function::Library;
use self::proto::Kind;
use self::store::Store;
use super::location::Location;
use crate::base::{Error, ErrorKind, Result};
use crate::graph::extent::{Extent, check_node_count};
use crate::graph::{Dim, Graph, Input, ValueInfo};
use crate::tensor::{Tensor, check_rank};

/// Before this version of the format, every initializer had to be listed as an input.
const OPTIONAL_INPUTS_SINCE: i64 = 4;

pub(super) fn read(location: &Location) -> Result<Graph> {
    let (store, outline) = Store::open(location)?;
    let proto::Model { ir_version, graph, opset_import, functions } = decode(outline)?;
    let source = graph.ok_or_else(|| Error::invalid("not an ONNX model: it has no graph"))?;
    check_node_count(source.node.len())?;
    let library = Library::new(&opset_import, &functions)?;
    let mut reader = Reader { store, library, graph: Graph::new(), extent: Extent::default() };

    reader.initializers(source.initializer, source.sparse_initializer)?;
    reader.inputs(source.input, ir_version >= OPTIONAL_INPUTS_SINCE)?;
    let mut expected = Extent::default();
    for (index, node) in source.node.into_iter().enumerate() {
        let parsed = reader.parse_node(node, index, None)?;
        expected.add(parsed.extent).map_err(blame("node", &parsed.node.name))?;
        reader.add(parsed)?;
    }
    reader.outputs(source.output)?;
    Ok(Graph { names_are_hints: true, files: reader.store.into_files(), ..reader.graph })
}

struct Reader<'m> {
    store: Store<'m>,
    library: Library<'m>,
    graph: Graph,
    /// That of the nodes and calls so far, with the names and attributes that they were given.
    extent: Extent,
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
            let proto::SparseTensor { values } = decode(initializer)?;
            let proto::Tensor { name, .. } = decode(values)?;
            self.initializer(name, Err(unsupported("sparse tensors")))?;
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
            let input = declared(&info).and_then(|ValueInfo { name, dtype, shape }| {
                let dtype = dtype.ok_or_else(|| Error::invalid("the type is missing"))?;
                Ok(Input { name, dtype, shape })
            });
            match self.supported(input, format_args!("input `{}`", info.name))? {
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
                self.supported(declared(&info), format_args!("output `{}`", info.name))?;
            let unknown = || ValueInfo { name: info.name.clone(), dtype: None, shape: None };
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

/// What is declared of an input or an output, which must be a tensor.
fn declared(info: &proto::ValueInfo) -> Result<ValueInfo> {
    let tensor = match info.r#type.as_ref().and_then(|declared| declared.value.as_ref()) {
        None => &proto::TensorType::default(),
        Some(Kind::Tensor(tensor)) => tensor,
        Some(Kind::Sequence(_)) => return Err(unsupported("sequences")),
        Some(Kind::Map(_)) => return Err(unsupported("maps")),
        Some(Kind::Opaque(_)) => return Err(unsupported("opaque values")),
        Some(Kind::SparseTensor(_)) => return Err(unsupported("sparse tensors")),
        Some(Kind::Optional(_)) => return Err(unsupported("optional values")),
    };
    let shape = tensor.shape.as_ref().map(|shape| &shape.dim);
    check_rank(shape.map_or(0, Vec::len))?;
    // Some exporters write -1 for an unknown size, or one word for sizes that have nothing in common.
    let dim = |dim: &proto::Dimension| match dim.dim_value.map(usize::try_from) {
        Some(Ok(size)) => Dim::Fixed(size),
        _ if ["", "-1", "*", "None", "unk"].contains(&&*dim.dim_param) => Dim::Any,
        _ => Dim::from(&*dim.dim_param),
    };
    Ok(ValueInfo {
        name: info.name.clone(),
        dtype: (tensor.elem_type != 0)
            .then(|| tensor::element_type(tensor.elem_type))
            .transpose()?,
        shape: shape.map(|dims| dims.iter().map(dim).collect()),
    })
}

/// An input that has an initializer. A declared shape that the initializer does not fit is ignored.
fn optional_input(info: &proto::ValueInfo, default: &Tensor) -> Input {
    let sizes = default.shape();
    let fits = |(dim, size): (&Dim, _)| !matches!(dim, Dim::Fixed(fixed) if fixed != size);
    let shape = declared(info).ok().and_then(|declared| declared.shape);
    let shape = shape.filter(|dims| dims.len() == sizes.len() && dims.iter().zip(sizes).all(fits));
    Input { name: info.name.clone(), dtype: default.dtype(), shape }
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
