//! Products of matrices.

mod affine;
pub(crate) mod block;
pub(crate) mod cuda;
mod dots;
mod einsum;
pub(crate) mod epilogue;
mod equation;
pub(crate) mod gemm;
mod matmul;
pub(crate) mod operand;
pub(crate) mod product;
mod square;
pub(crate) mod stack;
pub(crate) mod tile;
mod transposed;
pub(crate) mod weights;

use opweave_plugin::Operator;

pub(crate) fn operators() -> Vec<Operator> {
    let mut operators = vec![einsum::operator(), matmul::operator()];
    operators.extend(affine::operators());
    operators.extend(square::operators());
    operators.extend(transposed::operators());
    operators
}
