//! `Softmax` and `LogSoftmax`.

use opweave_plugin::{Attr, Call, DType, Kernel, Node, Operator, Port, Result};

use super::normalise::{self, Loop};
use crate::support::cpu::Cpu;
use crate::support::number::{FLOATS, Number};
use crate::support::{gpu, infer_like_input, onnx, shape, wide};

static PTX: &str = include_str!("softmax.ptx");
pub(super) const ONE_AXIS_SINCE: i64 = 13;

pub(super) fn operators() -> impl Iterator<Item = Operator> {
    let softmax = "Takes the exponential of each element, and scales them to sum to 1.";
    let log = "Takes the logarithm of `Softmax`, without underflow.";
    [versions("Softmax", softmax, false), versions("LogSoftmax", log, true)].into_iter().flatten()
}

fn versions(name: &str, doc: &str, is_log: bool) -> [Operator; 2] {
    let operator = |axis_doc, axis: i64| {
        let output = Port::new("output").doc("The result, in the same type and shape.");
        onnx(name, doc)
            .input(Port::new("input").doc("The scores.").types(FLOATS))
            .output(output.types(FLOATS).reuses_input())
            .attr(Attr::new::<i64>("axis").doc(axis_doc).default(axis))
            .infer(infer)
            .cpu(move |node| Softmax::new(node, is_log))
            .cuda(move |node| {
                gpu::require_floats(node, 1)?;
                let softmax = Softmax::new(node, is_log)?;
                Ok(move |call: &Call<'_>| softmax.launch(call))
            })
    };
    [
        operator("The sum runs over this axis and all later ones.", 1).opsets(..ONE_AXIS_SINCE),
        operator("The sum runs along this axis.", -1).opsets(ONE_AXIS_SINCE..),
    ]
}

pub(super) fn infer(node: &Node<'_>) -> Result<()> {
    if let Some(input) = node.input(0)?.shape() {
        shape::axis(node.attr("axis")?, input.len())?;
    }
    infer_like_input(node)
}

struct Softmax {
    axis: i64,
    spans_later_axes: bool,
    is_log: bool,
}

impl Softmax {
    fn new(node: &Node<'_>, is_log: bool) -> Result<Self> {
        Ok(Self {
            axis: node.attr("axis")?,
            spans_later_axes: node.opset() < ONE_AXIS_SINCE,
            is_log,
        })
    }

    /// The elements of one sum, and those of a block of sums that lie side by side.
    fn sizes(&self, shape: &[usize]) -> Result<(usize, usize)> {
        let axis = shape::axis(self.axis, shape.len())?;
        let block = shape[axis..].iter().product();
        Ok((if self.spans_later_axes { block } else { shape[axis] }, block))
    }

    fn launch(&self, call: &Call<'_>) -> Result<()> {
        let (input, (size, block)) = (gpu::input(call, 0)?, self.sizes(call.shape(0)?)?);
        let (out, all @ 1..) = gpu::output_over(call, call.shape(0)?, 1)? else { return Ok(()) };
        let sizes @ [lines, len] = [all / size as u32, size as u32];
        let launch = match block == size {
            true if gpu::is_aligned(&[input, out], &[size]) => {
                gpu::teams(PTX, "InQuads", sizes, true)
            }
            true => gpu::teams(PTX, "Singly", sizes, false),
            false => gpu::teams_side_by_side(PTX, "Singly", sizes),
        };
        let (step, is_log) = (gpu::divisor(block / size), u32::from(self.is_log));
        // SAFETY: the parameters of `SOFTMAX`; the lines cover just the two tensors.
        unsafe { call.cuda()?.launch(launch, &[&input, &out, &lines, &len, &step, &is_log]) }
    }

    fn apply<T: Number>(&self, call: &Call<'_>, normalise: Loop<T>) -> Result<()> {
        let (cpu, (size, block)) = (Cpu::of(call), self.sizes(call.shape(0)?)?);
        let level = cpu.level;
        wide::update(call, |input, out| {
            cpu.split(out, block, 4, &|start, out| {
                if let Some(input) = input {
                    out.copy_from_slice(&input[start..][..out.len()]);
                }
                normalise(level, out, size, block / size);
                Ok(())
            })
        })
    }
}

impl Kernel for Softmax {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        match (call.dtype(0)?, self.is_log) {
            (DType::F64, false) => self.apply(call, normalise::plain::<f64, false>),
            (DType::F64, true) => self.apply(call, normalise::plain::<f64, true>),
            (_, false) => self.apply(call, normalise::vectorised::<false>),
            (_, true) => self.apply(call, normalise::vectorised::<true>),
        }
    }
}
