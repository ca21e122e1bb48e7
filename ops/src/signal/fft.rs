//! The discrete Fourier transform of any length, in O(n log n), computed in `f64`.
//!
//! A length whose prime factors are small takes one pass of Stockham's method for each. Any other
//! becomes a convolution of a power of two, by Bluestein's method.

use std::f64::consts::TAU;

use opweave_plugin::{Error, Result};

use crate::support::cpu::{Core, Cpu};

/// The real and the imaginary part.
pub(super) type Complex = [f64; 2];

/// The greatest prime that gets a pass of its own.
const MAX_RADIX: usize = 13;
/// The least length at which each pass checks for a cancellation.
const LONG: usize = 1 << 14;

fn add(a: Complex, b: Complex) -> Complex {
    [a[0] + b[0], a[1] + b[1]]
}

fn sub(a: Complex, b: Complex) -> Complex {
    [a[0] - b[0], a[1] - b[1]]
}

fn mul(a: Complex, b: Complex) -> Complex {
    [a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]]
}

pub(super) fn conjugate(a: Complex) -> Complex {
    [a[0], -a[1]]
}

/// e^(-2πi · `part` / `whole`), for a part below the whole. Quarter turns are exact.
fn root(part: usize, whole: usize) -> Complex {
    let (sin, cos) = (TAU * (4 * part % whole) as f64 / (4 * whole) as f64).sin_cos();
    [[cos, -sin], [-sin, -cos], [-cos, sin], [sin, cos]][4 * part / whole]
}

/// The radix of the next pass, if `len` has a small factor.
fn radix(len: usize) -> Option<usize> {
    [4, 2, 3, 5, 7, 11, MAX_RADIX].into_iter().find(|&radix| len.is_multiple_of(radix))
}

/// What transforms of one length share.
pub(super) struct Fft<'a> {
    /// All the roots of unity, for the length that the passes have.
    roots: &'a [Complex],
    /// For Bluestein's method: the chirp, and the spectrum of the filter. Otherwise both are empty.
    chirp: &'a [Complex],
    filter: &'a [Complex],
}

impl<'a> Fft<'a> {
    /// `len` is at least 1.
    pub(super) fn new(cpu: Cpu<'a>, len: usize) -> Result<Self> {
        if len > 1 << 48 {
            return Err(Error::invalid(format_args!("the length {len} is too large")));
        }
        let mut rest = len;
        while let Some(radix) = radix(rest) {
            rest /= radix;
        }
        let padded = if rest == 1 { len } else { (2 * len - 1).next_power_of_two() };
        let complex = |len: usize| cpu.scratch::<f64>(2 * len).map(|room| room.as_chunks_mut().0);
        let fill = |items: &mut [Complex], item: &(dyn Fn(usize) -> Complex + Sync)| {
            cpu.split(items, 1, 128, &|start, piece| {
                (start..).zip(piece).for_each(|(at, to)| *to = item(at));
                Ok(())
            })
        };
        let roots = complex(padded)?;
        fill(roots, &|at| root(at, padded))?;
        let plain = Self { roots, chirp: &[], filter: &[] };
        if rest == 1 {
            return Ok(plain);
        }
        let (chirp, filter) = (complex(len)?, complex(padded)?);
        fill(chirp, &|at| root(((at as u128).pow(2) % (2 * len as u128)) as usize, 2 * len))?;
        let scale = [1.0 / padded as f64, 0.0];
        fill(filter, &|at| {
            chirp.get(at.min(padded - at)).map_or([0.0; 2], |&c| mul(conjugate(c), scale))
        })?;
        plain.passes(cpu.core(), filter, complex(padded)?)?;
        Ok(Self { chirp, filter, ..plain })
    }

    /// How many complex numbers [`transform`](Self::transform) works in.
    pub(super) fn room(&self) -> usize {
        2 * self.roots.len()
    }

    /// The work of one transform, in the units of [`Cpu::split`].
    pub(super) fn cost(&self) -> usize {
        let transforms = if self.chirp.is_empty() { 1 } else { 2 };
        transforms * 8 * self.roots.len() * (self.roots.len().ilog2() as usize + 2)
    }

