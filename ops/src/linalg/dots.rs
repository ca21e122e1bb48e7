//! The products of one vector with many rows, which need no packing.

use super::tile::Rows;
use crate::simd::{Floats, Level, MAX_LANES, Simd, dispatch, prefetch};

/// Sets each element of `out` to the product of `vector` with its row.
pub(crate) fn dots(level: Level, vector: &[f32], rows: Rows<&[f32]>, out: &mut [f32]) {
    let Some(last) = out.len().checked_sub(1) else { return };
    assert!(last * rows.step + vector.len() <= rows.first.len());
    dispatch!(level, simd => {
        // SAFETY: the assertion.
        unsafe { each_group(simd, vector, Rows { first: rows.first.as_ptr(), step: rows.step }, out) }
    });
}

/// # Safety
/// There is a row as long as `vector` for each element of `out`.
#[inline(always)]
unsafe fn each_group<S: Simd>(simd: S, vector: &[f32], rows: Rows<*const f32>, out: &mut [f32]) {
    let (len, whole) = (vector.len(), vector.len() / S::LANES * S::LANES);
    for (group, out) in out.chunks_mut(S::LANES).enumerate() {
        let mut sums = [Floats::splat(simd, 0.0); MAX_LANES];
        // Four rows at a time hide each other's latency. The last is repeated to make them up.
        for (first, sums) in (0..out.len()).step_by(4).zip(sums.as_chunks_mut::<4>().0) {
            let row = |at: usize| {
                rows.first
                    .wrapping_add((group * S::LANES + (first + at).min(out.len() - 1)) * rows.step)
            };
            let (four, mut totals) = ([row(0), row(1), row(2), row(3)], *sums);
            macro_rules! add {
                ($at:expr, $lanes:expr) => {
                    for (total, row) in totals.iter_mut().zip(four) {
                        prefetch(row.wrapping_add(MAX_LANES * rows.step + $at));
                        // SAFETY: the caller's promise.
                        *total = unsafe {
                            let left = Floats::read(simd, vector.as_ptr().add($at), $lanes);
                            left.mul_add(Floats::read(simd, row.add($at), $lanes), *total)
                        };
                    }
                };
            }
            for at in (0..whole).step_by(S::LANES) {
                add!(at, S::LANES);
            }
            if whole < len {
                add!(whole, len - whole);
            }
            *sums = totals;
        }
        // Each round halves the vectors, until a lane is left of each.
        for round in 1..=S::LANES.ilog2() {
            for at in 0..S::LANES >> round {
                let [low, high] = sums[at].interleave(sums[at + (S::LANES >> round)]);
                sums[at] = low + high;
            }
        }
        sums[0].store(out);
    }
}
