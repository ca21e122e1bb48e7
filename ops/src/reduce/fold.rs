//! The loops that reduce a tensor along any set of axes.

use opweave_plugin::{Error, Result};

use crate::simd::dispatch;
use crate::support::cpu::Cpu;
use crate::support::number::Number;
use crate::support::shape::{AxisSet, strides};
use crate::support::walk::{Axis, Walk};

/// Independent partial results, enough to fill the vector units. They also shrink rounding errors.
const LANES: usize = 32;
/// Starting afresh after this many terms keeps a long sum from outgrowing them.
const AFRESH: usize = 256;
/// The most columns that are reduced side by side.
const COLUMNS: usize = 256;

/// A way to make one number of many, in any order. By default it is their sum.
pub(super) trait Fold: 'static {
    /// Whether every type is reduced in `f64`.
    const NEEDS_F64: bool = false;

    /// What no elements combine to.
    fn start<T: Number>() -> T {
        T::default()
    }

    /// What an element contributes.
    #[inline(always)]
    fn term<T: Number>(x: T) -> T {
        x
    }

    #[inline(always)]
    fn combine<T: Number>(a: T, b: T) -> T {
        a.add(b)
    }

    /// The result for `count` elements. `None` stands for an integer division by zero.
    #[inline(always)]
    fn finish<T: Number>(total: T, _count: usize) -> Option<T> {
        Some(total)
    }
}

/// The axes of the input, in two groups. The innermost step of one of them is 1.
pub(super) struct Groups {
    /// Leads to the first element for each output.
    pub(super) kept: Walk<1>,
    /// Leads from there to the others.
    pub(super) reduced: Walk<1>,
}

impl Groups {
    pub(super) fn new(shape: &[usize], reduced: AxisSet) -> Self {
        let strides = strides(shape);
        let group = |is_reduced| {
            let axes = (0..shape.len()).filter(|&axis| reduced.contains(axis) == is_reduced);
            Walk::new(axes.map(|axis| Axis { size: shape[axis], steps: [strides[axis]] }))
        };
        Self { kept: group(false), reduced: group(true) }
    }

    /// Whether the elements for one output lie in contiguous runs. If not, the outputs do.
    pub(super) fn reduces_rows(&self) -> bool {
        self.reduced.inner.steps == [1] && self.reduced.inner.size > 1
    }
}

/// Reduces any type, one element at a time, from `initial` on.
pub(super) fn plain<F: Fold, T: Number>(
    cpu: Cpu<'_>,
    Groups { kept, reduced }: &Groups,
    initial: T,
    input: &[T],
    out: &mut [T],
) -> Result<()> {
    let (count, [step]) = (reduced.len(), reduced.inner.steps);
    cpu.split(out, 1, count.saturating_mul(8), &|start, out| {
        for (position, out) in (start..).zip(out) {
            let ([first], mut total) = (kept.offsets(position), initial);
            for (run, [offset]) in reduced.runs(0, count) {
                for &x in input[first + offset..].iter().step_by(step).take(run.len()) {
                    total = F::combine(total, F::term(x));
                }
            }
            let undefined = || Error::invalid("integer division by zero: there are no elements");
            *out = F::finish(total, count).ok_or_else(undefined)?;
        }
        Ok(())
    })
}

/// Reduces `f32` in loops that are compiled for each SIMD level.
pub(super) fn vectorised<F: Fold>(
    cpu: Cpu<'_>,
    groups: &Groups,
    input: &[f32],
    out: &mut [f32],
) -> Result<()> {
    let (level, count) = (cpu.level, groups.reduced.len());
    let unit = if groups.reduces_rows() { 1 } else { 16 };
    cpu.split(out, unit, count, &|start, out| {
        out.fill(F::start());
        dispatch!(level, _ => accumulate::<F>(groups, input, start, out));
        out.iter_mut().for_each(|out| *out = F::finish(*out, count).unwrap_or(f32::NAN));
        Ok(())
    })
}

#[inline(always)]
fn accumulate<F: Fold>(groups: &Groups, input: &[f32], start: usize, totals: &mut [f32]) {
    let Groups { kept, reduced } = groups;
    let ([kept_step], [reduced_step]) = (kept.inner.steps, reduced.inner.steps);
    for (outputs, [first]) in kept.runs(start, totals.len()) {
        let totals = &mut totals[outputs];
        for (run, [offset]) in reduced.runs(0, reduced.len()) {
            let input = &input[first + offset..];
            if groups.reduces_rows() {
                for (i, total) in totals.iter_mut().enumerate() {
                    *total =
                        F::combine(*total, fold_row::<F>(&input[i * kept_step..][..run.len()]));
                }
            } else {
                for (first, totals) in (0..).step_by(COLUMNS).zip(totals.chunks_mut(COLUMNS)) {
                    fold_columns::<F>(totals, &input[first..], run.len(), reduced_step);
                }
            }
        }
    }
}

