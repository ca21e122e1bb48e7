//! `Pow`, whose exponent may have another type than its base.

use opweave_plugin::{Call, DType, Operator, Port, Result};

use super::binary::{self, Mul, OnCuda};
use super::zip::{self, Binary, Run};
use crate::simd::Level;
use crate::support::cpu::Cpu;
use crate::support::number::{Convert, Exact, FLOATS, NUMBERS, Number, with_type};
use crate::support::walk::Walk;
use crate::support::{onnx, wide};

pub(super) fn operator() -> Operator {
    onnx("Pow", "Raises `X` to the power `Y`, with broadcasting. Integers wrap.")
        .elementwise()
        .opsets(7..)
        .input(Port::new("X").doc("The base, whose type the result has.").types(NUMBERS))
        .input(Port::new("Y").doc("The exponent.").types(NUMBERS))
        .output(binary::result_port("Z"))
        .infer(|node| {
            node.infer_output(0, node.input(0)?.dtype(), binary::infer_shape(node)?.as_deref())
        })
        .cpu(|_| Ok(run))
        .cuda(|node| OnCuda::new(node, "Pow"))
}

struct Pow;

impl Binary for Pow {
    fn apply<T: Number>(base: T, exponent: T) -> Option<T> {
        match exponent.to_exact() {
            Exact::Float(y) if T::DTYPE == DType::F32 => {
                Some(base.cast::<f32>().powf(y as f32).cast())
            }
            Exact::Float(y) => Some(base.cast::<f64>().powf(y).cast()),
            Exact::Unsigned(n) => Some(integer_power(base, n)),
            Exact::Signed(n @ 0..) => Some(integer_power(base, n.unsigned_abs())),
            Exact::Signed(n) => Some(integer_power(1_u8.cast::<T>().div(base)?, n.unsigned_abs())),
        }
    }
}

/// Exponentiation by squaring.
fn integer_power<T: Number>(mut base: T, mut exponent: u64) -> T {
    let mut power = 1_u8.cast::<T>();
    while exponent != 0 {
        if exponent & 1 == 1 {
            power = power.mul(base);
        }
        (base, exponent) = (base.mul(base), exponent >> 1);
    }
    power
}

fn run(call: &Call<'_>) -> Result<()> {
    match [call.dtype(0)?, call.dtype(1)?] {
        [DType::F32, DType::F32] => binary::fold(call, floats).map(drop),
        [x, y] if x == y => with_type!(x, T => binary::fold(call, zip::plain::<Pow, T>).map(drop)),
        [x, y] if FLOATS.contains(&x) || FLOATS.contains(&y) => mixed::<f64>(call),
        _ => mixed::<i64>(call),
    }
}

/// Squares, which are most of the powers in real models, are products.
pub(super) fn floats(
    level: Level,
    out: &mut [f32],
    x: Run<'_, f32>,
    y: Run<'_, f32>,
) -> Result<()> {
    match y {
        Run::Repeat(2.0) => zip::vectorised::<Mul>(level, out, x, x),
        _ => zip::plain::<Pow, f32>(level, out, x, y),
    }
}

/// Computes in `Wide`, which holds both the base's type and the exponent's.
fn mixed<Wide: Number>(call: &Call<'_>) -> Result<()> {
    let shape = binary::output_shape(call)?;
    let walk = Walk::broadcast(&shape, [call.shape(0)?, call.shape(1)?]);
    let operands = [Some(wide::input(call, 0)?), Some(wide::input(call, 1)?)];
    wide::output(call, &shape, |out| {
        zip::zip(Cpu::of(call), &walk, operands, out, zip::plain::<Pow, Wide>)
    })
}
