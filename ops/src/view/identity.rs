//! `Identity`.

use opweave_plugin::{Call, Operator, Port, Result};

use crate::support::{gpu, infer_like_input, onnx};

pub(super) fn operator() -> Operator {
    onnx("Identity", "Passes a tensor on.")
        .input(Port::new("input").doc("A tensor of any type.").copied())
        .output(Port::new("output").doc("The same tensor, without a copy.").view())
        .infer(infer_like_input)
        .cpu(|_| Ok(run))
        .cuda(|node| gpu::refuse_strings(node).map(|()| run))
}

fn run(call: &Call<'_>) -> Result<()> {
    call.forward(0, 0)
}
