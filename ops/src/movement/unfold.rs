//! `com.microsoft.UnfoldTensor`.

use opweave_plugin::{Attr, Call, Dim, Example, Kernel, Node, Operator, Port, Result, ensure};

use super::strided::Strided;
use crate::support::shape::{self, Dims};
use crate::support::walk::{Axis, Walk};
use crate::support::{known_shape, microsoft};

pub(super) fn operator() -> Operator {
    let output = "The windows along `dim`, with their elements along a new last axis.";
    microsoft(
        "UnfoldTensor",
        "Lists the windows that slide along an axis, as PyTorch's `unfold` does.",
    )
    .input(Port::new("input").doc("A tensor of any type."))
    .output(Port::new("output").doc(output).view())
    .attr(Attr::new::<i64>("dim").doc("The axis to slide along.").default(-1))
    .attr(Attr::new::<i64>("size").doc("The length of a window."))
    .attr(Attr::new::<i64>("step").doc("The distance between windows.").default(1))
    .example(Example::new().attr("size", 2).input([1, 2, 3]).output([[1, 2], [2, 3]]))
    .infer(|node| {
        let shape = known_shape(node, 0).map(|input| Unfold::new(node)?.shape(input));
        node.infer_output(0, node.input(0)?.dtype(), shape.transpose()?.as_deref())
    })
    .cpu(Unfold::new)
}

struct Unfold {
    axis: i64,
    len: usize,
    step: usize,
}

impl Unfold {
    fn new(node: &Node<'_>) -> Result<Self> {
        let (len, step): (i64, i64) = (node.attr("size")?, node.attr("step")?);
        ensure!(len > 0 && step > 0, "`size` and `step` must be positive, not {len} and {step}");
        Ok(Self { axis: node.attr("dim")?, len: len as usize, step: step as usize })
    }

    fn shape(&self, input: &[Dim]) -> Result<Dims> {
        let (axis, len) = (shape::axis(self.axis, input.len())?, self.len);
        let (size, mut shape) = (input[axis].size(), Dims::from_slice(input));
        ensure!(size.is_none_or(|size| size >= len), "a window of {len} does not fit {input:?}");
        shape[axis] = size.map_or(Dim::UNKNOWN, |size| ((size - len) / self.step + 1).into());
        shape.push(len.into());
        shape::check_rank(shape.len()).map(|()| shape)
    }
}

impl Kernel for Unfold {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let input = call.shape(0)?;
        let shape = shape::sizes(&self.shape(&shape::dims(input))?)?;
        let (axis, mut steps) = (shape::axis(self.axis, input.len())?, shape::strides(input));
        steps.push(steps[axis]);
        steps[axis] = steps[axis].wrapping_mul(self.step);
        let axes = shape.iter().zip(steps).map(|(&size, step)| Axis { size, steps: [step] });
        Strided { first: 0, walk: Walk::new(axes) }.view_or_copy(call, 0, &shape)
    }
}
