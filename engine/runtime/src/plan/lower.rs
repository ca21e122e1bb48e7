//! Resolves names and operators, inlines models, and puts the nodes in an order that can run.

use std::collections::{HashMap, HashSet};
use std::mem;

use opweave_abi as abi;
use smallvec::SmallVec;

use super::bind::{arrange, bind};
use super::control::{Control, Kind, Subgraph};
use super::usage::Usage;
use super::{Expectation, Flat, FlatNode, ValueId};
use crate::base::{Device, Error, Result, ensure, list};
use crate::graph::extent::check_subgraph_depth;
use crate::graph::{Body, Dim, Graph, Input, Names, Node, Outputs, Target};
use crate::operator::Catalog;
use crate::operator::host::{Known, NodeSpec};
use crate::tensor::{Tensor, check_rank};

pub(super) fn lower(graph: &Graph, catalog: &Catalog, feeds_optional: bool) -> Result<Flat> {
    Usage::of(graph)?.check(catalog)?;
    lower_supported(graph, catalog, feeds_optional)
}

/// Lowers what the engine supports of a graph that is within the limits. Nothing is known of the
/// values that come from the rest.
pub(super) fn lower_supported(
    graph: &Graph,
    catalog: &Catalog,
    feeds_optional: bool,
) -> Result<Flat> {
    let (flat, mutated, device, nodes, depth) = Default::default();
    let mut lowering = Lowering { catalog, flat, mutated, device, nodes, depth };
    let mut symbols = HashMap::new();
    let optional = graph.optional_inputs.iter().filter(|_| feeds_optional);
    for input in graph.inputs.iter().chain(optional) {
        let known = known_input(input, Some(&mut symbols).filter(|_| !graph.names_are_hints));
        lowering.add_value(
            known.map_err(|error| error.context(format_args!("input `{}`", input.name)))?,
        );
    }
    let inputs = (0..lowering.flat.values.len()).map(Some).collect();
    check_outputs(graph)?;
    let outputs = lowering.graph(graph, "", inputs, &Captures::new())?;
    ensure!(!outputs.is_empty(), "the graph has no outputs");
    lowering.flat.outputs = outputs.into_iter().map(|(name, value)| (name.into(), value)).collect();
    Ok(lowering.flat)
}

fn check_outputs(graph: &Graph) -> Result<()> {
    let mut seen = HashSet::new();
    for (name, _) in &graph.outputs {
        ensure!(seen.insert(name), "the output `{name}` is defined twice");
    }
    Ok(())
}

/// Without `symbols`, a size's name says nothing.
fn known_input<'a>(
    input: &'a Input,
    mut symbols: Option<&mut HashMap<&'a str, i64>>,
) -> Result<Known> {
    check_rank(input.shape.as_ref().map_or(0, Vec::len))?;
    if input.is_optional {
        return Ok(Known::default());
    }
    let mut size = |dim: &'a Dim| match dim {
        Dim::Fixed(size) => i64::try_from(*size).map_err(|_| Error::invalid("a size is too large")),
        Dim::Named(name) => Ok(symbols.as_mut().map_or(-1, |symbols| {
            let unused = -2 - symbols.len() as i64;
            *symbols.entry(name).or_insert(unused)
        })),
        Dim::Any => Ok(-1),
    };
    let shape = input
        .shape
        .as_ref()
        .map(|shape| shape.iter().map(&mut size).collect::<Result<SmallVec<_>>>());
    Ok(Known { dtype: Some(input.dtype), shape: shape.transpose()?, constant: None })
}

struct Lowering<'r> {
    catalog: &'r Catalog,
    flat: Flat,
    /// For a value that a node has mutated: the value that later nodes see in its place.
    mutated: HashMap<ValueId, ValueId>,
    /// That of the innermost node being lowered that names one.
    device: Option<Device>,
    /// How many nodes have been lowered, and in how many subgraphs the current one is.
    nodes: u64,
    depth: usize,
}

/// The values that a subgraph uses of the graphs around it.
type Captures<'g> = HashMap<&'g str, ValueId>;

