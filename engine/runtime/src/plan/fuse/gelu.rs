//! `x / 2 * (1 + erf(x / √2))`, and its approximation by `tanh`, with the factors in any order.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::Fused;
use super::editor::{Editor, either_way};
use crate::plan::{FlatNode, ValueId};
use crate::tensor::DType;

pub(super) fn rule(graph: &Editor<'_>, root: &FlatNode) -> Option<Fused> {
    let (0.5, factors) = graph.factors_of(root)? else { return None };
    let [first, second] = factors[..] else { return None };
    [(first, second), (second, first)].into_iter().find_map(|(x, gate)| {
        let mut terms = either_way(graph.inner(gate, "Add")?, "Add");
        let (curve, _) = terms.find(|&(_, one)| graph.scalar(one) == Some(1.0))?;
        let approximate = by_erf(graph, curve, x).or_else(|| by_tanh(graph, curve, x))?;
        Some(Fused::new(root, ("", "Gelu"), &[Some(x)]).attr("approximate", approximate))
    })
}

fn by_erf(graph: &Editor<'_>, curve: ValueId, x: ValueId) -> Option<&'static str> {
    let argument = graph.inner(curve, "Erf")?.input(0)?;
    (times(graph, argument, FRAC_1_SQRT_2)? == [x]).then_some("none")
}

/// `tanh(√(2 / π) * (x + 0.044715 * x³))`.
fn by_tanh(graph: &Editor<'_>, curve: ValueId, x: ValueId) -> Option<&'static str> {
    let argument = graph.inner(curve, "Tanh")?.input(0)?;
    let [sum] = times(graph, argument, FRAC_2_SQRT_PI * FRAC_1_SQRT_2)?[..] else { return None };
    let (_, cube) = either_way(graph.inner(sum, "Add")?, "Add").find(|&(linear, _)| linear == x)?;
    (times(graph, cube, 0.044_715)? == [x; 3]).then_some("tanh")
}

/// The other factors of a value, if its number is `wanted` as closely as its type can say.
fn times(graph: &Editor<'_>, value: ValueId, wanted: f64) -> Option<Vec<ValueId>> {
    let (number, factors) = graph.factors(value);
    let precision = match graph.dtype(value)? {
        DType::F16 => 1e-3,
        DType::BF16 => 8e-3,
        _ => 1e-6,
    };
    ((number / wanted - 1.0).abs() < precision).then_some(factors)
}
