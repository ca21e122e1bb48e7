//! `Where`.

use opweave_plugin::{Call, DType, Node, Operator, Port, Result};

use super::strided::Item;
use super::{Movement, cuda};
use crate::elementwise::binary::{infer_shape, output_shape};
use crate::simd::dispatch;
use crate::support::cpu::Cpu;
use crate::support::walk::Walk;
use crate::support::{agree, gpu, onnx};

pub(super) fn operator() -> Operator {
    onnx("Where", "Takes each element from one of two tensors, with broadcasting.")
        .elementwise()
        .opsets(9..)
        .input(Port::new("condition").doc("Where to take `X`.").types(&[DType::Bool]))
        .input(Port::new("X").doc("A tensor of any type.").copied())
        .input(Port::new("Y").doc("A tensor of the same type.").copied())
        .output(Port::new("output").doc("The result, in the broadcast shape."))
        .infer(infer)
        .cpu(|_| Ok(run))
        .cuda(|node| {
            gpu::require_plain(node, 3)?;
            Ok(|call: &Call<'_>| {
                agree([call.dtype(1)?, call.dtype(2)?].into_iter())?;
                cuda::select(call, &output_shape(call)?)
            })
        })
}

fn infer(node: &Node<'_>) -> Result<()> {
    let dtype = agree([node.input(1)?.dtype(), node.input(2)?.dtype()].into_iter().flatten())?;
    node.infer_output(0, dtype, infer_shape(node)?.as_deref())
}

fn run(call: &Call<'_>) -> Result<()> {
    let shape = output_shape(call)?;
    let walk = Walk::broadcast(&shape, [call.shape(0)?, call.shape(1)?, call.shape(2)?]);
    Selection { condition: call.input(0)?.data()?, walk }.set(call, &[1, 2], 0, &shape)
}

struct Selection<'a> {
    condition: &'a [bool],
    walk: Walk<3>,
}

impl Movement for Selection<'_> {
    fn fill<T: Item>(&self, cpu: Cpu<'_>, inputs: &[&[T]], out: &mut [T]) -> Result<()> {
        let (level, [_, x_step, y_step]) = (cpu.level, self.walk.inner.steps);
        cpu.split(out, 64, 2, &|start, out| {
            for (run, [condition, x, y]) in self.walk.runs(start, out.len()) {
                let (x, y, out) = (&inputs[0][x..], &inputs[1][y..], &mut out[run]);
                let condition = &self.condition[condition..];
                match (self.walk.inner.steps[0], condition[0]) {
                    (0, true) => copy_run(x, x_step, out),
                    (0, false) => copy_run(y, y_step, out),
                    _ => dispatch!(level, _ => blend(condition, [x, y], [x_step, y_step], out)),
                }
            }
            Ok(())
        })
    }
}

fn copy_run<T: Item>(from: &[T], step: usize, out: &mut [T]) {
    if step == 0 { out.fill(from[0]) } else { out.copy_from_slice(&from[..out.len()]) }
}

/// A loop for each pair of steps, simple enough for the compiler to vectorise.
#[inline(always)]
fn blend<T: Item>(condition: &[bool], [x, y]: [&[T]; 2], steps: [usize; 2], out: &mut [T]) {
    let (places, first_x, first_y) = (out.iter_mut().zip(condition), x[0], y[0]);
    let set = |(out, &takes_x): (&mut T, &bool), x, y| *out = T::select(takes_x, x, y);
    match steps {
        [0, 0] => places.for_each(|place| set(place, first_x, first_y)),
        [0, _] => places.zip(y).for_each(|(place, &y)| set(place, first_x, y)),
        [_, 0] => places.zip(x).for_each(|(place, &x)| set(place, x, first_y)),
        _ => places.zip(x).zip(y).for_each(|((place, &x), &y)| set(place, x, y)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::testing::{Random, cpus};

    #[test]
    fn any_broadcast_matches_plain_indexing() {
        for mut random in Random::cases(200) {
            let (walk, [condition, x, y], offsets) = random.broadcast();
            let condition: Vec<_> = condition.iter().map(|&x| x > 0.0).collect();
            let [x, y] = [x, y].map(|all| all.iter().map(|x| x.to_ne_bytes()).collect::<Vec<_>>());
            let chosen = |&[c, i, j]: &[usize; 3]| if condition[c] { x[i] } else { y[j] };
            let expected: Vec<_> = offsets.iter().map(chosen).collect();
            let selection = Selection { condition: &condition, walk };
            for cpu in cpus() {
                let mut out = vec![[7; 4]; expected.len()];
                selection.fill(cpu, &[&x, &y], &mut out).unwrap();
                assert!(out == expected, "{:?} at {:?}", selection.walk, cpu.level);
            }
        }
    }
}
