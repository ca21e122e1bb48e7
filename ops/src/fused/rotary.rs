//! `RotateHalves`, a rotary embedding as PyTorch's models spell it.

use opweave_plugin::{Call, Example, Operator, Result, ensure};

use super::{floats, private};
use crate::elementwise::binary::{infer_shape, output_shape};
use crate::simd::dispatch;
use crate::support::cpu::Cpu;
use crate::support::shape::Sizes;
use crate::support::walk::Walk;
use crate::support::{gpu, wide};

static PTX: &str = include_str!("rotary.ptx");

pub(super) fn operator() -> Operator {
    let example = Example::new().input([1.0_f32, 2.0]).input([3.0_f32, 4.0]).input([5.0_f32, 6.0]);
    private(
        "RotateHalves",
        "Computes X · cos + [-b, a] · sin, where a and b are the halves of each row of X.",
    )
    .input(floats("X", "Rows of an even length."))
    .input(floats("cos", "Rows of that length. The other axes broadcast."))
    .input(floats("sin", "The same."))
    .output(floats("Y", "The result, in the broadcast shape."))
    .example(example.output([-7.0_f32, 14.0]))
    .infer(|node| node.infer_output(0, node.input(0)?.dtype(), infer_shape(node)?.as_deref()))
    .cpu(|_| Ok(run))
    .cuda(|node| gpu::require_floats(node, 3).map(|()| launch))
}

/// The output's shape, and those of the inputs without their rows.
fn plan<'c>(call: &'c Call<'_>) -> Result<(Sizes, [&'c [usize]; 3])> {
    let (shape, shapes) = (output_shape(call)?, [call.shape(0)?, call.shape(1)?, call.shape(2)?]);
    let len = shape.last().copied().unwrap_or(1);
    let fits = len % 2 == 0 && shapes.iter().all(|shape| shape.last() == Some(&len));
    ensure!(fits, "the inputs must have rows of one even length, but are {shapes:?}");
    Ok((shape, shapes.map(|shape| &shape[..shape.len() - 1])))
}

fn launch(call: &Call<'_>) -> Result<()> {
    let (shape, [x_rows, cos_rows, sin_rows]) = plan(call)?;
    let (rows, len) = shape.split_at(shape.len() - 1);
    let first = gpu::walk(&Walk::broadcast(rows, [x_rows, cos_rows]))?;
    let second = gpu::walk(&Walk::broadcast(rows, [sin_rows]))?;
    let (x, cos, sin) = (gpu::input(call, 0)?, gpu::input(call, 1)?, gpu::input(call, 2)?);
    let ((out, all), half) = (gpu::output(call, &shape)?, gpu::divisor(len[0] / 2));
    let (launch, pairs) = (gpu::threads(PTX, "RotateHalves", all / 2), all / 2);
    // SAFETY: the function's parameters; the walks visit only rows of the inputs.
    unsafe { call.cuda()?.launch(launch, &[&x, &cos, &sin, &out, &pairs, &half, &first, &second]) }
}

fn run(call: &Call<'_>) -> Result<()> {
    let (cpu, (shape, shapes)) = (Cpu::of(call), plan(call)?);
    let (rows, len) = (Walk::broadcast(&shape[..shape.len() - 1], shapes), shape[shape.len() - 1]);
    let inputs = [wide::input::<f32>(call, 0)?, wide::input(call, 1)?, wide::input(call, 2)?];
    let level = cpu.level;
    let rotate = |start: usize, out: &mut [f32]| {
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
    };
    wide::output(call, &shape, |out| cpu.split(out, len, 3, &rotate))
}
