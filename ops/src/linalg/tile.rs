//! The innermost loop of the `f32` product: a few rows by a few vectors of sums, kept in registers.
//!
//! Each step along the shared axis loads a row of B's panel, and broadcasts one element of each row
//! of A. With sixteen registers that is twelve multiply-adds for eight loads, and with thirty-two it
//! is twenty-four for ten. Both keep a core's multipliers busy. A is read where it lies.

use std::array;
use std::ops::Range;

use super::epilogue::{Epilogue, Place};
use crate::simd::{Floats, Simd, prefetch};

/// The most rows of a tile.
pub(crate) const MAX_ROWS: usize = 6;

/// The most columns of a tile, which are those of a panel.
#[inline(always)]
pub(crate) fn columns<S: Simd>(_: S) -> usize {
    S::REGISTERS / 8 * S::LANES
}

/// Rows of a matrix, `step` elements apart.
#[derive(Clone, Copy)]
pub(crate) struct Rows<P> {
    pub(crate) first: P,
    pub(crate) step: usize,
}

/// C = A · B, or C += A · B, for any number of rows and at most a panel of columns.
#[derive(Clone, Copy)]
pub(crate) struct Strip<'a> {
    pub(crate) a: &'a [f32],
    /// Where each row starts in `a`.
    pub(crate) starts: &'a [usize],
    /// The elements of a row, counted from its start.
    pub(crate) runs: &'a [Range<usize>],
    /// Its rows have whole vectors.
    pub(crate) b: Rows<&'a [f32]>,
    pub(crate) c: Rows<*mut f32>,
    pub(crate) columns: usize,
    /// Whether C already holds a part of the sums.
    pub(crate) resume: bool,
    /// For the last part of the sums, with the place of C's first element.
    pub(crate) epilogue: Option<(&'a Epilogue<'a>, Place)>,
    pub(crate) ahead: Ahead,
}

/// Memory to bring into the cache meanwhile, for a later strip.
#[derive(Clone, Copy)]
pub(crate) struct Ahead {
    first: *const f32,
    bytes: usize,
}

impl Ahead {
    /// Those of these elements that are there.
    #[inline]
    pub(crate) fn of<T>(elements: &[T], range: Range<usize>) -> Self {
        let there = &elements[range.start.min(elements.len())..range.end.min(elements.len())];
        Self { first: there.as_ptr().cast(), bytes: size_of_val(there) }
    }
}

