//! `PRelu`.

use opweave_plugin::{Call, Dim, Node, Operator, Port, Result, ensure};

use super::binary;
use super::zip::Binary;
use crate::support::number::{NUMBERS, Number};
use crate::support::{infer_like_input, infer_shared_type, known_shape, onnx, shape};

pub(super) fn operator() -> Operator {
    onnx("PRelu", "Multiplies each negative element by its slope.")
        .elementwise()
        .opsets(7..)
        .input(Port::new("X").doc("A tensor of any shape.").types(NUMBERS))
        .input(Port::new("slope").doc("A tensor that broadcasts to `X`.").types(NUMBERS))
        .output(binary::result_port("Y"))
        .infer(infer)
        .cpu(|_| Ok(run))
}

fn check(x: &[Dim], slope: &[Dim]) -> Result<()> {
    ensure!(shape::stretches(slope, x), "`slope` is {slope:?}, which does not broadcast to {x:?}");
    Ok(())
}

fn infer(node: &Node<'_>) -> Result<()> {
    infer_shared_type(node)?;
    if let Some((x, slope)) = known_shape(node, 0).zip(known_shape(node, 1)) {
        check(x, slope)?;
    }
    infer_like_input(node)
}

fn run(call: &Call<'_>) -> Result<()> {
    check(&shape::dims(call.shape(0)?), &shape::dims(call.shape(1)?))?;
    binary::run::<PRelu>(call)
}

pub(super) struct PRelu;

impl Binary for PRelu {
    #[inline(always)]
    fn apply<T: Number>(x: T, slope: T) -> Option<T> {
        Some(if x < T::default() { x.mul(slope) } else { x })
    }
}
