//! Operators that make a new tensor, or whose input's elements decide the shape of the output.

mod compress;
mod constant_of_shape;
mod eye_like;
mod nonzero;
mod range;
mod unique;

use opweave_plugin::Operator;

pub(crate) fn operators() -> Vec<Operator> {
    let mut operators = vec![
        compress::operator(),
        constant_of_shape::operator(),
        eye_like::operator(),
        nonzero::operator(),
    ];
    operators.extend(range::operators());
    operators.extend(unique::operators());
    operators
}
