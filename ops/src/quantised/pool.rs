//! `QLinearAveragePool`, `QLinearGlobalAveragePool` and `NhwcMaxPool`.

use opweave_plugin::{Attr, Call, DType, Dim, Example, Node, Operator, Result, ensure};

use super::bytes;
use super::conv::{channels_last_attr, signal};
use super::convolve::{transpose, transpose_into};
use super::elementwise::{check_one_operand, one_operand, parameters};
use super::rule::{self, Affine, Facts, Inputs, Rule};
use crate::spatial::channels_last::{channels_first, with_channels_first};
use crate::spatial::pooling;
use crate::spatial::window::{self, Window};
use crate::support::cpu::Cpu;
use crate::support::microsoft;
use crate::support::shape::{self, Dims};

pub(super) fn operators() -> [Operator; 3] {
    let start = |name, doc, example: Example| {
        one_operand(name, doc, "A batch, channels and spatial axes.")
            .attr(channels_last_attr())
            .example(parameters(parameters(example.input(signal()))))
    };
    let flag = |name, doc| Attr::new::<bool>(name).doc(doc).default(false);
    let example = Example::new().attr("kernel_shape", [1]);
    let with_window = |operator: Operator| {
        operator
            .attr(Attr::new::<Vec<i64>>("kernel_shape").doc("The taps on each spatial axis."))
            .attr(flag("ceil_mode", "Whether a last window that overhangs the padding counts."))
    };
    let max = with_window(microsoft("NhwcMaxPool", "`MaxPool` with the channels last."))
        .input(bytes("x", "A batch, spatial axes and channels."))
        .output(bytes("y", "The greatest element of each window of each channel."))
        .example(example.clone().input(signal()));
    let local = start("QLinearAveragePool", "`AveragePool` of a quantised tensor.", example);
    let local =
        with_window(local).attr(flag("count_include_pad", "Whether the padding counts as zeros."));
    let doc = "`GlobalAveragePool` of a quantised tensor.";
    [
        rule::implement(window::declare(local, false), |node| {
            let window = Window::of_pool(node, false, node.attr("ceil_mode")?)?;
            let kind = Kind::Mean { counts_padding: node.attr("count_include_pad")? };
            Pool::new(node, Some((window, kind)))
        }),
        rule::implement(window::declare(max, true), |node| {
            let window = Window::of_pool(node, true, node.attr("ceil_mode")?)?;
            Ok(Pool { window: Some((window, Kind::Max)), has_channels_last: true })
        }),
        rule::implement(start("QLinearGlobalAveragePool", doc, Example::new()), |node| {
            Pool::new(node, None)
        }),
    ]
}

enum Kind {
    /// It has no scales or zero points, which then read as 1 and 0.
    Max,
    Mean {
        counts_padding: bool,
    },
}

struct Pool {
    /// A global pool has none.
    window: Option<(Window, Kind)>,
    has_channels_last: bool,
}

impl Pool {
    fn new(node: &Node<'_>, window: Option<(Window, Kind)>) -> Result<Self> {
        Ok(Self { window, has_channels_last: node.attr("channels_last")? })
    }

    fn shape(&self, x: &[Dim]) -> Result<Dims> {
        ensure!(x.len() > 2, "{x:?} is not a batch, channels and spatial axes");
        match &self.window {
            Some((window, _)) => window.shape(x, x[1], &shape::dims(kernel(window))),
            None => Ok(x[..2].iter().copied().chain(x[2..].iter().map(|_| 1.into())).collect()),
        }
    }
}

fn kernel(window: &Window) -> &[usize] {
    window.kernel.as_deref().unwrap_or_default()
}

impl Rule for Pool {
    fn output(&self, inputs: &Inputs) -> Result<Facts> {
        let shape = |x| with_channels_first(x, self.has_channels_last, |x| self.shape(x));
        Ok((check_one_operand(inputs)?, inputs.shape(0).map(shape).transpose()?))
    }

    fn compute(&self, call: &Call<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
        let (cpu, out) = (Cpu::of(call), rule::output_bytes(call, dtype, shape)?);
        let (from, to) = (Affine::read(call, 1, dtype)?, Affine::read(call, 3, dtype)?);
        let sizes = channels_first(call.shape(0)?, self.has_channels_last);
        let (mut x, pixels) = (call.input(0)?.bytes()?, shape::sizes(&shape::dims(&sizes[2..]))?);
        let (channels, pixels) = (sizes[1], pixels.iter().product());
        if self.has_channels_last {
            x = transpose(cpu, x, pixels, channels)?;
        }
        let Some((window, kind)) = &self.window else {
            let factor = from.scale / (to.scale * pixels as f32);
            return cpu.split(out, 1, pixels, &|start, out| {
                for (plane, out) in (start..).zip(out) {
                    let plane = &x[plane * pixels..][..pixels];
                    let sum: i64 = plane.iter().map(|&byte| from.steps(byte) as i64).sum();
                    *out = to.range.round(sum as f32 * factor, to.zero) as u8;
                }
                Ok(())
            });
        };
        let (floats, pooled) = (call.scratch(x.len())?, call.scratch(out.len())?);
        floats.iter_mut().zip(x).for_each(|(to, &byte)| *to = from.decode(byte));
        let mut slides = window.slides(&sizes, kernel(window))?;
        if let Kind::Mean { counts_padding } = *kind {
            // Unlike in `AveragePool`, the overhang of a last window counts as padding.
            slides.iter_mut().for_each(|slide| slide.pads[1] += slide.stride);
            pooling::mean(cpu, &slides, counts_padding, floats, pooled)?;
        } else {
            pooling::max(cpu, &slides, floats, pooled)?;
        }
        let encode = |out: &mut [u8]| {
            out.iter_mut().zip(&*pooled).for_each(|(out, &x)| *out = to.encode(x));
        };
        if !self.has_channels_last {
            encode(out);
            return Ok(());
        }
        let planes = call.scratch(out.len())?;
        encode(planes);
        transpose_into(cpu, planes, channels, out.len() / sizes[0] / channels, out)
    }
}