/// The outputs of a node that has been lowered.
#[derive(Clone)]
enum Ports<'g> {
    /// Those of the flat node at this position.
    Operator(usize),
    /// A model's, and their positions by name.
    Model(Vec<(&'g str, ValueId)>, HashMap<&'g str, usize>),
    /// Those of a node that is not supported.
    Unknown,
}

/// The values of one use of a graph.
struct Values<'c, 'g> {
    captures: &'c Captures<'g>,
    names: Names<'g>,
    inputs: Vec<ValueId>,
    constants: Vec<ValueId>,
    /// Each node's outputs, once it has been lowered.
    nodes: Vec<Option<Ports<'g>>>,
}

impl Lowering<'_> {
    fn add_value(&mut self, known: Known) -> ValueId {
        self.flat.values.push(known);
        self.flat.values.len() - 1
    }

    /// The value as the mutations so far have left it.
    fn latest(&mut self, first: ValueId) -> ValueId {
        let mut value = first;
        while let Some(&next) = self.mutated.get(&value) {
            value = next;
        }
        if value != first {
            self.mutated.insert(first, value);
        }
        value
    }

    /// The value of a name whose node, if it has one, has been lowered.
    fn value<'g>(&mut self, values: &Values<'_, 'g>, name: &'g str) -> Result<ValueId> {
        let target = match (values.names.find(name), values.captures.get(name)) {
            (Err(_), Some(&captured)) => return Ok(captured),
            (target, _) => target?,
        };
        let value = match target {
            Target::Input(at) => values.inputs[at],
            Target::Constant(at) => values.constants[at],
            Target::Unsupported => self.add_value(Known::default()),
            Target::Position(node, at) => self.output(&values.nodes[node], name, None, Some(at))?,
            Target::Port(node, port) => {
                self.output(&values.nodes[node], name, Some(port), port.parse().ok())?
            }
        };
        Ok(self.latest(value))
    }

    /// A node's output, by its port's name or else by its position.
    fn output(
        &mut self,
        ports: &Option<Ports<'_>>,
        name: &str,
        port: Option<&str>,
        position: Option<usize>,
    ) -> Result<ValueId> {
        let found = match ports {
            None | Some(Ports::Unknown) => Ok(self.add_value(Known::default())),
            Some(Ports::Operator(at)) => {
                let FlatNode { spec, outputs, .. } = &self.flat.nodes[*at];
                let ports = spec.operator.info.outputs.iter().take(spec.num_outputs);
                let ports = ports.map(|port| port.name.as_str());
                let at = ports.clone().position(|known| Some(known) == port).or(position);
                at.and_then(|at| outputs[..spec.num_outputs].get(at).copied())
                    .ok_or_else(|| list(ports))
            }
            Some(Ports::Model(outputs, positions)) => {
                let at = port.and_then(|port| positions.get(port).copied()).or(position);
                at.and_then(|at| Some(outputs.get(at)?.1))
                    .ok_or_else(|| list(outputs.iter().map(|(port, _)| port)))
            }
        };
        found.map_err(|known| {
            Error::invalid(format_args!("`{name}` does not exist; that node's outputs are {known}"))
        })
    }

    /// Lowers a graph's nodes in their own order, except that each waits for those that it reads.
    /// `given` has a value for each input, and then perhaps for some optional ones.
    fn graph<'g>(
        &mut self,
        graph: &'g Graph,
        prefix: &str,
        given: Vec<Option<ValueId>>,
        captures: &Captures<'g>,
    ) -> Result<Vec<(&'g str, ValueId)>> {
        let names = Names::of(graph)?;
        let constant = |(_, tensor): &(_, Tensor)| self.add_value(Known::constant(tensor.clone()));
        let mut constants: Vec<_> = graph.constants.iter().map(constant).collect();
        let (required, optional) = given.split_at(graph.inputs.len());
        for (input, value) in graph.optional_inputs.iter().zip(optional) {
            if let (Target::Constant(at), &Some(value)) = (names.find(&input.name)?, value) {
                constants[at] = value;
            }
        }
        let inputs = required.iter().flatten().copied().collect();
        let nodes = vec![None; graph.nodes.len()];
        let mut values = Values { captures, names, inputs, constants, nodes };

        let mut is_open = vec![false; graph.nodes.len()];
        // Each entry is a node, and how many of its inputs have been looked at.
        let mut path: Vec<_> = (0..graph.nodes.len()).rev().map(|at| (at, 0)).collect();
        while let Some((at, seen)) = path.pop() {
            if values.nodes[at].is_some() {
                continue;
            }
            is_open[at] = true;
            let node = &graph.nodes[at];
            let in_node =
                |error: Error| error.context(format_args!("node `{prefix}{}`", node.name));
            let source = node.inputs.get(seen).map(|(_, source)| source);
            let Some(source) = source.or_else(|| node.captures.get(seen - node.inputs.len()))
            else {
                let captures =
                    node.captures.iter().map(|name| Ok((&**name, self.value(&values, name)?)));
                let captures = captures.collect::<Result<_>>().map_err(in_node)?;
                let inputs = node.inputs.iter().map(|(_, source)| {
                    (!source.is_empty()).then(|| self.value(&values, source)).transpose()
                });
                let inputs = inputs.collect::<Result<_>>().map_err(in_node)?;
                let outer = self.device;
                self.device = node.device.or(outer);
                values.nodes[at] = Some(match graph.unsupported.nodes.contains(&at) {
                    true => Ports::Unknown,
                    false => {
                        self.node(node, format!("{prefix}{}", node.name), inputs, &captures)?
                    }
                });
                self.device = outer;
                continue;
            };
            path.push((at, seen + 1));
            if !source.is_empty()
                && let Ok(Target::Position(from, _) | Target::Port(from, _)) =
                    values.names.find(source)
                && values.nodes[from].is_none()
            {
                if is_open[from] {
                    let why = format!("it depends on itself, through `{source}`");
                    return Err(in_node(Error::invalid(why)));
                }
                path.push((from, 0));
            }
        }
        let output = |(name, source): &'g (String, String)| {
            let in_output = |error: Error| error.context(format_args!("output `{prefix}{name}`"));
            Ok((name.as_str(), self.value(&values, source).map_err(in_output)?))
        };
        graph.outputs.iter().map(output).collect()
    }

    /// Lowers one node, whose `values` match its list of inputs.
    fn node<'g>(
        &mut self,
        node: &'g Node,
        name: String,
        values: Vec<Option<ValueId>>,
        captures: &Captures<'g>,
    ) -> Result<Ports<'g>> {
        match &node.body {
            Body::Graph(model) if !model.unsupported.inputs.is_empty() => Ok(Ports::Unknown),
            Body::Graph(model) => self.model(node, &name, model, values),
            Body::Operator { domain, name: operator } => {
                let Some((operator, opset)) = self.catalog.get(domain, operator, node.opset) else {
                    return Ok(Ports::Unknown);
                };
                let name = name.into();
                let mut spec = NodeSpec { name, operator, opset, attrs: vec![], num_outputs: 0 };
                let inputs = bind(node, &mut spec, values).map_err(|error| spec.blame(error))?;
                let (number, device) = (self.nodes, self.device);
                self.nodes += 1;
                let (is_kept, outputs, control) = Default::default();
                let mut flat = FlatNode {
                    spec,
                    number,
                    is_kept,
                    has_channels_last: false,
                    inputs,
                    outputs,
                    device,
                    control,
                };
                if !node.subgraphs.is_empty() {
                    self.control(node, &mut flat, captures)
                        .map_err(|error| flat.spec.blame(error))?;
                }
                Ok(self.operator(flat))
            }
        }
    }

    fn control<'g>(
        &mut self,
        node: &'g Node,
        flat: &mut FlatNode,
        captures: &Captures<'g>,
    ) -> Result<()> {
        self.depth += 1;
        check_subgraph_depth(self.depth)?;
        let (prefix, names) = (format!("{}/", flat.spec.name), flat.spec.operator.info.subgraphs());
        let subgraphs =
            names.iter().map(|&name| self.subgraph(&node.subgraphs[name], &prefix, captures));
        let subgraphs = subgraphs.collect::<Result<Vec<_>>>()?;
        self.depth -= 1;
        let kind = Kind::of(flat, &subgraphs, matches!(node.outputs, Outputs::Declared))?;
        flat.control = Some(Box::new(Control { kind, subgraphs }));
        Ok(())
    }

    fn subgraph<'g>(
        &mut self,
        graph: &'g Graph,
        prefix: &str,
        captures: &Captures<'g>,
    ) -> Result<Subgraph> {
        let first = self.flat.values.len();
        let inputs: Vec<_> =
            graph.inputs.iter().map(|_| self.add_value(Known::default())).collect();
        let mut flat = Flat::default();
        let mut swap = |lowering: &mut Self| {
            mem::swap(&mut lowering.flat.nodes, &mut flat.nodes);
            mem::swap(&mut lowering.flat.expectations, &mut flat.expectations);
        };
        swap(self);
        let mutated = mem::take(&mut self.mutated);
        let outputs =
            self.graph(graph, prefix, inputs.iter().copied().map(Some).collect(), captures)?;
        ensure!(
            mem::replace(&mut self.mutated, mutated).keys().all(|&value| value >= first),
            "a subgraph cannot mutate a value of a graph around it"
        );
        swap(self);
        flat.outputs = outputs.into_iter().map(|(name, value)| (name.into(), value)).collect();
        Ok(Subgraph::new(graph, flat, inputs))
    }

    /// Gives a node its outputs, and adds it.
    fn operator(&mut self, mut node: FlatNode) -> Ports<'static> {
        let FlatNode { spec: NodeSpec { operator, num_outputs, .. }, inputs, outputs, .. } =
            &mut node;
        outputs.extend((0..*num_outputs).map(|_| self.add_value(Known::default())));
        for (position, input) in inputs.iter().enumerate() {
            if let Some(input) = input.filter(|_| operator.input(position).has(abi::PORT_MUTATED)) {
                let changed = self.add_value(Known::default());
                self.mutated.insert(input, changed);
                outputs.push(changed);
            }
        }
        self.flat.nodes.push(node);
        Ports::Operator(self.flat.nodes.len() - 1)
    }

    fn model<'g>(
        &mut self,
        node: &Node,
        name: &str,
        model: &'g Graph,
        values: Vec<Option<ValueId>>,
    ) -> Result<Ports<'g>> {
        let declared = || model.inputs.iter().chain(&model.optional_inputs);
        let bind = || {
            let is_plain = node.attrs.is_empty()
                && node.subgraphs.is_empty()
                && node.opset.is_none()
                && !matches!(node.outputs, Outputs::Count(_));
            ensure!(is_plain, "a model takes no attributes, opset or number of outputs");
            check_outputs(model)?;
            let ports = declared().map(|input| input.name.as_str());
            let values = arrange(node, ports.clone(), values)?;
            let given = values.len();
            ensure!(
                given <= declared().count(),
                "it was given {given} inputs, but takes {}",
                list(ports)
            );
            for (position, input) in model.inputs.iter().enumerate() {
                let is_given = values.get(position).is_some_and(Option::is_some);
                ensure!(is_given, "input `{}` is missing", input.name);
            }
            Ok(values)
        };
        let inputs = bind().map_err(|error| error.context(format_args!("node `{name}`")))?;
        for (input, &value) in declared().zip(&inputs) {
            let Some(value) = value else { continue };
            let (before, model, input) = (self.flat.nodes.len(), name.into(), input.clone());
            self.flat.expectations.push(Expectation { before, model, input, value });
        }
        let outputs = self.graph(model, &format!("{name}/"), inputs, &Captures::new())?;
        let positions = outputs.iter().map(|&(port, _)| port).zip(0..).collect();
        Ok(Ports::Model(outputs, positions))
    }
}
