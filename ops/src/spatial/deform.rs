//! `DeformConv`. It samples what each tap reads into a matrix, and multiplies the weights by that.

use opweave_plugin::{
    Array, Attr, Call, Dim, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use super::conv::{self, Filters};
use super::window::{self, Slide, Window};
use crate::detection::points::{self, Points};
use crate::linalg::product::{Factor, Product};
use crate::support::cpu::Cpu;
use crate::support::number::FLOATS;
use crate::support::shape::{self, Dims};
use crate::support::wide::{self, with_float};
use crate::support::{infer_shared_type, known_shape, onnx, run_dims, shared_type};

pub(super) fn operator() -> Operator {
    let doc = "Convolves with taps that each output moves by its own offsets, and interpolates.";
    let offset = "For each output position, a shift for each group, tap and axis, as channels.";
    let mask = "Likewise, a factor for each group and tap.";
    let port = |name, doc| Port::new(name).doc(doc).types(FLOATS);
    let count = |name, doc| Attr::new::<i64>(name).doc(doc).default(1);
    let kernel = "The sizes of the kernel, which must be those of `W`.";
    let example = Example::new()
        .input(Array::new([1, 1, 2], [2.0_f32, 4.0]))
        .input(Array::new([1, 1, 1], [10.0_f32]))
        .input(Array::new([1, 1, 2], [0.5_f32, 0.5]))
        .output(Array::new([1, 1, 2], [30.0_f32, 20.0]));
    window::declare_distances(onnx("DeformConv", doc), true)
        .opsets(19..)
        .input(port("X", "A batch, channels and up to three spatial axes."))
        .input(port("W", conv::WEIGHTS))
        .input(port("offset", offset))
        .input(port("B", "A bias for each filter.").rank(1).optional())
        .input(port("mask", mask).optional())
        .output(port("Y", "A batch, a channel for each filter, and so on."))
        .attr(Attr::new::<Option<Vec<i64>>>("kernel_shape").doc(kernel))
        .attr(count("group", "Into how many independent groups the channels are divided."))
        .attr(count("offset_group", "How many groups of channels have their own offsets."))
        .example(example)
        .infer(|node| {
            let shape =
                DeformConv::new(node)?.shape([0, 1, 2, 3, 4].map(|at| known_shape(node, at)))?;
            node.infer_output(0, infer_shared_type(node)?, shape.as_deref())
        })
        .cpu(DeformConv::new)
}

struct DeformConv {
    filters: Filters,
    offset_groups: usize,
}

impl DeformConv {
    fn new(node: &Node<'_>) -> Result<Self> {
        let count = |name| {
            let count: i64 = node.attr(name)?;
            ensure!(count > 0, "`{name}` must be positive, not {count}");
            Ok(count as usize)
        };
        let window = Window::explicit(node, window::sizes(node, "kernel_shape", 1)?, true)?;
        let filters = Filters { window, groups: count("group")? };
        Ok(Self { filters, offset_groups: count("offset_group")? })
    }

    fn shape(&self, [x, w, offset, bias, mask]: [Option<&[Dim]>; 5]) -> Result<Option<Dims>> {
        let Some((x, w)) = x.zip(w) else { return Ok(None) };
        let (shape, groups) = (self.filters.shape(x, w, bias)?, self.offset_groups);
        points::check_axes(x.len() - 2)?;
        let divides = x[1].size().unwrap_or(0) % groups == 0;
        ensure!(divides, "the channels of {x:?} do not divide into {groups} groups of offsets");
        for (name, found, each) in [("offset", offset, x.len() - 2), ("mask", mask, 1)] {
            let mut needed = shape.clone();
            needed[1] = shape::product(&[shape::product(&w[2..])?, groups.into(), each.into()])?;
            let found = found.unwrap_or(&needed);
            ensure!(shape::agree(found, &needed), "`{name}` is {found:?}, not {needed:?}");
        }
        Ok(Some(shape))
    }

    fn convolve<T: Factor>(&self, call: &Call<'_>, out: &mut [T]) -> Result<()> {
        let (cpu, sizes, kernel) = (Cpu::of(call), call.shape(0)?, call.shape(1)?);
        let (x, w) = (wide::input::<T>(call, 0)?, wide::input::<T>(call, 1)?);
        let (offsets, mask) = (wide::input::<T>(call, 2)?, wide::optional::<T>(call, 4)?);
        let (bias, slides) =
            (wide::optional::<T>(call, 3)?, self.filters.window.slides(sizes, &kernel[2..])?);
        let positions = window::product(&slides, |slide| slide.output);
        let taps = window::product(&slides, |slide| slide.taps);
        let (filters, depth) = (kernel[0] / self.filters.groups, kernel[1] * taps);
        let columns = call.scratch::<T>(sizes[1].saturating_mul(taps * positions))?;
        for (image, out) in out.chunks_exact_mut(kernel[0] * positions).enumerate() {
            let locate = |group: usize, point: usize, axis: usize| {
                let (tap, position) = (point / positions, point % positions);
                let row = (image * self.offset_groups + group) * taps + tap;
                let shift = offsets[(row * slides.len() + axis) * positions + position];
                let mask = mask.filter(|_| axis == 0);
                let factor = mask.map_or(1.0, |mask| mask[row * positions + position].cast());
                let near =
                    points::linear(unmoved(&slides[axis..], tap, position) + shift.cast::<f64>());
                let inside =
                    |(at, weight)| Some((points::inside(at, sizes[2 + axis])?, weight * factor));
                near.into_iter().filter_map(inside).collect()
            };
            let (channels, spatial) = (sizes[1] / self.offset_groups, &sizes[2..]);
            let points = Points { channels, spatial, count: taps * positions, locate: &locate };
            points.sample(cpu, &x[x.len() / sizes[0] * image..], columns)?;
            for (group, out) in out.chunks_exact_mut(filters * positions).enumerate() {
                let (w, columns) =
                    (&w[group * filters * depth..], &columns[group * depth * positions..]);
                T::multiply(cpu, &Product::single(filters, depth, positions), w, columns, out)?;
            }
            for (out, &bias) in out.chunks_exact_mut(positions).zip(bias.unwrap_or_default()) {
                out.iter_mut().for_each(|sum| *sum = sum.add(bias));
            }
        }
        Ok(())
    }
}

/// Where a plain convolution reads along the first of these axes, which are the last ones.
fn unmoved(slides: &[Slide], tap: usize, position: usize) -> f64 {
    let (slide, inner) = (slides[0], &slides[1..]);
    let tap = tap / window::product(inner, |slide| slide.taps) % slide.taps;
    let index = position / window::product(inner, |slide| slide.output) % slide.output;
    (index * slide.stride + tap * slide.dilation) as f64 - slide.pads[0] as f64
}

impl Kernel for DeformConv {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let shapes = [0, 1, 2, 3, 4].map(|index| run_dims(call, index));
        let shape = self.shape(shapes.each_ref().map(Option::as_deref))?;
        let shape = shape::sizes(&shape.unwrap_or_default())?;
        with_float!(shared_type(call)?, T => {
            wide::output(call, &shape, |out| self.convolve::<T>(call, out))
        })
    }
}
