//! Gives each subgraph values of its own, so that later passes see it as any other graph.

use std::collections::{HashMap, HashSet};

use super::Subgraph;
use crate::operator::host::Known;
use crate::plan::{FlatNode, ValueId};

/// Extracts the subgraphs of these nodes, at any depth, and adds their captures to the nodes' inputs.
pub(in crate::plan) fn extract(nodes: &mut [FlatNode], values: &[Known]) {
    for FlatNode { inputs, control, .. } in nodes {
        for subgraph in control.iter_mut().flat_map(|control| &mut control.subgraphs) {
            extract(&mut subgraph.flat.nodes, values);
            let (first, captures) = (inputs.len(), subgraph.find_captures(values));
            inputs.extend(captures.iter().copied().map(Some));
            subgraph.captures = first..inputs.len();
            subgraph.renumber(&captures, values);
        }
    }
}

impl Subgraph {
    /// The values that it uses and does not make. It has the constants among them to itself.
    fn find_captures(&self, values: &[Known]) -> Vec<ValueId> {
        let made = self.flat.nodes.iter().flat_map(|node| &node.outputs);
        let mut seen: HashSet<_> = self.inputs.iter().chain(made).copied().collect();
        let read = self.flat.nodes.iter().flat_map(|node| node.inputs.iter().flatten());
        let used = read.chain(self.flat.outputs.iter().map(|(_, value)| value)).copied();
        used.filter(|&value| values[value].constant.is_none() && seen.insert(value)).collect()
    }

    fn renumber(&mut self, captures: &[ValueId], values: &[Known]) {
        let (flat, mut numbers) = (&mut self.flat, HashMap::new());
        let mut renumber = |value: &mut ValueId| {
            *value = *numbers.entry(*value).or_insert_with(|| {
                flat.values.push(values[*value].clone());
                flat.values.len() - 1
            });
        };
        self.inputs.iter_mut().chain(&mut captures.to_vec()).for_each(&mut renumber);
        for node in &mut flat.nodes {
            node.inputs.iter_mut().flatten().chain(&mut node.outputs).for_each(&mut renumber);
        }
        flat.outputs.iter_mut().for_each(|(_, value)| renumber(value));
    }
}
