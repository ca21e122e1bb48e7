//! `Squeeze`.

use opweave_plugin::{Attr, Dim, Node, Operator, Result, ensure};

use super::View;
use crate::support::list::{List, ListSource, list_port};
use crate::support::shape::{self, AxisSet, Dims};

const AXES_INPUT_SINCE: i64 = 13;

pub(super) fn operators() -> [Operator; 2] {
    let operator = || View::operator("Squeeze", "Removes axes of size 1.", "squeezed", new);
    let axes = "The axes to remove. Without any, all of size 1 are removed.";
    [
        operator().opsets(..AXES_INPUT_SINCE).attr(Attr::new::<Option<Vec<i64>>>("axes").doc(axes)),
        operator().opsets(AXES_INPUT_SINCE..).input(list_port("axes", axes).optional()),
    ]
}

fn new(node: &Node<'_>) -> Result<View> {
    Ok(View { list: ListSource::new(node, "axes", AXES_INPUT_SINCE, 1)?, rule: squeezed })
}

fn squeezed(old: Option<&[Dim]>, axes: &List) -> Result<Option<Dims>> {
    let Some(old) = old else { return Ok(None) };
    let is_empty = axes.len() == Some(0);
    match if is_empty { &List::Omitted } else { axes } {
        List::Omitted if old.iter().any(|dim| dim.size().is_none()) => Ok(None),
        List::Omitted => {
            Ok(Some(old.iter().copied().filter(|dim| dim.size() != Some(1)).collect()))
        }
        List::Unknown { len: Some(1) } => old.len().checked_sub(1).map(shape::unknown).transpose(),
        // Of several, some may be the same.
        List::Unknown { .. } => Ok(None),
        List::Known(axes) => {
            let (removed, mut new) = (AxisSet::with_repeats(axes, old.len())?, Dims::new());
            for (axis, &dim) in old.iter().enumerate() {
                if removed.contains(axis) {
                    let single = dim.size().is_none_or(|size| size == 1);
                    ensure!(single, "cannot remove axis {axis} of {old:?}: its size is not 1");
                } else {
                    new.push(dim);
                }
            }
            Ok(Some(new))
        }
    }
}
