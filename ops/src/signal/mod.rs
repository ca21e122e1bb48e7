//! Fourier transforms, and their windows and filters.

use opweave_plugin::Operator;

pub(crate) fn operators() -> Vec<Operator> {
    vec![]
}
