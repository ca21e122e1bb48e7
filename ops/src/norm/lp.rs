//! `LpNormalization`.

use opweave_plugin::{Attr, Call, Kernel, Node, Operator, Port, Result, ensure};

use crate::support::cpu::Cpu;
use crate::support::number::{FLOATS, Number};
use crate::support::wide::{self, with_float};
use crate::support::{infer_like_input, known_shape, onnx, shape};

pub(super) fn operator() -> Operator {
    let port = |name, doc| Port::new(name).doc(doc).types(FLOATS);
    let p = "1 for the sum of absolute values, or 2 for the Euclidean norm.";
    onnx("LpNormalization", "Divides each line along an axis by its norm. Zeros stay.")
        .input(port("input", "A tensor of any shape."))
        .output(port("output", "The result, in the same type and shape.").reuses_input())
        .attr(Attr::new::<i64>("axis").doc("The axis of the lines.").default(-1))
        .attr(Attr::new::<i64>("p").doc(p).default(2))
        .infer(|node| {
            let axis = LpNorm::new(node)?.axis;
            known_shape(node, 0).map(|x| shape::axis(axis, x.len())).transpose()?;
            infer_like_input(node)
        })
        .cpu(LpNorm::new)
}

struct LpNorm {
    axis: i64,
    is_euclidean: bool,
}

impl LpNorm {
    fn new(node: &Node<'_>) -> Result<Self> {
        let p: i64 = node.attr("p")?;
        ensure!(p == 1 || p == 2, "`p` must be 1 or 2, not {p}");
        Ok(Self { axis: node.attr("axis")?, is_euclidean: p == 2 })
    }

    /// Normalises each column of a block. `norms` has room for a row.
    fn columns<T: Number>(&self, block: &mut [T], norms: &mut [f64]) {
        norms.fill(0.0);
        for row in block.chunks_exact(norms.len()) {
            for (sum, x) in norms.iter_mut().zip(row.iter().map(|x| x.cast::<f64>())) {
                *sum += if self.is_euclidean { x * x } else { x.abs() };
            }
        }
        norms.iter_mut().filter(|_| self.is_euclidean).for_each(|sum| *sum = sum.sqrt());
        for row in block.chunks_exact_mut(norms.len()) {
            for (x, &norm) in row.iter_mut().zip(&*norms) {
                *x = T::from_f64(if norm == 0.0 { 0.0 } else { x.cast::<f64>() / norm });
            }
        }
    }

    fn normalise<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let sizes = call.shape(0)?;
        let axis = shape::axis(self.axis, sizes.len())?;
        let width = sizes[axis + 1..].iter().product::<usize>();
        let block = sizes[axis] * width;
        wide::update::<T>(call, |input, out| {
            Cpu::of(call).split_with(out, block, 16, width, &|start, out, norms| {
                input.inspect(|input| out.copy_from_slice(&input[start..][..out.len()]));
                out.chunks_exact_mut(block).for_each(|block| self.columns(block, norms));
                Ok(())
            })
        })
    }
}

impl Kernel for LpNorm {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        with_float!(call.dtype(0)?, T => self.normalise::<T>(call))
    }
}
