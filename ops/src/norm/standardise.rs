//! The loops that measure a row's mean and variance, and that shift and scale it.

use opweave_plugin::Result;

use super::rows::Rows;
use crate::simd::dispatch;
use crate::support::cpu::Cpu;
use crate::support::number::Number;

/// Independent partial sums, enough to fill the vector units.
const LANES: usize = 32;

/// The sum of `term` of each element.
#[inline(always)]
pub(crate) fn sum<T: Number>(row: &[T], term: impl Fn(T) -> T) -> f64 {
    let (chunks, rest) = row.as_chunks::<LANES>();
    let mut total = 0.0;
    // Starting afresh now and then keeps a long sum from outgrowing its terms.
    for chunks in chunks.chunks(64) {
        let mut lanes = [T::default(); LANES];
        for chunk in chunks {
            lanes.iter_mut().zip(chunk).for_each(|(lane, &x)| *lane = lane.add(term(x)));
        }
        total += add_lanes(&lanes);
    }
    rest.iter().fold(total, |total, &x| total + term(x).cast::<f64>())
}

/// Not inlined, or the compiler narrows the caller's vectors to suit the last steps here.
#[inline(never)]
fn add_lanes<T: Number>(lanes: &[T; LANES]) -> f64 {
    let [a, b, c, d] = std::array::from_fn(|i| {
        let pair = |at: usize| lanes[at + i].add(lanes[at + 4 + i]);
        pair(0).add(pair(8)).add(pair(16).add(pair(24)))
    });
    a.add(c).add(b.add(d)).cast()
}

/// The mean and the variance of the elements of some rows, in two passes for accuracy.
#[inline(always)]
pub(crate) fn moments<'a, T: Number>(rows: impl Iterator<Item = &'a [T]> + Clone) -> [f64; 2] {
    let (mut count, mut total, mut squares) = (0.0, 0.0, 0.0);
    for row in rows.clone() {
        (count, total) = (count + row.len() as f64, total + sum(row, |x| x));
    }
    let mean = T::from_f64(total / count);
    for row in rows {
        squares += sum(row, |x| x.sub(mean).mul(x.sub(mean)));
    }
    [total / count, squares / count]
}

/// The map from `x` to `(x - mean) * scale + bias`.
#[derive(Clone, Copy)]
pub(super) struct Affine<T> {
    mean: T,
    scale: T,
    bias: T,
}

impl<T: Number> Affine<T> {
    /// Standardises, and then scales and shifts.
    #[inline(always)]
    pub(super) fn new([mean, variance]: [f64; 2], epsilon: f64, scale: T, bias: T) -> Self {
        let scale = T::from_f64(scale.cast::<f64>() / (variance + epsilon).sqrt());
        Self { mean: T::from_f64(mean), scale, bias }
    }

    #[inline(always)]
    fn of(self, x: T) -> T {
        x.sub(self.mean).mul(self.scale).add(self.bias)
    }
}

/// Maps each row of `len` elements, from `input` or in place, as `affine` says for its index and
/// its elements.
pub(super) fn each_row<T: Number>(
    cpu: Cpu<'_>,
    input: Option<&[T]>,
    out: &mut [T],
    len: usize,
    affine: &(dyn Fn(usize, &[T]) -> Affine<T> + Sync),
) -> Result<()> {
    let level = cpu.level;
    cpu.split(out, len, 2, &|start, out| {
        dispatch!(level, _ => for (row, out) in (start / len..).zip(out.chunks_exact_mut(len)) {
            let input = input.map(|input| &input[row * len..][..len]);
            let affine = affine(row, input.unwrap_or(out));
            match input {
                Some(input) => out.iter_mut().zip(input).for_each(|(y, &x)| *y = affine.of(x)),
                None => out.iter_mut().for_each(|x| *x = affine.of(*x)),
            }
        });
        Ok(())
    })
}

/// Standardises rows of `len` elements, with a factor and a bias for each element.
#[derive(Clone, Copy)]
pub(super) struct Layer {
    pub(super) len: usize,
    pub(super) epsilon: f64,
}

