//! `Optional`, `OptionalHasElement` and `OptionalGetElement`. An optional that has a value is that
//! value, so they only tell it from none.

use opweave_plugin::{Attr, Call, DType, Node, Operator, Port, Result, ensure};

use super::any_value;
use crate::support::{infer_like_input, onnx};

pub(super) fn operators() -> [Operator; 3] {
    let kind = "The type of the value that an empty optional lacks. It has no effect.";
    [
        onnx("Optional", "Makes an optional value.")
            .input(any_value("input", "Its value. Without one, it is empty.").optional())
            .output(any_value("output", "The same value, or none.").view())
            .attr(Attr::new::<Option<String>>("type").doc(kind))
            .infer(|node| match node.has_input(0) {
                true => infer_like_input(node),
                false => node.infer_output(0, Some(DType::None), Some(&[0.into()])),
            })
            .cpu(|_| Ok(wrap)),
        onnx("OptionalHasElement", "Tells whether an optional value is there.")
            .input(any_value("input", "Any value. An omitted one counts as empty.").optional())
            .output(Port::new("output").doc("False if it is empty.").types(&[DType::Bool]).rank(0))
            .infer(|node| node.infer_output(0, Some(DType::Bool), Some(&[])))
            .cpu(|_| Ok(has_element)),
        onnx("OptionalGetElement", "Passes a value on, and fails if it is an empty optional.")
            .input(any_value("input", "Any value."))
            .output(any_value("output", "The same value, without a copy.").view())
            .infer(infer_element)
            .cpu(|_| Ok(get_element)),
    ]
    .map(|operator| operator.opsets(15..))
}

fn wrap(call: &Call<'_>) -> Result<()> {
    if call.has_input(0) { call.forward(0, 0) } else { call.set_output(0, &call.none()?) }
}

fn has_element(call: &Call<'_>) -> Result<()> {
    call.output(0, &[])?[0] = call.has_input(0) && call.dtype(0)? != DType::None;
    Ok(())
}

/// An input that is known to be empty is no error yet, since the node is usually in the branch that
/// such a run does not take.
fn infer_element(node: &Node<'_>) -> Result<()> {
    if node.input(0)?.dtype() == Some(DType::None) { Ok(()) } else { infer_like_input(node) }
}

fn get_element(call: &Call<'_>) -> Result<()> {
    ensure!(call.dtype(0)? != DType::None, "the optional value is empty");
    call.forward(0, 0)
}
