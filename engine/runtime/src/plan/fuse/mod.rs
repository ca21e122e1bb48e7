//! Passes that replace several built-in nodes by one.
//!
//! A pass is a rule. It looks back from one node, and either declines or names the node to put in its
//! place. The nodes are visited in order, so a rule can build on what it has made. All but the first are
//! for `f32`.

mod attention;
mod batch_norm;
mod editor;
mod epilogue;
mod gelu;
mod layer_norm;
mod postpone;
mod quantised;
mod winograd;

use std::collections::BTreeMap;

use opweave_scheduler::Name;

use self::editor::Editor;
pub(super) use self::postpone::dequantises_weights;
use super::{Flat, FlatNode, ValueId};
use crate::graph::Attr;
use crate::operator::host::PredictorSettings;
use crate::tensor::Tensor;

/// The domain of the operators that only these passes use.
const PRIVATE: &str = "opweave.private";

type Rule = fn(&Editor<'_>, &FlatNode) -> Option<Fused>;

/// The outputs of the nodes that a rule is asked about.
#[derive(Clone, Copy)]
enum Roots {
    Any,
    F32,
    /// For a rule that could change the rank, so that this shows.
    F32OfKnownRank,
}

const PASSES: [(&str, Rule, Roots); 7] = [
    ("quantised", quantised::rule, Roots::Any),
    ("layer-norm", layer_norm::rule, Roots::F32OfKnownRank),
    ("gelu", gelu::rule, Roots::F32OfKnownRank),
    ("attention", attention::rule, Roots::F32OfKnownRank),
    ("batch-norm", batch_norm::rule, Roots::F32OfKnownRank),
    ("epilogue", epilogue::rule, Roots::F32OfKnownRank),
    ("winograd", winograd::rule, Roots::F32),
];

pub(super) fn fuse(flat: &mut Flat, settings: &PredictorSettings, is_on: impl Fn(&str) -> bool) {
    let mut editor = Editor::new(flat, settings);
    for (_, rule, roots) in PASSES.into_iter().filter(|(name, ..)| is_on(name)) {
        editor.apply(rule, roots);
    }
    editor.finish();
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

    fn has_input(&self, position: usize) -> bool {
        !matches!(self.inputs.get(position), None | Some(Operand::Omitted))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_setting_names_every_pass() {
        assert_eq!(PASSES.map(|(name, ..)| name), crate::base::config::PASSES[2..]);
    }
}
