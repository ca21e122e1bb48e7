//! `QLinearSoftmax`.

use std::array;

use opweave_plugin::{Attr, Call, DType, Example, Operator, Result};

use super::elementwise::{check_one_operand, one_operand, parameters};
use super::rule::{self, Affine, Facts, Inputs, Rule};
use crate::support::cpu::Cpu;
use crate::support::shape::{self, Dims};

pub(super) fn operator() -> Operator {
    let opset = "The version of `Softmax`. Before 13, it spans `axis` and all later axes.";
    let example = parameters(parameters(Example::new().attr("opset", 13).input([1_u8, 2, 9])));
    let operator = one_operand("QLinearSoftmax", "`Softmax` of a quantised tensor.", "The scores.")
        .attr(
            Attr::new::<i64>("axis").doc("The axis along which the results sum to 1.").default(-1),
        )
        .attr(Attr::new::<i64>("opset").doc(opset))
        .example(example);
    rule::implement(operator, |node| {
        Ok(Softmax { axis: node.attr("axis")?, flattens: node.attr::<i64>("opset")? < 13 })
    })
}

struct Softmax {
    axis: i64,
    flattens: bool,
}

impl Rule for Softmax {
    fn output(&self, inputs: &Inputs) -> Result<Facts> {
        inputs.shape(0).map(|x| shape::axis(self.axis, x.len())).transpose()?;
        Ok((check_one_operand(inputs)?, inputs.shape(0).map(Dims::from_slice)))
    }

    fn compute(&self, call: &Call<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
        let (from, to) = (Affine::read(call, 1, dtype)?, Affine::read(call, 3, dtype)?);
        let (axis, x) = (shape::axis(self.axis, shape.len())?, call.input(0)?.bytes()?);
        let len = shape[axis..].iter().product();
        let step = if self.flattens { 1 } else { len / shape[axis] };
        // By how many steps a score is below the greatest.
        let powers: [f32; 256] = array::from_fn(|below| (below as f32 * -from.scale.abs()).exp());
        // What puts the bytes in the order of the numbers that they stand for.
        let flip =
            if dtype == DType::I8 { 0x80 } else { 0 } ^ if from.scale < 0.0 { 0xff } else { 0 };
        // As in ONNX Runtime, which defines the operator, 1 is a whole number of steps.
        let steps = to.scale.recip().floor();
        Cpu::of(call).split(rule::output_bytes(call, dtype, shape)?, len, 16, &|start, out| {
            for (x, out) in x[start..].chunks_exact(len).zip(out.chunks_exact_mut(len)) {
                for first in 0..step {
                    let line = x[first..].iter().step_by(step).map(|byte| byte ^ flip);
                    let most = line.clone().max().unwrap_or(0);
                    let line = line.map(|byte| powers[usize::from(most - byte)]);
                    let sum: f32 = line.clone().sum();
                    for (out, power) in out[first..].iter_mut().step_by(step).zip(line) {
                        *out = to.range.round(power * steps / sum, to.zero) as u8;
                    }
                }
            }
            Ok(())
        })
    }
}
