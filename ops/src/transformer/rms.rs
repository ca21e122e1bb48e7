//! `RMSNormalization`, and ONNX Runtime's older name for it.

use opweave_plugin::{Attr, Call, DType, Kernel, Node, Operator, Port, Result, ensure};

use super::normalise::Norm;
use crate::movement::rearranged;
use crate::norm::cuda;
use crate::norm::layer::stretched;
use crate::support::cpu::Cpu;
use crate::support::inputs::Inputs;
use crate::support::number::{FLOATS, Number};
use crate::support::shape::{self, Dims};
use crate::support::{onnx, wide};

pub(super) fn operators() -> [Operator; 2] {
    let factors =
        Port::new("inv_std_var").doc("The reciprocals of the roots, with size 1 on the last axes.");
    [
        operator("RMSNormalization").opsets(23..),
        operator("SimplifiedLayerNormalization").output(factors.types(&[DType::F32]).optional()),
    ]
}

fn operator(name: &str) -> Operator {
    let port = |name, doc| Port::new(name).doc(doc).types(FLOATS);
    let stash_type = "The type to compute in. That is f64 for an input of f64, and otherwise f32.";
    onnx(name, "Divides by the root mean square along the last axes, then scales.")
        .input(port("X", "A tensor of any shape."))
        .input(port("scale", "Factors that broadcast to `X`."))
        .output(port("Y", "The result, in the shape of `X` and the type of `scale`."))
        .attr(Attr::new::<i64>("axis").doc("The first of the last axes.").default(-1))
        .attr(super::epsilon(1e-5))
        .attr(Attr::new::<i64>("stash_type").doc(stash_type).default(1))
        .infer(|node| {
            let factors = Rms::new(node)?.check(Inputs::Node(node))?;
            if node.num_outputs() > 1 {
                node.infer_output(1, Some(DType::F32), factors.as_deref())?;
            }
            node.infer_output(0, node.input(1)?.dtype(), node.input(0)?.shape())
        })
        .cpu(Rms::new)
        .cuda(|node| {
            cuda::require(node)?;
            let rms = Rms::new(node)?;
            Ok(move |call: &Call<'_>| {
                rms.check(Inputs::Call(call))?;
                cuda::launch(call, rms.axis, rms.epsilon, false)
            })
        })
}

struct Rms {
    axis: i64,
    epsilon: f64,
}

impl Rms {
    fn new(node: &Node<'_>) -> Result<Self> {
        Ok(Self { axis: node.attr("axis")?, epsilon: node.attr("epsilon")? })
    }

    /// Checks the inputs, and tells the shape of the further output.
    fn check(&self, inputs: Inputs<'_>) -> Result<Option<Dims>> {
        let (Some(mut x), scale) = (inputs.shape(0), inputs.shape(1).unwrap_or_default()) else {
            return Ok(None);
        };
        ensure!(shape::stretches(&scale, &x), "`scale` is {scale:?}, but the input is {x:?}");
        shape::count(&x)?;
        let axis = shape::axis(self.axis, x.len())?;
        x[axis..].fill(1.into());
        Ok(Some(x))
    }

    fn normalise<T: Number>(&self, call: &Call<'_>, factors: &[usize]) -> Result<()> {
        let (cpu, shape, dtype) = (Cpu::of(call), call.shape(0)?, call.dtype(1)?);
        let (x, row) = (wide::input::<T>(call, 0)?, &shape[shape::axis(self.axis, shape.len())?..]);
        let norm = Norm { len: row.iter().product(), epsilon: self.epsilon, is_centred: false };
        if call.num_outputs() > 1 {
            norm.measure(cpu, factors.iter().product(), x)?.report(1, call.output(1, factors)?);
        }
        let out = if dtype == T::DTYPE { call.output(0, shape)? } else { call.scratch(x.len())? };
        if !out.is_empty() {
            let scale =
                rearranged(cpu, wide::input(call, 1)?, stretched(call.shape(1)?, shape, row))?;
            norm.normalise(cpu, x, (scale, None), out)?;
        }
        if dtype == T::DTYPE { Ok(()) } else { wide::write(call, 0, dtype, shape, out) }
    }
}

impl Kernel for Rms {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let factors = shape::sizes(&self.check(Inputs::Call(call))?.unwrap_or_default())?;
        match [call.dtype(0)?, call.dtype(1)?].contains(&DType::F64) {
            true => self.normalise::<f64>(call, &factors),
            false => self.normalise::<f32>(call, &factors),
        }
    }
}
