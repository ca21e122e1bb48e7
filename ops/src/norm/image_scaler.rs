//! `ImageScaler`, which ONNX has withdrawn and ONNX Runtime still runs.

use opweave_plugin::{Attr, Call, Example, Kernel, Node, Operator, Port, Result};

use super::batch::{channels, check_per_channel};
use super::standardise::{self, Affine};
use crate::support::cpu::Cpu;
use crate::support::number::{Convert, FLOATS, Number};
use crate::support::wide::{self, with_float};
use crate::support::{infer_like_input, known_shape, onnx, shape};

pub(super) fn operator() -> Operator {
    let port = |name, doc| Port::new(name).doc(doc).types(FLOATS);
    onnx("ImageScaler", "Multiplies an image by one factor, and adds a bias to each channel.")
        .opsets(..10)
        .input(port("input", "A batch, channels and spatial axes."))
        .output(port("output", "The result, in the same type and shape.").reuses_input())
        .attr(Attr::new::<Vec<f32>>("bias").doc("A bias for each channel."))
        .attr(Attr::new::<f32>("scale").doc("The factor.").default(1.0))
        .example(
            Example::new()
                .attr("bias", [1.0, 2.0])
                .input([[3.0_f32, 4.0]])
                .output([[4.0_f32, 6.0]]),
        )
        .infer(|node| {
            let biases = [ImageScaler::new(node)?.bias.len().into()];
            known_shape(node, 0).map_or(Ok(()), |x| check_per_channel(x, Some(&biases)))?;
            infer_like_input(node)
        })
        .cpu(ImageScaler::new)
}

struct ImageScaler {
    scale: f32,
    bias: Vec<f32>,
}

impl ImageScaler {
    fn new(node: &Node<'_>) -> Result<Self> {
        Ok(Self { scale: node.attr("scale")?, bias: node.attr("bias")? })
    }

    fn apply<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let (channels, len) = channels(call.shape(0)?);
        wide::update::<T>(call, |input, out| {
            standardise::each_row(Cpu::of(call), input, out, len, &|row, _| {
                Affine::new([0.0, 1.0], 0.0, self.scale.cast(), self.bias[row % channels].cast())
            })
        })
    }
}

impl Kernel for ImageScaler {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        check_per_channel(&shape::dims(call.shape(0)?), Some(&[self.bias.len().into()]))?;
        with_float!(call.dtype(0)?, T => self.apply::<T>(call))
    }
}
