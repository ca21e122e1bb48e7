//! Keeps quantised weights small: they are not dequantised in advance, and a run dequantises those
//! that no rule has fused just before it needs them. Exporters put all such nodes first.

use std::collections::HashMap;

use crate::operator::host::Known;
use crate::plan::{Flat, FlatNode, ValueId};
use crate::tensor::DType;

/// A constant with one long axis, such as a bias, counts as weights from this many elements on.
const LONG_VECTOR: usize = 1 << 20;

/// Whether a node makes floats of the same shape from small integers or floats that are weights,
/// and from other floats, which would be their scales.
pub(in crate::plan) fn dequantises_weights(inputs: &[Option<&Known>], output: &Known) -> bool {
    use DType::*;
    let is_float = |known: &Known| matches!(known.dtype, Some(F16 | BF16 | F32 | F8E8M0));
    let is_weights = |known: &Known| {
        known.constant.as_ref().is_some_and(|it| {
            let is_small = matches!(it.dtype(), U8 | I8 | U16 | I16);
            let long_axes = it.shape().iter().filter(|&&size| size > 1).count();
            (is_small || DType::NARROW.contains(&it.dtype()))
                && (long_axes > 1 || it.len() >= LONG_VECTOR)
        })
    };
    let [Some(first), Some(second), ..] = inputs else { return false };
    is_weights(first) && is_float(second) && is_float(output) && first.shape == output.shape
}

/// Moves those nodes, and what is computed from them and constants alone, to their first reader.
pub(super) fn postpone(flat: &mut Flat) {
    let mut waiting = HashMap::<ValueId, FlatNode>::new();
    for node in std::mem::take(&mut flat.nodes) {
        let inputs = || node.inputs.iter().flatten();
        let is_fixed =
            |at: &ValueId| flat.values[*at].constant.is_some() || waiting.contains_key(at);
        if let [output] = node.outputs[..]
            && node.spec.operator.is_foldable()
            && inputs().all(is_fixed)
            && (inputs().any(|value| waiting.contains_key(value))
                || dequantises_weights(&flat.known_inputs(&node), &flat.values[output]))
        {
            waiting.insert(output, node);
        } else {
            append(node, &mut waiting, &mut flat.nodes);
        }
    }
    let mut rest: Vec<_> = waiting.keys().copied().collect();
    rest.sort_unstable();
    for value in rest {
        if let Some(node) = waiting.remove(&value) {
            append(node, &mut waiting, &mut flat.nodes);
        }
    }
}

/// Appends a node after the waiting ones that it needs.
fn append(node: FlatNode, waiting: &mut HashMap<ValueId, FlatNode>, nodes: &mut Vec<FlatNode>) {
    if waiting.is_empty() {
        return nodes.push(node);
    }
    let mut stack = vec![(node, 0)];
    while let Some((node, next)) = stack.pop() {
        let Some(&input) = node.inputs.get(next) else {
            nodes.push(node);
            continue;
        };
        stack.push((node, next + 1));
        stack.extend(input.and_then(|value| waiting.remove(&value)).map(|needed| (needed, 0)));
    }
}
