//! `MeanVarianceNormalization`.

use opweave_plugin::{Attr, Call, Kernel, Node, Operator, Port, Result};

use crate::support::number::FLOATS;
use crate::support::shape::{self, Sizes};
use crate::support::walk::Walk;
use crate::support::{infer_like_input, onnx, wide};

const AXES_SINCE: i64 = 9;
/// What the standard adds to the deviation.
const EPSILON: f64 = 1e-9;

pub(super) fn operators() -> [Operator; 2] {
    let operator = |[input, output]: [&str; 2]| {
        let port = |name, doc| Port::new(name).doc(doc).types(FLOATS);
        let doc = "Subtracts the mean along some axes, and divides by the deviation.";
        onnx("MeanVarianceNormalization", doc)
            .input(port(input, "A tensor of any shape."))
            .output(port(output, "The result, in the same type and shape.").reuses_input())
            .infer(infer_like_input)
            .cpu(MeanVariance::new)
    };
    let flag = |name, doc, default: bool| Attr::new::<bool>(name).doc(doc).default(default);
    let axes = "The axes to measure along. Those that the input lacks are ignored.";
    [
        (operator(["input", "output"]).opsets(..AXES_SINCE))
            .attr(flag("across_channels", "Whether axis 1 joins the axes 0, 2 and 3.", false))
            .attr(flag("normalize_variance", "Whether to divide.", true)),
        (operator(["X", "Y"]).opsets(AXES_SINCE..))
            .attr(Attr::new::<Vec<i64>>("axes").doc(axes).default([0, 2, 3])),
    ]
}

struct MeanVariance {
    axes: Vec<i64>,
    divides: bool,
}

impl MeanVariance {
    fn new(node: &Node<'_>) -> Result<Self> {
        if node.opset() >= AXES_SINCE {
            return Ok(Self { axes: node.attr("axes")?, divides: true });
        }
        let axes = if node.attr("across_channels")? { vec![0, 1, 2, 3] } else { vec![0, 2, 3] };
        Ok(Self { axes, divides: node.attr("normalize_variance")? })
    }
}

impl Kernel for MeanVariance {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let sizes = call.shape(0)?;
        let mut kept = Sizes::from_slice(sizes);
        for axis in self.axes.iter().filter_map(|&axis| shape::wrap(axis, sizes.len())) {
            kept[axis] = 1;
        }
        let (walk, groups) = (Walk::broadcast(sizes, [&kept]), kept.iter().product::<usize>());
        wide::update::<f64>(call, |input, out| {
            input.inspect(|input| out.copy_from_slice(input));
            let (sums, count) = (call.scratch::<f64>(groups)?, (out.len() / groups) as f64);
            let mut each = |sums: &mut [f64], visit: &dyn Fn(&mut f64, &mut f64)| {
                for (run, [first]) in walk.runs(0, out.len()) {
                    let [step] = walk.inner.steps;
                    (0..)
                        .zip(&mut out[run])
                        .for_each(|(i, x)| visit(x, &mut sums[first + i * step]));
                }
                call.cancellation().check()
            };
            sums.fill(0.0);
            each(sums, &|x, sum| *sum += *x)?;
            each(sums, &|x, sum| *x -= *sum / count)?;
            if self.divides {
                sums.fill(0.0);
                each(sums, &|x, sum| *sum += *x * *x)?;
                each(sums, &|x, sum| *x /= (*sum / count).sqrt() + EPSILON)?;
            }
            Ok(())
        })
    }
}
