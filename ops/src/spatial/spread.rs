//! A copy of one channel in which padding, strides and dilations have become plain offsets.
//!
//! Along each axis the padded input is dealt into *strips*, each of every `stride`-th element, as
//! far as taps need them. What one tap reads for a row of outputs is then consecutive, whatever
//! the window, so loops over it vectorise and have no edges. The copy is about as large as the input.

use std::mem;
use std::ops::Range;

use opweave_plugin::Result;

use super::window::{self, Slide};
use crate::simd::{Level, copy_few, dispatch};
use crate::support::cpu::Cpu;
use crate::support::number::Number;
use crate::support::shape::{self, Dims, PerAxis};
use crate::support::walk::{Axis, Walk};

/// The lanes of a vector of [`Spread::fold`], and so how far it may read past the last channel.
pub(super) const SLACK: usize = 8;
/// How many of those it computes at a time.
const VECTORS: usize = 4;

/// One axis of the copy.
struct Strips {
    slide: Slide,
    /// Tap `t` reads strip `t % count`, from position `t / count * spacing` on.
    count: usize,
    spacing: usize,
    len: usize,
    /// The distances between neighbours in the input and in the copy.
    steps: [usize; 2],
}

impl Strips {
    fn new(slide: Slide) -> Self {
        let Slide { output, taps, stride, dilation, .. } = slide;
        let (mut common, mut rest) = (stride, dilation);
        while rest != 0 {
            (common, rest) = (rest, common % rest);
        }
        // Taps too far apart to read the same elements get a strip each.
        let spacing = dilation / common;
        let count = if spacing > output { taps } else { taps.min(stride / common) };
        Self { slide, count, spacing, len: output + (taps - 1) / count * spacing, steps: [1; 2] }
    }

    /// The positions of a strip that are not padding, and where in the input the first one is.
    #[inline]
    fn source(&self, strip: usize) -> (Range<usize>, usize) {
        let Slide { input, stride, dilation, pads, .. } = self.slide;
        let inside = self.slide.inside(strip * dilation, stride, self.len);
        let first = (strip * dilation + inside.start * stride).wrapping_sub(pads[0]);
        (inside, first.min(input))
    }
}

/// The layout of the copy, for a window with at least one output.
pub(super) struct Spread {
    axes: PerAxis<Strips>,
    /// The elements of a channel in the input, in the copy and in the output.
    pub(super) input_len: usize,
    pub(super) len: usize,
    pub(super) output_len: usize,
    /// Leads from a tap's offset to what it reads for each output.
    pub(super) outputs: Walk<1>,
}

impl Spread {
    pub(super) fn new(slides: &[Slide]) -> Result<Self> {
        let mut axes: PerAxis<_> = slides.iter().copied().map(Strips::new).collect();
        let sizes = axes.iter().map(|axis| axis.count.saturating_mul(axis.len).into());
        let mut steps = [1; 2];
        let sizes = shape::sizes(&sizes.collect::<Dims>())?;
        for (axis, size) in axes.iter_mut().zip(sizes).rev() {
            (axis.steps, steps) = (steps, [steps[0] * axis.slide.input, steps[1] * size]);
        }
        let along = |axis: &Strips| Axis { size: axis.slide.output, steps: [axis.steps[1]] };
        let mut outputs = Walk::new(axes.iter().map(along));
        if outputs.inner.steps != [1] {
            outputs.outer.push(mem::replace(&mut outputs.inner, Axis { size: 1, steps: [1] }));
        }
        let output_len = window::product(slides, |slide| slide.output);
        Ok(Self { axes, input_len: steps[0], len: steps[1], output_len, outputs })
    }

    /// Whether the copy would equal the input.
    pub(super) fn is_input(&self) -> bool {
        let is_plain = |Strips { slide, count, len, .. }: &Strips| {
            (slide.stride, slide.pads[0], *count, *len) == (1, 0, 1, slide.input)
        };
        self.axes.iter().all(is_plain)
    }

