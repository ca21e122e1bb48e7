//! `GatherElements`, and the indices that it shares with `ScatterElements`.

use opweave_plugin::{Attr, Call, Dim, Node, Operator, Port, Result, ensure};

use super::Movement;
use super::gather::{Picks, resolve};
use crate::support::list::INDICES;
use crate::support::walk::{Axis, Walk};
use crate::support::{known_shape, onnx, shape, wide};

pub(super) fn operator() -> Operator {
    let indices = "An index along the axis for each element, with the rank of `data`.";
    onnx("GatherElements", "Picks each element by its own index along one axis.")
        .opsets(11..)
        .input(Port::new("data").doc("A tensor of any type."))
        .input(Port::new("indices").doc(indices).types(INDICES))
        .output(Port::new("output").doc("The elements, in the shape of `indices`."))
        .attr(Attr::new::<i64>("axis").doc("The axis to pick along.").default(0))
        .infer(infer)
        .cpu(|node| {
            let axis = node.attr("axis")?;
            Ok(move |call: &Call<'_>| elements(call, axis)?.apply(call, 1, call.shape(1)?))
        })
}

/// Checks the shapes, and resolves the axis.
pub(super) fn check(data: &[Dim], indices: &[Dim], axis: i64) -> Result<usize> {
    let axis = shape::axis(axis, data.len())?;
    let fits = |i: usize| i == axis || indices[i].size() <= data[i].size().or(Some(usize::MAX));
    ensure!(
        data.len() == indices.len() && (0..data.len()).all(fits),
        "indices of the shape {indices:?} do not fit the data {data:?}"
    );
    Ok(axis)
}

fn infer(node: &Node<'_>) -> Result<()> {
    if let Some((data, indices)) = known_shape(node, 0).zip(known_shape(node, 1)) {
        check(data, indices, node.attr("axis")?)?;
    }
    node.infer_output(0, node.input(0)?.dtype(), known_shape(node, 1))
}

/// The elements of the first input that the second names.
pub(super) fn elements<'c>(call: &'c Call<'_>, axis: i64) -> Result<Picks<'c, i64>> {
    let (data, shape, indices) = (call.shape(0)?, call.shape(1)?, wide::input::<i64>(call, 1)?);
    let axis = check(&shape::dims(data), &shape::dims(shape), axis)?;
    let mut strides = shape::strides(data);
    // Indices that were expanded along the later axes name whole slices.
    let (step, mut rank) = (std::mem::take(&mut strides[axis]), axis + 1);
    let is_even = |slice: &[i64]| slice[1..] == slice[..slice.len() - 1];
    let width =
        if step > 1 && shape[rank..] == data[rank..] && indices.chunks_exact(step).all(is_even) {
            step
        } else {
            1
        };
    if width == 1 {
        rank = shape.len();
    }
    let others = Walk::new(
        shape[..rank].iter().zip(strides).map(|(&size, step)| Axis { size, steps: [step / width] }),
    );
    let offsets = call.scratch::<i64>(indices.len() / width)?;
    for (run, [first]) in others.runs(0, offsets.len()) {
        for (i, at) in run.enumerate() {
            let index = resolve(indices[at * width], axis, data)?;
            offsets[at] = (first + i * others.inner.steps[0] + index * (step / width)) as i64;
        }
    }
    Ok(Picks { indices: offsets, size: data.iter().product::<usize>() / width, width })
}
