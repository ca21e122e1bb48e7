//! `DynamicQuantizeLinear`.

use opweave_plugin::{Call, DType, Operator, Port, Result};

use super::{cuda, round};
use crate::support::cpu::Cpu;
use crate::support::onnx;

pub(super) fn operator() -> Operator {
    let doc = "Quantises to `u8`, with the scale and zero point that cover the input and 0.";
    onnx("DynamicQuantizeLinear", doc)
        .opsets(11..)
        .input(Port::new("x").doc("The numbers.").types(&[DType::F32]))
        .output(Port::new("y").doc("The quantised tensor.").types(&[DType::U8]))
        .output(Port::new("y_scale").doc("Its scale.").types(&[DType::F32]).rank(0))
        .output(Port::new("y_zero_point").doc("Its zero point.").types(&[DType::U8]).rank(0))
        .infer(|node| node.infer_output(0, Some(DType::U8), node.input(0)?.shape()))
        .cpu(|_| Ok(run))
        .cuda(|node| cuda::require_device(node).map(|()| cuda::quantise_dynamically))
}

fn run(call: &Call<'_>) -> Result<()> {
    let x = call.input(0)?;
    let (scale, zero) = round::quantise(Cpu::of(call), x.data()?, call.output(0, x.shape())?)?;
    call.output(1, &[])?[0] = scale;
    call.output(2, &[])?[0] = zero;
    Ok(())
}
