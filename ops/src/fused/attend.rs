//! The loops of attention.
//!
//! A task takes one head of keys and values, with all or some of the queries of every head that
//! shares it. It goes through those queries in blocks whose scores never leave the cache. For more
//! than a few queries, it first packs the keys and values.

use std::ops::Range;

use opweave_plugin::Result;

use crate::linalg::gemm::{self, FEW_ROWS};
use crate::linalg::operand::{Panels, Right, pack, pack_columns};
use crate::linalg::product::Product;
use crate::linalg::tile::Rows;
use crate::reduce::normalise;
use crate::simd::{Level, dispatch};
use crate::support::cpu::{Core, Cpu, share};
use crate::support::parts::Parts;
use crate::support::shape;

/// The most queries of a block.
const BLOCK: usize = 72;

/// A tensor with its four axes in another order. It steps by 0 along an axis of size 1.
#[derive(Clone, Copy)]
pub(super) struct Strided<'a, T = f32> {
    pub(super) data: &'a [T],
    pub(super) steps: [usize; 4],
}

/// The steps of a [`Strided`]. A shape of lower rank gets axes of size 1 in front.
pub(super) fn steps(shape: &[usize], axes: [usize; 4]) -> [usize; 4] {
    let steps = shape::broadcast_steps::<4>(shape);
    axes.map(|axis| steps[axis])
}

impl<'a, T: Copy> Strided<'a, T> {
    /// From the start of a row on.
    #[inline(always)]
    fn row(&self, [batch, head, row]: [usize; 3]) -> &'a [T] {
        let start = batch * self.steps[0] + head * self.steps[1] + row * self.steps[2];
        &self.data[start.min(self.data.len())..]
    }

    /// Calls `merge` with each element of `to` and the one of a row that belongs to it.
    #[inline(always)]
    fn merge_row(&self, row: [usize; 3], to: &mut [f32], merge: impl Fn(&mut f32, T)) {
        match (self.row(row), self.steps[3]) {
            (from, 1) => to.iter_mut().zip(from).for_each(|(to, &from)| merge(to, from)),
            (from, step) => {
                to.iter_mut().enumerate().for_each(|(at, to)| merge(to, from[at * step]))
            }
        }
    }
}

impl<'a> Strided<'a> {
    /// One head's `k` by `n` matrix as a right operand for this many rows, packed if that pays.
    fn right<'r>(
        &self,
        level: Level,
        [batch, head]: [usize; 2],
        [rows, k, n]: [usize; 3],
        room: &'r mut [f32],
    ) -> Right<'r>
    where
        'a: 'r,
    {
        let (first, [_, _, down, across]) = (self.row([batch, head, 0]), self.steps);
        match (down, across) {
            (step, 1) if rows <= FEW_ROWS => return Right::Rows(Rows { first, step }),
            (1, step) if rows <= FEW_ROWS => return Right::Columns(Rows { first, step }),
            (step, 1) => pack(level, Rows { first, step }, [k, n], room),
            (1, step) => pack_columns(level, Rows { first, step }, [k, n], room),
            _ => Panels::new(level, n)
                .fill(k, room, |row, column| first[row * down + column * across]),
        }
        Right::Packed(room)
    }
}

/// Replaces the scores at which a condition has one of its values.
#[derive(Clone, Copy)]
pub(super) struct Replacement<'a> {
    pub(super) condition: Strided<'a, bool>,
    pub(super) when: bool,
    pub(super) score: f32,
}

pub(super) struct Job<'a> {
    pub(super) q: Strided<'a>,
    pub(super) k: Strided<'a>,
    pub(super) v: Strided<'a>,
    /// How many consecutive heads share one head of keys and values.
    pub(super) members: usize,
    pub(super) scale: f32,
    /// What happens to the scaled scores, in this order.
    pub(super) replacement: Option<Replacement<'a>>,
    pub(super) mask: Option<Strided<'a>>,
    /// Whether weights that are NaN become 0.
    pub(super) clears_nan: bool,
    /// The batch, the heads, the queries and the width of a value.
    pub(super) result: [usize; 4],
    pub(super) depth: usize,
    pub(super) keys: usize,
    /// Where the result lies in the output. Its rows are consecutive.
    pub(super) out_steps: [usize; 4],
}

