//! The loop that normalises short rows of `f32`, as those of a transformer are, in the first cache.

use opweave_plugin::Result;

use crate::simd::{Floats, Simd, dispatch};
use crate::support::cpu::Cpu;
use crate::support::number::{Number, as_type, as_type_mut};

/// Longer rows need [sums that start afresh](super::standardise::sum).
const LONGEST: usize = 8192;

/// Divides each row by its deviation or its root mean square, and scales and shifts each column.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a, T> {
    pub(crate) len: usize,
    pub(crate) epsilon: f64,
    /// Whether the mean is taken out first.
    pub(crate) is_centred: bool,
    pub(crate) scale: &'a [T],
    pub(crate) bias: Option<&'a [T]>,
}

impl<T: Number> Rows<'_, T> {
    /// Fills `out` from `input`, or changes it in place. It declines other types, longer rows, and
    /// parameters that are not one row.
    pub(crate) fn try_normalise(
        self,
        cpu: Cpu<'_>,
        input: Option<&[T]>,
        out: &mut [T],
    ) -> Option<Result<()>> {
        let Self { len, epsilon, is_centred, scale, bias } = self;
        (len <= LONGEST && scale.len() == len && bias.is_none_or(|bias| bias.len() == len))
            .then_some(())?;
        let rows =
            Rows { len, epsilon, is_centred, scale: as_type(scale)?, bias: bias.and_then(as_type) };
        Some(rows.normalise(cpu, input.and_then(as_type), as_type_mut(out)?))
    }
}

impl Rows<'_, f32> {
    fn normalise(self, cpu: Cpu<'_>, input: Option<&[f32]>, out: &mut [f32]) -> Result<()> {
        /// The sums of several rows are under way at once.
        const GROUP: usize = 8;
        let (level, len) = (cpu.level, self.len);
        cpu.split(out, len, 3, &|start, out| {
            dispatch!(level, simd => for (at, out) in (start..).step_by(GROUP * len).zip(out.chunks_mut(GROUP * len)) {
                let (input, mut moments) = (input.map(|input| &input[at..][..out.len()]), [[0.0; 2]; GROUP]);
                let rows = input.unwrap_or(out).chunks_exact(len);
                for (row, [mean, _]) in rows.clone().zip(&mut moments).filter(|_| self.is_centred) {
                    *mean = sum::<_, false>(simd, row, 0.0) / len as f32;
                }
                for (row, [mean, factor]) in rows.zip(&mut moments) {
                    let variance = f64::from(sum::<_, true>(simd, row, *mean)) / len as f64;
                    *factor = (variance + self.epsilon).sqrt().recip() as f32;
                }
                for (index, (row, moments)) in out.chunks_exact_mut(len).zip(moments).enumerate() {
                    self.map(simd, input.map(|input| &input[index * len..][..len]), row, moments);
                }
            });
            Ok(())
        })
    }

    #[inline(always)]
    fn map<S: Simd>(
        &self,
        simd: S,
        input: Option<&[f32]>,
        row: &mut [f32],
        [mean, factor]: [f32; 2],
    ) {
        let (len, to) = (row.len(), row.as_mut_ptr());
        let (from, scale) =
            (input.map_or(to.cast_const(), |it| it[..len].as_ptr()), self.scale[..len].as_ptr());
        let bias = self.bias.map(|bias| bias[..len].as_ptr());
        for at in (0..len).step_by(S::LANES) {
            // SAFETY: all have `len` elements.
            unsafe {
                let mut y = (Floats::read(simd, from.add(at), len - at) - mean)
                    * factor
                    * Floats::read(simd, scale.add(at), len - at);
                if let Some(bias) = bias {
                    y += Floats::read(simd, bias.add(at), len - at);
                }
                y.write(to.add(at), len - at);
            }
        }
    }
}

/// The sum of the elements less `mean`, or of the squares of those.
#[inline(always)]
fn sum<S: Simd, const SQUARES: bool>(simd: S, row: &[f32], mean: f32) -> f32 {
    let (mut sums, groups) = ([Floats::splat(simd, 0.0); 4], row.chunks_exact(4 * S::LANES));
    macro_rules! add {
        ($sum:expr, $from:expr) => {{
            let x = Floats::load_or(simd, $from, mean) - mean;
            $sum = if SQUARES { x.mul_add(x, $sum) } else { $sum + x };
        }};
    }
    for from in groups.remainder().chunks(S::LANES) {
        add!(sums[0], from);
    }
    for group in groups {
        for (sum, from) in sums.iter_mut().zip(group.chunks_exact(S::LANES)) {
            add!(*sum, from);
        }
    }
    (sums[0] + sums[1] + (sums[2] + sums[3])).sum()
}
