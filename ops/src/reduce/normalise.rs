//! The loops of the softmax and, with `LOG`, of its logarithm. They work in place, on blocks of `size` rows of `width` elements,
//! and normalise each column of each block.

use crate::simd::math::{exp_of_negative, ln};
use crate::simd::{Floats, Level, Simd, dispatch};
use crate::support::number::{Convert, Number};

/// Normalises whole blocks, given `size` and `width`, neither of which is 0.
pub(crate) type Loop<T> = fn(Level, &mut [T], usize, usize);

/// The [`Loop`] for any float. It computes in `f64`.
pub(crate) fn plain<T: Number, const LOG: bool>(
    _: Level,
    blocks: &mut [T],
    size: usize,
    width: usize,
) {
    for block in blocks.chunks_exact_mut(size * width) {
        for first in 0..width {
            let column = || block[first..].iter().step_by(width).map(|x| x.cast::<f64>());
            let max = column().fold(f64::NEG_INFINITY, f64::max);
            let sum: f64 = column().map(|x| (x - max).exp()).sum();
            for x in block[first..].iter_mut().step_by(width) {
                let shifted = x.cast::<f64>() - max;
                *x = (if LOG { shifted - sum.ln() } else { shifted.exp() / sum }).cast();
            }
        }
    }
}

/// The [`Loop`] for `f32`.
pub(crate) fn vectorised<const LOG: bool>(
    level: Level,
    blocks: &mut [f32],
    size: usize,
    width: usize,
) {
    dispatch!(level, simd => for block in blocks.chunks_exact_mut(size * width) {
        match width {
            1 => contiguous::<_, LOG>(simd, block),
            _ => side_by_side::<_, LOG>(simd, block, width),
        }
    });
}

/// One softmax, a vector of its elements at a time.
#[inline(always)]
fn contiguous<S: Simd, const LOG: bool>(simd: S, values: &mut [f32]) {
    let lanes = S::LANES;
    let (whole, rest) = values.split_at_mut(values.len() - values.len() % lanes);
    let mut max = Floats::splat(simd, f32::NEG_INFINITY);
    for chunk in whole.chunks_exact(lanes) {
        max = max.max(Floats::load(simd, chunk));
    }
    // A NaN may be lost here, but it reaches every result through the sum.
    let max = max.max(Floats::load_or(simd, rest, f32::NEG_INFINITY)).greatest();

    let mut sum = Floats::splat(simd, 0.0);
    for chunk in whole.chunks_exact_mut(lanes) {
        sum += exponentiate::<S, LOG>(simd, chunk, sum.like(max));
    }
    if !rest.is_empty() {
        sum += exponentiate::<S, LOG>(simd, rest, sum.like(max));
    }
    let sum = sum.sum();
    let by = if LOG { sum.ln() } else { sum.recip() };
    for value in values {
        *value = if LOG { *value - by } else { *value * by };
    }
}

/// One softmax in each lane.
#[inline(always)]
fn side_by_side<S: Simd, const LOG: bool>(simd: S, block: &mut [f32], width: usize) {
    for first in (0..width).step_by(S::LANES) {
        let mut max = Floats::splat(simd, f32::NEG_INFINITY);
        for row in block.chunks_exact(width) {
            max = max.max(Floats::load(simd, &row[first..]));
        }
        let mut sum = Floats::splat(simd, 0.0);
        for row in block.chunks_exact_mut(width) {
            sum += exponentiate::<S, LOG>(simd, &mut row[first..], max);
        }
        let by = if LOG { ln(sum) } else { sum.like(1.0) / sum };
        for row in block.chunks_exact_mut(width) {
            let values = Floats::load(simd, &row[first..]);
            (if LOG { values - by } else { values * by }).store(&mut row[first..]);
        }
    }
}

/// Returns `exp(value - max)` for up to a vector of values, padded with zeros. The values become
/// those powers or, with `LOG`, their exponents.
#[inline(always)]
fn exponentiate<S: Simd, const LOG: bool>(
    simd: S,
    values: &mut [f32],
    max: Floats<S>,
) -> Floats<S> {
    let exponents = Floats::load_or(simd, values, f32::NEG_INFINITY) - max;
    let powers = exp_of_negative(exponents);
    (if LOG { exponents } else { powers }).store(values);
    powers
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::testing::{cpus, eighths};

    #[test]
    fn vectors_match_the_plain_loop_whatever_the_values() {
        check::<false>(0.0);
        check::<true>(1e-6); // the rounding of a sum near 1
    }

    fn check<const LOG: bool>(slack: f32) {
        let outliers = [0.0, 1e4, -1e4, f32::MIN, f32::NEG_INFINITY, f32::INFINITY, f32::NAN];
        for (size, width) in [(1, 1), (3, 1), (16, 1), (131, 1), (1, 5), (7, 16), (5, 37)] {
            let mut input = eighths(&[outliers.len(), size, width], 5);
            for (block, outlier) in input.chunks_mut(size * width).zip(outliers) {
                block[size * width / 2] = outlier;
            }
            for cpu in cpus() {
                let (mut found, mut expected) = (input.clone(), input.clone());
                vectorised::<LOG>(cpu.level, &mut found, size, width);
                plain::<_, LOG>(cpu.level, &mut expected, size, width);
                for (found, expected) in found.into_iter().zip(expected) {
                    let error = (found - expected).abs();
                    let close =
                        found == expected || error <= 1e-6 * expected.abs().min(f32::MAX) + slack;
                    let both_nan = found.is_nan() && expected.is_nan();
                    assert!(close || both_nan, "{size} by {width}: {found} for {expected}");
                }
            }
        }
    }
}
