//! `RotateHalves`, a rotary embedding as PyTorch's models spell it.

use opweave_plugin::{Call, DType, Example, Operator, Result, ensure};

use super::{port, private};
use crate::elementwise::binary::{infer_shape, output_shape};
use crate::simd::dispatch;
use crate::support::cpu::Cpu;
use crate::support::walk::Walk;

pub(super) fn operator() -> Operator {
    let example = Example::new().input([1.0_f32, 2.0]).input([3.0_f32, 4.0]).input([5.0_f32, 6.0]);
    private(
        "RotateHalves",
        "Computes X · cos + [-b, a] · sin, where a and b are the halves of each row of X.",
    )
    .input(port("X", "Rows of an even length."))
    .input(port("cos", "Rows of that length. The other axes broadcast."))
    .input(port("sin", "The same."))
    .output(port("Y", "The result, in the broadcast shape."))
    .example(example.output([-7.0_f32, 14.0]))
    .infer(|node| node.infer_output(0, Some(DType::F32), infer_shape(node)?.as_deref()))
    .cpu(|_| Ok(run))
}

fn run(call: &Call<'_>) -> Result<()> {
    let (cpu, shape, shapes) =
        (Cpu::of(call), output_shape(call)?, [call.shape(0)?, call.shape(1)?, call.shape(2)?]);
    let len = shape.last().copied().unwrap_or(1);
    let fits = len % 2 == 0 && shapes.iter().all(|shape| shape.last() == Some(&len));
    ensure!(fits, "the inputs must have rows of one even length, but are {shapes:?}");
    let rows =
        Walk::broadcast(&shape[..shape.len() - 1], shapes.map(|shape| &shape[..shape.len() - 1]));
    let (level, inputs) = (
        cpu.level,
        [call.input(0)?.data::<f32>()?, call.input(1)?.data()?, call.input(2)?.data()?],
    );
    cpu.split(call.output::<f32>(0, &shape)?, len, 3, &|start, out| {
        dispatch!(level, _ => for (row, out) in (start / len..).zip(out.chunks_exact_mut(len)) {
            let (offsets, half) = (rows.offsets(row), len / 2);
            let part = |input: usize, first: usize| &inputs[input][offsets[input] * len + first..][..half];
            for (first, sign) in [(0, -1.0), (half, 1.0)] {
                let terms = part(0, first).iter().zip(part(1, first)).zip(part(0, half - first).iter().zip(part(2, first)));
                for (out, ((x, cos), (other, sin))) in out[first..].iter_mut().zip(terms) {
                    *out = x * cos + sign * other * sin;
                }
            }
        });
        Ok(())
    })
}
