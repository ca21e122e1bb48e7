//! Operators that measure how far a model's scores are from the right classes.

mod likelihood;

use opweave_plugin::Operator;

pub(crate) fn operators() -> Vec<Operator> {
    likelihood::operators().into()
}
