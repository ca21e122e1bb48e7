//! The graphs in the attributes of `If`, `Loop` and the like.

use std::collections::HashSet;
use std::mem;

use prost::bytes::Bytes;

use super::node::ParsedNode;
use super::value::{declared_input, declared_output};
use super::{Reader, decode, proto};
use crate::base::Result;
use crate::graph::extent::{Extent, check_node_count, check_subgraph_depth};
use crate::graph::{Graph, Input, ValueInfo};
use crate::tensor::DType;

/// A subgraph whose nodes have not been added yet, since a function may still rename their values.
#[derive(Clone)]
pub(super) struct ParsedGraph {
    pub(super) graph: Graph,
    pub(super) nodes: Vec<ParsedNode>,
    pub(super) extent: Extent,
}

impl Reader<'_> {
    /// Reads a subgraph of the main graph, or of the function of this number.
    pub(super) fn parse_subgraph(
        &mut self,
        encoded: Bytes,
        within: Option<usize>,
    ) -> Result<Box<ParsedGraph>> {
        self.nesting += 1;
        check_subgraph_depth(self.nesting)?;
        let (mut parsed, nodes) = self.without_nodes(encoded)?;
        for (index, node) in nodes.into_iter().enumerate() {
            let node = self.parse_node(node, index, within)?;
            parsed.extent.add(node.extent)?;
            parsed.nodes.push(node);
        }
        self.nesting -= 1;
        Ok(parsed)
    }

    /// Kept out of line, so that its locals are not on the stack at each level of nesting.
    #[inline(never)]
    fn without_nodes(&mut self, encoded: Bytes) -> Result<(Box<ParsedGraph>, Vec<Bytes>)> {
        let source: proto::Graph = decode(encoded)?;
        check_node_count(source.node.len())?;
        let outer = mem::take(&mut self.graph);
        self.initializers(source.initializer, source.sparse_initializer)?;
        let mut graph = mem::replace(&mut self.graph, outer);

        // A subgraph need not declare any type, and what it does declare is only a hint.
        let constants: HashSet<_> = graph.constants.iter().map(|(name, _)| name).collect();
        for info in source.input {
            let info: proto::ValueInfo = decode(info)?;
            let unknown = |_| Input::new(&info.name, DType::None, None);
            if !constants.contains(&info.name) {
                graph.inputs.push(declared_input(&info).unwrap_or_else(unknown));
            }
        }
        for info in source.output {
            let info: proto::ValueInfo = decode(info)?;
            let unknown = |_| ValueInfo { name: info.name.clone(), ..ValueInfo::default() };
            graph.declared.push(declared_output(&info).unwrap_or_else(unknown));
            graph.outputs.push((info.name.clone(), info.name));
        }
        let extent = Extent::without_nodes(&graph);
        Ok((Box::new(ParsedGraph { graph, nodes: vec![], extent }), source.node))
    }

    /// Adds its nodes, whose names are final.
    pub(super) fn finish_subgraph(&mut self, parsed: Box<ParsedGraph>) -> Result<Graph> {
        self.extent.add(Extent::without_nodes(&parsed.graph))?;
        let outer = mem::replace(&mut self.graph, parsed.graph);
        parsed.nodes.into_iter().try_for_each(|node| self.add(node))?;
        Ok(mem::replace(&mut self.graph, outer))
    }
}
