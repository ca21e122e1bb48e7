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
pub(crate) mod strip;
pub(crate) mod tile;

use opweave_plugin::Operator;

pub(crate) fn operators() -> Vec<Operator> {
    affine::operators().into_iter().chain([einsum::operator(), matmul::operator()]).collect()
}
