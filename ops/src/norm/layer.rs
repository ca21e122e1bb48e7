//! `LayerNormalization`. ONNX has it from opset 17 on, but ONNX Runtime writes it in any opset.

use opweave_plugin::{Attr, Call, DType, Dim, Error, Kernel, Node, Operator, Port, Result, ensure};

use super::batch::epsilon;
use super::cuda;
use super::standardise::Layer;
use crate::movement::rearranged;
use crate::support::cpu::Cpu;
use crate::support::number::{FLOATS, Number};
use crate::support::shape::{self, Dims, Sizes};
use crate::support::walk::Walk;
use crate::support::wide::{self, with_float};
use crate::support::{infer_like_input, known_shape, onnx, run_dims};

pub(super) fn operator() -> Operator {
    let port = |name, doc| Port::new(name).doc(doc).types(FLOATS);
    let stash_type = "The type of the further outputs: 1 for f32, 11 for f64, or 16 for bf16.";
    onnx("LayerNormalization", "Standardises along the last axes, then scales and shifts.")
        .input(port("X", "A tensor of any shape."))
        .input(port("Scale", "Factors that broadcast to `X`."))
        .input(port("B", "Biases that broadcast to `X`.").optional())
        .output(port("Y", "The result, in the same type and shape.").reuses_input())
        .output(port("Mean", "The means, with size 1 on the last axes.").optional())
        .output(port("InvStdDev", "The reciprocals of the deviations, likewise.").optional())
        .attr(Attr::new::<i64>("axis").doc("The first of the last axes.").default(-1))
        .attr(epsilon())
        .attr(Attr::new::<i64>("stash_type").doc(stash_type).default(1))
        .infer(infer)
        .cpu(LayerNorm::new)
        .cuda(|node| {
            cuda::require(node)?;
            let norm = LayerNorm::new(node)?;
            Ok(move |call: &Call<'_>| {
                norm.check(call).and_then(|_| cuda::launch(call, norm.axis, norm.epsilon, true))
            })
        })
}

fn infer(node: &Node<'_>) -> Result<()> {
    let norm = LayerNorm::new(node)?;
    let parameters = [known_shape(node, 1), known_shape(node, 2)];
    let shape = known_shape(node, 0).map(|x| norm.statistics_shape(x, parameters)).transpose()?;
    for index in 1..node.num_outputs() {
        node.infer_output(index, Some(norm.stash_type), shape.as_deref())?;
    }
    infer_like_input(node)
}

struct LayerNorm {
    axis: i64,
    epsilon: f64,
    stash_type: DType,
}

impl LayerNorm {
    fn new(node: &Node<'_>) -> Result<Self> {
        let stash_type = match node.attr::<i64>("stash_type")? {
            1 => DType::F32,
            11 => DType::F64,
            16 => DType::BF16,
            other => {
                return Err(Error::invalid(format!(
                    "`stash_type` must be 1, 11 or 16, not {other}"
                )));
            }
        };
        Ok(Self { axis: node.attr("axis")?, epsilon: node.attr("epsilon")?, stash_type })
    }

    /// Checks the inputs, and tells the shape of the further outputs.
    fn statistics_shape(&self, x: &[Dim], parameters: [Option<&[Dim]>; 2]) -> Result<Dims> {
        for found in parameters.into_iter().flatten() {
            ensure!(shape::stretches(found, x), "a parameter is {found:?}, but the input is {x:?}");
        }
        let mut shape = Dims::from_slice(x);
        shape[shape::axis(self.axis, x.len())?..].fill(1.into());
        Ok(shape)
    }

    /// The same in a run.
    fn check(&self, call: &Call<'_>) -> Result<Sizes> {
        let (x, parameters) = (shape::dims(call.shape(0)?), [run_dims(call, 1), run_dims(call, 2)]);
        shape::sizes(&self.statistics_shape(&x, parameters.each_ref().map(Option::as_deref))?)
    }

    fn normalise<T: Number>(&self, call: &Call<'_>, statistics: &[usize]) -> Result<()> {
        let (cpu, x) = (Cpu::of(call), call.shape(0)?);
        let row = &x[shape::axis(self.axis, x.len())?..];
        let parameter = |index| -> Result<&[T]> {
            rearranged(cpu, wide::input(call, index)?, stretched(call.shape(index)?, x, row))
        };
        let layer = Layer { len: row.iter().product(), epsilon: self.epsilon };
        for index in 1..call.num_outputs() {
            let (input, all) =
                (wide::input::<T>(call, 0)?, call.scratch(statistics.iter().product())?);
            for (row, to) in all.iter_mut().enumerate() {
                *to = layer.measure(&input[row * layer.len..][..layer.len])[index - 1];
            }
            wide::write(call, index, self.stash_type, statistics, all)?;
        }
        wide::update(call, |input, out| {
            let bias = call.has_input(2).then(|| parameter(2)).transpose()?;
            layer.apply(cpu, input, parameter(1)?, bias, out)
        })
    }
}

impl Kernel for LayerNorm {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let statistics = self.check(call)?;
        with_float!(call.dtype(0)?, T => self.normalise::<T>(call, &statistics))
    }
}

/// Walks a parameter for one row of `x`, or for all if it differs between them.
pub(crate) fn stretched(parameter: &[usize], x: &[usize], row: &[usize]) -> Walk<1> {
    let shape = &parameter[parameter.iter().take_while(|&&size| size == 1).count()..];
    Walk::broadcast(if shape.len() > row.len() { x } else { row }, [shape])
}
