//! `ScatterElements`, and `Scatter`, which is its old name.

use opweave_plugin::{Attr, Call, Dim, Node, Operator, Port, Result, ensure};

use super::gather_elements::{self, elements};
use super::scatter_nd::{REDUCTION_SINCE, Reduction, scatter};
use crate::support::list::INDICES;
use crate::support::{agree, known_shape, onnx, shape};

const RENAMED_SINCE: i64 = 11;

pub(super) fn operators() -> [Operator; 3] {
    let operator = |name| {
        let indices = "An index along the axis for each update, with the rank of `data`.";
        onnx(name, "Changes elements, each named by its own index along one axis, in their order.")
            .input(Port::new("data").doc("A tensor of any type."))
            .input(Port::new("indices").doc(indices).types(INDICES))
            .input(Port::new("updates").doc("An element for each index."))
            .output(Port::new("output").doc("The changed `data`.").reuses_input())
            .attr(Attr::new::<i64>("axis").doc("The axis that the indices speak of.").default(0))
            .infer(infer)
            .cpu(|node| {
                let (axis, reduction) = (node.attr("axis")?, Reduction::of(node)?);
                Ok(move |call: &Call<'_>| {
                    check(&shape::dims(call.shape(1)?), &shape::dims(call.shape(2)?))?;
                    scatter(call, elements(call, axis)?, reduction)
                })
            })
    };
    [
        operator("Scatter").opsets(9..RENAMED_SINCE),
        operator("ScatterElements").opsets(RENAMED_SINCE..REDUCTION_SINCE),
        operator("ScatterElements").opsets(REDUCTION_SINCE..).attr(Reduction::attr()),
    ]
}

fn check(indices: &[Dim], updates: &[Dim]) -> Result<()> {
    ensure!(shape::agree(indices, updates), "`updates` is {updates:?}, not {indices:?}");
    Ok(())
}

fn infer(node: &Node<'_>) -> Result<()> {
    if let [Some(data), Some(indices), Some(updates)] = [0, 1, 2].map(|i| known_shape(node, i)) {
        gather_elements::check(data, indices, node.attr("axis")?)?;
        check(indices, updates)?;
    }
    let dtype = agree([node.input(0)?.dtype(), node.input(2)?.dtype()].into_iter().flatten())?;
    node.infer_output(0, dtype, known_shape(node, 0))
}
