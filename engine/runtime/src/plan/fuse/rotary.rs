//! `x * cos + concat(-x[half:], x[:half]) * sin` along the last axis.

use super::editor::{Editor, either_way};
use super::{Fused, PRIVATE};
use crate::plan::{FlatNode, ValueId};

pub(super) fn rule(graph: &Editor<'_>, root: &FlatNode) -> Option<Fused> {
    either_way(root, "Add").find_map(|(straight, turned)| {
        let mut factors = either_way(graph.inner(turned, "Mul")?, "Mul");
        let ((x, len), sin) =
            factors.find_map(|(halves, sin)| Some((swapped(graph, halves)?, sin)))?;
        let (_, cos) =
            either_way(graph.inner(straight, "Mul")?, "Mul").find(|&(same, _)| same == x)?;
        let has_rows = |value| graph.shape(value).is_some_and(|shape| shape.last() == Some(&len));
        (has_rows(cos) && has_rows(sin))
            .then(|| Fused::new(root, (PRIVATE, "RotateHalves"), &[x, cos, sin].map(Some)))
    })
}

/// The `x` and the length of its rows, of a value that is `concat(-x[half:], x[:half])`.
fn swapped(graph: &Editor<'_>, value: ValueId) -> Option<(ValueId, i64)> {
    let (concat, shape) = (graph.inner(value, "Concat")?, graph.shape(value)?);
    let is_last = |axis: i64| axis == -1 || axis == shape.len() as i64 - 1;
    let (&[Some(negated), Some(front)], &len) = (&concat.inputs[..], shape.last()?) else {
        return None;
    };
    let half = |value, start: i64| {
        let slice = graph.inner(value, "Slice")?;
        let list = |at, name| {
            slice.ints(name).or_else(|| Some(graph.integers(slice.input(at)?)?.to_vec()))
        };
        let (x, is_plain) = (slice.input(0)?, slice.input(4).is_none() || list(4, "steps")? == [1]);
        let is_half =
            graph.shape(x)?.last() == Some(&len) && graph.shape(value)?.last() == Some(&(len / 2));
        let starts_there =
            matches!(list(1, "starts")?[..], [first] if first == start || first == start - len);
        (is_plain
            && is_half
            && starts_there
            && matches!(list(3, "axes")?[..], [axis] if is_last(axis)))
        .then_some(x)
    };
    let x = half(front, 0).filter(|_| len > 0 && is_last(concat.int("axis").unwrap_or(-2)))?;
    (half(graph.inner(negated, "Neg")?.input(0)?, len / 2)? == x).then_some((x, len))
}
