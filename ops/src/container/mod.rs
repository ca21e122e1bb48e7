//! Operators on sequences and optional values.
//!
//! A sequence holds references, so only splitting and joining move elements. Inference knows no
//! more of a sequence than its length, and so nothing of what is taken out of one.

mod concat;
mod optional;
mod sequence;
mod split;

use opweave_plugin::{Call, DType, Dim, Node, Operator, Port, Result, Value};

pub(crate) fn operators() -> Vec<Operator> {
    let mut operators = vec![concat::operator(), split::operator()];
    operators.extend(optional::operators());
    operators.extend(sequence::operators());
    operators
}

/// A port for a tensor or a container.
pub(crate) fn any_value(name: &str, doc: &str) -> Port {
    Port::new(name).doc(doc).types(&[DType::ALL, DType::NARROW, DType::CONTAINERS].concat())
}

fn tensor_port(name: &str, doc: &str) -> Port {
    Port::new(name).doc(doc).types(&[DType::ALL, DType::NARROW].concat())
}

fn sequence_port(name: &str, doc: &str) -> Port {
    Port::new(name).doc(doc).types(&[DType::Sequence])
}

/// Inference for an output that is a sequence.
fn infer_sequence(node: &Node<'_>, len: Option<usize>) -> Result<()> {
    node.infer_output(0, Some(DType::Sequence), Some(&[len.map_or(Dim::UNKNOWN, Dim::from)]))
}

/// The length of the sequence that is the first input.
fn len(call: &Call<'_>) -> Result<usize> {
    Ok(call.shape(0)?[0])
}

/// The items of the sequence that is the first input.
fn items<'c>(call: &'c Call<'_>) -> Result<Vec<Value<'c>>> {
    let sequence = call.value(0)?;
    (0..len(call)?).map(|index| sequence.item(index)).collect()
}
