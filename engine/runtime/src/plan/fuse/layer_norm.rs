//! `(x - mean) / sqrt(variance + epsilon) * scale + bias` over the last axis, and the same by the root mean square.

use super::editor::{Editor, either_way};
use super::{Fused, Operand};
use crate::plan::{FlatNode, ValueId};

const LAYER_NORM: (&str, &str) = ("", "LayerNormalization");

pub(super) fn rule(graph: &Editor<'_>, root: &FlatNode) -> Option<Fused> {
    let scaled = either_way(root, "Mul").find_map(|(standard, scale)| {
        let (x, epsilon) =
            standardised(graph, standard).filter(|_| graph.is_row_for(scale, standard))?;
        Some(Fused::new(root, LAYER_NORM, &[Some(x), Some(scale)]).attr("epsilon", epsilon))
    });
    scaled.or_else(|| by_root_mean_square(graph, root)).or_else(|| {
        either_way(root, "Add").find_map(|(scaled, bias)| {
            let norm = Fused::like(graph.inner(scaled, LAYER_NORM.1)?, LAYER_NORM);
            (!norm.has_input(2) && graph.is_row_for(bias, scaled))
                .then(|| norm.input(2, Operand::Value(bias)))
        })
    })
}

fn by_root_mean_square(graph: &Editor<'_>, root: &FlatNode) -> Option<Fused> {
    either_way(root, "Mul").find_map(|(value, scale)| {
        let node = graph.producer(value, 1).filter(|_| graph.is_row_for(scale, value))?;
        let divided = node.input(0).zip(node.input(1)).filter(|_| node.built_in() == Some("Div"));
        let multiplied = either_way(node, "Mul")
            .filter_map(|(x, factor)| Some((x, reciprocal_of(graph, factor)?)));
        divided.into_iter().chain(multiplied).find_map(|(x, deviation)| {
            let epsilon = deviation_of(graph, deviation, x)?;
            Some(
                Fused::new(root, ("", "RMSNormalization"), &[Some(x), Some(scale)])
                    .attr("epsilon", epsilon),
            )
        })
    })
}

fn reciprocal_of(graph: &Editor<'_>, value: ValueId) -> Option<ValueId> {
    let quotient = || {
        graph
            .inner(value, "Div")
            .filter(|it| it.input(0).and_then(|one| graph.scalar(one)) == Some(1.0))
    };
    graph.inner(value, "Reciprocal").map_or_else(|| quotient()?.input(1), |node| node.input(0))
}

/// The `epsilon` of a value that is `sqrt(mean(x²) + epsilon)`.
fn deviation_of(graph: &Editor<'_>, value: ValueId, x: ValueId) -> Option<f64> {
    let sum = graph.inner(graph.inner(value, "Sqrt")?.input(0)?, "Add")?;
    let (squares, epsilon) = either_way(sum, "Add")
        .find_map(|(variance, epsilon)| mean_of(graph, variance).zip(graph.scalar(epsilon)))?;
    (graph.factors(squares) == (1.0, vec![x; 2])).then_some(epsilon)
}

/// The `x` and the `epsilon` of a value that is `x` standardised.
fn standardised(graph: &Editor<'_>, value: ValueId) -> Option<(ValueId, f64)> {
    let quotient = graph.inner(value, "Div")?;
    let (centred, deviation) = (quotient.input(0)?, quotient.input(1)?);
    let epsilon = deviation_of(graph, deviation, centred)?;
    // Once in the quotient, and once or twice in the square.
    let difference = graph.producer(centred, 2).or(graph.producer(centred, 3))?;
    let x = difference.input(0).filter(|_| difference.built_in() == Some("Sub"))?;
    (mean_of(graph, difference.input(1)?)? == x).then_some((x, epsilon))
}

/// What a value is the mean of, if that is over the last axis and keeps it.
fn mean_of(graph: &Editor<'_>, value: ValueId) -> Option<ValueId> {
    let mean = graph.inner(value, "ReduceMean").filter(|mean| mean.flag("keepdims"))?;
    let as_input = || Some(graph.constant(mean.input(1)?)?.data::<i64>().ok()?.to_vec());
    let (axes, input) = (mean.ints("axes").or_else(as_input)?, mean.input(0)?);
    (axes == [-1] || axes == [graph.shape(input)?.len() as i64 - 1]).then_some(input)
}
