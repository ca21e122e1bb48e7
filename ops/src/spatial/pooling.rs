//! The loops of the pools. Each is given at least one output.

use opweave_plugin::Result;

use super::spread::{SLACK, Spread};
use super::window::{self, Slide};
use crate::reduce::norm::Norm;
use crate::simd::dispatch;
use crate::support::cpu::Cpu;
use crate::support::number::Number;
use crate::support::shape::PerAxis;
use crate::support::walk::{Axis, Walk};

/// A window with more taps may be nearly all padding, so it is clipped to the input, not spread.
const MOST_SPREAD_TAPS: usize = 4096;

/// Takes the greatest element of each window.
pub(crate) fn max<T: Number>(
    cpu: Cpu<'_>,
    slides: &[Slide],
    input: &[T],
    out: &mut [T],
) -> Result<()> {
    fold(cpu, slides, input, out, T::LOWEST, T::greater, &|_| ())
}

/// Takes the mean of each window, with or without the zeros of its padding.
pub(crate) fn mean<T: Number>(
    cpu: Cpu<'_>,
    slides: &[Slide],
    counts_padding: bool,
    input: &[T],
    out: &mut [T],
) -> Result<()> {
    let counts = cpu.scratch::<T>(window::product(slides, |slide| slide.output))?;
    counts[0] = T::from_f64(1.0);
    let mut done = 1;
    for &slide in slides.iter().rev() {
        let padded = Slide { input: slide.input + slide.pads[0] + slide.pads[1], ..slide };
        let counted = if counts_padding { Slide { pads: [0; 2], ..padded } } else { slide };
        for index in (0..slide.output).rev() {
            let taps = counted.inside(index * slide.stride, slide.dilation, slide.taps).len();
            for inner in 0..done {
                counts[index * done + inner] = counts[inner].mul(T::from_f64(taps as f64));
            }
        }
        done *= slide.output;
    }
    fold(cpu, slides, input, out, T::default(), T::add, &|sums| {
        for (sum, &count) in sums.iter_mut().zip(&*counts) {
            *sum = sum.div(count).unwrap_or_default();
        }
    })
}

/// Takes the p-norm of each window.
pub(super) fn norm<T: Number>(
    cpu: Cpu<'_>,
    slides: &[Slide],
    norm: Norm,
    input: &[T],
    out: &mut [T],
) -> Result<()> {
    let powers = cpu.scratch(input.len())?;
    powers.iter_mut().zip(input).for_each(|(power, &x)| *power = norm.power(x));
    fold(cpu, slides, powers, out, T::default(), T::add, &|sums| {
        sums.iter_mut().for_each(|sum| *sum = norm.root(*sum));
    })
}

/// Combines the elements of each window, and then calls `finish` with each channel.
fn fold<T: Number>(
    cpu: Cpu<'_>,
    slides: &[Slide],
    input: &[T],
    out: &mut [T],
    neutral: T,
    combine: impl Fn(T, T) -> T + Copy + Sync,
    finish: &(dyn Fn(&mut [T]) + Sync),
) -> Result<()> {
    let (level, count) = (cpu.level, window::product(slides, |slide| slide.taps));
    let len = window::product(slides, |slide| slide.output);
    if count > MOST_SPREAD_TAPS {
        for (position, out) in out.iter_mut().enumerate() {
            cpu.core().check()?;
            *out = neutral;
            clipped(slides, position, &mut |offset| *out = combine(*out, input[offset]));
        }
        out.chunks_exact_mut(len).for_each(finish);
        return Ok(());
    }
    let spread = Spread::new(slides)?;
    let taps = spread.taps(cpu, 1)?;
    cpu.split_with(out, len, count + 2, spread.len + SLACK, &|start, out, copy| {
        copy.fill(neutral);
        for (channel, out) in (start / len..).zip(out.chunks_exact_mut(len)) {
            let input = &input[channel * spread.input_len..];
            spread.copy(level, input, &mut copy[..spread.len]);
            let taps = taps.iter().map(|&tap| (tap, ()));
            dispatch!(level, _ => spread.fold(copy, taps, out, neutral, |a, _, b| combine(a, b)));
            finish(out);
        }
        Ok(())
    })
}

/// Finds the offset in the input of each window's first greatest element, or -1 if it has none.
pub(super) fn locate_max<T: Number>(
    cpu: Cpu<'_>,
    slides: &[Slide],
    input: &[T],
    out: &mut [i64],
) -> Result<()> {
    let cost = window::product(slides, |slide| slide.taps).saturating_mul(32);
    cpu.split(out, 1, cost, &|start, out| {
        for (position, out) in (start..).zip(out) {
            *out = -1;
            clipped(slides, position, &mut |offset| {
                if *out < 0 || input[offset].outranks(input[*out as usize]) {
                    *out = offset as i64;
                }
            });
        }
        Ok(())
    })
}

/// Visits the offset of each element in the window of one position of the whole output.
fn clipped(slides: &[Slide], position: usize, visit: &mut dyn FnMut(usize)) {
    let (mut rest, mut first, mut step, mut axes) = (position, 0, 1, PerAxis::new());
    for slide in slides.iter().rev() {
        let start = rest % slide.output * slide.stride;
        let taps = slide.inside(start, slide.dilation, slide.taps);
        if taps.is_empty() {
            return;
        }
        first += (start + taps.start * slide.dilation - slide.pads[0]) * step;
        axes.push(Axis { size: taps.len(), steps: [slide.dilation.wrapping_mul(step)] });
        (rest, step) = (rest / slide.output, step * slide.input);
    }
    let walk = Walk::new(axes.into_iter().rev());
    for (run, [offset]) in walk.runs(0, walk.len()) {
        (0..run.len()).for_each(|i| visit(rest * step + first + offset + i * walk.inner.steps[0]));
    }
}
