//! Nodes and their attributes.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::rc::Rc;

use prost::bytes::Bytes;

use super::function::Function;
use super::proto::{self, AttributeType};
use super::subgraph::ParsedGraph;
use super::{Reader, blame, decode, domain, sparse, tensor, unsupported};
use crate::base::{Error, Result, ensure};
use crate::graph::extent::Extent;
use crate::graph::{Attr, Body, Node, Outputs};
use crate::tensor::Tensor;

/// Of one node. No known operator has more than three.
const MOST_SUBGRAPHS: usize = 8;

/// A node that is not in the graph yet. In a function, its names are still the function's own.
#[derive(Clone)]
pub(super) struct ParsedNode {
    pub(super) node: Node,
    /// Its further attributes, each with the one of the function's call that gives the value.
    pub(super) references: Vec<(String, String)>,
    /// Whether an attribute was left out as not supported.
    pub(super) has_unsupported: bool,
    pub(super) subgraphs: Vec<(String, Box<ParsedGraph>)>,
    pub(super) callee: Option<Rc<Function>>,
    pub(super) extent: Extent,
}

impl ParsedNode {
    pub(super) fn new(node: Node) -> Self {
        let (references, has_unsupported, subgraphs, callee, extent) = Default::default();
        Self { node, references, has_unsupported, subgraphs, callee, extent }
    }
}

/// The attributes of a node, or the defaults of a function.
#[derive(Default)]
pub(super) struct Attributes {
    pub(super) values: BTreeMap<String, Attr>,
    references: Vec<(String, String)>,
    /// Still encoded.
    pub(super) subgraphs: Vec<(String, Bytes)>,
    pub(super) has_unsupported: bool,
}

impl Reader<'_> {
    /// Reads the node at `index` of the main graph, or of the function of this number.
    pub(super) fn parse_node(
        &mut self,
        encoded: Bytes,
        index: usize,
        within: Option<usize>,
    ) -> Result<ParsedNode> {
        let mut extent = Extent::of_bytes(if within.is_some() { encoded.len() } else { 0 });
        let source: proto::Node = decode(encoded)?;
        let callee = self.library.find(&source).map(|number| self.function(number)).transpose()?;
        let (mut parsed, subgraphs) = self.unlinked(source, index, within)?;
        let mut inner = callee.as_ref().map(|callee| callee.extent);
        for (name, encoded) in subgraphs {
            if callee.is_some() {
                let place = format_args!("node `{}`: attribute `{name}`", parsed.node.name);
                self.supported::<()>(Err(unsupported("graphs as a function's attributes")), place)?;
                parsed.has_unsupported = true;
                continue;
            }
            let subgraph = self.parse_subgraph(encoded, within)?;
            inner.get_or_insert_default().add(subgraph.extent)?;
            parsed.subgraphs.push((name, subgraph));
        }
        extent.add(Extent::of_node(&parsed.node, inner))?;
        (parsed.callee, parsed.extent) = (callee, extent);
        Ok(parsed)
    }

    /// The node, and its subgraphs, which are still encoded.
    fn unlinked(
        &mut self,
        node: proto::Node,
        index: usize,
        within: Option<usize>,
    ) -> Result<(ParsedNode, Vec<(String, Bytes)>)> {
        // Without a name of its own it gets its first output's, which a model viewer can find.
        let name = [&node.name].into_iter().chain(&node.output).find(|name| !name.is_empty());
        let name = name.cloned().unwrap_or_else(|| format!("{}_{index}", node.op_type));
        let function = within.map(|number| self.library.name(number));
        let place = Place { function, node: Some(&name) };

        let domain = domain(&node.domain);
        // Exporters often forget to import a custom domain, which then gets its newest version.
        let opset = self.library.opset(domain, within);
        ensure!(!node.op_type.is_empty(), "{place}: the operator is missing");
        ensure!(opset.is_some() || !domain.is_empty(), "{place}: the model imports no ONNX opset");
        let Attributes { values: attrs, references, subgraphs, has_unsupported } =
            self.attributes(node.attribute, place)?;
        if let Some((name, _)) = references.first() {
            ensure!(within.is_some(), "{place}: attribute `{name}` refers to a function's");
        }

        let body = Body::Operator { domain: domain.into(), name: node.op_type };
        let inputs = node.input.into_iter().map(|source| (None, source)).collect();
        let outputs = Outputs::Named(node.output);
        let node = Node { opset, attrs, inputs, outputs, ..Node::with_body(&name, body) };
        Ok((ParsedNode { references, has_unsupported, ..ParsedNode::new(node) }, subgraphs))
    }

    pub(super) fn attributes(
        &mut self,
        encoded: Vec<Bytes>,
        place: Place<'_>,
    ) -> Result<Attributes> {
        let mut all = Attributes::default();
        for attr in encoded {
            let attr: proto::Attribute = decode(attr)?;
            let name = &attr.name;
            if !attr.ref_attr_name.is_empty() {
                all.references.push((attr.name, attr.ref_attr_name));
                continue;
            }
            let is_set =
                all.values.contains_key(name) || all.subgraphs.iter().any(|it| it.0 == *name);
            ensure!(!is_set, "{place}: attribute `{name}` is set twice");
            if let Some(graph) = attr.g {
                ensure!(
                    all.subgraphs.len() < MOST_SUBGRAPHS,
                    "{place}: it has over {MOST_SUBGRAPHS} subgraphs"
                );
                all.subgraphs.push((attr.name, graph));
                continue;
            }
            let value = self.attribute(&attr);
            match self.supported(value, format_args!("{place}: attribute `{name}`"))? {
                Some(value) => _ = all.values.insert(attr.name, value),
                None => all.has_unsupported = true,
            }
        }
        Ok(all)
    }

    fn attribute(&mut self, attr: &proto::Attribute) -> Result<Attr> {
        use AttributeType as Type;
        let mut tensor = |bytes: &Bytes| tensor::convert(decode(bytes.clone())?, &mut self.store);
        let kind =
            Type::try_from(attr.r#type).map_err(|_| Error::invalid("its type is unknown"))?;
        Ok(match kind {
            Type::Float => attr.f.into(),
            Type::Int => attr.i.into(),
            Type::String => attr.s[..].into(),
            Type::Tensor => tensor(&attr.t)?.into(),
            Type::Floats => Attr::numbers(attr.floats.iter().copied().map(f64::from).collect()),
            Type::Ints => Attr::numbers(attr.ints.clone()),
            Type::Strings => Attr::List(attr.strings.iter().map(|text| text[..].into()).collect()),
            Type::Tensors => attr.tensors.iter().map(tensor).collect::<Result<Vec<_>>>()?.into(),
            Type::Graph => return Err(Error::invalid("its graph is missing")),
            Type::Graphs => return Err(unsupported("lists of graphs")),
            Type::SparseTensor => {
                sparse::convert(&decode(attr.sparse_tensor.clone())?, &mut self.store)?.into()
            }
            Type::SparseTensors => return Err(unsupported("lists of sparse tensors")),
            // Only `Optional` has one, and none has no type here.
            Type::TypeProto => "a type".into(),
            Type::TypeProtos => return Err(unsupported("lists of types")),
        })
    }

    /// Adds a node whose names are the graph's: as it is, as a constant, or as a function's body.
    pub(super) fn add(
        &mut self,
        ParsedNode { mut node, has_unsupported, subgraphs, callee, .. }: ParsedNode,
    ) -> Result<()> {
        for (name, parsed) in subgraphs {
            node = node.subgraph(&name, self.finish_subgraph(parsed)?);
        }
        self.extent.add(Extent::of_node(&node, None))?;
        match (callee, &node.body) {
            (Some(function), _) => return self.inline(&function, &node, has_unsupported),
            (None, Body::Operator { domain, name }) if is_constant(domain, name) => {
                return self
                    .add_constant(&node, has_unsupported)
                    .map_err(blame("node", &node.name));
            }
            _ => {}
        }
        self.graph.unsupported.nodes.extend(has_unsupported.then_some(self.graph.nodes.len()));
        self.graph.nodes.push(node);
        Ok(())
    }

    fn add_constant(&mut self, node: &Node, has_unsupported: bool) -> Result<()> {
        let [output] = outputs(node) else {
            return Err(Error::invalid("a Constant has one output"));
        };
        if has_unsupported {
            self.graph.unsupported.constants.push(output.clone());
            return Ok(());
        }
        let only = node.attrs.first_key_value().filter(|_| node.attrs.len() == 1);
        let (name, value) = only.ok_or_else(|| Error::invalid("a Constant has one attribute"))?;
        let invalid = || Error::invalid(format_args!("attribute `{name}` is not a valid value"));
        let tensor = constant(name, value).ok_or_else(invalid)??;
        if name != "value" {
            self.extent.add(Extent::of_bytes(tensor.string_bytes()?))?; // they were copied
        }
        self.graph.constants.push((output.clone(), tensor));
        Ok(())
    }
}

