//! The convolution of each channel with a filter of its own.
//!
//! A *block* is a few neighbouring outputs of one row, by one vector of channels. For the usual
//! kernels, it loads each input once for all the outputs that see it. Taps in the padding are left
//! out, so the weights must be finite.

use opweave_plugin::Result;

use crate::linalg::epilogue::{Epilogue, Place};
use crate::simd::{Floats, Simd, dispatch};
use crate::spatial::window::Slide;
use crate::support::cpu::Cpu;

/// The outputs of a block. With a row of seven weights and an input, they fit sixteen registers.
const PIXELS: usize = 7;

pub(crate) struct Depthwise<'a> {
    /// The vertical axis and the horizontal one.
    pub(crate) slides: [Slide; 2],
    pub(crate) channels: usize,
    pub(crate) input: &'a [f32],
    /// Taps by channels.
    pub(crate) weights: &'a [f32],
    pub(crate) epilogue: &'a Epilogue<'a>,
}

/// A row of the output, and the rows of taps that it has in the input.
#[derive(Clone, Copy)]
struct Row {
    /// The first of those in the input and in the weights.
    input: *const f32,
    weights: *const f32,
    taps: usize,
    /// Its first pixel in the output.
    pixel: usize,
    out: *mut f32,
}

impl Depthwise<'_> {
    /// Fills an output that is not empty.
    pub(crate) fn convolve(&self, cpu: Cpu<'_>, out: &mut [f32]) -> Result<()> {
        let (level, &Self { slides: [down, across], channels, .. }) = (cpu.level, self);
        let (len, taps) = (across.output * channels, down.taps * across.taps);
        assert_eq!(
            self.input.len(),
            out.len() / (down.output * len) * down.input * across.input * channels
        );
        assert!(
            self.weights.len() == taps * channels && out.len().is_multiple_of(down.output * len)
        );
        self.epilogue.check(channels, out.len());
        cpu.split(out, len, 2 + taps / 4, &|start, out| {
            for (index, out) in (start / len..).zip(out.chunks_exact_mut(len)) {
                let (taps, first) = down.taps_inside(index % down.output);
                let first = (index / down.output * down.input).wrapping_add(first);
                let row = Row {
                    input: self
                        .input
                        .as_ptr()
                        .wrapping_add(first.wrapping_mul(across.input * channels)),
                    weights: self
                        .weights
                        .as_ptr()
                        .wrapping_add(taps.start * across.taps * channels),
                    taps: taps.len(),
                    pixel: index * across.output,
                    out: out.as_mut_ptr(),
                };
                // SAFETY: the assertions.
                dispatch!(level, simd => unsafe { self.row(simd, row) });
                self.epilogue.finish(index * len, out);
            }
            Ok(())
        })
    }

    /// # Safety
    /// The row is one of this convolution, for whose output the epilogue has been checked.
    #[inline(always)]
    unsafe fn row<S: Simd>(&self, simd: S, row: Row) {
        let across = self.slides[1];
        let has_blocks =
            across.dilation == 1 && across.output >= PIXELS && self.channels >= S::LANES;
        // SAFETY: the caller's promise.
        unsafe {
            match (across.taps, across.stride) {
                (3, 1) if has_blocks => self.by_blocks::<S, 3, 1>(simd, row),
                (3, 2) if has_blocks => self.by_blocks::<S, 3, 2>(simd, row),
                (5, 1) if has_blocks => self.by_blocks::<S, 5, 1>(simd, row),
                (5, 2) if has_blocks => self.by_blocks::<S, 5, 2>(simd, row),
                (7, 1) if has_blocks => self.by_blocks::<S, 7, 1>(simd, row),
                _ => self.by_pixels(simd, row),
            }
        }
    }

    /// The last block of a row, and the last vector of channels, overlap those before them.
    ///
    /// # Safety
    /// As for [`row`](Self::row), with these taps and this stride, and at least a whole block.
    #[inline(never)]
    unsafe fn by_blocks<S: Simd, const TAPS: usize, const STRIDE: usize>(&self, simd: S, row: Row) {
        let (&Self { slides: [down, across], channels, .. }, span) =
            (self, (PIXELS - 1) * STRIDE + TAPS);
        let row_step = down.dilation.wrapping_mul(across.input * channels);
        simd.vectorize(
            #[inline(always)]
            // SAFETY: the caller's promise, and only pixels inside the input are read.
            || unsafe {
                for first in (0..across.output).step_by(PIXELS).map(|at| at.min(across.output - PIXELS)) {
                    let inside = across.inside(first * STRIDE, 1, span);
                    let is_inside = (1_u32 << inside.end) - (1 << inside.start);
                    let corner = (first * STRIDE).wrapping_sub(across.pads[0]).wrapping_mul(channels);
                    for channel in (0..channels).step_by(S::LANES).map(|at| at.min(channels - S::LANES)) {
                        let mut sums = [[Floats::splat(simd, 0.0)]; PIXELS];
                        for tap in 0..row.taps {
                            let mut weights = [Floats::splat(simd, 0.0); TAPS];
                            for (at, weight) in weights.iter_mut().enumerate() {
                                *weight = Floats::read(simd, row.weights.add((tap * TAPS + at) * channels + channel), S::LANES);
                            }
                            let mut input = row.input.wrapping_add(corner).wrapping_add(tap * row_step + channel);
                            // Spelt out, so that every index is a constant.
                            macro_rules! columns {
                                ($($column:literal)*) => {$(
                                    input = input.wrapping_add(if $column == 0 { 0 } else { channels });
                                    if $column < span && is_inside & 1 << $column != 0 {
                                        let x = Floats::read(simd, input, S::LANES);
                                        for (pixel, [sum]) in sums.iter_mut().enumerate() {
                                            if let Some(&weight) = weights.get(usize::wrapping_sub($column, pixel * STRIDE)) {
                                                *sum = x.mul_add(weight, *sum);
                                            }
                                        }
                                    }
                                )*};
                            }
                            const { assert!((PIXELS - 1) * STRIDE + TAPS <= 17) };
                            columns!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16);
                        }
                        let place = Place { row: row.pixel + first, column: channel, step: channels };
                        self.epilogue.apply(simd, place, S::LANES, &mut sums);
                        for (pixel, [sum]) in sums.iter().enumerate() {
                            sum.write(row.out.add((first + pixel) * channels + channel), S::LANES);
                        }
                    }
                }
            },
        );
    }

    /// # Safety
    /// As for [`row`](Self::row).
    #[inline(always)]
    unsafe fn by_pixels<S: Simd>(&self, simd: S, row: Row) {
        let whole = self.channels / (4 * S::LANES) * 4 * S::LANES;
        for pixel in 0..self.slides[1].output {
            // SAFETY: the caller's promise.
            unsafe {
                for channel in (0..whole).step_by(4 * S::LANES) {
                    self.pixel::<S, 4>(simd, row, [pixel, channel], S::LANES);
                }
                for channel in (whole..self.channels).step_by(S::LANES) {
                    self.pixel::<S, 1>(simd, row, [pixel, channel], self.channels - channel);
                }
            }
        }
    }

    /// Computes some vectors of channels, which have `lanes` each.
    ///
    /// # Safety
    /// As for [`row`](Self::row), and the row has that pixel and those channels.
    #[inline(always)]
    unsafe fn pixel<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        row: Row,
        [pixel, channel]: [usize; 2],
        lanes: usize,
    ) {
        let &Self { slides: [down, across], channels, .. } = self;
        let ((taps, first), mut sums) =
            (across.taps_inside(pixel), [[Floats::splat(simd, 0.0); VECTORS]]);
        // SAFETY: the caller's promise, and these taps are inside the input.
        unsafe {
            for y in 0..row.taps {
                for (index, x) in taps.clone().enumerate() {
                    let at = y * down.dilation * across.input + first + index * across.dilation;
                    let (input, weights) = (
                        row.input.add(at * channels),
                        row.weights.add((y * across.taps + x) * channels),
                    );
                    for (vector, sum) in sums[0].iter_mut().enumerate() {
                        let at = channel + vector * S::LANES;
                        *sum = Floats::read(simd, input.add(at), lanes)
                            .mul_add(Floats::read(simd, weights.add(at), lanes), *sum);
                    }
                }
            }
            self.epilogue.apply(
                simd,
                Place { row: row.pixel + pixel, column: channel, step: channels },
                lanes,
                &mut sums,
            );
            for (vector, sum) in sums[0].iter().enumerate() {
                sum.write(row.out.add(pixel * channels + channel + vector * S::LANES), lanes);
            }
        }
    }
}
