//! The masks of `com.microsoft`'s attention operators, as numbers to add to the scores.

use opweave_plugin::{Array, Call, DType, Dim, Example, Operator, Port, Result, TensorRef, ensure};

use super::masked;
use crate::fused::DOMAIN;
use crate::support::inputs::{ANY, refuse_if, sample};
use crate::support::{built_in, shape};

pub(super) fn operator() -> Operator {
    let example = Example::new().input([1]).input(sample(&[1, 2, 1]));
    let added = Port::new("added").doc("A batch, 1, the queries or 1, and the keys.");
    built_in(DOMAIN, "PaddingMask", "Gives what `mask_index` adds to the scores of self-attention.")
        .input(Port::new("mask_index").doc("As `Attention` takes it.").types(&[DType::I32]))
        .input(Port::new("input").doc("A batch, tokens and features.").rank(3).shape_only())
        .output(added.types(&[DType::F32]).rank(4))
        .attr(masked::filter())
        .example(example.output(Array::new([1, 1, 1, 2], [0.0, -10_000.0_f32])))
        .infer(|node| {
            let x = node.input(1)?.shape().unwrap_or(&[ANY; 3]);
            let rows = node.input(0)?.shape().map_or(ANY, rows);
            node.infer_output(0, Some(DType::F32), Some(&[x[0], 1.into(), rows, x[1]]))
        })
        .cpu(|node| node.attr("mask_filter_value").map(|it| move |call: &Call<'_>| run(call, it)))
}

fn run(call: &Call<'_>, filter: f32) -> Result<()> {
    let (mask, x) = (call.input(0)?, call.shape(1)?);
    check(&shape::dims(mask.shape()), [x[0].into(), ANY, x[1].into(), x[1].into()])?;
    let shape = [x[0], 1, rows(mask.shape()), x[1]];
    fill(mask, filter, shape, call.output(0, &shape)?)
}

pub(super) fn check(mask: &[Dim], scores: [Dim; 4]) -> Result<()> {
    let [batch, _, queries, keys] = scores;
    refuse_if(mask.len() == 4, "a mask of rank 4")?;
    let fits = match *mask {
        [len] => len.size().zip(batch.size()).is_none_or(|(len, batch)| {
            [batch, 2 * batch, batch.saturating_mul(3).saturating_add(2)].contains(&len)
        }),
        [_, _] => shape::agree(mask, &[batch, keys]) || shape::stretches(mask, &[batch, 1.into()]),
        _ => shape::agree(mask, &[batch, queries, keys]),
    };
    ensure!(fits, "the mask is {mask:?}, but the scores are {scores:?}");
    Ok(())
}

/// Exporters write one column where they mean no mask.
pub(super) fn hides_nothing(mask: &[usize]) -> bool {
    matches!(mask, [_, 1])
}

/// The number of queries, or 1 if they all see the same keys.
pub(super) fn rows<T: Copy + From<usize>>(mask: &[T]) -> T {
    if let &[_, rows, _] = mask { rows } else { 1.into() }
}

/// For a mask that has been checked.
pub(super) fn fill(
    mask: TensorRef<'_>,
    filter: f32,
    [batch, .., keys]: [usize; 4],
    out: &mut [f32],
) -> Result<()> {
    let (shape, mask) = (mask.shape(), mask.data::<i32>()?);
    let added = |is_kept| if is_kept { 0.0 } else { filter };
    if hides_nothing(shape) {
        out.fill(0.0);
    } else if shape.len() > 1 {
        out.iter_mut().zip(mask).for_each(|(to, &flag)| *to = added(flag > 0));
    } else {
        for (sample, row) in out.chunks_exact_mut(keys.max(1)).enumerate() {
            let start = if mask.len() == 2 * batch { mask[batch + sample] } else { 0 };
            let kept = i64::from(start)..mask[sample].into();
            (0..).zip(row).for_each(|(key, to)| *to = added(kept.contains(&key)));
        }
    }
    Ok(())
}
