//! A model's local functions. Each is read when it is first called, and written out at every call.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::rc::Rc;

use super::node::{ParsedNode, Place, outputs};
use super::{Opsets, Reader, domain, opsets, proto};
use crate::base::{Result, ensure};
use crate::graph::extent::{Extent, check_depth};
use crate::graph::{Attr, Node, Outputs};

/// What a model says of the operators that its nodes use.
pub(super) struct Library<'m> {
    opsets: Opsets<'m>,
    /// Each function's number, by its domain, name and overload.
    numbers: HashMap<[&'m str; 3], usize>,
    functions: Vec<Entry<'m>>,
    /// How many functions are being read, and how many calls have been written out.
    depth: usize,
    calls: usize,
}

struct Entry<'m> {
    source: &'m proto::Function,
    opsets: Opsets<'m>,
    is_begun: bool,
    finished: Option<Rc<Function>>,
}

pub(super) struct Function {
    name: String,
    /// How many inputs it takes.
    inputs: usize,
    /// The port that names each of its outputs: that output's own, unless it repeats another.
    outputs: Vec<Port>,
    ports: HashMap<String, Port>,
    defaults: BTreeMap<String, Attr>,
    has_unsupported: bool,
    body: Vec<ParsedNode>,
    pub(super) extent: Extent,
}

#[derive(Clone, Copy, PartialEq)]
enum Port {
    Input(usize),
    Output(usize),
}

impl<'m> Library<'m> {
    pub(super) fn new(
        imports: &'m [proto::OperatorSet],
        sources: &'m [proto::Function],
    ) -> Result<Self> {
        let (mut numbers, mut functions) = (HashMap::new(), Vec::new());
        for (number, source) in sources.iter().enumerate() {
            let key = [domain(&source.domain), &source.name, &source.overload];
            ensure!(
                numbers.insert(key, number).is_none(),
                "function `{}` is defined twice",
                key[1]
            );
            let opsets = opsets(&source.opset_import);
            functions.push(Entry { source, opsets, is_begun: false, finished: None });
        }
        Ok(Self { opsets: opsets(imports), numbers, functions, depth: 0, calls: 0 })
    }

    /// The number of the function that a node calls, if it calls one.
    pub(super) fn find(&self, node: &proto::Node) -> Option<usize> {
        self.numbers.get(&[domain(&node.domain), &node.op_type, &node.overload]).copied()
    }

    pub(super) fn name(&self, number: usize) -> &'m str {
        &self.functions[number].source.name
    }

    /// A domain's version for a node of the main graph, or of the function of this number.
    pub(super) fn opset(&self, domain: &str, within: Option<usize>) -> Option<i64> {
        let own = within.and_then(|number| self.functions[number].opsets.get(domain));
        own.or_else(|| self.opsets.get(domain)).copied()
    }
}

impl Reader<'_> {
    pub(super) fn function(&mut self, number: usize) -> Result<Rc<Function>> {
        let entry = &mut self.library.functions[number];
        if let Some(function) = &entry.finished {
            return Ok(function.clone());
        }
        let source = entry.source;
        ensure!(
            !mem::replace(&mut entry.is_begun, true),
            "function `{}` calls itself",
            source.name
        );
        self.library.depth += 1;
        check_depth(self.library.depth)?;
        let mut function = self.signature(source)?;
        for (index, node) in source.node.iter().enumerate() {
            let parsed = self.parse_node(node.clone(), index, Some(number))?;
            function.extent.add(parsed.extent)?;
            function.body.push(parsed);
        }
        self.library.depth -= 1;
        Ok(self.library.functions[number].finished.insert(function.into()).clone())
    }

    /// A function without its body.
    fn signature(&mut self, source: &proto::Function) -> Result<Box<Function>> {
        let place = Place { function: Some(&source.name), node: None };
        let defaults = self.attributes(source.attribute_proto.clone(), place)?;
        ensure!(defaults.subgraphs.is_empty(), "{place}: a graph cannot be an attribute's default");
        let mut ports = HashMap::new();
        for (at, name) in source.input.iter().enumerate() {
            let is_new = ports.insert(name.clone(), Port::Input(at)).is_none();
            ensure!(is_new, "{place}: the input `{name}` is defined twice");
        }
        let outputs = source.output.iter().enumerate();
        let outputs =
            outputs.map(|(at, name)| *ports.entry(name.clone()).or_insert(Port::Output(at)));
        Ok(Box::new(Function {
            name: source.name.clone(),
            inputs: source.input.len(),
            outputs: outputs.collect(),
            ports,
            defaults: defaults.values,
            has_unsupported: defaults.has_unsupported,
            body: Vec::new(),
            extent: Extent::default(),
        }))
    }

    /// Adds a function's body in place of the node that calls it.
    pub(super) fn inline(
        &mut self,
        function: &Function,
        node: &Node,
        has_unsupported: bool,
    ) -> Result<()> {
        self.library.calls += 1;
        let has_unsupported = has_unsupported || function.has_unsupported;
        let call = Call { function, node, number: self.library.calls, has_unsupported };
        call.check()?;
        for parsed in &function.body {
            let mut bound = parsed.clone();
            call.bind(&mut bound, &mut { self.extent })?;
            self.add(bound)?;
        }
        // An output that is also an input, or an earlier output, has that one's name in the body.
        for (at, (name, &port)) in outputs(node).iter().zip(&function.outputs).enumerate() {
            if port != Port::Output(at) && !name.is_empty() {
                self.add(call.copy(port, name))?;
            }
        }
        Ok(())
    }
}

