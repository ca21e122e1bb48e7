//! Operators that carry a state along a sequence. They compute in `f32`.

mod causal_conv;
mod cell;
mod gates;
mod layer;
mod linear_attention;
mod quantised;
mod unroll;

use opweave_plugin::Operator;

pub(crate) fn operators() -> Vec<Operator> {
    let mut operators = vec![quantised::operator()];
    operators.extend(causal_conv::operators());
    operators.extend(gates::operators());
    operators.extend(layer::operators());
    operators.extend(linear_attention::operators());
    operators
}
