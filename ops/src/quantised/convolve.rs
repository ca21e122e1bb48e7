//! The loops of an integer convolution. Each is given at least one output.
//!
//! With the channels last, the taps of a window are runs of bytes, which are copied into a row of
//! the integer product. Groups with few filters, such as depthwise ones, are summed directly.

use opweave_plugin::{DType, Element, Result, TensorRef};

use super::ending::{self, Ending, Finished, STRIP};
use super::gemm::{Matrix, Product};
use crate::simd::dispatch;
use crate::simd::math::ROUND;
use crate::spatial::channels_last::depthwise::Depthwise;
use crate::spatial::channels_last::plane;
use crate::spatial::channels_last::windows::Padded;
use crate::spatial::convolve::{Convolution, Epilogue};
use crate::spatial::window;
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

/// Multiplies the windows by the matrix of each group.
pub(super) fn by_product<T: Finished>(
    cpu: Cpu<'_>,
    operands: &Operands<'_>,
    weights: Matrix<'_>,
    out: &mut [T],
) -> Result<()> {
    let &Convolution { groups, channels, filters, ref slides } = operands.conv;
    let (m, pixels) =
        (out.len() / (groups * filters), window::product(slides, |slide| slide.output));
    let (sizes, x) = ([m / pixels, groups * channels, channels], operands.input(cpu, true)?);
    let padded = Padded::new(cpu, slides, sizes, x, operands.x_zero as u8)?;
    let multiply = |out: &mut [T]| {
        (0..groups).try_for_each(|group| {
            let first = group * filters;
            let product = Product {
                m,
                a: padded.windows(group * channels),
                is_signed: operands.x.dtype() == DType::I8,
                zeros: &[operands.x_zero],
                b: weights.nth(group),
                b_zeros: ending::skip(operands.w_zeros, first),
            };
            product.compute(cpu, &operands.ending.skip(first), &mut out[first..], groups * filters)
        })
    };
    if operands.has_channels_last {
        return multiply(out);
    }
    let rows = cpu.scratch(out.len())?;
    multiply(rows)?;
    transpose_into(cpu, rows, pixels, groups * filters, out)
}

/// The most taps whose sum is an integer that floats hold, and give back in their low bits.
const MOST_TAPS: usize = (1 << 22) / (255 * 255);

pub(super) fn is_depthwise(operands: &Operands<'_>) -> bool {
    let conv = operands.conv;
    operands.has_channels_last
        && (conv.channels, conv.filters) == (1, 1)
        && conv.slides.len() <= 2
        && conv.depth() <= MOST_TAPS
}

/// For a convolution that [is depthwise](is_depthwise): uses the loops for floats, whose sums are exact.
pub(super) fn depthwise<T: Finished>(
    cpu: Cpu<'_>,
    operands: &Operands<'_>,
    w: TensorRef<'_>,
    out: &mut [T],
) -> Result<()> {
    let (level, channels, ending) = (cpu.level, operands.conv.groups, &operands.ending);
    let input =
        centre(cpu, operands.x.bytes()?, operands.x.dtype(), &[operands.x_zero], |x| x as f32)?;
    let weights = centre(cpu, w.bytes()?, w.dtype(), operands.w_zeros, |x| x as f32)?;
    let (weights, sums) =
        (transpose(cpu, weights, channels, operands.conv.depth())?, cpu.scratch(out.len())?);
    let (slides, epilogue) = (plane(&operands.conv.slides)?, &Default::default());
    Depthwise { slides, channels, input, weights, epilogue }.convolve(cpu, sums)?;
    let strips: Vec<_> = (0..channels).step_by(STRIP).map(|first| ending.strip(0, first)).collect();
    cpu.split(out, channels, 3, &|start, out| {
        let mut integers = [0; STRIP];
        dispatch!(level, simd => for (out, sums) in out.chunks_mut(channels).zip(sums[start..].chunks(channels)) {
            for ((out, sums), strip) in out.chunks_mut(STRIP).zip(sums.chunks(STRIP)).zip(&strips) {
                for (to, sum) in integers.iter_mut().zip(sums) {
                    *to = (sum + ROUND).to_bits().wrapping_sub(ROUND.to_bits()).cast_signed();
                }
                ending.row(simd, strip, &integers, out);
            }
        });
        Ok(())
    })
}

/// Widens both operands, less their zero points, and sums each output directly.
pub(super) fn direct<T: Finished>(
    cpu: Cpu<'_>,
    operands: &Operands<'_>,
    w: TensorRef<'_>,
    out: &mut [T],
) -> Result<()> {
    let (conv, level, ending) = (operands.conv, cpu.level, &operands.ending);
    let x =
        centre(cpu, operands.input(cpu, false)?, operands.x.dtype(), &[operands.x_zero], |x| x)?;
    let (w, sums) =
        (centre(cpu, w.bytes()?, w.dtype(), operands.w_zeros, |x| x)?, cpu.scratch(out.len())?);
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

/// Subtracts a zero point from each of as many equal parts, and converts the differences.
fn centre<'c, T: Element>(
    cpu: Cpu<'c>,
    from: &[u8],
    dtype: DType,
    zeros: &[i32],
    convert: impl Fn(i32) -> T,
) -> Result<&'c [T]> {
    let (to, flip) = (cpu.scratch(from.len())?, if dtype == DType::I8 { 0x80 } else { 0 });
    let len = (from.len() / zeros.len().max(1)).max(1);
    dispatch!(cpu.level, _ => for (part, (to, from)) in to.chunks_mut(len).zip(from.chunks(len)).enumerate() {
        let zero = ending::item(zeros, part, 0) + i32::from(flip);
        for (to, &x) in to.iter_mut().zip(from) {
            *to = convert(i32::from(x ^ flip) - zero);
        }
    });
    Ok(to)
}
