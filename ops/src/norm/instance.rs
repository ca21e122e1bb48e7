//! `InstanceNormalization`.

use opweave_plugin::{Call, Node, Operator, Port, Result};

use super::batch::{channels, check_per_channel, epsilon};
use super::standardise::{self, Affine};
use crate::simd::dispatch;
use crate::support::cpu::Cpu;
use crate::support::number::{FLOATS, Number};
use crate::support::wide::{self, with_float};
use crate::support::{infer_like_input, known_shape, onnx, run_dims, shape};

pub(super) fn operator() -> Operator {
    let doc = "Standardises each channel of each item of a batch, then scales and shifts it.";
    let port = |name, doc| Port::new(name).doc(doc).types(FLOATS);
    onnx("InstanceNormalization", doc)
        .opsets(6..)
        .input(port("input", "A batch, channels and spatial axes."))
        .input(port("scale", "A factor for each channel.").rank(1))
        .input(port("B", "A bias for each channel.").rank(1))
        .output(port("output", "The result, in the same type and shape.").reuses_input())
        .attr(epsilon())
        .infer(infer)
        .cpu(|node| {
            let epsilon = node.attr("epsilon")?;
            Ok(move |call: &Call<'_>| with_float!(call.dtype(0)?, T => run::<T>(call, epsilon)))
        })
}

fn infer(node: &Node<'_>) -> Result<()> {
    if let Some(x) = known_shape(node, 0) {
        (1..3).try_for_each(|index| check_per_channel(x, known_shape(node, index)))?;
    }
    infer_like_input(node)
}

fn run<T: Number>(call: &Call<'_>, epsilon: f64) -> Result<()> {
    let (cpu, x) = (Cpu::of(call), call.shape(0)?);
    (1..3).try_for_each(|i| check_per_channel(&shape::dims(x), run_dims(call, i).as_deref()))?;
    let (level, (channels, len)) = (cpu.level, channels(x));
    let (scale, bias) = (wide::input::<T>(call, 1)?, wide::input::<T>(call, 2)?);
    wide::update(call, |input, out| {
        standardise::each_row(cpu, input, out, len, &|index, row| {
            let moments = dispatch!(level, _ => standardise::moments(std::iter::once(row)));
            Affine::new(moments, epsilon, scale[index % channels], bias[index % channels])
        })
    })
}
