//! Attention, and the other layers of transformers.

use opweave_plugin::Operator;

pub(crate) fn operators() -> Vec<Operator> {
    vec![]
}