    /// The offset of each tap in each of `channels` copies that follow each other.
    pub(super) fn taps<'a>(&self, cpu: Cpu<'a>, channels: usize) -> Result<&'a [u64]> {
        let count = self.axes.iter().fold(1, |count, axis| axis.slide.taps.saturating_mul(count));
        let offsets = cpu.scratch::<u64>(count.saturating_mul(channels))?;
        for (tap, offset) in offsets.iter_mut().take(count).enumerate() {
            let (mut rest, mut sum) = (tap, 0);
            for Strips { slide, count, spacing, len, steps } in self.axes.iter().rev() {
                let tap = rest % slide.taps;
                sum += (tap % count * len + tap / count * spacing) * steps[1];
                rest /= slide.taps;
            }
            *offset = sum as u64;
        }
        for index in count..offsets.len() {
            offsets[index] = offsets[index - count] + self.len as u64;
        }
        Ok(offsets)
    }

    /// Copies as many channels as `copies` has room for, and leaves the padding as it is.
    pub(super) fn copy<T: Number>(&self, level: Level, input: &[T], copies: &mut [T]) {
        let channels = input.chunks(self.input_len.max(1)).zip(copies.chunks_exact_mut(self.len));
        channels.for_each(|(channel, copy)| copy_inside(level, &self.axes, channel, copy));
    }

    /// Sets each output of one channel by folding `step(total, datum, element)` over the taps,
    /// with a datum for each. `copies` must have [`SLACK`].
    #[inline(always)]
    pub(super) fn fold<T: Copy, D>(
        &self,
        copies: &[T],
        taps: impl Iterator<Item = (u64, D)> + Clone,
        out: &mut [T],
        start: T,
        step: impl Fn(T, &D, T) -> T,
    ) {
        // Several vectors at a time hide each other's latency, even if they are of different rows.
        let (mut places, mut count, len) = ([[0; 2]; VECTORS], 0, out.len());
        for (run, [offset]) in self.outputs.runs(0, len) {
            for first in (run.start..run.end).step_by(SLACK) {
                (places[count], count) = ([offset + first - run.start, first], count + 1);
                if count < VECTORS && (run.end < len || first + SLACK < len) {
                    continue;
                }
                let totals =
                    fold_vectors(copies, places.map(|[from, _]| from), taps.clone(), start, &step);
                // Lanes past the end of a row are overwritten with the next.
                for (&[_, to], totals) in places.iter().zip(&totals).take(mem::take(&mut count)) {
                    match out[to..].first_chunk_mut() {
                        Some(out) => *out = *totals,
                        None => copy_few(&totals[..len - to], &mut out[to..]),
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn fold_vectors<T: Copy, D>(
    copies: &[T],
    firsts: [usize; VECTORS],
    taps: impl Iterator<Item = (u64, D)>,
    start: T,
    step: &impl Fn(T, &D, T) -> T,
) -> [[T; SLACK]; VECTORS] {
    let reach = firsts.into_iter().fold(0, usize::max) + SLACK;
    let mut totals = [[start; SLACK]; VECTORS];
    for (tap, datum) in taps {
        let from = &copies[tap as usize..][..reach];
        for (totals, first) in totals.iter_mut().zip(firsts) {
            // SAFETY: `reach` covers each of the vectors.
            let lanes = unsafe { from.get_unchecked(first..first + SLACK) };
            totals.iter_mut().zip(lanes).for_each(|(total, &x)| *total = step(*total, &datum, x));
        }
    }
    totals
}

/// Copies all that is not padding, for these axes and the ones inside them.
fn copy_inside<T: Number>(level: Level, axes: &[Strips], from: &[T], to: &mut [T]) {
    let (axis, inner) = axes.split_first().expect("a window has an axis");
    if inner.is_empty() {
        return copy_rows(level, axis, 1, [0; 2], from, to);
    }
    let [from_step, to_step] = [axis.steps[0].wrapping_mul(axis.slide.stride), axis.steps[1]];
    for strip in 0..axis.count {
        let (inside, first) = axis.source(strip);
        let from = &from[first * axis.steps[0]..];
        let to = &mut to[(strip * axis.len + inside.start) * to_step..];
        match inner {
            [last] => copy_rows(level, last, inside.len(), [from_step, to_step], from, to),
            _ => (0..inside.len()).for_each(|index| {
                copy_inside(level, inner, &from[index * from_step..], &mut to[index * to_step..]);
            }),
        }
    }
}

/// Deals each of `rows` rows, which are `steps` apart, into the strips of the last axis.
fn copy_rows<T: Number>(
    level: Level,
    axis: &Strips,
    rows: usize,
    steps: [usize; 2],
    from: &[T],
    to: &mut [T],
) {
    for strip in 0..axis.count {
        let (inside, first) = axis.source(strip);
        let Some(last) = inside.len().checked_sub(1) else { continue };
        dispatch!(level, _ => for row in 0..rows {
            let from = &from[row * steps[0] + first..][..=last * axis.slide.stride];
            let to = &mut to[row * steps[1] + strip * axis.len + inside.start..][..=last];
            match axis.slide.stride {
                1 => to.copy_from_slice(from),
                2 => copy_every(2, from, to),
                stride => copy_every(stride, from, to),
            }
        });
    }
}

/// `from` ends with the last element to copy. With a constant stride this vectorises.
#[inline(always)]
fn copy_every<T: Copy>(stride: usize, from: &[T], to: &mut [T]) {
    for (to, from) in to.iter_mut().zip(from.chunks_exact(stride)) {
        *to = from[0];
    }
    to[to.len() - 1] = from[from.len() - 1];
}
