//! Graphs as users describe them: by names, and unchecked until a predictor is made.

mod attr;
pub(crate) mod extent;
mod names;
mod origin;
mod unsupported;
mod value;

use std::collections::BTreeMap;
use std::mem;
use std::path::PathBuf;
use std::sync::Arc;

pub use self::attr::Attr;
pub(crate) use self::names::{Names, Target};
#[cfg(feature = "parquet")]
pub(crate) use self::origin::version;
pub(crate) use self::origin::{Digest, Origin};
pub(crate) use self::unsupported::Unsupported;
pub use self::value::{Dim, Input, ValueInfo};
pub(crate) use self::value::{container_name, item_types};
use crate::base::Device;
use crate::tensor::{DType, Tensor};

/// Inputs, constants and nodes, in any order, and the values to return.
///
/// A value is named by an input, by a constant, by `node.port`, by `node.0` for a position, or by
/// `node` alone for a node's first output.
///
/// ```
/// use opweave::{DType, Dim, Graph, Node, Tensor};
///
/// let graph = Graph::new()
///     .input("x", DType::F32, [Dim::from("batch"), Dim::from(2)])
///     .constant("weights", Tensor::new(&[2, 1], vec![0.5_f32, 2.0])?)
///     .node(Node::new("product", "MatMul").inputs(["x", "weights"]))
///     .node(Node::new("clipped", "Relu").input("X", "product.Y"))
///     .output("y", "clipped");
/// # Ok::<(), opweave::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Graph {
    pub(crate) inputs: Vec<Input>,
    pub(crate) constants: Vec<(String, Tensor)>,
    pub(crate) nodes: Vec<Node>,
    /// Each output's name, and the value that it returns.
    pub(crate) outputs: Vec<(String, String)>,
    /// What a model's file says of its outputs, in their order. Nothing relies on it.
    pub(crate) declared: Vec<ValueInfo>,
    pub(crate) unsupported: Unsupported,
    /// Constants that a run may be given other values for, as ONNX lets an input have an initializer.
    pub(crate) optional_inputs: Vec<Input>,
    /// Whether sizes of one name may differ all the same, as they may in an ONNX file.
    pub(crate) names_are_hints: bool,
    pub(crate) files: Vec<PathBuf>,
    /// Whether code has added to what was read from those.
    pub(crate) is_extended: bool,
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an input. Each run checks its type and shape.
    pub fn input(
        mut self,
        name: &str,
        dtype: DType,
        shape: impl IntoIterator<Item: Into<Dim>>,
    ) -> Self {
        let shape = Some(shape.into_iter().map(Into::into).collect());
        self.inputs.push(Input::new(name, dtype, shape));
        self
    }

    /// Adds an input of any rank and shape.
    pub fn input_of_any_shape(mut self, name: &str, dtype: DType) -> Self {
        self.inputs.push(Input::new(name, dtype, None));
        self
    }

    /// Adds an input that is a container, with [what it holds](Input::item_types) after its own type:
    /// `&[DType::Sequence, DType::F32]`, say.
    pub fn input_of(mut self, name: &str, types: &[DType]) -> Self {
        let (&dtype, items) = types.split_first().unwrap_or((&DType::None, &[]));
        self.inputs.push(Input { item_types: items.into(), ..Input::new(name, dtype, None) });
        self
    }

    /// Adds a constant, such as a weight.
    pub fn constant(mut self, name: &str, value: impl Into<Tensor>) -> Self {
        self.is_extended = !self.files.is_empty();
        self.constants.push((name.into(), value.into()));
        self
    }

    /// Adds a node.
    pub fn node(mut self, node: Node) -> Self {
        self.is_extended = !self.files.is_empty();
        self.nodes.push(node);
        self
    }

    /// Returns the value `source` from each run, under `name`.
    pub fn output(mut self, name: &str, source: &str) -> Self {
        self.outputs.push((name.into(), source.into()));
        self
    }

    /// Has runs return only these, in this order, so that nodes which only the rest need are left
    /// out. A name that is not an output's may be that of any value in the graph.
    pub fn only_outputs(mut self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let (outputs, declared) = (mem::take(&mut self.outputs), mem::take(&mut self.declared));
        for name in names {
            let name = name.as_ref();
            let at = outputs.iter().position(|(known, _)| known == name);
            let unknown = || ValueInfo { name: name.into(), ..ValueInfo::default() };
            self.declared.push(at.and_then(|at| declared.get(at).cloned()).unwrap_or_else(unknown));
            self = self.output(name, at.map_or(name, |at| &outputs[at].1));
        }
        self
    }

    /// The inputs that a run must be given.
    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    /// The files that [`load`](Self::load) read it from.
    #[doc(hidden)]
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }
}

