//! Operators on quantised tensors, whose element `q` stands for `(q - zero point) * scale`.
//!
//! Constant weights stay quantised. Those of the integer products are packed as [bytes](tile), and
//! those that multiply floats as [words](blocks) of 2, 4 or 8-bit codes.

mod blocks;
mod bnb;
mod conv;
mod convolve;
mod cuda;
mod dynamic;
mod elementwise;
mod ending;
mod gather;
pub(crate) mod gemm;
mod groups;
mod linear;
mod matmul;
mod nbits;
mod nibbles;
mod packed;
mod pool;
mod product;
mod round;
mod rule;
mod softmax;
mod tile;
mod weight_only;

use opweave_plugin::{DType, Operator, Port};

const BYTES: &[DType] = &[DType::U8, DType::I8];
/// The types of scales, which are all computed with as `f32`.
const SCALES: &[DType] = &[DType::F32, DType::F16, DType::BF16];

pub(crate) fn operators() -> Vec<Operator> {
    let mut operators = vec![
        bnb::operator(),
        dynamic::operator(),
        nbits::operator(),
        softmax::operator(),
        weight_only::operator(),
    ];
    operators.extend(conv::operators());
    operators.extend(elementwise::operators());
    operators.extend(gather::operators());
    operators.extend(linear::operators());
    operators.extend(matmul::operators());
    operators.extend(pool::operators());
    operators
}

fn bytes(name: &str, doc: &str) -> Port {
    Port::new(name).doc(doc).types(BYTES)
}

/// The port for the scale of the tensor `of`.
fn scale(of: &str) -> Port {
    Port::new(&format!("{of}_scale")).doc(&format!("The scale of `{of}`.")).types(SCALES)
}

/// The port for the zero point of the tensor `of`.
fn zero(of: &str) -> Port {
    bytes(&format!("{of}_zero_point"), &format!("What stands for 0 in `{of}`."))
}