impl Layer {
    /// The mean of a row, and the reciprocal of its deviation.
    #[inline(always)]
    pub(super) fn measure<T: Number>(self, row: &[T]) -> [f64; 2] {
        let [mean, variance] = moments(std::iter::once(row));
        [mean, (variance + self.epsilon).sqrt().recip()]
    }

    /// Fills `out` from `input`, or changes it in place. A parameter has one row or all of them.
    pub(super) fn apply<T: Number>(
        self,
        cpu: Cpu<'_>,
        input: Option<&[T]>,
        scale: &[T],
        bias: Option<&[T]>,
        out: &mut [T],
    ) -> Result<()> {
        let (level, Self { len, epsilon }) = (cpu.level, self);
        if let Some(done) =
            (Rows { len, epsilon, is_centred: true, scale, bias }).try_normalise(cpu, input, out)
        {
            return done;
        }
        cpu.split(out, len, 4, &|start, out| {
            dispatch!(level, _ => for (at, row) in (start..).step_by(len).zip(out.chunks_exact_mut(len)) {
                input.inspect(|input| row.copy_from_slice(&input[at..][..len]));
                let [mean, factor] = self.measure(row).map(T::from_f64);
                let scaled = |x: T, scale: T| x.sub(mean).mul(factor).mul(scale);
                let row = row.iter_mut().zip(if scale.len() == len { scale } else { &scale[at..] });
                match bias.map(|bias| if bias.len() == len { bias } else { &bias[at..] }) {
                    Some(bias) => row.zip(bias).for_each(|((x, &s), &b)| *x = scaled(*x, s).add(b)),
                    None => row.for_each(|(x, &s)| *x = scaled(*x, s)),
                }
            });
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::testing::{Random, assert_close, cpus};

    /// The mean and the variance by their definitions.
    fn plain_moments(row: &[f32]) -> [f64; 2] {
        let mean = |term: &dyn Fn(f64) -> f64| {
            row.iter().map(|&x| term(x.into())).sum::<f64>() / row.len() as f64
        };
        let first = mean(&|x| x);
        [first, mean(&|x| (x - first).powi(2))]
    }

    #[test]
    fn rows_match_the_definition() {
        for mut random in Random::cases(200) {
            let (rows, len) = (random.size(20), random.pick(&[1, 7, 31, 32, 33, 100, 2049, 4200]));
            let (input, scale, bias) =
                (random.floats(&[rows, len]), random.floats(&[len]), random.floats(&[len]));
            let standardised = input.chunks(len).flat_map(|row| {
                let [mean, variance] = plain_moments(row);
                row.iter().map(move |&x| ((f64::from(x) - mean) / (variance + 0.25).sqrt()) as f32)
            });
            let by_row: Vec<_> = standardised.clone().map(|x| x * 3.0 + 1.0).collect();
            let by_element =
                standardised.enumerate().map(|(i, x)| x * scale[i % len] + bias[i % len]);
            let by_element: Vec<_> = by_element.collect();
            for (cpu, in_place) in cpus().flat_map(|cpu| [(cpu, false), (cpu, true)]) {
                let (level, from) = (cpu.level, (!in_place).then_some(&input[..]));
                let fresh = || if in_place { input.clone() } else { vec![7.0; input.len()] };
                let mut out = fresh();
                Layer { len, epsilon: 0.25 }
                    .apply(cpu, from, &scale, Some(&bias), &mut out)
                    .unwrap();
                assert_close(&out, &by_element, 1e-5, (rows, len, level));

                let mut out = fresh();
                let measure = |row: &[f32]| dispatch!(level, _ => moments(std::iter::once(row)));
                each_row(cpu, from, &mut out, len, &|_, row| {
                    Affine::new(measure(row), 0.25, 3.0, 1.0)
                })
                .unwrap();
                assert_close(&out, &by_row, 1e-5, (rows, len, level));
            }
        }
    }
}
