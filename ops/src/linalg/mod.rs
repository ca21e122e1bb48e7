//! Products of matrices.

mod affine;
pub(crate) mod cuda;
mod einsum;
mod equation;
pub(crate) mod gemm;
pub(crate) mod interleave;
pub(crate) mod matmul;
pub(crate) mod operand;
pub(crate) mod product;
mod square;
pub(crate) mod stack;
pub(crate) mod strip;
pub(crate) mod tile;
mod transposed;

use opweave_plugin::Operator;

pub(crate) fn operators() -> Vec<Operator> {
    let mut operators = vec![einsum::operator(), matmul::operator()];
    operators.extend(affine::operators());
    operators.extend(square::operators());
    operators.extend(transposed::operators());
    operators
}
