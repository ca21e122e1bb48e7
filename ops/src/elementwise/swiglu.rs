//! `SwiGLU`.

use opweave_plugin::{Attr, Call, DType, Dim, Node, Operator, Port, Result, ensure};

use super::activation::Swish;
use super::map::{self, Loop};
use crate::support::cpu::Cpu;
use crate::support::number::{FLOATS, Number};
use crate::support::{infer_shared_type, known_shape, onnx, shape, shared_type, wide};

pub(super) fn operator() -> Operator {
    let port = |name, doc| Port::new(name).doc(doc).types(FLOATS);
    onnx("SwiGLU", "Multiplies the `Swish` of `A` by `B`.")
        .opsets(28..)
        .input(port("A", "The gate."))
        .input(port("B", "The values, in the same type and shape."))
        .output(port("Y", "The result, in the same type and shape.").reuses_input())
        .attr(Attr::new::<f32>("alpha").doc("That of `Swish`.").default(1.0))
        .infer(infer)
        .cpu(|node| {
            let swish = Swish { alpha: node.attr("alpha")? };
            Ok(move |call: &Call<'_>| match shared_type(call)? {
                DType::F64 => run::<f64>(call, &map::plain(swish)),
                _ => run(call, &map::vectorised(swish)),
            })
        })
}

fn check(a: &[Dim], b: &[Dim]) -> Result<()> {
    ensure!(shape::agree(a, b), "the shapes {a:?} and {b:?} differ");
    Ok(())
}

fn infer(node: &Node<'_>) -> Result<()> {
    if let Some((a, b)) = known_shape(node, 0).zip(known_shape(node, 1)) {
        check(a, b)?;
    }
    node.infer_output(0, infer_shared_type(node)?, known_shape(node, 0))
}

fn run<T: Number>(call: &Call<'_>, swish: &Loop<'_, T>) -> Result<()> {
    check(&shape::dims(call.shape(0)?), &shape::dims(call.shape(1)?))?;
    let (cpu, values) = (Cpu::of(call), wide::input::<T>(call, 1)?);
    let level = cpu.level;
    wide::update(call, |gates, out| {
        cpu.split(out, 16, 4, &|start, out| {
            swish(level, gates.map(|gates| &gates[start..][..out.len()]), out);
            out.iter_mut().zip(&values[start..]).for_each(|(out, &value)| *out = out.mul(value));
            Ok(())
        })
    })
}
