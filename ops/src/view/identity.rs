//! `Identity`.

use opweave_plugin::{Call, DType, Error, Node, Operator, Result};

use crate::container::any_value;
use crate::support::{gpu, infer_like_input, onnx};

pub(super) fn operator() -> Operator {
    onnx("Identity", "Passes a value on.")
        .input(any_value("input", "A tensor of any type, a sequence, a map or none.").copied())
        .output(any_value("output", "The same value, without a copy.").view())
        .infer(infer_like_input)
        .cpu(|_| Ok(run))
        .cuda(|node| refuse_containers(node).and(gpu::refuse_strings(node)).map(|()| run))
}

fn refuse_containers(node: &Node<'_>) -> Result<()> {
    match node.input(0)?.dtype().is_some_and(DType::is_container) {
        true => Err(Error::unsupported("containers stay in host memory")),
        false => Ok(()),
    }
}

fn run(call: &Call<'_>) -> Result<()> {
    call.forward(0, 0)
}
