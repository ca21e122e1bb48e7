//! `GatherND`, and the tuples of indices that it shares with `ScatterND`.

use opweave_plugin::{Attr, Call, Dim, Node, Operator, Port, Result, ensure};

use super::Movement;
use super::gather::{Picks, resolve};
use crate::support::list::INDICES;
use crate::support::shape::{self, Dims};
use crate::support::wide;
use crate::support::{known_shape, microsoft, onnx};

const BATCHES_SINCE: i64 = 12;

pub(super) fn operators() -> [Operator; 3] {
    let operator = |start: fn(&str, &str) -> Operator| {
        start("GatherND", "Picks slices by tuples of indices.")
            .input(Port::new("data").doc("A tensor of any type."))
            .input(tuples_port())
            .output(Port::new("output").doc("A slice for each tuple."))
            .infer(infer)
            .cpu(|node| {
                let batches = batch_axes(node)?;
                Ok(move |call: &Call<'_>| run(call, batches))
            })
    };
    let batches = "How many first axes both inputs share, and the tuples leave out.";
    let batches = Attr::new::<i64>("batch_dims").doc(batches).default(0);
    [
        operator(onnx).opsets(11..BATCHES_SINCE),
        operator(onnx).opsets(BATCHES_SINCE..).attr(batches),
        operator(microsoft),
    ]
}

pub(super) fn tuples_port() -> Port {
    let doc = "Along its last axis, indices for the first axes of `data`.";
    Port::new("indices").doc(doc).types(INDICES)
}

fn batch_axes(node: &Node<'_>) -> Result<usize> {
    if node.opset() < BATCHES_SINCE { Ok(0) } else { node.attr("batch_dims") }
}

/// The shape of all the slices, unless the length of a tuple is unknown.
pub(super) fn slices_shape(data: &[Dim], indices: &[Dim], batches: usize) -> Result<Option<Dims>> {
    let len = indices.last().and_then(|len| len.size());
    ensure!(
        batches < indices.len()
            && batches + len.unwrap_or(0) <= data.len()
            && shape::agree(&data[..batches], &indices[..batches]),
        "indices of the shape {indices:?} do not fit the data {data:?}"
    );
    let Some(len) = len else { return Ok(None) };
    let shape: Dims =
        indices[..indices.len() - 1].iter().chain(&data[batches + len..]).copied().collect();
    shape::check_rank(shape.len())?;
    Ok(Some(shape))
}

/// The slices of the first input that the second names, once their [shape](slices_shape) is found.
pub(super) fn slices<'c>(call: &'c Call<'_>, batches: usize) -> Result<Picks<'c, i64>> {
    let (data, indices) = (call.shape(0)?, call.input(1)?);
    let (outer, len) = indices.shape().split_at(indices.shape().len() - 1);
    let (indices, len) = (wide::input::<i64>(call, 1)?, len[0]);
    let (named, inner) = data.split_at(batches + len);
    let (width, per_batch) = (inner.iter().product(), outer[batches..].iter().product::<usize>());
    // Empty tuples of empty slices may be countless, and name nothing.
    let picks = call.scratch(if len == 0 && width == 0 { 0 } else { outer.iter().product() })?;
    for (position, pick) in picks.iter_mut().enumerate() {
        let mut slice = position / per_batch;
        for (axis, &index) in (batches..).zip(&indices[position * len..][..len]) {
            slice = slice * data[axis] + resolve(index, axis, data)?;
        }
        *pick = slice as i64;
    }
    Ok(Picks { indices: picks, size: named.iter().product(), width })
}

fn infer(node: &Node<'_>) -> Result<()> {
    let shape = match known_shape(node, 0).zip(known_shape(node, 1)) {
        Some((data, indices)) => slices_shape(data, indices, batch_axes(node)?)?,
        None => None,
    };
    node.infer_output(0, node.input(0)?.dtype(), shape.as_deref())
}

fn run(call: &Call<'_>, batches: usize) -> Result<()> {
    let shape = slices_shape(&shape::dims(call.shape(0)?), &shape::dims(call.shape(1)?), batches)?;
    let shape = shape::sizes(&shape.unwrap_or_default())?;
    slices(call, batches)?.apply(call, 1, &shape)
}
