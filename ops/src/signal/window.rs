//! The windows that are sums of cosines.

use std::f64::consts::TAU;

use opweave_plugin::{Attr, Call, Example, Operator, Port, Result};

use super::{Integers, SINCE, integer_port, output_type, output_type_attr};
use crate::support::cpu::Cpu;
use crate::support::number::NUMBERS;
use crate::support::{onnx, shape, wide};

/// The factors of cos 0x, cos x and cos 2x, where x goes once round the circle.
const WINDOWS: [(&str, [f64; 3]); 3] = [
    ("Blackman", [0.42, -0.5, 0.08]),
    ("Hamming", [25.0 / 46.0, -21.0 / 46.0, 0.0]),
    ("Hann", [0.5, -0.5, 0.0]),
];

pub(super) fn operators() -> [Operator; 3] {
    let periodic = "Whether it is a symmetric window of `size` + 1 without the last element. \
                    Otherwise it is symmetric itself.";
    WINDOWS.map(|(name, factors)| {
        onnx(&format!("{name}Window"), &format!("Makes a {name} window."))
            .opsets(SINCE..)
            .input(integer_port("size", "The length."))
            .output(Port::new("output").doc("The weights.").types(NUMBERS).rank(1))
            .attr(output_type_attr())
            .attr(Attr::new::<bool>("periodic").doc(periodic).default(true))
            .example(Example::new().input(4_i64))
            .infer(|node| {
                let size = Integers::Known(node).required(0, "size", 0)?;
                node.infer_output(0, Some(output_type(node)?), Some(&[size]))
            })
            .cpu(move |node| {
                let (dtype, is_periodic) = (output_type(node)?, node.attr("periodic")?);
                Ok(move |call: &Call<'_>| {
                    let shape = shape::sizes(&[Integers::Given(call).required(0, "size", 0)?])?;
                    let weights = call.scratch(shape[0])?;
                    fill(Cpu::of(call), factors, is_periodic, weights)?;
                    wide::write(call, 0, dtype, &shape, weights)
                })
            })
    })
}

fn fill(cpu: Cpu<'_>, [a, b, c]: [f64; 3], is_periodic: bool, weights: &mut [f64]) -> Result<()> {
    let period = weights.len() as f64 - f64::from(!is_periodic);
    cpu.split(weights, 1, 128, &|start, piece| {
        for (at, weight) in (start..).zip(piece) {
            let angle = TAU * at as f64 / period;
            *weight = a + b * angle.cos() + c * (2.0 * angle).cos();
        }
        Ok(())
    })
}
