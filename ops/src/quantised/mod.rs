//! Quantised tensors, and arithmetic on them.

use opweave_plugin::Operator;

pub(crate) fn operators() -> Vec<Operator> {
    vec![]
}
