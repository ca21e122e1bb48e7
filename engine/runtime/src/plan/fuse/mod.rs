//! Passes that replace several built-in nodes by one.
//!
//! Most passes are a rule. It looks back from one node, and either declines or names the node to put in
//! its place. The nodes are visited in order, so a rule can build on what it has made. Other passes
//! [rewrite](rewriter) the graph: they put several nodes in the place of one, or hold a region's values in another form.

mod attention;
mod batch_norm;
mod editor;
mod elementwise;
mod epilogue;
mod expand;
mod gather;
mod gelu;
mod half;
mod layer_norm;
mod layout;
mod postpone;
mod quantised;
mod rewriter;
mod rotary;

use std::collections::BTreeMap;
use std::sync::Arc;

use opweave_scheduler::Name;

use self::editor::Editor;
pub(super) use self::postpone::dequantises_weights;
use self::rewriter::Rewriter;
use super::{Flat, FlatNode, ValueId};
use crate::graph::Attr;
use crate::operator::attrs;
use crate::operator::host::{NodeSpec, PredictorSettings};
use crate::tensor::Tensor;

/// The domain of the operators that only these passes use.
const PRIVATE: &str = "opweave.private";

type Rule = fn(&Editor<'_>, &FlatNode) -> Option<Fused>;

type IsOn<'a> = &'a dyn Fn(&str) -> bool;

/// The outputs of the nodes that a rule is asked about.
#[derive(Clone, Copy)]
enum Roots {
    Any,
    /// For a rule that could change the rank, so that this shows.
    FloatsOfKnownRank,
}

#[derive(Clone, Copy)]
enum Pass {
    Rule(Rule, Roots),
    /// For a rule that takes in all that it can at once, and so starts from the last node.
    Backwards(Rule, Roots),
    /// It is told which other passes are on.
    Rewrite(fn(Rewriter<'_>, IsOn<'_>)),
}

const PASSES: [(&str, Pass); 12] = [
    ("half", Pass::Rewrite(half::widen)),
    ("expand", Pass::Rewrite(expand::spell_out)),
    ("quantised", Pass::Rule(quantised::rule, Roots::Any)),
    ("layer-norm", Pass::Rule(layer_norm::rule, Roots::FloatsOfKnownRank)),
    ("gelu", Pass::Rule(gelu::rule, Roots::FloatsOfKnownRank)),
    ("rotary", Pass::Rule(rotary::rule, Roots::FloatsOfKnownRank)),
    ("attention", Pass::Rule(attention::rule, Roots::FloatsOfKnownRank)),
    ("batch-norm", Pass::Rule(batch_norm::rule, Roots::FloatsOfKnownRank)),
    ("epilogue", Pass::Rule(epilogue::rule, Roots::FloatsOfKnownRank)),
    ("layout", Pass::Rewrite(layout::put_channels_last)),
    ("elementwise", Pass::Backwards(elementwise::rule, Roots::FloatsOfKnownRank)),
    ("gather", Pass::Rewrite(gather::check_on_host)),
];

pub(super) fn fuse(
    flat: &mut Flat,
    settings: &Arc<PredictorSettings>,
    is_on: impl Fn(&str) -> bool,
) {
    let passes: Vec<_> = PASSES.into_iter().filter(|(name, _)| is_on(name)).collect();
    for passes in
        passes.chunk_by(|a, b| ![a.1, b.1].iter().any(|it| matches!(it, Pass::Rewrite(_))))
    {
        if let [(_, Pass::Rewrite(rewrite))] = passes {
            rewrite(Rewriter::new(flat, settings), &is_on);
            continue;
        }
        let (count, mut editor) = (flat.nodes.len(), Editor::new(flat, settings));
        for &(_, pass) in passes {
            match pass {
                Pass::Rule(rule, roots) => editor.apply(rule, roots, 0..count),
                Pass::Backwards(rule, roots) => editor.apply(rule, roots, (0..count).rev()),
                Pass::Rewrite(_) => unreachable!("it is a chunk of its own"),
            }
        }
        editor.finish();
    }
    postpone::postpone(flat);
}

/// A node to put in the place of another, whose output it takes over.
pub(super) struct Fused {
    /// That of the most important node that it stands for.
    name: Name,
    operator: (&'static str, &'static str),
    inputs: Vec<Operand>,
    attrs: BTreeMap<String, Attr>,
}

#[derive(Clone)]
enum Operand {
    Omitted,
    Value(ValueId),
    Constant(Tensor),
}

impl From<Option<ValueId>> for Operand {
    fn from(value: Option<ValueId>) -> Self {
        value.map_or(Self::Omitted, Self::Value)
    }
}

impl Fused {
    fn new(
        after: &FlatNode,
        operator: (&'static str, &'static str),
        inputs: &[Option<ValueId>],
    ) -> Self {
        let inputs = inputs.iter().map(|&input| input.into()).collect();
        Self { name: after.spec.name.clone(), operator, inputs, attrs: BTreeMap::new() }
    }

    /// With the inputs and attributes of `node`.
    fn like(node: &FlatNode, operator: (&'static str, &'static str)) -> Self {
        let attrs = node.spec.operator.info.attrs.iter().zip(&node.spec.attrs);
        let attrs = attrs.filter_map(|(attr, value)| Some((attr.name.clone(), value.clone()?)));
        Self { attrs: attrs.collect(), ..Self::new(node, operator, &node.inputs) }
    }

    fn attr(mut self, name: &str, value: impl Into<Attr>) -> Self {
        self.attrs.insert(name.into(), value.into());
        self
    }

    fn input(mut self, position: usize, operand: Operand) -> Self {
        self.inputs.resize(self.inputs.len().max(position + 1), Operand::Omitted);
        self.inputs[position] = operand;
        self
    }

    /// Its operator with its attributes, unless that refuses them.
    fn spec(&self, settings: &PredictorSettings) -> Option<NodeSpec> {
        let (operator, opset) = settings.catalog.built_in(self.operator.0, self.operator.1)?;
        let attrs = attrs::resolve(&operator.info, &self.attrs).ok()?;
        Some(NodeSpec { name: self.name.clone(), operator, opset, attrs, num_outputs: 1 })
    }

    fn has_input(&self, position: usize) -> bool {
        !matches!(self.inputs.get(position), None | Some(Operand::Omitted))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_setting_names_every_pass() {
        let is_here = |name: &&&str| ![layout::WINOGRAD, "replay"].contains(name);
        let names = crate::base::config::PASSES[2..].iter().filter(is_here);
        assert!(names.eq(&PASSES.map(|(name, _)| name)));
    }
}
