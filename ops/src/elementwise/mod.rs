//! Operators that compute each element of the output from the same position of the inputs.

pub(crate) mod activation;
pub(crate) mod binary;
mod bit_cast;
mod bitwise;
pub(crate) mod cast;
mod clip;
mod dropout;
mod formula;
pub(crate) mod gelu;
mod logic;
pub(crate) mod map;
mod modulo;
pub(crate) mod narrow;
mod pow;
mod prelu;
mod sum;
mod swiglu;
pub(crate) mod unary;
pub(crate) mod zip;

use opweave_plugin::Operator;

pub(crate) fn operators() -> Vec<Operator> {
    let mut operators = vec![
        bit_cast::operator(),
        gelu::operator(),
        modulo::operator(),
        pow::operator(),
        prelu::operator(),
        swiglu::operator(),
    ];
    operators.extend(activation::operators());
    operators.extend(binary::operators());
    operators.extend(bitwise::operators());
    operators.extend(cast::operators());
    operators.extend(clip::operators());
    operators.extend(dropout::operators());
    operators.extend(formula::operators());
    operators.extend(logic::operators());
    operators.extend(sum::operators());
    operators.extend(unary::operators());
    operators
}
