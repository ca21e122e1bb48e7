//! `OneHot`.

use opweave_plugin::{Attr, Call, Dim, Example, Node, Operator, Port, Result, ensure};

use super::Movement;
use super::strided::Item;
use crate::support::cpu::Cpu;
use crate::support::number::NUMBERS;
use crate::support::shape::{self, Dims};
use crate::support::{check_scalar, known_shape, onnx, wide};

pub(super) fn operator() -> Operator {
    let indices = "Indices along the new axis. A negative one counts from the end, and one out of \
                   range marks nothing.";
    onnx("OneHot", "Adds an axis, along which it marks one place for each index.")
        .opsets(9..)
        .input(Port::new("indices").doc(indices).types(NUMBERS))
        .input(Port::new("depth").doc("The size of the new axis.").types(NUMBERS))
        .input(Port::new("values").doc("What the other places hold, and then the mark.").rank(1))
        .output(Port::new("output").doc("The marks, in the type of `values`."))
        .attr(Attr::new::<i64>("axis").doc("Where the new axis is in the output.").default(-1))
        .example(Example::new().input([1]).input(3).input([0, 7]).output([[0, 7, 0]]))
        .infer(infer)
        .cpu(|node| {
            let axis = node.attr("axis")?;
            Ok(move |call: &Call<'_>| run(call, axis))
        })
}

/// The output's shape, and its new axis.
fn expanded(indices: &[Dim], depth: Option<i64>, axis: i64) -> Result<(Dims, usize)> {
    ensure!(depth.is_none_or(|depth| depth > 0), "`depth` must be positive");
    shape::check_rank(indices.len() + 1)?;
    let (axis, mut shape) = (shape::axis(axis, indices.len() + 1)?, Dims::from_slice(indices));
    shape.insert(axis, depth.map_or(Dim::UNKNOWN, |depth| (depth as usize).into()));
    shape::count(&shape).map(|_| (shape, axis))
}

fn check_values(values: &[Dim]) -> Result<()> {
    ensure!(shape::agree(values, &[2.into()]), "`values` must have two elements, not {values:?}");
    Ok(())
}

fn infer(node: &Node<'_>) -> Result<()> {
    check_scalar(node, 1, "depth")?;
    known_shape(node, 2).map_or(Ok(()), check_values)?;
    let mut depth = [0];
    let is_known = node.input(1)?.value().map(|it| wide::read(it, &mut depth)).transpose()?;
    let (depth, axis) = (is_known.map(|()| depth[0]), node.attr("axis")?);
    let shape = known_shape(node, 0).map(|indices| expanded(indices, depth, axis)).transpose()?;
    node.infer_output(0, node.input(2)?.dtype(), shape.as_ref().map(|(shape, _)| &shape[..]))
}

fn run(call: &Call<'_>, axis: i64) -> Result<()> {
    check_values(&shape::dims(call.shape(2)?))?;
    let depth = wide::scalar(call, 1, "depth")?;
    let (shape, axis) = expanded(&shape::dims(call.shape(0)?), depth, axis)?;
    let (shape, indices) = (shape::sizes(&shape)?, wide::input(call, 0)?);
    let marks = Marks { indices, depth: shape[axis], width: shape[axis + 1..].iter().product() };
    marks.set(call, &[2], 0, &shape)
}

struct Marks<'a> {
    indices: &'a [i64],
    depth: usize,
    /// The elements after the new axis.
    width: usize,
}

impl Movement for Marks<'_> {
    fn fill<T: Item>(&self, _: Cpu<'_>, inputs: &[&[T]], out: &mut [T]) -> Result<()> {
        let &Self { indices, depth, width } = self;
        out.fill(inputs[0][0]);
        for (at, &index) in indices.iter().enumerate() {
            if let Some(index) = shape::wrap(index, depth) {
                out[(at / width * depth + index) * width + at % width] = inputs[0][1];
            }
        }
        Ok(())
    }
}
