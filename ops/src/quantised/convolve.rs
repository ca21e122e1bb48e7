//! The loops of an integer convolution. Each is given at least one output.
//!
//! With the channels last, the taps of a window are runs of bytes, which are copied into a row of
//! the integer product. Groups with few filters, such as depthwise ones, are summed directly.

use opweave_plugin::{DType, Element, Result, TensorRef};

use super::ending::{self, Ending, Finished};
use super::gemm::{Matrix, Product};
use crate::spatial::convolve::{Convolution, Epilogue};
use crate::spatial::window::{self, Slide};
use crate::support::cpu::Cpu;

/// All but the weights.
pub(super) struct Operands<'a> {
    pub(super) conv: &'a Convolution,
    pub(super) x: TensorRef<'a>,
    pub(super) x_zero: i32,
    pub(super) w_zeros: &'a [i32],
    pub(super) has_channels_last: bool,
    pub(super) ending: Ending<'a>,
}

impl Operands<'_> {
    /// The input's bytes, with the channels last or second.
    fn input<'c>(&'c self, cpu: Cpu<'c>, wants_last: bool) -> Result<&'c [u8]> {
        let (x, channels) = (self.x.bytes()?, self.conv.groups * self.conv.channels);
        let pixels = window::product(&self.conv.slides, |slide| slide.input);
        match (self.has_channels_last, wants_last) {
            (false, true) => transpose(cpu, x, channels, pixels),
            (true, false) => transpose(cpu, x, pixels, channels),
            _ => Ok(x),
        }
    }
}

/// Transposes each `rows` by `columns` matrix.
pub(super) fn transpose<'c, T: Element>(
    cpu: Cpu<'c>,
    from: &'c [T],
    rows: usize,
    columns: usize,
) -> Result<&'c [T]> {
    if from.is_empty() || rows == 1 || columns == 1 {
        return Ok(from);
    }
    let to = cpu.scratch(from.len())?;
    transpose_into(cpu, from, rows, columns, to)?;
    Ok(to)
}

pub(super) fn transpose_into<T: Element>(
    cpu: Cpu<'_>,
    from: &[T],
    rows: usize,
    columns: usize,
    to: &mut [T],
) -> Result<()> {
    /// The side of the squares that are moved at a time, so that both sides stay in the cache.
    const SIDE: usize = 32;
    cpu.split(to, rows, 8, &|start, mut to| {
        let mut line = start / rows;
        while !to.is_empty() {
            let (matrix, column) = (line / columns, line % columns);
            let count = SIDE.min(columns - column).min(to.len() / rows);
            let (lines, rest) = to.split_at_mut(count * rows);
            for first in (0..rows).step_by(SIDE) {
                for (at, to) in lines.chunks_exact_mut(rows).enumerate() {
                    let from = &from[(matrix * rows + first) * columns + column + at..];
                    let to = to[first..].iter_mut().take(SIDE);
                    to.zip(from.iter().step_by(columns)).for_each(|(to, &from)| *to = from);
                }
            }
            (to, line) = (rest, line + count);
        }
        Ok(())
    })
}

/// Multiplies the windows of each image by the matrix of each group.
pub(super) fn by_product<T: Finished>(
    cpu: Cpu<'_>,
    operands: &Operands<'_>,
    weights: Matrix<'_>,
    out: &mut [T],
) -> Result<()> {
    let &Convolution { groups, channels, filters, ref slides } = operands.conv;
    let (x, m) = (operands.input(cpu, true)?, window::product(slides, |slide| slide.output));
    let images = out.len() / (groups * filters * m);
    for (image, out) in out.chunks_exact_mut(groups * filters * m).enumerate() {
        let x = &x[image * (x.len() / images)..][..x.len() / images];
        for (group, first) in (0..groups).map(|group| (group, group * filters)) {
            let windows = Windows { first: group * channels, padding: operands.x_zero as u8 };
            let product = Product {
                m,
                row: &|row, to| windows.copy(slides, [row, m], x, to),
                is_signed: operands.x.dtype() == DType::I8,
                zeros: &[operands.x_zero],
                b: weights.nth(group),
                b_zeros: ending::skip(operands.w_zeros, first),
            };
            let steps = if operands.has_channels_last { [groups * filters, 1] } else { [1, m] };
            product.compute(
                cpu,
                &operands.ending.skip(first),
                &mut out[first * steps[1]..],
                steps,
            )?;
        }
    }
    Ok(())
}

