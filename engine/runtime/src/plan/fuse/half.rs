//! Computes a graph of `f16` or `bf16` in `f32`, so that every other pass applies to it.
//!
//! Results are then rounded only where the graph casts them to 16 bits, and where they leave the region. The
//! weights of matrix products stay as small as they are.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use opweave_abi as abi;

use super::Fused;
use super::epilogue::{BIAS, DENSE};
use super::rewriter::Rewriter;
use crate::operator::host::Known;
use crate::plan::{FlatNode, ValueId};
use crate::tensor::DType;

/// A constant of this many elements is widened only for a convolution.
const LARGE: usize = 1 << 16;

pub(super) fn widen(graph: Rewriter<'_>, _: &dyn Fn(&str) -> bool) {
    let mut widening = Widening::default();
    graph.each_node(|graph, node| widening.rewrite(graph, node));
}

#[derive(Default)]
struct Widening {
    /// The same numbers in `f32`.
    wide: HashMap<ValueId, ValueId>,
    /// The values that are computed in that form.
    inside: HashSet<ValueId>,
}

/// ONNX's number for the type of a value, if that is one of the two.
fn narrow_type(known: &Known) -> Option<i64> {
    match known.dtype? {
        DType::F16 => Some(10),
        DType::BF16 => Some(16),
        _ => None,
    }
}

fn cast(node: &FlatNode, value: ValueId, to: i64) -> Fused {
    Fused::new(node, ("", "Cast"), &[Some(value)]).attr("to", to)
}

/// A new value of `f32` in the same shape.
fn like(graph: &mut Rewriter<'_>, value: ValueId) -> ValueId {
    let shape = graph.known(value).shape.clone();
    graph.value(Known { dtype: Some(DType::F32), shape, constant: None })
}

impl Widening {
    fn rewrite(&mut self, graph: &mut Rewriter<'_>, node: &FlatNode) -> Option<()> {
        let is_narrow = |value: &ValueId| narrow_type(graph.known(*value)).is_some();
        let narrow: Vec<_> = node.inputs.iter().flatten().copied().filter(is_narrow).collect();
        (node.is_plain() && !narrow.is_empty()).then_some(())?;
        let is_inside = narrow
            .iter()
            .all(|value| self.inside.contains(value) || graph.known(*value).constant.is_some());
        let only_copies = (0..node.inputs.len())
            .any(|at| node.spec.operator.input(at).hints & abi::PORT_HINT_COPIED != 0);
        let is_wanted = match node.built_in() {
            Some("Shape") => is_inside,
            Some("Cast") => is_inside && graph.known(node.outputs[0]).dtype == Some(DType::F32),
            Some("CastLike") => false,
            // Numbers that differ only before rounding would give it duplicates.
            _ if node.spec.operator.info.name == "Unique" => false,
            _ => node.outputs.iter().any(is_narrow) && (is_inside || !only_copies),
        };
        let dense = as_dense(graph, node);
        let is_large = |value: &ValueId| {
            graph.known(*value).constant.as_ref().is_some_and(|it| it.len() >= LARGE)
        };
        let takes_weights =
            dense.is_some() || matches!(node.built_in(), Some("Conv" | "ConvTranspose"));
        (is_wanted && (takes_weights || !narrow.iter().any(is_large))).then_some(())?;

        let mut inputs = node.inputs.clone();
        for (at, input) in inputs.iter_mut().enumerate() {
            if let Some(input) = input
                .as_mut()
                .filter(|input| narrow.contains(input) && !(dense.is_some() && at == 1))
            {
                *input = self.widened(graph, node, *input)?;
            }
        }
        let types: Vec<_> =
            node.outputs.iter().map(|&output| narrow_type(graph.known(output))).collect();
        let outputs: Vec<_> = node
            .outputs
            .iter()
            .zip(&types)
            .map(|(&output, to)| to.map_or(output, |_| like(graph, output)))
            .collect();
        match dense {
            Some(is_transposed) => graph.add(
                node,
                Fused::new(node, DENSE, &inputs).attr("transposed", is_transposed),
                outputs[0],
            )?,
            None => graph.push(node, node.spec.clone(), inputs, outputs.clone())?,
        }
        for ((&output, wide), to) in node.outputs.iter().zip(outputs).zip(types) {
            if let Some(to) = to {
                graph.convert(node, cast(node, wide, to), output)?;
                self.wide.insert(output, wide);
                self.inside.insert(output);
            }
        }
        Some(())
    }

    fn widened(
        &mut self,
        graph: &mut Rewriter<'_>,
        node: &FlatNode,
        value: ValueId,
    ) -> Option<ValueId> {
        if let Entry::Vacant(entry) = self.wide.entry(value) {
            let wide = like(graph, value);
            entry.insert(graph.convert(node, cast(node, value, 1), wide)?);
        }
        Some(self.wide[&value])
    }
}

/// For a product with constant weights that `Dense` can take as they are: whether those are transposed.
fn as_dense(graph: &Rewriter<'_>, node: &FlatNode) -> Option<bool> {
    let &[rows @ (2..), columns @ (2..)] = graph.known(node.input(1)?).constant.as_ref()?.shape()
    else {
        return None;
    };
    let (is_transposed, is_one) = (node.flag("transB"), |factor| node.float(factor) == Some(1.0));
    let is_row = |bias| {
        graph.known(bias).shape.as_deref()
            == Some(&[if is_transposed { rows } else { columns } as i64])
    };
    let suits = match node.built_in()? {
        "MatMul" => true,
        "Gemm" => {
            is_one("alpha")
                && is_one("beta")
                && !node.flag("transA")
                && node.input(BIAS).is_none_or(is_row)
        }
        _ => false,
    };
    suits.then_some(is_transposed)
}
