//! The copies between devices that ONNX Runtime leaves in a model that it has optimised.

use opweave_plugin::{Call, Operator, Port};

use crate::support::{infer_like_input, onnx};

pub(super) fn operators() -> [Operator; 2] {
    ["MemcpyFromHost", "MemcpyToHost"].map(|name| {
        onnx(name, "Passes a tensor on. The engine itself copies tensors between devices.")
            .input(Port::new("X").doc("A tensor of any type.").copied())
            .output(Port::new("Y").doc("The same tensor, without a copy.").view())
            .infer(infer_like_input)
            .cpu(|_| Ok(|call: &Call<'_>| call.forward(0, 0)))
    })
}
