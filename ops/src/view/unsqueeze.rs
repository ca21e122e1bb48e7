//! `Unsqueeze`, and `com.microsoft.ExpandDims`.

use opweave_plugin::{Attr, DType, Dim, Example, Node, Operator, Result};

use super::{Rule, View};
use crate::support::list::{List, ListSource, list_port};
use crate::support::microsoft;
use crate::support::shape::{self, AxisSet, Dims};

const AXES_INPUT_SINCE: i64 = 13;

pub(super) fn operators() -> [Operator; 3] {
    let operator = || View::operator("Unsqueeze", "Inserts axes of size 1.", "expanded", new);
    let axes = "Where the new axes are in the output, in any order.";
    let example = Example::new().input([1, 2]).output([[1], [2]]);
    [
        operator()
            .opsets(..AXES_INPUT_SINCE)
            .attr(Attr::new::<Vec<i64>>("axes").doc(axes))
            .example(example.clone().attr("axes", [1])),
        operator()
            .opsets(AXES_INPUT_SINCE..)
            .input(list_port("axes", axes))
            .example(example.clone().input([1_i64])),
        View::declare(microsoft("ExpandDims", "Inserts an axis of size 1."), "Y", |_| {
            let rule: Rule = |old, axis| axis.single("axis").and_then(|_| expanded(old, axis));
            Ok(View { list: ListSource::Input(1), rule })
        })
        .input(list_port("axis", "Where the new axis is in the output.").types(&[DType::I32]))
        .example(example.input(1)),
    ]
}

fn new(node: &Node<'_>) -> Result<View> {
    Ok(View { list: ListSource::new(node, "axes", AXES_INPUT_SINCE, 1)?, rule: expanded })
}

fn expanded(old: Option<&[Dim]>, axes: &List) -> Result<Option<Dims>> {
    let (Some(old), Some(added)) = (old, axes.len()) else { return Ok(None) };
    let rank = old.len() + added;
    let Some(axes) = axes.items() else { return shape::unknown(rank).map(Some) };
    let (inserted, mut new) = (AxisSet::new(axes, rank)?, Dims::from_slice(old));
    for axis in (0..rank).filter(|&axis| inserted.contains(axis)) {
        new.insert(axis, 1.into());
    }
    Ok(Some(new))
}
