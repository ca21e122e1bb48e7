//! `BitCast`.

use opweave_plugin::{Attr, Call, DType, Example, Node, Operator, Port, Result, ensure};

use super::cast::onnx_type;
use crate::support::number::NUMBERS;
use crate::support::onnx;

pub(super) fn operator() -> Operator {
    let types = [NUMBERS, &[DType::Bool], DType::NARROW].concat();
    let to = "The type, as ONNX numbers it. It must have as many bits as that of the input.";
    onnx("BitCast", "Reads the bits of each element as another type.")
        .opsets(26..)
        .input(Port::new("input").doc("A tensor of numbers or booleans.").types(&types))
        .output(Port::new("output").doc("The same bits, in the same shape.").types(&types))
        .attr(Attr::new::<i64>("to").doc(to))
        .example(Example::new().attr("to", 6).input([1.0_f32]).output([0x3f80_0000]))
        .infer(|node| {
            let (input, to) = (node.input(0)?, target(node)?);
            input.dtype().map_or(Ok(()), |from| check(from, to))?;
            node.infer_output(0, Some(to), input.shape())
        })
        .cpu(|node| target(node).map(|to| move |call: &Call<'_>| run(call, to)))
}

fn target(node: &Node<'_>) -> Result<DType> {
    onnx_type(node.attr("to")?)
}

fn check(from: DType, to: DType) -> Result<()> {
    let bits = |dtype| match dtype {
        DType::String => 0,
        DType::I2 | DType::U2 => 2,
        DType::I4 | DType::U4 | DType::F4E2M1 => 4,
        _ => 8 * dtype.size(),
    };
    ensure!(bits(from) == bits(to), "{from} and {to} differ in their number of bits");
    Ok(())
}

fn run(call: &Call<'_>, to: DType) -> Result<()> {
    let input = call.input(0)?;
    check(input.dtype(), to)?;
    if to == DType::Bool {
        let out = call.output::<bool>(0, input.shape())?;
        out.iter_mut().zip(input.bytes()?).for_each(|(out, &byte)| *out = byte != 0);
        return Ok(());
    }
    // SAFETY: the type is not `bool`.
    unsafe { call.output_bytes(0, to, input.shape()) }?.copy_from_slice(input.bytes()?);
    Ok(())
}
