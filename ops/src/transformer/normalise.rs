//! The loops that scale rows by their deviation, or by their root mean square.

use opweave_plugin::Result;

use crate::norm::rows::Rows;
use crate::norm::standardise::{moments, sum};
use crate::simd::dispatch;
use crate::support::cpu::Cpu;
use crate::support::number::Number;

#[derive(Clone, Copy)]
pub(crate) struct Norm {
    /// The elements of a row.
    pub(crate) len: usize,
    pub(crate) epsilon: f64,
    /// Whether the mean is taken out first.
    pub(crate) is_centred: bool,
}

/// The mean of each row, or 0, and the reciprocal of its deviation from that.
#[derive(Clone, Copy)]
pub(crate) struct Statistics<'a, T>(&'a [[T; 2]]);

impl Norm {
    pub(crate) fn measure<'c, T: Number>(
        self,
        cpu: Cpu<'c>,
        rows: usize,
        x: &[T],
    ) -> Result<Statistics<'c, T>> {
        let (level, Self { len, epsilon, is_centred }) = (cpu.level, self);
        let all = cpu.scratch::<T>(rows.saturating_mul(2))?.as_chunks_mut::<2>().0;
        cpu.split(all, 1, len.saturating_mul(2), &|first, all| {
            dispatch!(level, _ => for (row, to) in (first..).zip(all) {
                let row = &x[row * len..][..len];
                let [mean, variance] = match is_centred {
                    true => moments(std::iter::once(row)),
                    false => [0.0, sum(row, |x| x.mul(x)) / len as f64],
                };
                *to = [mean, (variance + epsilon).sqrt().recip()].map(T::from_f64);
            });
            Ok(())
        })?;
        Ok(Statistics(all))
    }

    /// Measures and applies at once, for a caller that reports no statistics.
    pub(crate) fn normalise<T: Number>(
        self,
        cpu: Cpu<'_>,
        input: &[T],
        (scale, bias): (&[T], Option<&[T]>),
        out: &mut [T],
    ) -> Result<()> {
        let Self { len, epsilon, is_centred } = self;
        (Rows { len, epsilon, is_centred, scale, bias })
            .try_normalise(cpu, Some(input), out)
            .unwrap_or_else(|| {
                self.apply(
                    cpu,
                    self.measure(cpu, out.len() / len, input)?,
                    Some(input),
                    (scale, bias),
                    out,
                )
            })
    }

    /// Fills `out` from `input`, or changes it in place. `scale` has one row or all of them.
    pub(crate) fn apply<T: Number>(
        self,
        cpu: Cpu<'_>,
        statistics: Statistics<'_, T>,
        input: Option<&[T]>,
        (scale, bias): (&[T], Option<&[T]>),
        out: &mut [T],
    ) -> Result<()> {
        let (level, len) = (cpu.level, self.len);
        cpu.split(out, len, 2, &|start, out| {
            let rows = (start / len..).zip(out.chunks_exact_mut(len));
            dispatch!(level, _ => for (index, row) in rows {
                input.inspect(|input| row.copy_from_slice(&input[index * len..][..len]));
                let [mean, factor] = statistics.0[index];
                for (x, &scale) in row.iter_mut().zip(&scale[index * len % scale.len()..]) {
                    *x = x.sub(mean).mul(factor).mul(scale);
                }
                row.iter_mut().zip(bias.unwrap_or(&[])).for_each(|(x, &bias)| *x = x.add(bias));
            });
            Ok(())
        })
    }
}

impl<T: Number> Statistics<'_, T> {
    /// Writes the means, for 0, or the reciprocals, for 1.
    pub(crate) fn report(self, which: usize, out: &mut [f32]) {
        out.iter_mut().zip(self.0).for_each(|(to, pair)| *to = pair[which].cast());
    }
}
