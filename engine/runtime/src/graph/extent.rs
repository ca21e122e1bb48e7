//! The limits on a graph's size. A small file can stand for a huge graph, by using a model or a
//! function many times, so the size is worked out before anything is written out.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Attr, Body, Graph, Node, Outputs};
use crate::base::{Result, ensure};

pub(crate) const MOST_NODES: usize = 1_000_000;
pub(crate) const DEEPEST: usize = 256;
const DEEPEST_SUBGRAPH: usize = 64;
const MOST_BYTES: usize = 1 << 30;
/// About what planning needs for a value, and for a use of one or an attribute's element.
const VALUE_BYTES: usize = 128;
const ITEM_BYTES: usize = 64;

/// How large nodes are once the models or functions that they use are written out.
#[derive(Clone, Copy, Default)]
pub(crate) struct Extent {
    nodes: usize,
    /// The levels of models or functions below them.
    depth: usize,
    /// Those of names, connections and attributes, but not of weights.
    bytes: usize,
    /// How many names get that of the node which uses them as a prefix.
    names: usize,
}

impl Extent {
    /// That of a whole graph, if it is within the limits.
    pub(crate) fn of(graph: &Graph) -> Result<Self> {
        Self::of_nested(graph, 0, &mut HashMap::new())
    }

    fn of_nested(
        graph: &Graph,
        depth: usize,
        measured: &mut HashMap<*const Graph, Self>,
    ) -> Result<Self> {
        check_depth(depth)?;
        let mut extent = Self::without_nodes(graph);
        for node in &graph.nodes {
            let mut inner = None::<Self>;
            let model = if let Body::Graph(model) = &node.body { Some(model) } else { None };
            for graph in model.into_iter().chain(node.subgraphs.values()) {
                let known = measured.get(&Arc::as_ptr(graph)).copied();
                let own = known.map_or_else(|| Self::of_nested(graph, depth + 1, measured), Ok)?;
                inner.get_or_insert_default().add(own)?;
            }
            extent.add(Self::of_node(node, inner))?;
        }
        measured.insert(graph, extent);
        Ok(extent)
    }

    /// That of a graph's inputs, constants and outputs.
    pub(crate) fn without_nodes(graph: &Graph) -> Self {
        let inputs = graph.inputs.iter().map(|input| input.name.len() + input.to_string().len());
        let constants = graph.constants.iter().map(|(name, _)| name.len());
        let outputs = graph.outputs.iter().map(|(name, source)| name.len() + source.len());
        let bytes = inputs.chain(constants).chain(outputs).map(|text| VALUE_BYTES + text).sum();
        Self { names: graph.inputs.len(), ..Self::of_bytes(bytes) }
    }

    /// That of a node, with the model, function or subgraphs that it uses.
    pub(crate) fn of_node(node: &Node, inner: Option<Self>) -> Self {
        let inputs = node
            .inputs
            .iter()
            .map(|(port, source)| ITEM_BYTES + port.as_ref().map_or(0, String::len) + source.len());
        let attrs = node.attrs.iter().map(|(name, value)| match value {
            Attr::List(elements) => name.len() + ITEM_BYTES * elements.len(),
            Attr::Numbers(numbers) => name.len() + 8 * numbers.len(),
            _ => name.len() + ITEM_BYTES,
        });
        let outputs = match &node.outputs {
            Outputs::Declared => VALUE_BYTES,
            // A count above the limit for one node gets an error of its own.
            Outputs::Count(count) => VALUE_BYTES * count.min(&MOST_NODES),
            Outputs::Named(names) => names.iter().map(|name| VALUE_BYTES + name.len()).sum(),
        };
        // A capture is a use, and a value of each subgraph.
        let captures = node.captures.iter().map(|name| ITEM_BYTES + 2 * VALUE_BYTES + name.len());
        let own = node.name.len() + inputs.chain(attrs).chain(captures).sum::<usize>() + outputs;
        let depth = inner.map_or(0, |inner| inner.depth + 1);
        let Self { nodes, bytes, names, .. } = inner.unwrap_or_default();
        let bytes = (node.name.len() + 1).saturating_mul(names).saturating_add(bytes + own);
        Self { nodes: nodes + 1, depth, bytes, names: names + 1 }
    }

    pub(crate) fn of_bytes(bytes: usize) -> Self {
        Self { bytes, ..Self::default() }
    }

    /// Adds more nodes, and checks the limits.
    pub(crate) fn add(&mut self, other: Self) -> Result<()> {
        self.nodes += other.nodes;
        self.depth = self.depth.max(other.depth);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.names += other.names;
        check_node_count(self.nodes)?;
        check_depth(self.depth)?;
        ensure!(
            self.bytes <= MOST_BYTES,
            "the graph's names, connections and attributes take more than the limit of 1 GiB"
        );
        Ok(())
    }
}

pub(crate) fn check_node_count(count: usize) -> Result<()> {
    ensure!(count <= MOST_NODES, "the graph has more than the limit of {MOST_NODES} nodes");
    Ok(())
}

pub(crate) fn check_depth(depth: usize) -> Result<()> {
    ensure!(
        depth <= DEEPEST,
        "models, functions or subgraphs nest deeper than the limit of {DEEPEST}"
    );
    Ok(())
}

pub(crate) fn check_subgraph_depth(depth: usize) -> Result<()> {
    ensure!(
        depth <= DEEPEST_SUBGRAPH,
        "subgraphs nest deeper than the limit of {DEEPEST_SUBGRAPH}"
    );
    Ok(())
}
