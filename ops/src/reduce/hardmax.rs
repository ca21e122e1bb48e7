//! `Hardmax`.

use opweave_plugin::{Attr, Call, Operator, Port, Result};

use super::lines::Lines;
use super::softmax::{self, ONE_AXIS_SINCE};
use crate::support::cpu::Cpu;
use crate::support::number::{FLOATS, Number};
use crate::support::onnx;
use crate::support::wide::{self, with_float};

pub(super) fn operators() -> [Operator; 2] {
    let operator = |axis_doc, axis: i64| {
        let port = |name, doc| Port::new(name).doc(doc).types(FLOATS);
        onnx("Hardmax", "Puts 1 for the first greatest element of each line, and else 0. NaN wins.")
            .input(port("input", "The scores."))
            .output(port("output", "The result, in the same type and shape."))
            .attr(Attr::new::<i64>("axis").doc(axis_doc).default(axis))
            .infer(softmax::infer)
            .cpu(|node| {
                let (axis, spans_later_axes) = (node.attr("axis")?, node.opset() < ONE_AXIS_SINCE);
                Ok(move |call: &Call<'_>| {
                    let mut lines = Lines::new(call.shape(0)?, axis)?;
                    if spans_later_axes {
                        lines = Lines { size: lines.size * lines.width, width: 1 };
                    }
                    with_float!(call.dtype(0)?, T => mark::<T>(call, lines))
                })
            })
    };
    [
        operator("A line spans this axis and all later ones.", 1).opsets(..ONE_AXIS_SINCE),
        operator("A line runs along this axis.", -1).opsets(ONE_AXIS_SINCE..),
    ]
}

fn mark<T: Number>(call: &Call<'_>, lines @ Lines { size, width }: Lines) -> Result<()> {
    let x = wide::input::<T>(call, 0)?;
    wide::output(call, call.shape(0)?, |out| {
        Cpu::of(call).split(out, size * width, 8, &|start, out| {
            out.fill(T::default());
            for first in (0..out.len() / size).map(|line| lines.start(line)) {
                let better =
                    |a: usize, b: usize| if x[start + b].outranks(x[start + a]) { b } else { a };
                out[(1..size).map(|row| first + row * width).fold(first, better)] =
                    T::from_f64(1.0);
            }
            Ok(())
        })
    })
}