/// Where attributes are, for messages.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub(super) function: Option<&'a str>,
    pub(super) node: Option<&'a str>,
}

impl Display for Place<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let parts = [("function", self.function), ("node", self.node)];
        let parts = parts.iter().filter_map(|&(what, name)| Some(format!("{what} `{}`", name?)));
        f.write_str(&parts.collect::<Vec<_>>().join(": "))
    }
}

/// The names of an ONNX node's outputs.
pub(super) fn outputs(node: &Node) -> &[String] {
    if let Outputs::Named(names) = &node.outputs { names } else { &[] }
}

fn is_constant(domain: &str, operator: &str) -> bool {
    (domain, operator) == ("", "Constant")
}

/// The value of a `Constant` node, unless its attribute has the wrong name or type.
fn constant(name: &str, value: &Attr) -> Option<Result<Tensor>> {
    fn each<'a, T>(all: &'a [Attr], read: impl Fn(&'a Attr) -> Option<T>) -> Option<Vec<T>> {
        all.iter().map(read).collect()
    }

    let list = value.as_list();
    let (kind, shape, elements) = match (value, &list) {
        (Attr::Tensor(tensor), _) => {
            return matches!(name, "value" | "sparse_value").then(|| Ok(tensor.clone()));
        }
        (_, Some(elements)) => (name.strip_suffix('s')?, &[elements.len()][..], &elements[..]),
        (element, None) => (name, &[][..], std::slice::from_ref(element)),
    };
    let float = |x: &Attr| if let &Attr::Float(x) = x { Some(x as f32) } else { None };
    let int = |x: &Attr| if let &Attr::Int(x) = x { Some(x) } else { None };
    let string = |x: &Attr| if let Attr::String(x) = x { Some(x.clone()) } else { None };
    match kind {
        "value_float" => Some(Tensor::new(shape, each(elements, float)?)),
        "value_int" => Some(Tensor::new(shape, each(elements, int)?)),
        "value_string" => Some(Tensor::from_strings(shape, &each(elements, string)?)),
        _ => None,
    }
}