struct Windows {
    /// The group's first channel.
    first: usize,
    padding: u8,
}

impl Windows {
    /// Copies the taps of one of `count` windows from `x`, which has the axes of `slides` and then
    /// the channels.
    fn copy(&self, slides: &[Slide], [index, count]: [usize; 2], x: &[u8], to: &mut [u8]) {
        let Some((slide, inner)) = slides.split_first() else {
            return to.copy_from_slice(&x[self.first..][..to.len()]);
        };
        let (count, len) = (count / slide.output, to.len() / slide.taps);
        let first = index / count * slide.stride;
        let inside = slide.inside(first, slide.dilation, slide.taps);
        to[..inside.start * len].fill(self.padding);
        to[inside.end * len..].fill(self.padding);
        if inside.is_empty() || len == 0 {
            return;
        }
        let (step, to) = (x.len() / slide.input, &mut to[inside.start * len..inside.end * len]);
        let x = &x[(first + inside.start * slide.dilation - slide.pads[0]) * step..];
        if inner.is_empty() && slide.dilation == 1 && step == len {
            return to.copy_from_slice(&x[..to.len()]);
        }
        for (tap, to) in to.chunks_exact_mut(len).enumerate() {
            self.copy(inner, [index % count, count], &x[tap * slide.dilation * step..][..step], to);
        }
    }
}

/// Widens both operands, less their zero points, and sums each output directly.
pub(super) fn direct<T: Finished>(
    cpu: Cpu<'_>,
    operands: &Operands<'_>,
    w: TensorRef<'_>,
    out: &mut [T],
) -> Result<()> {
    let (conv, level, ending) = (operands.conv, cpu.level, &operands.ending);
    let x = centre(cpu, operands.input(cpu, false)?, operands.x.dtype(), &[operands.x_zero])?;
    let (w, sums) =
        (centre(cpu, w.bytes()?, w.dtype(), operands.w_zeros)?, cpu.scratch(out.len())?);
    conv.direct(cpu, x, w, Epilogue { scale: None, bias: None, ending: Default::default() }, sums)?;

    let (len, channels) =
        (window::product(&conv.slides, |it| it.output), conv.groups * conv.filters);
    let finish = |out: &mut [T]| {
        cpu.split(out, len, 3, &|start, out| {
            for (plane, out) in (start / len..).zip(out.chunks_exact_mut(len)) {
                ending.column(level, plane % channels, &sums[plane * len..], out);
            }
            Ok(())
        })
    };
    if !operands.has_channels_last {
        return finish(out);
    }
    let planes = cpu.scratch(out.len())?;
    finish(planes)?;
    transpose_into(cpu, planes, channels, len, out)
}

/// Subtracts a zero point from each of as many equal parts.
fn centre<'c>(cpu: Cpu<'c>, from: &[u8], dtype: DType, zeros: &[i32]) -> Result<&'c [i32]> {
    let (to, flip) = (cpu.scratch(from.len())?, if dtype == DType::I8 { 0x80 } else { 0 });
    let len = (from.len() / zeros.len().max(1)).max(1);
    for (part, (to, from)) in to.chunks_mut(len).zip(from.chunks(len)).enumerate() {
        let zero = ending::item(zeros, part, 0) + i32::from(flip);
        to.iter_mut().zip(from).for_each(|(to, &x)| *to = i32::from(x ^ flip) - zero);
    }
    Ok(to)
}
