//! Elementary functions of vectors.
//!
//! They are within 1e-6 of the true value, relatively, and turn NaN into NaN. Coefficients that are
//! not those of a series are minimax fits of the relative error.

use std::f32::consts::{FRAC_1_PI, FRAC_1_SQRT_2, LN_2, LOG2_E, PI};

use super::{Floats, Ints, Simd};

/// Adding this rounds to an integer, which lands in the low bits.
pub(crate) const ROUND: f32 = 1.5 * (1 << 23) as f32;

/// Evaluates a polynomial, given its coefficients from the constant one on.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(x: Floats<S>, coefficients: [f32; N]) -> Floats<S> {
    let mut sum = x.like(coefficients[N - 1]);
    for i in (0..N - 1).rev() {
        sum = sum.mul_add(x, coefficients[i]);
    }
    sum
}

/// Writes eˣ as m · 2ⁿ with m near 1, for x within ±128, and returns m and n in two's complement.
#[inline(always)]
fn exp_parts<S: Simd>(x: Floats<S>) -> (Floats<S>, Ints<S>) {
    /// ln 2 in two parts, the first short enough for its multiples to be exact.
    const LN_2_PARTS: [f32; 2] = [710.0 / 1024.0, -2.121_944_4e-4];
    const NEAR_ZERO: [f32; 6] =
        [1.0, 0.999_999_7, 0.499_991_48, 0.166_676_37, 0.041_898_098, 0.008_290_283];

    let rounded = x.mul_add(LOG2_E, ROUND);
    let n = rounded - ROUND;
    let rest = n.mul_add(-LN_2_PARTS[1], n.mul_add(-LN_2_PARTS[0], x));
    (polynomial(rest, NEAR_ZERO), rounded.bits() - ROUND.to_bits() as i32)
}

/// 2ⁿ, for n from -126 to 127.
#[inline(always)]
fn power_of_two<S: Simd>(n: Ints<S>) -> Floats<S> {
    ((n + 127) << 23).as_floats()
}

#[inline(always)]
pub(crate) fn exp<S: Simd>(x: Floats<S>) -> Floats<S> {
    let (near_one, n) = exp_parts(x.clamp(-128.0, 128.0));
    // With two factors, the result overflows and underflows just where it should.
    near_one * power_of_two(n >> 1) * power_of_two(n - (n >> 1))
}

/// A faster [`exp`] for x ≤ 0, which gives 0 in place of results too small to be normal.
#[inline(always)]
pub(crate) fn exp_of_negative<S: Simd>(x: Floats<S>) -> Floats<S> {
    let (near_one, n) = exp_parts(x.like(-87.0).max(x));
    x.lt(-87.0).select(0.0, near_one * power_of_two(n))
}

/// eˣ - 1, for x ≤ 0.
#[inline(always)]
pub(crate) fn exp_m1_of_negative<S: Simd>(x: Floats<S>) -> Floats<S> {
    let series = [1.0, 2.0, 6.0, 24.0, 120.0, 720.0, 5040.0, 40320.0].map(f32::recip);
    x.gt(-0.7).select(x * polynomial(x, series), exp_of_negative(x) - 1.0)
}

/// ln(1 + x) for x from -1/2 to 1, by the series of 2 · artanh(x / (2 + x)).
#[inline(always)]
pub(crate) fn ln_1p<S: Simd>(x: Floats<S>) -> Floats<S> {
    let series = [1.0, 3.0, 5.0, 7.0, 9.0, 11.0, 13.0].map(f32::recip);
    let twice = x / x.mul_add(0.5, 1.0);
    twice * polynomial(twice * twice * 0.25, series)
}

#[inline(always)]
pub(crate) fn ln<S: Simd>(x: Floats<S>) -> Floats<S> {
    // Writes x as m · 2ⁿ with m from √½ to √2, scaling a subnormal x up first.
    let is_tiny = x.lt(f32::MIN_POSITIVE);
    let bits = is_tiny.select(x * (1 << 24) as f32, x).bits();
    let n = (bits - FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let m = (bits - (n << 23)).as_floats();
    let n = n.to_floats();
    let finite = is_tiny.select(n - 24.0, n).mul_add(LN_2, ln_1p(m - 1.0));
    let other = x.eq(0.0).select(x.like(f32::NEG_INFINITY), x.like(f32::NAN));
    x.gt(0.0).select(x.eq(f32::INFINITY).select(x, finite), other)
}

#[inline(always)]
pub(crate) fn sigmoid<S: Simd>(x: Floats<S>) -> Floats<S> {
    let small = exp_of_negative(-x.abs());
    x.lt(0.0).select(small, x.like(1.0)) / (small + 1.0)
}

#[inline(always)]
pub(crate) fn tanh<S: Simd>(x: Floats<S>) -> Floats<S> {
    const P: [f32; 5] = [1.0, 0.133_810_27, 3.495_589_1e-3, 2.060_909_7e-5, 1.335_468_1e-8];
    const Q: [f32; 5] = [1.0, 0.467_143_42, 0.025_876_986, 3.285_636_5e-4, 7.776_567e-7];
    s_curve(x, 9.0, P, Q)
}

#[inline(always)]
pub(crate) fn erf<S: Simd>(x: Floats<S>) -> Floats<S> {
    const P: [f32; 6] = [
        std::f32::consts::FRAC_2_SQRT_PI,
        0.189_667_61,
        0.052_668_188,
        3.738_380_5e-3,
        2.850_630_8e-4,
        2.066_468_8e-6,
    ];
    const Q: [f32; 6] =
        [1.0, 0.501_421_33, 0.113_819_286, 0.014_914_346, 1.157_384_7e-3, 3.827_002_4e-5];
    s_curve(x, 3.9, P, Q)
}

/// An odd function that is x · p(x²) / q(x²) up to `flat`, and 1 from there on.
#[inline(always)]
fn s_curve<S: Simd, const N: usize>(
    x: Floats<S>,
    flat: f32,
    p: [f32; N],
    q: [f32; N],
) -> Floats<S> {
    let (size, square) = (x.abs(), x * x);
    let y = size * polynomial(square, p) / polynomial(square, q);
    let one = x.like(1.0);
    size.ge(flat).select(one, one.min(y)).copysign(x)
}

#[inline(always)]
pub(crate) fn sin<S: Simd>(x: Floats<S>) -> Floats<S> {
    wave(x, 0.0, f32::sin)
}

#[inline(always)]
pub(crate) fn cos<S: Simd>(x: Floats<S>) -> Floats<S> {
    wave(x, 0.5, f32::cos)
}

/// sin(x + `phase` · π), which `exact` computes for lanes too large to be reduced in three steps.
#[inline(always)]
fn wave<S: Simd>(x: Floats<S>, phase: f32, exact: fn(f32) -> f32) -> Floats<S> {
    const PI_PARTS: [f32; 3] = [PI, -8.742_278e-8, -3.430_249e-15];
    if !S::FUSES {
        return x.each_lane(exact);
    }
    let rounded = x.mul_add(FRAC_1_PI, phase) + ROUND;
    let n = rounded - ROUND - phase;
    let rest = n.mul_add(-PI_PARTS[2], n.mul_add(-PI_PARTS[1], n.mul_add(-PI_PARTS[0], x)));
    let series = [1.0, -6.0, 120.0, -5040.0, 362_880.0, -39_916_800.0].map(f32::recip);
    let y = ((rest * polynomial(rest * rest, series)).bits() ^ (rounded.bits() << 31)).as_floats();
    let is_large = x.abs().gt(32768.0);
    if is_large.any() { is_large.select(x.each_lane(exact), y) } else { y }
}
