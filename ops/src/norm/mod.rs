//! Operators that scale elements by statistics of their neighbours.

mod batch;
mod instance;
pub(crate) mod layer;
mod local;
pub(crate) mod standardise;

use opweave_plugin::Operator;

pub(crate) fn operators() -> Vec<Operator> {
    let mut operators = vec![instance::operator(), layer::operator(), local::operator()];
    operators.extend(batch::operators());
    operators
}
