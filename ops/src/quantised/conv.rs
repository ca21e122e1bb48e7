//! `ConvInteger`, `QLinearConv`, and the fused convolution of quantised tensors.

use opweave_plugin::{Array, Attr, Call, DType, Example, Node, Operator, Port, Result, ensure};

use super::convolve::{self, Operands};
use super::ending::Finished;
use super::gemm::{self, Matrix};
use super::matmul::{optional_output, relu_attr};
use super::packed::{self, Packed, Recipe};
use super::product::{NONE, Ports};
use super::rule::{self, Facts, Inputs, Rule};
use super::{bytes, scale, tile, zero};
use crate::fused::private;
use crate::spatial::channels_last::{channels_first, with_channels_first};
use crate::spatial::conv::Filters;
use crate::spatial::convolve::Convolution;
use crate::spatial::window;
use crate::support::cpu::Cpu;
use crate::support::{microsoft, onnx};

const INPUT: &str = "A batch, channels and spatial axes.";
const WEIGHTS: &str = "Filters, the channels of one group, and the kernel's axes. A zero point or \
                       scale is one number, or one for each filter.";
const OUTPUT: &str = "A batch, a channel for each filter, and so on.";
const LINEAR: Ports = Ports { a: [0, 1, 2], b: [3, 4, 5], y_scale: 6, bias: 8 };

pub(super) fn operators() -> [Operator; 4] {
    let integer = onnx("ConvInteger", "Convolves 8-bit tensors, less their zero points.")
        .input(bytes("x", INPUT))
        .input(bytes("w", WEIGHTS))
        .input(zero("x").optional())
        .input(zero("w").optional())
        .output(Port::new("y").doc(OUTPUT).types(&[DType::I32]))
        .example(Example::new().input(signal()).input(signal()));
    let ports = Ports { a: [0, NONE, 2], b: [1, NONE, 3], y_scale: NONE, bias: NONE };
    let bias = Port::new("B").doc("A bias for each filter.").types(&[DType::F32]).rank(1);
    let fused = operands(private("IntegerConv", "Convolves quantised tensors, and adds a bias."));
    let fused = optional_output(fused, OUTPUT)
        .input(bias.optional())
        .attr(relu_attr())
        .attr(channels_last_attr());
    [
        rule::implement(declare(integer).opsets(10..), move |node| Conv::new(node, ports)),
        rule::implement(linear(onnx).opsets(10..), |node| Conv::new(node, LINEAR)),
        rule::implement(linear(microsoft).attr(channels_last_attr()), |node| {
            Ok(Conv { has_channels_last: node.attr("channels_last")?, ..Conv::new(node, LINEAR)? })
        }),
        rule::implement(declare(fused).example(example()), |node| {
            Ok(Conv {
                has_relu: node.attr("relu")?,
                has_channels_last: node.attr("channels_last")?,
                ..Conv::new(node, LINEAR)?
            })
        }),
    ]
}

fn linear(start: fn(&str, &str) -> Operator) -> Operator {
    let bias = "What to add to each filter's integer sums.";
    let operator = start("QLinearConv", "Convolves quantised tensors, and quantises the result.");
    declare(operands(operator))
        .input(scale("y"))
        .input(zero("y"))
        .input(Port::new("B").doc(bias).types(&[DType::I32]).rank(1).optional())
        .output(bytes("y", OUTPUT))
        .example(example().input(0.5_f32).input(0_u8))
}

fn operands(operator: Operator) -> Operator {
    let operator = operator.input(bytes("x", INPUT)).input(scale("x")).input(zero("x").optional());
    operator.input(bytes("w", WEIGHTS)).input(scale("w")).input(zero("w").optional())
}

fn declare(operator: Operator) -> Operator {
    let kernel = "The sizes of the kernel, which must be those of `w`.";
    let group = "Into how many independent groups the channels are divided.";
    window::declare(operator.uses_every_thread(), true)
        .attr(Attr::new::<Option<Vec<i64>>>("kernel_shape").doc(kernel))
        .attr(Attr::new::<i64>("group").doc(group).default(1))
}

pub(super) fn signal() -> Array {
    Array::new([1, 1, 3], [1_u8, 2, 3])
}

fn example() -> Example {
    let operand = |example: Example| example.input(signal()).input(0.5_f32).input(1_u8);
    operand(operand(Example::new()))
}

pub(super) fn channels_last_attr() -> Attr {
    let doc = "Whether the channels are the last axis of the input and of the output.";
    Attr::new::<bool>("channels_last").doc(doc).default(false)
}