impl Strip<'_> {
    /// Computes it as tiles of nearly equal heights. No size is 0.
    ///
    /// # Safety
    /// `c` has its rows and columns, which nothing else uses meanwhile, and so has the epilogue.
    #[inline(always)]
    pub(crate) unsafe fn compute<S: Simd>(&self, simd: S) {
        let (rows, vectors) = (self.starts.len(), self.columns.div_ceil(S::LANES));
        let depth: usize = self.runs.iter().map(Range::len).sum();
        let reach = self.runs.iter().fold(0, |reach, run| run.end.max(reach));
        assert!(self.starts.iter().fold(0, |last, &start| start.max(last)) + reach <= self.a.len());
        assert!((depth - 1) * self.b.step + vectors * S::LANES <= self.b.first.len());
        assert!(self.columns <= columns(simd));

        let tiles = rows.div_ceil(MAX_ROWS);
        let (height, in_tall_ones) = (rows / tiles, rows % tiles * (rows / tiles + 1));
        let step = self.ahead.bytes.div_ceil(tiles * depth);
        let ahead = &mut Rows { first: self.ahead.first, step };
        for (height, rows) in [(height + 1, 0..in_tall_ones), (height, in_tall_ones..rows)] {
            // SAFETY: the assertions, and the caller's promise.
            unsafe {
                match vectors {
                    _ if rows.is_empty() => {}
                    1 => self.with_height::<S, 1>(simd, height, rows, ahead),
                    2 => self.with_height::<S, 2>(simd, height, rows, ahead),
                    _ if const { S::REGISTERS < 32 } => unreachable!(),
                    3 => self.with_height::<S, 3>(simd, height, rows, ahead),
                    _ => self.with_height::<S, 4>(simd, height, rows, ahead),
                }
            }
        }
    }

    /// # Safety
    /// As for [`tiles`](Self::tiles).
    #[inline(always)]
    unsafe fn with_height<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        height: usize,
        rows: Range<usize>,
        ahead: &mut Rows<*const f32>,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match height {
                1 => self.tiles::<S, 1, VECTORS>(simd, rows, ahead),
                2 => self.tiles::<S, 2, VECTORS>(simd, rows, ahead),
                3 => self.tiles::<S, 3, VECTORS>(simd, rows, ahead),
                4 => self.tiles::<S, 4, VECTORS>(simd, rows, ahead),
                5 => self.tiles::<S, 5, VECTORS>(simd, rows, ahead),
                _ => self.tiles::<S, MAX_ROWS, VECTORS>(simd, rows, ahead),
            }
        }
    }

    /// A function of its own, so that the loop has every register to itself. The step of `ahead`
    /// is in bytes.
    ///
    /// # Safety
    /// As for [`compute`](Self::compute), whose assertions hold. The rows make whole tiles, and
    /// the columns end in the last vector.
    #[inline(never)]
    unsafe fn tiles<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        rows: Range<usize>,
        ahead: &mut Rows<*const f32>,
    ) {
        let last = self.columns - (VECTORS - 1) * S::LANES;
        let lanes = |vector: usize| if vector + 1 < VECTORS { S::LANES } else { last };
        simd.vectorize(
            #[inline(always)]
            // SAFETY: the caller's promise.
            || unsafe {
                for first in rows.step_by(ROWS) {
                    let (starts, c) = (&self.starts[first..][..ROWS], self.c);
                    let c = |row: usize, vector: usize| {
                        c.first.add((first + row) * c.step + vector * S::LANES)
                    };
                    let mut sums = [[Floats::splat(simd, 0.0); VECTORS]; ROWS];
                    if self.resume {
                        for (row, sums) in sums.iter_mut().enumerate() {
                            for (vector, sum) in sums.iter_mut().enumerate() {
                                *sum = Floats::read(simd, c(row, vector), lanes(vector));
                            }
                        }
                    }
                    if let Some((Epilogue { residual: Some(residual), .. }, place)) = self.epilogue
                    {
                        for row in 0..ROWS {
                            let row = residual.as_ptr().add(place.down(first + row).offset());
                            (0..VECTORS * S::LANES)
                                .step_by(16)
                                .for_each(|at| prefetch(row.wrapping_add(at)));
                        }
                    }
                    let mut b = Rows { first: self.b.first.as_ptr(), step: self.b.step };
                    for run in self.runs {
                        let a = array::from_fn(|row| self.a.as_ptr().add(starts[row] + run.start));
                        accumulate(simd, &a, run.len(), &mut b, ahead, &mut sums);
                    }
                    if let Some((epilogue, place)) = self.epilogue {
                        epilogue.apply(simd, place.down(first), last, &mut sums);
                    }
                    for (row, sums) in sums.iter().enumerate() {
                        for (vector, sum) in sums.iter().enumerate() {
                            sum.write(c(row, vector), lanes(vector));
                        }
                    }
                }
            },
        );
    }
}

/// Adds `depth` columns of `a` times as many rows of `b`, and moves `b` and `ahead` on.
///
/// # Safety
/// They have those.
#[inline(always)]
unsafe fn accumulate<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    a: &[*const f32; ROWS],
    depth: usize,
    b: &mut Rows<*const f32>,
    ahead: &mut Rows<*const f32>,
    sums: &mut [[Floats<S>; VECTORS]; ROWS],
) {
    // A low tile is alone in its strip, and must ask for as many cache lines as it reads in two steps.
    let lines = (VECTORS * S::LANES / if ROWS <= MAX_ROWS / 2 { 8 } else { 32 }).max(1);
    let (mut next, between) = (ahead.first, (2 * ahead.step).div_ceil(lines));
    let mut read_ahead = || {
        for _ in (0..lines).take_while(|_| ROWS > 1 || between > 0) {
            prefetch(next);
            next = next.wrapping_byte_add(between);
        }
    };
    // SAFETY: the caller's promise.
    unsafe {
        for k in 0..depth % 4 {
            step(simd, a, k, b, sums);
        }
        // Four steps share the loop's own instructions, which count where threads share a core.
        for k in (0..depth / 4).map(|four| depth % 4 + 4 * four) {
            read_ahead();
            step(simd, a, k, b, sums);
            step(simd, a, k + 1, b, sums);
            read_ahead();
            step(simd, a, k + 2, b, sums);
            step(simd, a, k + 3, b, sums);
        }
    }
    ahead.first = next;
}

/// Adds column `k` of `a` times the first row of `b`, and moves `b` on to its next row.
///
/// # Safety
/// They have those.
#[inline(always)]
unsafe fn step<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    a: &[*const f32; ROWS],
    k: usize,
    b: &mut Rows<*const f32>,
    sums: &mut [[Floats<S>; VECTORS]; ROWS],
) {
    let mut right = sums[0];
    for (vector, right) in right.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *right = unsafe { Floats::read(simd, b.first.add(vector * S::LANES), S::LANES) };
    }
    b.first = b.first.wrapping_add(b.step);
    for (row, sums) in a.iter().zip(sums) {
        // SAFETY: the caller's promise.
        let left = Floats::splat(simd, unsafe { *row.add(k) });
        for (sum, &right) in sums.iter_mut().zip(&right) {
            *sum = left.mul_add(right, *sum);
        }
    }
}
