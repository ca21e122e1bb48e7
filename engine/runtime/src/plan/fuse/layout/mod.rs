//! Puts the channels last for convolutions, and keeps them there through the nodes in between.
//!
//! A node that is changed gets transpositions around it. Those between two such nodes cancel, and so
//! do the graph's own where they undo one.

mod nodes;

use std::collections::{HashMap, HashSet};

use super::Fused;
use super::rewriter::Rewriter;
use crate::operator::host::Known;
use crate::plan::{FlatNode, ValueId};

/// The pass that lets convolutions with the channels last use Winograd's method.
pub(super) const WINOGRAD: &str = "winograd";

pub(super) fn put_channels_last(graph: Rewriter<'_>, is_on: &dyn Fn(&str) -> bool) {
    let mut layout = Layout { allows_winograd: is_on(WINOGRAD), ..Layout::default() };
    graph.each_node(|graph, node| layout.rewrite(graph, node));
}

/// For each axis of a transposed tensor, the one that it was.
type Order = Vec<i64>;

fn channels_last(rank: usize) -> Order {
    [0].into_iter().chain(2..rank as i64).chain([1]).collect()
}

fn channels_first(rank: usize) -> Order {
    [0, rank as i64 - 1].into_iter().chain(1..rank as i64 - 1).collect()
}

#[derive(Default)]
struct Layout {
    allows_winograd: bool,
    /// What each transposed value was made from.
    origins: HashMap<ValueId, (ValueId, Order)>,
    /// The transpositions that have been added.
    made: HashMap<(ValueId, Order), ValueId>,
    /// The values that are at hand with their channels last.
    inside: HashSet<ValueId>,
}

impl Layout {
    fn rewrite(&mut self, graph: &mut Rewriter<'_>, node: &FlatNode) -> Option<()> {
        match node.built_in() {
            Some("Transpose") => self.transpose(graph, node),
            _ if node.inputs.iter().flatten().any(|input| self.inside.contains(input)) => {
                let moved = || FlatNode { has_channels_last: true, ..node.clone() };
                self.convolution(graph, node).or_else(|| self.follower(graph, &moved()))
            }
            _ => self.convolution(graph, node),
        }
    }

    /// One of the graph's own, which is joined with one that this pass has put before it.
    fn transpose(&mut self, graph: &mut Rewriter<'_>, node: &FlatNode) -> Option<()> {
        let (input, output, order) = (node.input(0)?, node.outputs[0], node.ints("perm")?);
        order.iter().all(|axis| (0..order.len() as i64).contains(axis)).then_some(())?;
        let is_inside =
            self.inside.contains(&input) && graph.known(input).rank() == Some(order.len());
        let (source, order) = if is_inside { self.joined(input, &order) } else { (input, order) };
        if !self.inside.is_empty()
            && matches!(order.len(), 3 | 4)
            && order == channels_first(order.len())
        {
            self.inside.insert(output);
        }
        self.origins.insert(output, (source, order.clone()));
        match (is_inside, order.is_sorted()) {
            (false, _) => None,
            (true, true) => graph.alias(node, source),
            (true, false) => graph.add(node, transposition(node, source, order), output),
        }
    }

    /// The transposition that gives what one of `value` would.
    fn joined(&self, value: ValueId, order: &[i64]) -> (ValueId, Order) {
        match self.origins.get(&value).filter(|(_, earlier)| earlier.len() == order.len()) {
            Some((source, earlier)) => {
                (*source, order.iter().map(|&axis| earlier[axis as usize]).collect())
            }
            None => (value, order.into()),
        }
    }

    /// A value of this rank, with its channels last.
    fn last(
        &mut self,
        graph: &mut Rewriter<'_>,
        node: &FlatNode,
        value: ValueId,
        rank: usize,
    ) -> Option<ValueId> {
        let key = self.joined(value, &channels_last(rank));
        if key.1.is_sorted() {
            return Some(key.0);
        }
        if !self.made.contains_key(&key) {
            let output = reordered(graph, value, rank)?;
            graph.convert(node, transposition(node, key.0, key.1.clone()), output)?;
            self.made.insert(key.clone(), output);
        }
        Some(self.made[&key])
    }

    /// Has `add` make the outputs of `node` with their channels last, and transposes them back.
    fn replace(
        &mut self,
        graph: &mut Rewriter<'_>,
        node: &FlatNode,
        rank: usize,
        add: impl FnOnce(&mut Rewriter<'_>, Vec<ValueId>) -> Option<()>,
    ) -> Option<()> {
        let outputs: Vec<_> = node
            .outputs
            .iter()
            .map(|&output| reordered(graph, output, rank))
            .collect::<Option<_>>()?;
        add(graph, outputs.clone())?;
        for (&output, last) in node.outputs.iter().zip(outputs) {
            graph.convert(node, transposition(node, last, channels_first(rank)), output)?;
            self.origins.insert(output, (last, channels_first(rank)));
            self.inside.insert(output);
        }
        Some(())
    }
}

fn transposition(node: &FlatNode, value: ValueId, order: Order) -> Fused {
    Fused::new(node, ("", "Transpose"), &[Some(value)]).attr("perm", order)
}

/// A new value like one of this rank, with its channels last.
fn reordered(graph: &mut Rewriter<'_>, value: ValueId, rank: usize) -> Option<ValueId> {
    let known = graph.known(value);
    let (dtype, mut shape) =
        (known.dtype?, known.shape.clone().unwrap_or_else(|| vec![-1; rank].into()));
    (shape.len() == rank).then(|| shape[1..].rotate_left(1))?;
    Some(graph.value(Known { dtype: Some(dtype), shape: Some(shape), constant: None }))
}
