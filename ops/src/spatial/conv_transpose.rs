//! `ConvTranspose`.
//!
//! A matrix product gives what each input position contributes through each tap of each filter.
//! Those contributions are then added where a convolution of the output would have read them.

use opweave_plugin::{Attr, Call, Dim, Error, Kernel, Node, Operator, Result, ensure};

use super::conv::{self, Filters, check_channels};
use super::window::{self, Padding, Slide, Slides};
use crate::linalg::product::{Factor, Product};
use crate::movement::rearranged;
use crate::support::cpu::Cpu;
use crate::support::number::FLOATS;
use crate::support::number::Number;
use crate::support::shape::{self, Dims, PerAxis};
use crate::support::walk::{Axis, Walk};
use crate::support::wide::{self, with_float};
use crate::support::{infer_shared_type, known_shape, onnx, run_dims, shared_type};

pub(super) const WEIGHTS: &str =
    "The weights: input channels, the filters of one group, and the kernel's axes.";

pub(super) fn operator() -> Operator {
    let doc = "Spreads each element through filters: the transpose of `Conv` as a linear map.";
    declare_sizes(conv::declare(onnx("ConvTranspose", doc), WEIGHTS, FLOATS))
        .infer(infer)
        .cpu(ConvTranspose::new)
}

pub(super) fn declare_sizes(operator: Operator) -> Operator {
    let list = |name, doc| Attr::new::<Option<Vec<i64>>>(name).doc(doc);
    operator
        .attr(list("output_padding", "How much to add at the end of each spatial axis."))
        .attr(list("output_shape", "The spatial sizes of the output, which then decide `pads`."))
}

fn infer(node: &Node<'_>) -> Result<()> {
    let (conv, shapes) =
        (ConvTranspose::new(node)?, known_shape(node, 0).zip(known_shape(node, 1)));
    let shape = shapes.map(|(x, w)| conv.shape(x, w, known_shape(node, 2))).transpose()?;
    node.infer_output(0, infer_shared_type(node)?, shape.as_deref())
}

pub(super) struct ConvTranspose {
    pub(super) filters: Filters,
    extra: Option<Vec<usize>>,
    sizes: Option<Vec<usize>>,
}

impl ConvTranspose {
    pub(super) fn new(node: &Node<'_>) -> Result<Self> {
        let [extra, sizes] =
            ["output_padding", "output_shape"].map(|name| window::optional_sizes(node, name, 0));
        Ok(Self { filters: Filters::new(node)?, extra: extra?, sizes: sizes? })
    }

    /// How the convolution whose transpose this is slides along one of the spatial axes: its input
    /// is our output.
    pub(super) fn slide(
        &self,
        [axis, axes]: [usize; 2],
        size: usize,
        taps: usize,
    ) -> Result<Slide> {
        let (slide, padding) =
            (self.filters.window.stated(axis, taps)?, self.filters.window.padding);
        let extra = self.extra.as_ref().map_or(0, |extra| extra[axis]);
        let spanned = size as i128 * slide.stride as i128;
        let full = spanned - slide.stride as i128 + (slide.extent() + extra) as i128;
        let asked = match (&self.sizes, padding) {
            (Some(sizes), _) => Some(sizes[sizes.len() - axes + axis] as i128),
            (None, Padding::SameUpper | Padding::SameLower) => Some(spanned),
            (None, _) => None,
        };
        let total = asked.map(|asked| (full - asked).max(0));
        let before = total.map(|total| (total + i128::from(padding != Padding::SameUpper)) / 2);
        let input = asked.unwrap_or(full - (slide.pads[0] + slide.pads[1]) as i128);
        if input < 0 || input.max(full) > isize::MAX as i128 {
            return Err(Error::invalid(format!("spatial axis {axis} would have the size {input}")));
        }
        let pads = [before.map_or(slide.pads[0], |before| before as usize), 0];
        Ok(Slide { input: input as usize, output: size, pads, ..slide })
    }

