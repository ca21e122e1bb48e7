//! The loops of a convolution. Each works on a [`Spread`] copy of the input.
//!
//! A group with several filters is a matrix product of its weights with a matrix that has a row
//! for each tap of each channel and a column for each output. That matrix is never built: the
//! product gathers a panel of it at a time. Other groups, such as depthwise ones, are summed directly.
//! The planner moves most convolutions to [faster loops](super::channels_last).

use opweave_plugin::Result;

use super::spread::{SLACK, Spread};
use super::window::{self, Slides};
use crate::fused::epilogue::Ending;
use crate::linalg::operand::{Gathered, Left, Right};
use crate::linalg::product::Product;
use crate::linalg::{self, gemm};
use crate::simd::dispatch;
use crate::support::cpu::Cpu;
use crate::support::number::Number;

/// The sizes of a convolution that has at least one output.
#[derive(Debug)]
pub(crate) struct Convolution {
    pub(crate) groups: usize,
    /// The channels of one group, in the input and in the output.
    pub(crate) channels: usize,
    pub(crate) filters: usize,
    pub(crate) slides: Slides,
}

/// What happens to finished sums while they are in the cache.
#[derive(Clone, Copy)]
pub(crate) struct Epilogue<'a, T> {
    /// A factor, and then a number to add, for each output channel.
    pub(crate) scale: Option<&'a [T]>,
    pub(crate) bias: Option<&'a [T]>,
    pub(crate) ending: Ending<'a, T>,
}

impl<T: Number> Epilogue<'_, T> {
    /// Finishes the sums of one channel that start at `offset` in the output.
    #[inline(always)]
    pub(super) fn apply(&self, channel: usize, offset: usize, sums: &mut [T]) {
        match [self.scale, self.bias].map(|numbers| numbers.map(|numbers| numbers[channel])) {
            [None, None] => {}
            [None, Some(bias)] => sums.iter_mut().for_each(|sum| *sum = sum.add(bias)),
            [Some(scale), bias] => {
                let bias = bias.unwrap_or_default();
                sums.iter_mut().for_each(|sum| *sum = sum.mul(scale).add(bias));
            }
        }
        self.ending.apply(offset, sums);
    }
}

impl Convolution {
    /// The weights of one filter.
    pub(crate) fn depth(&self) -> usize {
        window::product(&self.slides, |slide| slide.taps).saturating_mul(self.channels)
    }

    /// Sums each output directly.
    pub(crate) fn direct<T: Number>(
        &self,
        cpu: Cpu<'_>,
        input: &[T],
        weights: &[T],
        epilogue: Epilogue<'_, T>,
        out: &mut [T],
    ) -> Result<()> {
        let (level, &Self { groups, channels, filters, .. }) = (cpu.level, self);
        let (spread, depth) = (Spread::new(&self.slides)?, self.depth());
        let (taps, len) = (spread.taps(cpu, channels)?, spread.output_len);
        let room = spread.len.saturating_mul(channels);
        cpu.split_with(out, len, depth + 2, room.saturating_add(SLACK), &|start, out, copies| {
            copies.fill(T::default());
            for (plane, out) in (start / len..).zip(out.chunks_exact_mut(len)) {
                if plane == start / len || plane % filters == 0 {
                    let input = &input[plane / filters * channels * spread.input_len..];
                    spread.copy(level, input, &mut copies[..room]);
                }
                let channel = plane % (groups * filters);
                let taps = taps.iter().copied().zip(weights[channel * depth..].iter().copied());
                let step = |sum: T, weight: &T, x: T| sum.add(weight.mul(x));
                dispatch!(level, _ => {
                    spread.fold(copies, taps, out, T::default(), step);
                    epilogue.apply(channel, plane * len, out);
                });
            }
            Ok(())
        })
    }

    /// Multiplies matrices, if the filters have any weights.
    pub(super) fn by_product(
        &self,
        cpu: Cpu<'_>,
        input: &[f32],
        weights: &[f32],
        epilogue: Epilogue<'_, f32>,
        out: &mut [f32],
    ) -> Result<()> {
        let (level, &Self { groups, channels, filters, .. }) = (cpu.level, self);
        let (spread, depth) = (Spread::new(&self.slides)?, self.depth());
        let (rows, columns) = (spread.taps(cpu, channels)?, &spread.outputs);
        let product = Product::single(filters, depth, spread.output_len);
        let room = if spread.is_input() { 0 } else { spread.len.saturating_mul(channels) };
        cpu.each_with(out, filters * product.n, depth / 4, room, &|cpu, index, out, copies| {
            let input = &input[index * channels * spread.input_len..];
            cpu.split(copies, spread.len, 2, &|start, copies| {
                copies.fill(0.0);
                spread.copy(level, &input[start / spread.len * spread.input_len..], copies);
                Ok(())
            })?;
            let data = if room == 0 { input } else { &*copies };
            let (b, first) = (Gathered { data, rows, columns }, index % groups * filters);
            let finish = |start: usize, sums: &mut [f32]| {
                dispatch!(level, _ => for (at, sums) in (start..).step_by(product.n).zip(sums.chunks_mut(product.n)) {
                    epilogue.apply(first + at / product.n, index * filters * product.n + at, sums);
                });
            };
            let (a, b) = (Left::Plain(&weights[first * depth..]), Right::Gathered(b));
            let last = linalg::epilogue::Epilogue { finish: Some(&finish), ..Default::default() };
            gemm::multiply_then(cpu, &product, a, b, &last, out)
        })
    }
}
