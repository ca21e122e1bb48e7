//! Classical machine learning: the domain `ai.onnx.ml`.

use opweave_plugin::Operator;

pub(crate) fn operators() -> Vec<Operator> {
    vec![]
}