    pub(super) fn shape(&self, x: &[Dim], w: &[Dim], bias: Option<&[Dim]>) -> Result<Dims> {
        self.filters.check(x, w)?;
        for (name, list) in [("output_padding", &self.extra), ("output_shape", &self.sizes)] {
            let found = list.as_ref().map_or(x.len() - 2, Vec::len);
            // Some exporters put the batch and the channels before the sizes.
            let fits = found == x.len() - 2 || name == "output_shape" && found == x.len();
            ensure!(fits, "`{name}` has length {found}, for the input {x:?}");
        }
        let mut shape = Dims::from_slice(&[x[0], self.filters.in_all_groups(w[1])?]);
        check_channels(x, w[0], bias, shape[1])?;
        for (axis, (size, taps)) in x[2..].iter().zip(&w[2..]).enumerate() {
            shape.push(match size.size().zip(taps.size()) {
                Some((size, taps)) => self.slide([axis, x.len() - 2], size, taps)?.input.into(),
                None => Dim::UNKNOWN,
            });
        }
        shape::count(&shape).map(|_| shape)
    }

    fn spread<T: Factor>(&self, call: &Call<'_>, slides: &[Slide], out: &mut [T]) -> Result<()> {
        let (cpu, w, groups) = (Cpu::of(call), call.shape(1)?, self.filters.groups);
        let (channels, filters, taps) = (w[0] / groups, w[1], w[2..].iter().product::<usize>());
        let positions = window::product(slides, |slide| slide.output);
        let (len, rows) = (window::product(slides, |slide| slide.input), filters * taps);
        let axes = [(groups, channels * rows), (rows, 1), (channels, rows)];
        let transposed = Walk::new(axes.map(|(size, step)| Axis { size, steps: [step] }));
        let weights = rearranged(cpu, wide::input::<T>(call, 1)?, transposed)?;
        let (x, bias) = (wide::input::<T>(call, 0)?, wide::optional::<T>(call, 2)?);
        let product = Product::single(rows, channels, positions);
        let room = if channels == 0 { 0 } else { rows.saturating_mul(positions) };
        cpu.each_with(out, filters * len, channels + taps, room, &|cpu, index, out, parts| {
            let (group, x) = (index % groups, &x[index * channels * positions..]);
            T::multiply(cpu, &product, &weights[group * rows * channels..], x, parts)?;
            cpu.split(out, len, taps, &|start, out| {
                for (filter, out) in (start / len..).zip(out.chunks_exact_mut(len)) {
                    out.fill(bias.map_or(T::default(), |bias| bias[group * filters + filter]));
                    let parts = parts.chunks_exact(positions.max(1)).skip(filter * taps).take(taps);
                    parts.enumerate().for_each(|(tap, part)| add_tap(slides, tap, part, out));
                }
                Ok(())
            })
        })
    }
}

/// Adds to one channel of the output what all input positions contribute through one tap.
pub(super) fn add_tap<T: Number>(slides: &[Slide], mut tap: usize, part: &[T], out: &mut [T]) {
    let (mut first, mut steps, mut axes) = ([0; 2], [1; 2], PerAxis::new());
    for slide in slides.iter().rev() {
        let shift = tap % slide.taps * slide.dilation;
        let inside = slide.inside(shift, slide.stride, slide.output);
        if inside.is_empty() {
            return;
        }
        first[0] += inside.start * steps[0];
        first[1] += (inside.start * slide.stride + shift - slide.pads[0]) * steps[1];
        axes.push(Axis {
            size: inside.len(),
            steps: [steps[0], slide.stride.wrapping_mul(steps[1])],
        });
        (tap, steps) = (tap / slide.taps, [steps[0] * slide.output, steps[1] * slide.input]);
    }
    let walk = Walk::new(axes.into_iter().rev());
    let [from_step, to_step] = walk.inner.steps;
    for (run, [from, to]) in walk.runs(0, walk.len()) {
        let (part, out) = (&part[first[0] + from..], &mut out[first[1] + to..]);
        (0..run.len()).for_each(|i| out[i * to_step] = out[i * to_step].add(part[i * from_step]));
    }
}

impl Kernel for ConvTranspose {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (x, w, bias) = (call.shape(0)?, call.shape(1)?, run_dims(call, 2));
        let shape =
            shape::sizes(&self.shape(&shape::dims(x), &shape::dims(w), bias.as_deref())?)?;
        let slides = (2..x.len()).map(|axis| self.slide([axis - 2, x.len() - 2], x[axis], w[axis]));
        let slides = slides.collect::<Result<Slides>>()?;
        with_float!(shared_type(call)?, T => {
            wide::output(call, &shape, |out| self.spread::<T>(call, &slides, out))
        })
    }
}
