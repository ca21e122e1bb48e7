//! `Transpose`.

use opweave_plugin::{Attr, Call, DType, Kernel, Node, Operator, Port, Result, ensure};

use super::strided::{Deliver, Strided};
use super::{Movement, cuda};
use crate::support::onnx;
use crate::support::shape::{self, AxisSet, Dims, PerAxis};
use crate::support::walk::{Axis, Walk};

pub(super) fn operator() -> Operator {
    let perm = "For each axis of the output, the axis of the input. Without it they are reversed.";
    onnx("Transpose", "Puts the axes of a tensor in another order.")
        .input(
            Port::new("data")
                .doc("A tensor of any type.")
                .types(&[DType::ALL, DType::NARROW].concat()),
        )
        .output(Port::new("transposed").doc("The same elements, reordered.").view())
        .attr(Attr::new::<Option<Vec<i64>>>("perm").doc(perm))
        .infer(infer)
        .cpu(|node| {
            Ok(Transpose::new(node)?.kernel(|source, call, _, shape| source.apply(call, 1, shape)))
        })
        .cuda(|node| Ok(Transpose::new(node)?.kernel(cuda::deliver(node)?)))
}

fn infer(node: &Node<'_>) -> Result<()> {
    let (data, transpose) = (node.input(0)?, Transpose::new(node)?);
    let shape: Option<Dims> = match (data.shape(), &transpose.perm) {
        (Some(shape), _) => Some(transpose.reorder(shape)?),
        (None, Some(perm)) => Some(shape::unknown(perm.len())?),
        (None, None) => None,
    };
    node.infer_output(0, data.dtype(), shape.as_deref())
}

struct Transpose {
    perm: Option<Vec<usize>>,
}

impl Transpose {
    fn new(node: &Node<'_>) -> Result<Self> {
        let Some(perm) = node.attr::<Option<Vec<i64>>>("perm")? else {
            return Ok(Self { perm: None });
        };
        ensure!(AxisSet::new(&perm, perm.len()).is_ok(), "perm {perm:?} is not a permutation");
        Ok(Self { perm: perm.iter().map(|&axis| shape::wrap(axis, perm.len())).collect() })
    }

    /// Puts one item for each axis of the input in the order of the output.
    fn reorder<T: Copy + std::fmt::Debug>(&self, shape: &[T]) -> Result<PerAxis<T>> {
        let Some(perm) = &self.perm else { return Ok(shape.iter().rev().copied().collect()) };
        ensure!(perm.len() == shape.len(), "perm {perm:?} does not fit the shape {shape:?}");
        Ok(perm.iter().map(|&axis| shape[axis]).collect())
    }

    /// A kernel that makes a view if only axes of size 1 move, and otherwise calls `copy`.
    fn kernel(self, copy: Deliver) -> impl Kernel {
        move |call: &Call<'_>| {
            let input = call.shape(0)?;
            let (shape, steps) = (self.reorder(input)?, self.reorder(&shape::strides(input))?);
            let axes = shape.iter().zip(steps).map(|(&size, step)| Axis { size, steps: [step] });
            let source = Strided { first: 0, walk: Walk::new(axes) };
            match source.is_contiguous() {
                true => call.set_output(0, &call.value(0)?.view(0, &shape)?),
                false => copy(&source, call, 0, &shape),
            }
        }
    }
}
