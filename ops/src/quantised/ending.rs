//! What becomes of the integer sums of a product or a convolution.

use opweave_plugin::Element;

use super::round::Range;
use crate::simd::{Floats, Ints, Level, Simd, dispatch};

/// The most columns that are finished at a time.
pub(super) const STRIP: usize = 64;

/// A result is `(sum + bias) * a_scale * b_scale + offset`. A list of one serves every column or
/// row, and an empty one changes nothing.
#[derive(Clone, Copy)]
pub(super) struct Ending<'a> {
    /// For each column, or for each element of rows of `columns`.
    pub(super) bias: &'a [i32],
    pub(super) columns: usize,
    /// For each row. The list repeats.
    pub(super) a_scales: &'a [f32],
    pub(super) b_scales: &'a [f32],
    pub(super) offsets: &'a [f32],
    /// How a result becomes a byte.
    pub(super) y_scale: f32,
    pub(super) y_zero: f32,
    pub(super) range: Range,
}

/// A type of result: `i32` for the sum itself, `f32`, or `u8` for the bits of a quantised one.
pub(super) trait Finished: Element {
    /// Stores as many results as `to` has room for, given the sums and their scaled values.
    fn store<S: Simd>(sums: Ints<S>, scaled: Floats<S>, range: Range, zero: f32, to: &mut [Self]);
}

impl Finished for i32 {
    #[inline(always)]
    fn store<S: Simd>(sums: Ints<S>, _: Floats<S>, _: Range, _: f32, to: &mut [Self]) {
        sums.store(to);
    }
}

impl Finished for f32 {
    #[inline(always)]
    fn store<S: Simd>(_: Ints<S>, scaled: Floats<S>, _: Range, _: f32, to: &mut [Self]) {
        scaled.store(to);
    }
}

impl Finished for u8 {
    #[inline(always)]
    fn store<S: Simd>(_: Ints<S>, scaled: Floats<S>, range: Range, zero: f32, to: &mut [Self]) {
        range.round_lanes(scaled, zero).store_bytes(to);
    }
}

/// The numbers for a strip of columns.
pub(super) struct Strip {
    pub(super) bias: [i32; STRIP],
    factors: [f32; STRIP],
    offsets: [f32; STRIP],
}

impl Ending<'_> {
    pub(super) const PLAIN: Self = Self {
        bias: &[],
        columns: usize::MAX,
        a_scales: &[],
        b_scales: &[],
        offsets: &[],
        y_scale: 1.0,
        y_zero: 0.0,
        range: Range::U8,
    };

    /// For the columns from `first` on.
    pub(super) fn skip(self, first: usize) -> Self {
        let (bias, b_scales) = (skip(self.bias, first), skip(self.b_scales, first));
        Self { bias, b_scales, offsets: skip(self.offsets, first), ..self }
    }

    pub(super) fn differs_by_row(&self) -> bool {
        self.a_scales.len() > 1 || self.bias.len() > self.columns
    }

    pub(super) fn strip(&self, row: usize, first: usize) -> Strip {
        let a_scale = row.checked_rem(self.a_scales.len()).map_or(1.0, |at| self.a_scales[at]);
        let start = if self.bias.len() > self.columns { row * self.columns } else { 0 };
        Strip {
            bias: part(self.bias, start + first, 0),
            factors: part(self.b_scales, first, 1.0).map(|scale| a_scale * scale / self.y_scale),
            offsets: part(self.offsets, first, 0.0).map(|offset| offset / self.y_scale),
        }
    }

    /// Finishes the part of a row that lies in a strip.
    #[inline(always)]
    pub(super) fn row<S: Simd, T: Finished>(
        &self,
        simd: S,
        strip: &Strip,
        sums: &[i32; STRIP],
        out: &mut [T],
    ) {
        let (&Self { range, y_zero, .. }, Strip { bias, factors, offsets }) = (self, strip);
        for at in (0..STRIP).step_by(S::LANES) {
            let Some(out) = out.get_mut(at..).filter(|out| !out.is_empty()) else { break };
            let sums = Ints::load(simd, &sums[at..]) + Ints::load(simd, &bias[at..]);
            let scaled = sums.to_floats() * Floats::load(simd, &factors[at..])
                + Floats::load(simd, &offsets[at..]);
            T::store(sums, scaled, range, y_zero, out);
        }
    }

    /// Finishes sums of one column, if the rows do not differ.
    pub(super) fn column<T: Finished>(&self, level: Level, at: usize, sums: &[i32], out: &mut [T]) {
        let (&Self { range, y_scale, y_zero, .. }, bias) = (self, item(self.bias, at, 0));
        let factor = item(self.a_scales, 0, 1.0) * item(self.b_scales, at, 1.0) / y_scale;
        let offset = item(self.offsets, at, 0.0) / y_scale;
        dispatch!(level, simd => for (out, sums) in out.chunks_mut(simd.lanes()).zip(sums.chunks(simd.lanes())) {
            let sums = Ints::load(simd, sums) + bias;
            T::store(sums, sums.to_floats() * factor + offset, range, y_zero, out);
        });
    }
}

/// A list without its first items, unless one item serves for all.
pub(super) fn skip<T>(list: &[T], first: usize) -> &[T] {
    if list.len() > 1 { &list[first..] } else { list }
}

pub(super) fn item<T: Copy>(list: &[T], at: usize, default: T) -> T {
    list.get(at).or(list.first()).copied().unwrap_or(default)
}

pub(super) fn part<T: Copy, const N: usize>(list: &[T], first: usize, default: T) -> [T; N] {
    let (mut part, own) = ([item(list, 0, default); N], list.get(first..).unwrap_or_default());
    part[..own.len().min(N)].copy_from_slice(&own[..own.len().min(N)]);
    part
}
