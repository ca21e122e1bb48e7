//! `CumSum` and `CumProd`.

use opweave_plugin::{Attr, Call, Example, Kernel, Node, Operator, Port, Result};

use super::lines::Lines;
use crate::linalg::product::with_factor;
use crate::support::cpu::Cpu;
use crate::support::list::{INDICES, ListSource, list_port};
use crate::support::number::{NUMBERS, Number};
use crate::support::{infer_like_input, known_shape, onnx, shape, wide};

const AXIS: ListSource = ListSource::Input(1);

pub(super) fn operators() -> [Operator; 2] {
    let operator = |name, doc, multiplies| {
        let flag = |name, doc| Attr::new::<bool>(name).doc(doc).default(false);
        let example = Example::new().input([2, 3]).input(0);
        onnx(name, doc)
            .input(Port::new("x").doc("A tensor of any shape.").types(NUMBERS))
            .input(list_port("axis", "The axis to run along.").types(INDICES))
            .output(Port::new("y").doc("The results, in the same type and shape.").types(NUMBERS))
            .attr(flag("exclusive", "Whether a result leaves out the element in its own place."))
            .attr(flag("reverse", "Whether to start at the end."))
            .example(example.output([2, if multiplies { 6 } else { 5 }]))
            .infer(infer)
            .cpu(move |node| {
                let (exclusive, reverse) = (node.attr("exclusive")?, node.attr("reverse")?);
                Ok(Cumulative { multiplies, exclusive, reverse })
            })
    };
    let (sum, product) = (
        "Takes the running sum along an axis. Integers wrap.",
        "Takes the running product along an axis. Integers wrap.",
    );
    [operator("CumSum", sum, false).opsets(11..), operator("CumProd", product, true).opsets(26..)]
}

fn infer(node: &Node<'_>) -> Result<()> {
    if let Some((x, axis)) = known_shape(node, 0).zip(AXIS.infer(node)?.single("axis")?) {
        shape::axis(axis, x.len())?;
    }
    infer_like_input(node)
}

struct Cumulative {
    multiplies: bool,
    exclusive: bool,
    reverse: bool,
}

impl Cumulative {
    fn accumulate<T: Number>(&self, call: &Call<'_>, Lines { size, width }: Lines) -> Result<()> {
        let (x, block) = (wide::input::<T>(call, 0)?, size * width);
        let row = |step: usize| width * if self.reverse { size - 1 - step } else { step };
        let combine = |a: T, b: T| if self.multiplies { a.mul(b) } else { a.add(b) };
        let run_block = |x: &[T], out: &mut [T]| {
            match self.exclusive {
                true => out[row(0)..][..width].fill(T::from_f64(self.multiplies.into())),
                false => out[row(0)..][..width].copy_from_slice(&x[row(0)..][..width]),
            }
            for step in 1..size {
                let (before, now) = (row(step - 1), row(step));
                let term = if self.exclusive { before } else { now };
                (0..width).for_each(|i| out[now + i] = combine(out[before + i], x[term + i]));
            }
        };
        wide::output(call, call.shape(0)?, |out| {
            Cpu::of(call).split(out, block, 8, &|start, out| {
                let blocks = x[start..].chunks_exact(block).zip(out.chunks_exact_mut(block));
                blocks.for_each(|(x, out)| run_block(x, out));
                Ok(())
            })
        })
    }
}

impl Kernel for Cumulative {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let axis = AXIS.read(call)?.single("axis")?.unwrap_or_default();
        let lines = Lines::new(call.shape(0)?, axis)?;
        with_factor!(call.dtype(0)?, T => self.accumulate::<T>(call, lines))
    }
}