/// Combines at most [`COLUMNS`] totals with the columns of rows that lie `step` apart.
#[inline(always)]
fn fold_columns<F: Fold>(totals: &mut [f32], input: &[f32], rows: usize, step: usize) {
    let lanes = &mut [F::start(); COLUMNS][..totals.len()];
    for first in (0..rows).step_by(AFRESH) {
        lanes.fill(F::start());
        for row in first..rows.min(first + AFRESH) {
            add_terms::<F>(lanes, &input[row * step..]);
        }
        for (total, &lane) in totals.iter_mut().zip(&*lanes) {
            *total = F::combine(*total, lane);
        }
    }
}

#[inline(always)]
fn add_terms<F: Fold>(totals: &mut [f32], row: &[f32]) {
    for (total, &x) in totals.iter_mut().zip(row) {
        *total = F::combine(*total, F::term(x));
    }
}

#[inline(always)]
fn fold_row<F: Fold>(row: &[f32]) -> f32 {
    let (chunks, rest) = row.as_chunks::<LANES>();
    let mut total = F::start();
    for chunks in chunks.chunks(AFRESH) {
        let mut lanes = [F::start(); LANES];
        for chunk in chunks {
            add_terms::<F>(&mut lanes, chunk);
        }
        total = F::combine(total, combine_lanes::<F>(&lanes));
    }
    for &x in rest {
        total = F::combine(total, F::term(x));
    }
    total
}

/// Not inlined, or the compiler narrows the caller's vectors to suit the last steps here.
#[inline(never)]
fn combine_lanes<F: Fold>(lanes: &[f32; LANES]) -> f32 {
    let quarters: [f32; 4] = std::array::from_fn(|i| {
        let pair = |at: usize| F::combine(lanes[at + i], lanes[at + 4 + i]);
        F::combine(F::combine(pair(0), pair(8)), F::combine(pair(16), pair(24)))
    });
    F::combine(F::combine(quarters[0], quarters[2]), F::combine(quarters[1], quarters[3]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reduce::folds::{L1, L2, Max, Mean, Min, Sum};
    use crate::support::testing::{Random, cpus, eighths, indices, offset};

    fn check<F: Fold>(shape: [usize; 4], input: &[f32], reference: fn(&[f32]) -> f32) {
        for mask in 0..16 {
            let axes: Vec<i64> = (0..4).filter(|axis| mask >> axis & 1 == 1).collect();
            let mut kept = shape;
            axes.iter().for_each(|&axis| kept[axis as usize] = 1);
            let mut members = vec![vec![]; kept.iter().product()];
            indices(&shape).zip(input).for_each(|(at, &x)| members[offset(&at, &kept)].push(x));
            let groups = Groups::new(&shape, AxisSet::new(&axes, 4).unwrap());
            for (cpu, reduce) in cpus().flat_map(|c| {
                [
                    (c, vectorised::<F> as Loop),
                    (c, |c, g, i, o| plain::<F, _>(c, g, F::start(), i, o)),
                ]
            }) {
                let mut out = vec![7.0; members.len()];
                reduce(cpu, &groups, input, &mut out).unwrap();
                for (found, expected) in out.into_iter().zip(members.iter().map(|m| reference(m))) {
                    let same = found == expected || found.is_nan() && expected.is_nan();
                    assert!(same, "{axes:?} of {shape:?}: {found} for {expected}");
                }
            }
        }
    }

    type Loop = fn(Cpu<'_>, &Groups, &[f32], &mut [f32]) -> Result<()>;

    #[test]
    fn every_set_of_axes_matches_plain_indexing() {
        fn extreme(x: &[f32], start: f32, choose: fn(f32, f32) -> f32) -> f32 {
            if x.iter().any(|x| x.is_nan()) {
                f32::NAN
            } else {
                x.iter().copied().fold(start, choose)
            }
        }
        let mut shapes =
            vec![[1, 1, 1, 1], [2, 3, 5, 67], [3, 1, 33, 1], [2, 0, 3, 2], [3, 5, 7, 401]];
        shapes.extend(
            Random::cases(20).map(|mut random| [3, 3, 9, 40].map(|most| random.size(most))),
        );
        for (shape, mut random) in shapes.into_iter().zip(Random::cases(u64::MAX)) {
            let input = &random.floats(&shape);
            check::<Sum>(shape, input, |x| x.iter().sum());
            check::<Mean>(shape, input, |x| x.iter().sum::<f32>() / x.len().max(1) as f32);
            check::<Max>(shape, input, |x| extreme(x, f32::NEG_INFINITY, f32::max));
            check::<Min>(shape, input, |x| extreme(x, f32::INFINITY, f32::min));
            check::<L1>(shape, input, |x| x.iter().map(|x| x.abs()).sum());
            check::<L2>(shape, input, |x| x.iter().map(|x| x * x).sum::<f32>().sqrt());
        }
    }

    #[test]
    fn a_nan_anywhere_is_the_maximum() {
        for position in 0..70 {
            let mut row = eighths(&[70], 4);
            row[position] = f32::NAN;
            assert!(fold_row::<Max>(&row).is_nan(), "at {position}");
        }
    }
}