struct Conv {
    ports: Ports,
    filters: Filters,
    has_channels_last: bool,
    has_relu: bool,
    weights: Packed<u8>,
}

impl Conv {
    fn new(node: &Node<'_>, ports: Ports) -> Result<Self> {
        let (has_channels_last, has_relu, weights) = Default::default();
        Ok(Self { ports, filters: Filters::new(node)?, has_channels_last, has_relu, weights })
    }

    /// Makes a matrix of each group, with a row for each channel of each tap, unless a group has too
    /// few filters to fill a panel well.
    fn recipe(&self, w: &[usize]) -> Option<Recipe<'static, u8>> {
        let (&[all, channels, ref kernel @ ..], groups) = (w, self.filters.groups) else {
            return None;
        };
        let (filters, taps) = (all / groups, kernel.iter().copied().fold(1, usize::saturating_mul));
        let depth = channels.saturating_mul(taps);
        let len = tile::packed_len(depth, filters);
        (filters > 4 && depth > 0).then(|| {
            Recipe::new(len.saturating_mul(groups), move |tensor, packed| {
                let (from, is_signed) = (tensor.bytes()?, tensor.dtype() == DType::I8);
                let row = &|row: usize| row % channels * taps + row / channels;
                for (group, packed) in packed.chunks_exact_mut(len).enumerate() {
                    let from = &from[group * filters * depth..];
                    tile::pack(from, is_signed, [depth, filters], row, depth, packed);
                }
                Ok(())
            })
        })
    }

    fn convolve<T: Finished>(&self, call: &Call<'_>, dtype: DType, out: &mut [T]) -> Result<()> {
        let (cpu, Ports { a, b, .. }) = (Cpu::of(call), self.ports);
        let (x, w, groups) = (call.input(a[0])?, call.shape(b[0])?, self.filters.groups);
        let sizes = channels_first(x.shape(), self.has_channels_last);
        let slides = self.filters.window.slides(&sizes, &w[2..])?;
        let conv = Convolution { groups, channels: w[1], filters: w[0] / groups, slides };
        let operands = Operands {
            conv: &conv,
            x,
            x_zero: gemm::zero_points(call, a[2])?.first().copied().unwrap_or(0),
            w_zeros: gemm::zero_points(call, b[2])?,
            has_channels_last: self.has_channels_last,
            ending: self.ports.ending(call, dtype, self.has_relu)?,
        };
        let Some(recipe) = self.recipe(w) else {
            let method = if convolve::is_depthwise(&operands) {
                convolve::depthwise
            } else {
                convolve::direct
            };
            return method(cpu, &operands, call.input(b[0])?, out);
        };
        let (packed, is_signed) =
            (self.weights.get(call, b[0], recipe)?, call.dtype(b[0])? == DType::I8);
        let w = Matrix { packed, k: conv.depth(), n: conv.filters, is_signed };
        convolve::by_product(cpu, &operands, w, out)
    }
}

impl Rule for Conv {
    fn output(&self, inputs: &Inputs) -> Result<Facts> {
        let (Ports { a, b, bias, .. }, dtype) = (self.ports, self.ports.output_type(inputs)?);
        inputs.check_single(a[1], "x_scale")?;
        inputs.check_single(a[2], "x_zero_point")?;
        let Some((x, w)) = inputs.shape(a[0]).zip(inputs.shape(b[0])) else {
            return Ok((dtype, None));
        };
        let shape = with_channels_first(x, self.has_channels_last, |x| {
            self.filters.shape(x, w, inputs.shape(bias))
        })?;
        for (found, filters) in b[1..].iter().filter_map(|&at| inputs.count(at).zip(w[0].size())) {
            let fits = found == 1 || found == filters;
            ensure!(fits, "there are {found} scales or zero points for {filters} filters");
        }
        Ok((dtype, Some(shape)))
    }

    fn prepare(&mut self, node: &Node<'_>) -> Result<()> {
        let input = self.ports.b[0];
        if let Some(recipe) = packed::constant(node, input).and_then(|w| self.recipe(w.shape())) {
            let layout = format!("quads of {} groups of filters", self.filters.groups);
            self.weights = Packed::new(node, input, &layout, recipe)?;
        }
        Ok(())
    }

    fn compute(&self, call: &Call<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
        match dtype {
            DType::I32 => self.convolve::<i32>(call, dtype, call.output(0, shape)?),
            DType::F32 => self.convolve::<f32>(call, dtype, call.output(0, shape)?),
            _ => self.convolve(call, dtype, rule::output_bytes(call, dtype, shape)?),
        }
    }
}
