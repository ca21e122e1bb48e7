//! Random numbers.

use opweave_plugin::Operator;

pub(crate) fn operators() -> Vec<Operator> {
    vec![]
}
