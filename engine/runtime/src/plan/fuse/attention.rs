//! `softmax(scale * q · k + mask) · v` for tensors of rank 4, with the transposes around it.

use super::editor::{Editor, either_way};
use super::{Fused, PRIVATE};
use crate::plan::{FlatNode, ValueId};

const ATTENTION: (&str, &str) = (PRIVATE, "Attention");
/// The order that puts the heads after the positions.
const HEADS_INSIDE: [i64; 4] = [0, 2, 1, 3];

pub(super) fn rule(graph: &Editor<'_>, root: &FlatNode) -> Option<Fused> {
    match root.built_in()? {
        "MatMul" => product(graph, root),
        "Transpose" if root.ints("perm")? == HEADS_INSIDE => {
            let attention = graph.producer(root.input(0)?, 1).filter(|node| node.is(ATTENTION))?;
            let fused = Fused::like(attention, ATTENTION)
                .attr("heads_inside", !attention.flag("heads_inside"));
            Some(fused)
        }
        _ => None,
    }
}

fn product(graph: &Editor<'_>, root: &FlatNode) -> Option<Fused> {
    let cleared = without_nan(graph, root.input(0)?);
    let softmax = cleared.or_else(|| graph.inner(root.input(0)?, "Softmax"))?;
    matches!(softmax.int("axis")?, -1 | 3).then_some(())?;
    let scores = softmax.input(0)?;
    let masked = graph.inner(scores, "Add").into_iter().flat_map(|sum| either_way(sum, "Add"));
    let mut ways = masked.map(|(scores, mask)| (scores, Some(mask))).chain([(scores, None)]);
    ways.find_map(|(scores, mask)| {
        let replacement = Replacement::behind(graph, scores);
        let (scale, scores) = scaled(graph, replacement.map_or(scores, |it| it.scores));
        let scores = graph.inner(scores, "MatMul")?;
        let [(q_scale, q), (k_scale, k)] =
            [scores.input(0)?, scores.input(1)?].map(|x| scaled(graph, x));
        let [(q, q_axes), (k, k_axes), (v, v_axes)] =
            [q, k, root.input(1)?].map(|x| transposed(graph, x));
        let is_plain =
            [q, k, v].iter().all(|&x| graph.shape(x).is_some_and(|shape| shape.len() == 4));
        let (k, v, members) = match repeated(graph, k).zip(repeated(graph, v)) {
            Some(((k, members), (v, same)))
                if members == same && [k_axes[1], v_axes[1]] == [1, 1] =>
            {
                (k, v, members)
            }
            _ => (k, v, 1),
        };
        let scale = scale * q_scale * k_scale;
        let mut fused = Fused::new(
            softmax,
            ATTENTION,
            &[Some(q), Some(k), Some(v), mask, replacement.map(|it| it.condition)],
        )
        .attr("scale", scale)
        .attr("members", members)
        .attr("clears_nan", cleared.is_some());
        if let Some(Replacement { when, score, .. }) = replacement {
            fused = fused.attr("when", when).attr("replacement", score);
        }
        let fused = fused.attr("q_axes", q_axes).attr("k_axes", k_axes).attr("v_axes", v_axes);
        // The kernel scales the queries, which a larger factor could make overflow.
        (is_plain && (scale as f32).is_normal() && scale.abs() <= 1.0).then_some(fused)
    })
}

/// The softmax behind `where(isnan(weights), 0, weights)`, which PyTorch writes for queries that see no key.
fn without_nan<'g>(graph: &'g Editor<'_>, value: ValueId) -> Option<&'g FlatNode> {
    let select = graph.inner(value, "Where")?;
    let weights = graph.inner(select.input(0)?, "IsNaN")?.input(0)?;
    (graph.scalar(select.input(1)?)? == 0.0 && select.input(2)? == weights).then_some(())?;
    graph.producer(weights, 2).filter(|node| node.built_in() == Some("Softmax"))
}

/// A mask that is applied with `Where`.
#[derive(Clone, Copy)]
struct Replacement {
    scores: ValueId,
    condition: ValueId,
    /// The value of the condition that gives `score`.
    when: bool,
    score: f64,
}

impl Replacement {
    fn behind(graph: &Editor<'_>, value: ValueId) -> Option<Self> {
        let select = graph.inner(value, "Where")?;
        [(true, 1, 2), (false, 2, 1)].into_iter().find_map(|(when, score, scores)| {
            let score = graph.scalar(select.input(score)?)?;
            Some(Self { scores: select.input(scores)?, condition: select.input(0)?, when, score })
        })
    }
}

/// The tensor whose heads a value repeats, and how often, for grouped-query attention.
fn repeated(graph: &Editor<'_>, value: ValueId) -> Option<(ValueId, i64)> {
    let expanded = graph.inner(value, "Reshape")?.input(0)?;
    let widened = graph.inner(expanded, "Expand")?.input(0)?;
    let heads =
        graph.inner(widened, "Unsqueeze").or_else(|| graph.inner(widened, "Reshape"))?.input(0)?;
    let &[batch, groups @ (1..), members @ (1..), tokens, len] = graph.shape(expanded)? else {
        return None;
    };
    let fits = graph.shape(heads)? == [batch, groups, tokens, len]
        && graph.shape(widened)? == [batch, groups, 1, tokens, len]
        && graph.shape(value)? == [batch, groups.checked_mul(members)?, tokens, len];
    (fits && !graph.shape(value)?.contains(&-1)).then_some((heads, members))
}

/// A value as a number times one other.
fn scaled(graph: &Editor<'_>, value: ValueId) -> (f64, ValueId) {
    match graph.factors(value) {
        (number, factors) if factors.len() == 1 => (number, factors[0]),
        _ => (1.0, value),
    }
}

/// A value as another with its axes in some order.
fn transposed(graph: &Editor<'_>, mut value: ValueId) -> (ValueId, Vec<i64>) {
    let mut axes = vec![0, 1, 2, 3];
    let step = |value, axes: &[i64]| {
        let transpose = graph.inner(value, "Transpose")?;
        let order = transpose.ints("perm").filter(|order| order.len() == 4)?;
        let axes = axes.iter().map(|&axis| order.get(usize::try_from(axis).ok()?).copied());
        Some((transpose.input(0)?, axes.collect::<Option<_>>()?))
    };
    while let Some(earlier) = step(value, &axes) {
        (value, axes) = earlier;
    }
    (value, axes)
}
