//! Operators on the bits of integers. They work on `i64`, whose low bits are those of any type.

use opweave_plugin::{Attr, Call, DType, Example, Operator, Port, Result};

use super::binary::{self, output_shape};
use super::unary;
use super::zip::{self, Binary, Loop};
use crate::support::cpu::Cpu;
use crate::support::number::{Convert, NUMBERS, Number};
use crate::support::walk::Walk;
use crate::support::{choice, onnx, shared_type, wide};

const INTEGERS: &[DType] = NUMBERS.split_at(4).1;

pub(super) fn operators() -> [Operator; 5] {
    let gate = |name, doc, each_run: Loop<i64>| {
        (pair(name, doc, ["A", "B", "C"]).opsets(18..))
            .cpu(move |_| Ok(move |call: &Call<'_>| combine(call, each_run)))
    };
    let not = "Inverts each bit of each integer.";
    let shift = "Shifts the bits of `X` by `Y` places, with broadcasting. A shift to the right \
                 repeats the sign bit. A negative `Y` shifts out all bits.";
    [
        gate("BitwiseAnd", "Keeps the bits that both operands have.", zip::plain::<And, i64>),
        gate("BitwiseOr", "Keeps the bits that either operand has.", zip::plain::<Or, i64>),
        gate("BitwiseXor", "Keeps the bits that just one operand has.", zip::plain::<Xor, i64>),
        unary::declare("BitwiseNot", not, ["X", "Y"], INTEGERS).opsets(18..).cpu(|_| Ok(invert)),
        (pair("BitShift", shift, ["X", "Y", "Z"]).opsets(11..))
            .attr(Attr::new::<String>("direction").doc("`LEFT` or `RIGHT`."))
            .example(Example::new().attr("direction", "LEFT").input([3]).input([2]).output([12]))
            .cpu(|node| {
                let goes_left = choice(node, "direction", &[("LEFT", true), ("RIGHT", false)])?;
                Ok(move |call: &Call<'_>| match call.dtype(0)? {
                    _ if goes_left => combine(call, zip::plain::<Left, i64>),
                    DType::U64 => combine(call, zip::plain::<RightWithoutSign, i64>),
                    _ => combine(call, zip::plain::<Right, i64>),
                })
            }),
    ]
}

fn pair(name: &str, doc: &str, [a, b, result]: [&str; 3]) -> Operator {
    let port = |name, doc| Port::new(name).doc(doc).types(INTEGERS);
    onnx(name, doc)
        .input(port(a, "The first operand."))
        .input(port(b, "The second operand, of the same type."))
        .output(port(result, "The result, in the broadcast shape."))
        .infer(binary::infer)
}

macro_rules! formulas {
    ($($name:ident: |$a:ident, $b:ident| $formula:expr;)*) => {$(
        struct $name;

        impl Binary for $name {
            fn apply<T: Number>(a: T, b: T) -> Option<T> {
                let ($a, $b): (i64, i64) = (a.cast(), b.cast());
                Some($formula.cast())
            }
        }
    )*};
}

formulas! {
    And: |a, b| a & b;
    Or: |a, b| a | b;
    Xor: |a, b| a ^ b;
    Left: |a, b| a.unbounded_shl(places(b));
    Right: |a, b| a.unbounded_shr(places(b));
    RightWithoutSign: |a, b| a.cast_unsigned().unbounded_shr(places(b));
}

fn places(count: i64) -> u32 {
    u32::try_from(count).unwrap_or(u32::MAX)
}

fn combine(call: &Call<'_>, each_run: Loop<i64>) -> Result<()> {
    shared_type(call)?;
    let shape = output_shape(call)?;
    let walk = Walk::broadcast(&shape, [call.shape(0)?, call.shape(1)?]);
    let operands = [Some(wide::input(call, 0)?), Some(wide::input(call, 1)?)];
    wide::output(call, &shape, |out| zip::zip(Cpu::of(call), &walk, operands, out, each_run))
}

fn invert(call: &Call<'_>) -> Result<()> {
    unary::apply::<i64>(call, &|_, input, out| {
        input.inspect(|input| out.copy_from_slice(input));
        out.iter_mut().for_each(|x| *x = !*x);
    })
}
