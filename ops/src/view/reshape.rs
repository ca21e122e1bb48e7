//! `Reshape`.

use opweave_plugin::{Attr, Dim, Error, Example, Node, Operator, Result};

use super::{Rule, View};
use crate::support::list::{List, ListSource, list_port};
use crate::support::shape::{self, Dims};

const ALLOWZERO_SINCE: i64 = 14;

pub(super) fn operators() -> [Operator; 2] {
    let operator = || {
        let sizes =
            "The new sizes. One may be -1, for what is left; 0 keeps the size of that axis.";
        View::operator("Reshape", "Gives a tensor another shape.", "reshaped", new)
            .input(list_port("shape", sizes).rank(1))
            .example(Example::new().input([1, 2, 3, 4]).input([2_i64, -1]).output([[1, 2], [3, 4]]))
    };
    let allowzero = Attr::new::<bool>("allowzero").doc("Whether a size of 0 means just that.");
    [
        operator().opsets(5..ALLOWZERO_SINCE),
        operator().opsets(ALLOWZERO_SINCE..).attr(allowzero.default(false)),
    ]
}

fn new(node: &Node<'_>) -> Result<View> {
    let allowzero = node.opset() >= ALLOWZERO_SINCE && node.attr("allowzero")?;
    let rule: Rule = if allowzero { reshaped::<true> } else { reshaped::<false> };
    Ok(View { list: ListSource::Input(1), rule })
}

fn reshaped<const ALLOWZERO: bool>(old: Option<&[Dim]>, asked: &List) -> Result<Option<Dims>> {
    let Some(asked) = asked.items() else { return asked.len().map(shape::unknown).transpose() };
    let refuse = |why: &str| {
        let old = old.map_or("a tensor".into(), |old| format!("{old:?}"));
        Err(Error::invalid(format_args!("cannot reshape {old} to {asked:?}: {why}")))
    };
    let keeps = |axis: usize| !ALLOWZERO && asked.get(axis) == Some(&0);

    let (mut new, mut open) = (shape::unknown(asked.len())?, None);
    for (axis, &size) in asked.iter().enumerate() {
        match (size, old) {
            (..-1, _) => return refuse("a size is below -1"),
            (-1, _) if open.is_some() => return refuse("only one size may be -1"),
            (-1, _) => open = Some(axis),
            _ if !keeps(axis) => new[axis] = (size as usize).into(),
            (_, Some(old)) if axis >= old.len() => return refuse("a 0 has no axis to keep"),
            (_, Some(old)) => new[axis] = old[axis],
            (_, None) => {}
        }
    }
    let Some(old) = old else { return Ok(Some(new)) };
    let Some(open) = open else {
        return match (shape::count(old)?, shape::count(&new)?) {
            (Some(old), Some(new)) if old != new => refuse("the numbers of elements differ"),
            _ => Ok(Some(new)),
        };
    };

    // Kept axes cancel out, so the open size is found even if theirs are unknown or 0.
    let count_others = |shape: &[Dim], open| {
        let others = (0..shape.len()).filter(|&axis| !keeps(axis) && Some(axis) != open);
        shape::count(&others.map(|axis| shape[axis]).collect::<Dims>())
    };
    match (count_others(old, None)?, count_others(&new, Some(open))?) {
        (_, Some(0)) => return refuse("beside a size of 0, -1 could be any size"),
        (Some(all), Some(part)) if all % part != 0 => return refuse("no size fits for -1"),
        (Some(all), Some(part)) => new[open] = (all / part).into(),
        // One unknown size is the open one, if the rest only regroups.
        (None, Some(part)) => {
            let others = (0..old.len()).filter(|&axis| !keeps(axis)).map(|axis| old[axis]);
            let (known, unknown): (Dims, Dims) = others.partition(|size| size.size().is_some());
            if let ([only], true) = (&unknown[..], shape::count(&known)? == Some(part)) {
                new[open] = *only;
            }
        }
        _ => {}
    }
    Ok(Some(new))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::testing::{partly_known, show};

    #[test]
    fn inference_tells_what_can_be_known() {
        let infer = |old, asked| show(reshaped::<false>(Some(&partly_known(old)), &asked));
        let known = |sizes: &[i64]| List::Known(sizes.into());
        assert_eq!(infer(&[-1, -1, 384], known(&[0, 0, -1, 32])), "Some([?, ?, 12, 32])");
        assert_eq!(infer(&[-1, 6], known(&[-1, 2])), "Some([?, 2])");
        assert_eq!(infer(&[2, 6], List::Unknown { len: Some(3) }), "Some([?, ?, ?])");
        assert_eq!(infer(&[2, 6], List::Unknown { len: None }), "None");
        assert!(infer(&[-1, 6], known(&[0, 4, -1])).ends_with("no size fits for -1"));
    }
}
