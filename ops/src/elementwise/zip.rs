//! The loops that combine two broadcast operands, one of which may be the output itself.

use opweave_plugin::{Error, Result};

use crate::simd::{Level, dispatch};
use crate::support::cpu::Cpu;
use crate::support::number::Number;
use crate::support::walk::Walk;

/// A function of two numbers of one type.
pub(super) trait Binary: 'static {
    /// `None` stands for an integer division by zero.
    fn apply<T: Number>(a: T, b: T) -> Option<T>;
}

/// An operand, for one run of the output.
#[derive(Clone, Copy)]
pub(crate) enum Run<'a, T> {
    Each(&'a [T]),
    Repeat(T),
    /// What the output holds before it is written.
    InPlace,
}

/// Computes one run of the output.
pub(crate) type Loop<T> = fn(Level, &mut [T], Run<'_, T>, Run<'_, T>) -> Result<()>;

/// Fills `out`, which `walk` describes. An operand that is `None` is the output itself.
pub(super) fn zip<T: Number>(
    cpu: Cpu<'_>,
    walk: &Walk<2>,
    operands: [Option<&[T]>; 2],
    out: &mut [T],
    each_run: Loop<T>,
) -> Result<()> {
    let level = cpu.level;
    cpu.split(out, 16, 1, &|start, out| {
        for (run, offsets) in walk.runs(start, out.len()) {
            let operand = |i: usize| match operands[i] {
                None => Run::InPlace,
                Some(data) if walk.inner.steps[i] == 0 => Run::Repeat(data[offsets[i]]),
                Some(data) => Run::Each(&data[offsets[i]..][..run.len()]),
            };
            let (a, b) = (operand(0), operand(1));
            each_run(level, &mut out[run], a, b)?;
        }
        Ok(())
    })
}

/// The [`Loop`] for any type.
pub(super) fn plain<F: Binary, T: Number>(
    _: Level,
    out: &mut [T],
    a: Run<'_, T>,
    b: Run<'_, T>,
) -> Result<()> {
    for (i, out) in out.iter_mut().enumerate() {
        let at = |operand| match operand {
            Run::Each(data) => data[i],
            Run::Repeat(value) => value,
            Run::InPlace => *out,
        };
        *out = F::apply(at(a), at(b)).ok_or_else(|| Error::invalid("integer division by zero"))?;
    }
    Ok(())
}

/// The [`Loop`] for `f32`, compiled for each SIMD level and each pair of kinds of operands.
pub(super) fn vectorised<F: Binary>(
    level: Level,
    out: &mut [f32],
    a: Run<'_, f32>,
    b: Run<'_, f32>,
) -> Result<()> {
    dispatch!(level, _ => specialised::<F>(out, a, b));
    Ok(())
}

#[inline(always)]
fn specialised<F: Binary>(out: &mut [f32], a: Run<'_, f32>, b: Run<'_, f32>) {
    use Run::{Each, InPlace, Repeat};

    /// A loop over the output `$old` and some slices, simple enough for the compiler to vectorise.
    macro_rules! each {
        ($old:ident $(, $slice:ident)* => $a:expr, $b:expr) => {{
            $(let $slice = &$slice[..out.len()];)*
            for i in 0..out.len() {
                let ($old, $($slice),*) = (out[i], $($slice[i]),*);
                out[i] = F::apply($a, $b).unwrap_or(f32::NAN);
            }
        }};
    }

    match (a, b) {
        (Each(a), Each(b)) => each!(_old, a, b => a, b),
        (Each(a), Repeat(b)) => each!(_old, a => a, b),
        (Each(a), InPlace) => each!(old, a => a, old),
        (Repeat(a), Each(b)) => each!(_old, b => a, b),
        (Repeat(a), Repeat(b)) => each!(_old => a, b),
        (Repeat(a), InPlace) => each!(old => a, old),
        (InPlace, Each(b)) => each!(old, b => old, b),
        (InPlace, Repeat(b)) => each!(old => old, b),
        (InPlace, InPlace) => each!(old => old, old),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::elementwise::binary::{Add, Div, Max, Min, Mul, Sub};
    use crate::support::testing::{Random, assert_close, cpus, eighths, indices, offset};

    #[test]
    fn every_formula_holds_for_any_floats() {
        fn nan_or(a: f32, b: f32, choose: fn(f32, f32) -> f32) -> f32 {
            if a.is_nan() || b.is_nan() { f32::NAN } else { choose(a, b) }
        }
        type Formula = fn(f32, f32) -> f32;
        let formulas: [(Loop<f32>, Formula); 5] = [
            (vectorised::<Add>, |a, b| a + b),
            (vectorised::<Div>, |a, b| a / b),
            (vectorised::<Max>, |a, b| nan_or(a, b, f32::max)),
            (vectorised::<Min>, |a, b| nan_or(a, b, f32::min)),
            (vectorised::<Mul>, |a, b| a * b),
        ];
        for mut random in Random::cases(300) {
            let ((walk, [a, b], offsets), (each_run, formula)) =
                (random.broadcast(), random.pick(&formulas));
            let expected: Vec<_> = offsets.iter().map(|&[i, j]| formula(a[i], b[j])).collect();
            for cpu in cpus() {
                let mut out = vec![7.0; expected.len()];
                zip(cpu, &walk, [Some(&a), Some(&b)], &mut out, each_run).unwrap();
                assert_close(&out, &expected, 0.0, (&walk, cpu.level));
            }
        }
    }

    #[test]
    fn every_kind_of_operand_matches_plain_indexing() {
        let cases: [[&[usize]; 3]; 9] = [
            [&[], &[], &[]],
            [&[67], &[67], &[67]],
            [&[3, 37], &[3, 37], &[]],
            [&[3, 37], &[3, 1], &[3, 37]],
            [&[5, 33], &[5, 1], &[33]],
            [&[2, 9], &[2, 1], &[1]],
            [&[2, 3, 4, 5], &[2, 1, 4, 1], &[3, 1, 5]],
            [&[7, 131, 109], &[7, 131, 109], &[7, 1, 109]],
            [&[2, 0, 3], &[2, 0, 3], &[3]],
        ];
        for [shape, left, right] in cases {
            let (a, b) = (eighths(left, 1), eighths(right, 2));
            let expected: Vec<_> =
                indices(shape).map(|at| a[offset(&at, left)] - b[offset(&at, right)]).collect();
            let walk = Walk::broadcast(shape, [left, right]);
            let mut ways = vec![([Some(&a[..]), Some(&b[..])], vec![f32::NAN; expected.len()])];
            ways.extend((left == shape).then(|| ([None, Some(&b[..])], a.clone())));
            ways.extend((right == shape).then(|| ([Some(&a[..]), None], b.clone())));
            for (cpu, (operands, before)) in cpus().flat_map(|c| ways.iter().map(move |w| (c, w))) {
                for each_run in [vectorised::<Sub>, plain::<Sub, f32>] {
                    let mut out = before.clone();
                    zip(cpu, &walk, *operands, &mut out, each_run).unwrap();
                    assert!(out == expected, "{left:?} - {right:?} at {:?}", cpu.level);
                }
            }
        }
    }
}