/// One call of a function, by a node whose names are the graph's.
struct Call<'a> {
    function: &'a Function,
    node: &'a Node,
    /// Sets its inner values apart from those of other calls, since nodes' names may repeat.
    number: usize,
    has_unsupported: bool,
}

impl Call<'_> {
    fn check(&self) -> Result<()> {
        let Self { function, node, .. } = self;
        let inputs = ("inputs", node.inputs.len(), function.inputs);
        for (what, given, most) in
            [inputs, ("outputs", outputs(node).len(), function.outputs.len())]
        {
            let (node, function) = (&node.name, &function.name);
            ensure!(given <= most, "node `{node}` has {given} {what}, but `{function}` has {most}");
        }
        Ok(())
    }

    /// Gives a node of the body the graph's names and the call's attributes. Those may be far larger
    /// than what they replace, so `extent` keeps count.
    fn bind(&self, bound: &mut ParsedNode, extent: &mut Extent) -> Result<()> {
        let node = &mut bound.node;
        node.name = format!("{}/{}", self.node.name, node.name);
        node.inputs.iter_mut().for_each(|(_, source)| *source = self.value(source));
        node.outputs = Outputs::Named(outputs(node).iter().map(|name| self.value(name)).collect());
        for (name, reference) in mem::take(&mut bound.references) {
            // Without a value or a default, the attribute is not set.
            let value = self.node.attrs.get(&reference).or(self.function.defaults.get(&reference));
            node.attrs.extend(value.map(|value| (name, value.clone())));
            bound.has_unsupported |= self.has_unsupported;
        }
        extent.add(Extent::of_node(node, None))?;
        for (_, subgraph) in &mut bound.subgraphs {
            let graph = &mut subgraph.graph;
            let names = graph.inputs.iter_mut().map(|input| &mut input.name);
            let names = names.chain(graph.constants.iter_mut().map(|(name, _)| name));
            let names = names.chain(graph.outputs.iter_mut().map(|(_, source)| source));
            for name in names.chain(&mut graph.unsupported.constants) {
                *name = self.value(name);
                extent.add(Extent::of_bytes(name.len()))?;
            }
            subgraph.nodes.iter_mut().try_for_each(|node| self.bind(node, extent))?;
        }
        Ok(())
    }

    /// A node that gives a port's value another name.
    fn copy(&self, port: Port, name: &str) -> ParsedNode {
        let node = Node::new(&self.node.name, "Identity").inputs([self.port(port)]);
        ParsedNode::new(Node { outputs: Outputs::Named(vec![name.into()]), ..node })
    }

    /// The graph's name for a value of the body.
    fn value(&self, name: &str) -> String {
        match self.function.ports.get(name) {
            _ if name.is_empty() => String::new(),
            Some(&port) => self.port(port),
            None => format!("{name} of call {}", self.number),
        }
    }

    /// An omitted input is omitted in the body too, but the body may need an omitted output.
    fn port(&self, port: Port) -> String {
        match port {
            Port::Input(at) => self.node.inputs.get(at).map_or("", |(_, source)| source).into(),
            Port::Output(at) => match outputs(self.node).get(at) {
                Some(name) if !name.is_empty() => name.clone(),
                _ => format!("output #{at} of call {}", self.number),
            },
        }
    }
}
