//! What the names in one graph stand for.

use std::collections::{HashMap, HashSet};

use super::{Graph, Node, Outputs};
use crate::base::{Error, Result, ensure};

/// Where a value comes from. Each number is a position in one of the graph's lists.
#[derive(Clone, Copy)]
pub(crate) enum Target<'g> {
    Input(usize),
    Constant(usize),
    /// An input or a constant that is [not supported](super::Unsupported).
    Unsupported,
    /// A node, and one of its outputs.
    Position(usize, usize),
    Port(usize, &'g str),
}

pub(crate) struct Names<'g> {
    targets: HashMap<&'g str, Target<'g>>,
    /// Nodes whose outputs go by `node.port`.
    nodes: HashMap<&'g str, usize>,
    /// The lengths of their names, so that a name full of dots is not looked up at each.
    lengths: HashSet<usize>,
}

impl<'g> Names<'g> {
    pub(crate) fn of(graph: &'g Graph) -> Result<Self> {
        let count = graph.inputs.len() + graph.constants.len() + graph.nodes.len();
        let (nodes, lengths) = Default::default();
        let mut names = Self { targets: HashMap::with_capacity(count), nodes, lengths };
        for (at, input) in graph.inputs.iter().enumerate() {
            names.define(&input.name, Target::Input(at))?;
        }
        for (at, (name, _)) in graph.constants.iter().enumerate() {
            names.define(name, Target::Constant(at))?;
        }
        for name in graph.unsupported.inputs.iter().chain(&graph.unsupported.constants) {
            names.define(name, Target::Unsupported)?;
        }
        for (at, node) in graph.nodes.iter().enumerate() {
            if let Outputs::Named(outputs) = &node.outputs {
                let mut used = outputs.iter().enumerate().filter(|(_, name)| !name.is_empty());
                used.try_for_each(|(position, name)| {
                    names.define(name, Target::Position(at, position))
                })?;
            } else {
                names.define(&node.name, Target::Position(at, 0))?;
                names.nodes.insert(&node.name, at);
                names.lengths.insert(node.name.len());
            }
        }
        Ok(names)
    }

    fn define(&mut self, name: &'g str, target: Target<'g>) -> Result<()> {
        ensure!(self.targets.insert(name, target).is_none(), "the name `{name}` is defined twice");
        Ok(())
    }

    pub(crate) fn find(&self, name: &'g str) -> Result<Target<'g>> {
        self.get(name).ok_or_else(|| {
            Error::invalid(format_args!("no input, constant or node is named `{name}`"))
        })
    }

    fn get(&self, name: &'g str) -> Option<Target<'g>> {
        let port = |(dot, _)| Some(Target::Port(*self.nodes.get(&name[..dot])?, &name[dot + 1..]));
        let dots = name.rmatch_indices('.').filter(|(dot, _)| self.lengths.contains(dot));
        self.targets.get(name).copied().or_else(|| { dots }.find_map(port))
    }
}

impl Graph {
    /// The names that it uses and does not define. Planning refuses one that is defined twice.
    pub(super) fn outer_names(&self) -> Vec<String> {
        let Ok(names) = Names::of(self) else { return vec![] };
        let used = self.nodes.iter().flat_map(Node::sources);
        let used = used.chain(self.outputs.iter().map(|(_, source)| &**source));
        used.filter(|name| !name.is_empty() && names.get(name).is_none()).map(Into::into).collect()
    }
}

impl Node {
    /// The names of its inputs, and then those that its subgraphs use of the graphs around them.
    pub(crate) fn sources(&self) -> impl Iterator<Item = &str> {
        self.inputs.iter().map(|(_, source)| source).chain(&self.captures).map(String::as_str)
    }
}
