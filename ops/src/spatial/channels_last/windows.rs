//! The windows of a convolution as the rows of a matrix, which has a column for each channel of
//! each tap. Nothing is copied, unless the input needs padding.

use opweave_plugin::{Element, Result};

use crate::linalg::operand::Windows;
use crate::spatial::window::{self, Slide};
use crate::support::cpu::Cpu;
use crate::support::shape::{self, Dims, PerAxis};
use crate::support::walk::{Axis, Walk};

pub(crate) struct Padded<'a, T> {
    data: &'a [T],
    starts: Walk<1>,
    runs: &'a [u64],
    len: usize,
}

impl<'a, T: Element> Padded<'a, T> {
    /// For images with `all` channels, of which a window takes `channels`. No size is 0 but the input's.
    pub(crate) fn new(
        cpu: Cpu<'a>,
        slides: &[Slide],
        [images, all, channels]: [usize; 3],
        input: &'a [T],
        padding: T,
    ) -> Result<Self> {
        let size = |slide: &Slide| {
            (slide.pads[0] + slide.input).max((slide.output - 1) * slide.stride + slide.extent())
        };
        let sizes: Dims = [images]
            .into_iter()
            .chain(slides.iter().map(size))
            .chain([all])
            .map(Into::into)
            .collect();
        let sizes = shape::sizes(&sizes)?;
        let steps = shape::strides(&sizes);
        let along = |(slide, &step): (&Slide, &usize)| Axis {
            size: slide.output,
            steps: [slide.stride.wrapping_mul(step)],
        };
        let image = Axis { size: images, steps: [steps[0]] };
        let starts =
            Walk::new([image].into_iter().chain(slides.iter().zip(&steps[1..]).map(along)));

        let along = |(slide, &step): (&Slide, &usize)| Axis {
            size: slide.taps,
            steps: [slide.dilation.wrapping_mul(step)],
        };
        let mut taps: PerAxis<_> = slides.iter().zip(&steps[1..]).map(along).collect();
        taps.push(Axis { size: channels, steps: [1] });
        let taps = Walk::new(taps);
        let len = if taps.inner.steps == [1] { taps.inner.size } else { 1 };
        let runs = cpu.scratch(taps.len() / len)?;
        runs.iter_mut().enumerate().for_each(|(at, run)| *run = taps.offsets(at * len)[0] as u64);

        if slides.iter().all(|slide| size(slide) == slide.input) {
            return Ok(Self { data: input, starts, runs, len });
        }
        let data = cpu.scratch(images * steps[0])?;
        pad(cpu, slides, &sizes, input, padding, data)?;
        Ok(Self { data, starts, runs, len })
    }

    /// The windows of the channels from `first` on.
    pub(crate) fn windows(&self, first: usize) -> Windows<'_, T> {
        Windows { data: &self.data[first..], starts: &self.starts, runs: self.runs, len: self.len }
    }
}

/// Fills `out`, which has these sizes, with the input inside its padding.
fn pad<T: Element>(
    cpu: Cpu<'_>,
    slides: &[Slide],
    sizes: &[usize],
    input: &[T],
    padding: T,
    out: &mut [T],
) -> Result<()> {
    let (last, outer) = slides.split_last().expect("a window has an axis");
    let channels = sizes[sizes.len() - 1];
    let (width, before, len) =
        (sizes[slides.len()] * channels, last.pads[0] * channels, last.input * channels);
    let source = |mut row: usize| {
        let (mut found, mut step) = (0, 1);
        for (slide, size) in outer.iter().zip(&sizes[1..]).rev() {
            found += (row % size).checked_sub(slide.pads[0]).filter(|&at| at < slide.input)? * step;
            (row, step) = (row / size, step * slide.input);
        }
        Some(&input[(row * window::product(outer, |slide| slide.input) + found) * len..][..len])
    };
    cpu.split(out, channels, 1, &|mut start, mut out| {
        while !out.is_empty() {
            let (column, from) = (start % width, source(start / width).unwrap_or_default());
            let to = out.split_off_mut(..out.len().min(width - column)).expect("it has that many");
            let [first, end] =
                [before, before + from.len()].map(|at| at.saturating_sub(column).min(to.len()));
            to[..first].fill(padding);
            to[end..].fill(padding);
            if first < end {
                to[first..end].copy_from_slice(&from[column + first - before..][..end - first]);
            }
            start += to.len();
        }
        Ok(())
    })
}
