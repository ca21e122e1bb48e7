//! Operators that draw random numbers. Each call draws from one stream, in the order of its output.

mod choose;
mod fill;
mod stream;

use opweave_plugin::{Attr, Call, DType, Node, Operator, Result, ensure};

use crate::elementwise::cast::onnx_type;
use crate::support::number::Number;
use crate::support::wide;

/// How many numbers are drawn between two checks for a cancellation.
const UNCHECKED: usize = 1 << 16;

pub(crate) fn operators() -> Vec<Operator> {
    fill::operators().into_iter().chain(choose::operators()).collect()
}

fn random(name: &str, doc: &str) -> Operator {
    let seed = "Makes the first run draw from the numbers that ONNX Runtime has for this seed on \
                Linux. Later runs differ.";
    let operator = Operator::new("", name).doc(doc).random().never_blocks().predictable();
    operator.attr(Attr::new::<Option<f32>>("seed").doc(seed))
}

/// The attribute `dtype`, if it is set.
fn chosen_type(node: &Node<'_>, allowed: &[DType]) -> Result<Option<DType>> {
    let number = node.attr::<Option<i64>>("dtype")?.filter(|&number| number != 0);
    number.map(|number| check_type(onnx_type(number)?, allowed)).transpose()
}

fn check_type(dtype: DType, allowed: &[DType]) -> Result<DType> {
    ensure!(allowed.contains(&dtype), "cannot draw numbers of type {dtype}; set another `dtype`");
    Ok(dtype)
}

/// Sets the output to what `next` gives for each position. The shape's product must not overflow.
fn draw<T: Number>(
    call: &Call<'_>,
    dtype: DType,
    shape: &[usize],
    next: &mut dyn FnMut(usize) -> f64,
) -> Result<()> {
    let is_direct = dtype == T::DTYPE;
    let out =
        if is_direct { call.output(0, shape)? } else { call.scratch(shape.iter().product())? };
    for (start, piece) in (0..).step_by(UNCHECKED).zip(out.chunks_mut(UNCHECKED)) {
        call.cancellation().check()?;
        (start..).zip(piece).for_each(|(at, out)| *out = T::from_f64(next(at)));
    }
    if is_direct { Ok(()) } else { wide::write(call, 0, dtype, shape, out) }
}
