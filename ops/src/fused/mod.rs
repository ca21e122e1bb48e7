//! Operators of a private domain, which the engine's passes put in place of several of ONNX's.
//! They compute in `f32`, and may change in any version. `FusedConv` is ONNX Runtime's name for one.

mod attend;
mod attention;
mod attention_cuda;
mod chain;
mod conv;
mod dense;
pub(crate) mod epilogue;
pub(crate) mod function;
mod rotary;

use opweave_plugin::{DType, Operator, Port};

use crate::support::staged::SINGLES;

pub(crate) fn operators() -> Vec<Operator> {
    vec![
        attention::operator(),
        chain::operator(),
        conv::operator(),
        rotary::operator(),
        crate::spatial::conv::fused(),
        dense::operator(),
    ]
}

pub(crate) const DOMAIN: &str = "opweave.private";

/// Starts the declaration of one.
pub(crate) fn private(name: &str, doc: &str) -> Operator {
    Operator::new(DOMAIN, name).doc(doc).pure().never_blocks().predictable().costly()
}

/// One that also takes 16-bit floats, which a GPU does not widen in advance.
pub(crate) fn floats(name: &str, doc: &str) -> Port {
    Port::new(name).doc(doc).types(SINGLES)
}

pub(crate) fn port(name: &str, doc: &str) -> Port {
    Port::new(name).doc(doc).types(&[DType::F32])
}
