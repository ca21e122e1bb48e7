//! `Compress`.

use opweave_plugin::{Attr, Call, DType, Dim, Node, Operator, Port, Result};

use crate::movement::pick;
use crate::support::shape::{self, Dims};
use crate::support::{known_shape, onnx};

pub(super) fn operator() -> Operator {
    let condition = "Whether to keep each slice. Those beyond its end are dropped.";
    onnx("Compress", "Keeps the slices along an axis for which a condition holds.")
        .opsets(9..)
        .input(Port::new("input").doc("A tensor of any type."))
        .input(Port::new("condition").doc(condition).types(&[DType::Bool]).rank(1))
        .output(Port::new("output").doc("The slices that are kept."))
        .attr(axis_attr())
        .infer(infer)
        .cpu(|node| {
            let axis = node.attr("axis")?;
            Ok(move |call: &Call<'_>| run(call, axis))
        })
}

pub(super) fn axis_attr() -> Attr {
    let doc = "The axis of the slices. Without it, they are the elements, and form a vector.";
    Attr::new::<Option<i64>>("axis").doc(doc)
}

/// A shape and the axis of its slices. Without an axis, the tensor is seen as a vector.
pub(super) fn sliced(input: &[Dim], axis: Option<i64>) -> Result<(Dims, usize)> {
    match axis {
        Some(axis) => Ok((input.into(), shape::axis(axis, input.len())?)),
        None => Ok((Dims::from_slice(&[shape::product(input)?]), 0)),
    }
}

/// The same for the first input of a node, if that tells its rank.
pub(super) fn infer_sliced(node: &Node<'_>) -> Result<Option<(Dims, usize)>> {
    let axis: Option<i64> = node.attr("axis")?;
    let vector = axis.is_none().then_some(&[Dim::UNKNOWN][..]);
    known_shape(node, 0).or(vector).map(|input| sliced(input, axis)).transpose()
}

fn kept(condition: &[bool], size: usize) -> impl Iterator<Item = usize> {
    (0..size).zip(condition).filter_map(|(index, &holds)| holds.then_some(index))
}

fn infer(node: &Node<'_>) -> Result<()> {
    let condition = node.input(1)?.value().map(|it| it.data::<bool>()).transpose()?;
    let shape = infer_sliced(node)?.map(|(mut shape, axis)| {
        let count = condition.zip(shape[axis].size()).map(|(it, size)| kept(it, size).count());
        shape[axis] = count.map_or(Dim::UNKNOWN, Dim::from);
        shape
    });
    node.infer_output(0, node.input(0)?.dtype(), shape.as_deref())
}

fn run(call: &Call<'_>, axis: Option<i64>) -> Result<()> {
    let (shape, axis) = sliced(&shape::dims(call.shape(0)?), axis)?;
    let (mut shape, condition) = (shape::sizes(&shape)?, call.input(1)?.data::<bool>()?);
    let size = shape[axis];
    let indices = call.scratch(kept(condition, size).count())?;
    indices.iter_mut().zip(kept(condition, size)).for_each(|(to, index)| *to = index as i64);
    shape[axis] = indices.len();
    pick(call, indices, size, shape[axis + 1..].iter().product(), &shape)
}