/// A use of an operator, or of a whole graph.
#[derive(Clone, Debug)]
#[must_use]
pub struct Node {
    /// Names the node in messages, and its outputs unless `outputs` does.
    pub(crate) name: String,
    pub(crate) body: Body,
    /// `None` is the newest.
    pub(crate) opset: Option<i64>,
    pub(crate) attrs: BTreeMap<String, Attr>,
    /// The attributes whose text, as a pipeline gave it, looks like the name of a file.
    pub(crate) file_names: Vec<String>,
    /// The port, or `None` for the next position, and the value; an empty one omits the input.
    pub(crate) inputs: Vec<(Option<String>, String)>,
    pub(crate) outputs: Outputs,
    /// For a node of a custom domain in an ONNX model, if that declares them all.
    pub(crate) output_types: Vec<DType>,
    /// `None` is that of the model around it, or else the predictor's.
    pub(crate) device: Option<Device>,
    pub(crate) subgraphs: BTreeMap<String, Arc<Graph>>,
    /// The names that its subgraphs use of the graphs around them, each once.
    pub(crate) captures: Vec<String>,
}

#[derive(Clone, Debug)]
pub(crate) enum Body {
    Operator { domain: String, name: String },
    Graph(Arc<Graph>),
}

#[derive(Clone, Debug)]
pub(crate) enum Outputs {
    /// One for each of the operator's ports.
    Declared,
    /// This many, for an operator with optional or variadic outputs.
    Count(usize),
    /// As in ONNX, values with names of their own; an empty name leaves one unused. The node's
    /// name then names no value, and need not be unique.
    #[cfg_attr(not(feature = "onnx"), allow(dead_code))]
    Named(Vec<String>),
}

impl Node {
    /// A node that runs an operator: `MatMul` for a built-in, `text.Tokenize` for a plugin's.
    pub fn new(name: &str, operator: &str) -> Self {
        let (domain, operator) = operator.rsplit_once('.').unwrap_or(("", operator));
        Self::with_body(name, Body::Operator { domain: domain.into(), name: operator.into() })
    }

    /// A node that runs a whole graph, such as an ONNX model. Its ports are that graph's inputs
    /// and outputs.
    pub fn model(name: &str, graph: Graph) -> Self {
        Self::with_body(name, Body::Graph(Arc::new(graph)))
    }

    /// Feeds a port from the value `source`.
    pub fn input(mut self, port: &str, source: &str) -> Self {
        self.inputs.push((Some(port.into()), source.into()));
        self
    }

    /// Feeds the next ports in their order. An empty name omits an optional one.
    pub fn inputs(mut self, sources: impl IntoIterator<Item: Into<String>>) -> Self {
        self.inputs.extend(sources.into_iter().map(|source| (None, source.into())));
        self
    }

    /// Sets an attribute.
    pub fn attr(mut self, name: &str, value: impl Into<Attr>) -> Self {
        self.attrs.insert(name.into(), value.into());
        self
    }

    /// Gives `If`, `Loop`, `Scan` or `SequenceMap` one of its subgraphs, which may use any name of the
    /// graphs around it. Its inputs and outputs count by position, and its inputs take whatever
    /// type and shape the node gives them.
    ///
    /// ```
    /// use opweave::{Config, DType, Engine, Graph, Node, Tensor};
    ///
    /// let body = Graph::new()
    ///     .input_of_any_shape("trip", DType::I64)
    ///     .input_of_any_shape("go on", DType::Bool)
    ///     .input_of_any_shape("so far", DType::I64)
    ///     .node(Node::new("product", "Mul").inputs(["so far", "base"]))
    ///     .output("go on", "go on")
    ///     .output("product", "product");
    /// let graph = Graph::new()
    ///     .input_of_any_shape("exponent", DType::I64)
    ///     .constant("base", Tensor::scalar(3_i64))
    ///     .constant("one", Tensor::scalar(1_i64))
    ///     .node(Node::new("power", "Loop").inputs(["exponent", "", "one"]).subgraph("body", body))
    ///     .output("power", "power");
    /// let predictor = Engine::new(Config::default())?.predictor(graph)?;
    /// assert_eq!(predictor.run([("exponent", Tensor::scalar(4_i64))])?["power"], Tensor::scalar(81_i64));
    /// # Ok::<(), opweave::Error>(())
    /// ```
    pub fn subgraph(mut self, name: &str, graph: Graph) -> Self {
        self.subgraphs.insert(name.into(), Arc::new(graph));
        self.captures = self.subgraphs.values().flat_map(|graph| graph.outer_names()).collect();
        self.captures.sort_unstable();
        self.captures.dedup();
        self
    }

    /// Asks for a version of the operator's domain in place of the newest.
    pub fn opset(self, opset: i64) -> Self {
        Self { opset: Some(opset), ..self }
    }

    /// Asks an operator with optional or variadic outputs for this many.
    pub fn outputs(self, count: usize) -> Self {
        Self { outputs: Outputs::Count(count), ..self }
    }

    /// Puts the node, or all of a model's, on another device than the predictor's.
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    pub(crate) fn with_body(name: &str, body: Body) -> Self {
        let (opset, attrs, file_names, inputs, device, subgraphs, captures) = Default::default();
        let (name, outputs, output_types) = (name.into(), Outputs::Declared, vec![]);
        Self {
            name,
            body,
            opset,
            attrs,
            file_names,
            inputs,
            outputs,
            output_types,
            device,
            subgraphs,
            captures,
        }
    }
}