impl Job<'_> {
    pub(super) fn attend(&self, cpu: Cpu<'_>, out: &mut [f32]) -> Result<()> {
        let &Self { result: [batch, heads, queries, width], depth, keys, members, .. } = self;
        assert_eq!(out.len(), batch * heads * queries * width);
        if out.is_empty() || keys == 0 {
            out.fill(0.0);
            return Ok(());
        }
        let (groups, rows) = (heads / members, members * queries);
        let work = (batch * groups * rows.max(FEW_ROWS))
            .saturating_mul(keys)
            .saturating_mul(4 + (depth + width) / 4);
        let (level, threads, out) = (cpu.level, cpu.threads_for(work), &Parts::new(out));
        // Few groups are divided so that each thread gets as many parts.
        let divides = batch * groups < 4 * threads && !(batch * groups).is_multiple_of(threads);
        let parts = if divides { threads.min(rows) } else { 1 };
        let (block, packed) = (BLOCK.min(rows), |k, n| Panels::new(level, n).len(k));
        // Whole cache lines, so that each buffer is aligned.
        let rooms = [
            packed(depth, keys),
            packed(keys, width),
            block.saturating_mul(keys),
            block * depth,
            block * width,
        ]
        .map(|len| len.saturating_add(15) / 16 * 16);
        let (room, core) = (rooms.into_iter().fold(0, usize::saturating_add), cpu.core());
        cpu.for_each_with(batch * groups * parts, threads, room, &|task, mut room| {
            let rooms = rooms.map(|len| room.split_off_mut(..len).expect("`room` has counted it"));
            let (group, rows) = (task / parts, share(rows, parts, task % parts));
            // SAFETY: no other task has these rows of this group.
            unsafe { self.attend_group(core, [group / groups, group % groups], rows, rooms, out) }
        })
    }

    /// The rows of a group count its queries fastest.
    ///
    /// # Safety
    /// Nothing else uses these rows of `out` meanwhile.
    unsafe fn attend_group(
        &self,
        core: Core<'_>,
        head @ [sample, group]: [usize; 2],
        rows: Range<usize>,
        [k, v, scores, q, sums]: [&mut [f32]; 5],
        out: &Parts<'_, f32>,
    ) -> Result<()> {
        let (cpu, &Self { result: [.., queries, width], depth, keys, scale, .. }) =
            (core.alone(), self);
        let position = |row: usize| [sample, group * self.members + row / queries, row % queries];
        let k = self.k.right(cpu.level, head, [self.members * queries, depth, keys], k);
        let v = self.v.right(cpu.level, head, [self.members * queries, keys, width], v);
        for first in rows.clone().step_by(BLOCK) {
            core.check()?;
            let count = BLOCK.min(rows.end - first);
            let (q, scores) = (&mut q[..count * depth], &mut scores[..count * keys]);
            dispatch!(cpu.level, _ => for (row, q) in (first..).zip(q.chunks_exact_mut(depth.max(1))) {
                self.q.merge_row(position(row), q, |to, from| *to = from * scale);
            });
            gemm::multiply(cpu, &Product::single(count, depth, keys), q, k, scores)?;
            for (row, scores) in (first..).zip(scores.chunks_exact_mut(keys)) {
                self.weigh(cpu.level, position(row), scores);
            }
            let sums = &mut sums[..count * width];
            gemm::multiply(cpu, &Product::single(count, keys, width), scores, v, sums)?;
            for (row, sums) in (first..).zip(sums.chunks_exact(width)) {
                let start =
                    position(row).iter().zip(self.out_steps).map(|(at, step)| at * step).sum();
                // SAFETY: the caller's promise.
                unsafe { out.slice(start, width) }.copy_from_slice(sums);
            }
        }
        Ok(())
    }

    /// Turns the scores of a query into weights.
    fn weigh(&self, level: Level, row: [usize; 3], scores: &mut [f32]) {
        dispatch!(level, _ => {
            if let Some(Replacement { condition, when, score }) = self.replacement {
                condition.merge_row(row, scores, |to, holds| *to = if holds == when { score } else { *to });
            }
            if let Some(mask) = self.mask {
                mask.merge_row(row, scores, |to, from| *to += from);
            }
        });
        normalise::vectorised::<false>(level, scores, scores.len(), 1);
        // If one is NaN, all are.
        if self.clears_nan && scores[0].is_nan() {
            scores.fill(0.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::testing::{Random, assert_close, cpus, indices, offset};

    /// Random elements in a random order of axes, and what they are at each index of `shape`.
    struct Operand {
        data: Vec<f32>,
        stored: [usize; 4],
        axes: [usize; 4],
    }

    impl Operand {
        fn new(random: &mut Random, mut shape: [usize; 4], broadcasts: usize) -> Self {
            shape[..broadcasts].iter_mut().for_each(|size| *size = random.pick(&[*size, *size, 1]));
            let axes = random.pick(&[
                [0, 1, 2, 3],
                [0, 2, 1, 3],
                [0, 2, 3, 1],
                [0, 1, 3, 2],
                [3, 2, 1, 0],
            ]);
            let mut stored = [0; 4];
            axes.iter().zip(shape).for_each(|(&axis, size)| stored[axis] = size);
            Self { data: random.floats(&stored), stored, axes }
        }

        fn at(&self, index: [usize; 4]) -> f64 {
            let mut stored = [0; 4];
            self.axes.iter().zip(index).for_each(|(&axis, at)| stored[axis] = at);
            self.data[offset(&stored, &self.stored)].into()
        }

        fn strided(&self) -> Strided<'_> {
            Strided { data: &self.data, steps: steps(&self.stored, self.axes) }
        }
    }

    #[test]
    fn every_layout_and_broadcast_matches_the_definition() {
        for mut random in Random::cases(60) {
            let [batch, groups, members] =
                [random.size(2), random.size(3), random.pick(&[1, 1, 3])];
            let (heads, clears_nan) = (groups * members, random.pick(&[false, true]));
            let [queries, keys] = [(); 2].map(|()| random.pick(&[1, 5, 16, 37, 75]));
            let [depth, width] = [(); 2].map(|()| random.pick(&[1, 3, 16, 35]));
            let q = Operand::new(&mut random, [batch, heads, queries, depth], 3);
            let k = Operand::new(&mut random, [batch, groups, depth, keys], 2);
            let v = Operand::new(&mut random, [batch, groups, keys, width], 2);
            let mask = Operand::new(&mut random, [batch, heads, queries, keys], 4);
            let (hidden, when): (Vec<_>, _) =
                ((0..keys).map(|_| random.below(4) == 0).collect(), random.pick(&[false, true]));
            let attend = |index: Vec<usize>| {
                let [b, h, i] = index[..] else { unreachable!() };
                let dot = |j| {
                    (0..depth)
                        .map(|d| q.at([b, h, i, d]) * k.at([b, h / members, d, j]))
                        .sum::<f64>()
                };
                let scores: Vec<_> =
                    (0..keys).map(|j| if hidden[j] == when { -2.0 } else { dot(j) / 32.0 } + mask.at([b, h, i, j])).collect();
                let most = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
                let powers: Vec<_> = scores.iter().map(|score| (score - most).exp()).collect();
                let (total, v) = (powers.iter().sum::<f64>(), &v);
                (0..width).map(move |x| {
                    let weight = |j: usize| {
                        if clears_nan && total.is_nan() { 0.0 } else { powers[j] / total }
                    };
                    (0..keys).map(|j| weight(j) * v.at([b, h / members, j, x])).sum::<f64>() as f32
                })
            };
            let expected: Vec<_> = indices(&[batch, heads, queries]).flat_map(attend).collect();
            let result = [batch, heads, queries, width];
            let out_steps = steps(&result, [0, 1, 2, 3]);
            let ([q, k, v], mask) = ([&q, &k, &v].map(Operand::strided), Some(mask.strided()));
            let condition = Strided { data: &hidden, steps: [0, 0, 0, 1] };
            let (scale, replacement) =
                (1.0 / 32.0, Some(Replacement { condition, when, score: -2.0 }));
            let job = Job {
                q,
                k,
                v,
                members,
                scale,
                replacement,
                mask,
                clears_nan,
                result,
                depth,
                keys,
                out_steps,
            };
            for cpu in cpus() {
                let mut out = vec![7.0; expected.len()];
                job.attend(cpu, &mut out).unwrap();
                assert_close(&out, &expected, 1e-5, (result, depth, keys, cpu.level));
            }
        }
    }
}