    /// Replaces the signal at the start of `room` by its spectrum.
    pub(super) fn transform(&self, core: Core<'_>, room: &mut [Complex]) -> Result<()> {
        let (data, spare) = room.split_at_mut(self.roots.len());
        if self.chirp.is_empty() {
            return self.passes(core, data, spare);
        }
        data.iter_mut().zip(self.chirp).for_each(|(x, &chirp)| *x = mul(*x, chirp));
        data[self.chirp.len()..].fill([0.0; 2]);
        self.passes(core, data, spare)?;
        // Between two conjugations, a transform is its own inverse.
        data.iter_mut().zip(self.filter).for_each(|(x, &filter)| *x = conjugate(mul(*x, filter)));
        self.passes(core, data, spare)?;
        data.iter_mut().zip(self.chirp).for_each(|(x, &chirp)| *x = mul(conjugate(*x), chirp));
        Ok(())
    }

    fn passes(&self, core: Core<'_>, data: &mut [Complex], spare: &mut [Complex]) -> Result<()> {
        let (len, mut stride, mut is_in_spare) = (data.len(), 1, false);
        while let Some(radix) = radix(len / stride) {
            if len >= LONG {
                core.check()?;
            }
            let (from, to) =
                if is_in_spare { (&*spare, &mut *data) } else { (&*data, &mut *spare) };
            match radix {
                2 => self.pass(from, to, 2, stride, |x| {
                    (x[0], x[1]) = (add(x[0], x[1]), sub(x[0], x[1]))
                }),
                4 => self.pass(from, to, 4, stride, transform_four),
                _ => self.pass(from, to, radix, stride, |x| self.transform_odd(x)),
            }
            (stride, is_in_spare) = (stride * radix, !is_in_spare);
        }
        if is_in_spare {
            data.copy_from_slice(spare);
        }
        Ok(())
    }

    /// Splits each of `stride` interleaved transforms into `radix` shorter ones.
    #[inline(always)]
    fn pass(
        &self,
        from: &[Complex],
        to: &mut [Complex],
        radix: usize,
        stride: usize,
        transform: impl Fn(&mut [Complex]),
    ) {
        let (part, mut points) = (from.len() / radix, [[0.0; 2]; MAX_RADIX]);
        let points = &mut points[..radix];
        for (group, to) in to.chunks_exact_mut(radix * stride).enumerate() {
            for lane in 0..stride {
                for (k, point) in points.iter_mut().enumerate() {
                    *point = from[k * part + group * stride + lane];
                }
                transform(points);
                to[lane] = points[0];
                for k in 1..radix {
                    to[k * stride + lane] = mul(points[k], self.roots[k * group * stride]);
                }
            }
        }
    }

    /// Transforms a few points directly, pairing those whose roots are conjugates.
    fn transform_odd(&self, x: &mut [Complex]) {
        let (len, first) = (x.len(), x[0]);
        let (step, mut pairs) = (self.roots.len() / len, [([0.0; 2], [0.0; 2]); MAX_RADIX / 2]);
        let pairs = &mut pairs[..len / 2];
        for (k, pair) in (1..).zip(&mut *pairs) {
            *pair = (add(x[k], x[len - k]), sub(x[k], x[len - k]));
            x[0] = add(x[0], pair.0);
        }
        for k in 1..=len / 2 {
            let (mut even, mut odd, mut turn) = (first, [0.0; 2], 0);
            for (sum, difference) in &*pairs {
                turn = if turn + k < len { turn + k } else { turn + k - len };
                let [cos, sin] = self.roots[turn * step];
                even = add(even, [sum[0] * cos, sum[1] * cos]);
                odd = add(odd, [-difference[1] * sin, difference[0] * sin]);
            }
            (x[k], x[len - k]) = (add(even, odd), sub(even, odd));
        }
    }
}

#[inline(always)]
fn transform_four(x: &mut [Complex]) {
    let (even_sum, even_difference) = (add(x[0], x[2]), sub(x[0], x[2]));
    let (odd_sum, [real, imaginary]) = (add(x[1], x[3]), sub(x[1], x[3]));
    (x[0], x[2]) = (add(even_sum, odd_sum), sub(even_sum, odd_sum));
    (x[1], x[3]) =
        (add(even_difference, [imaginary, -real]), sub(even_difference, [imaginary, -real]));
}
