//! The loops of attention.
//!
//! A task takes one head, or a part of its queries. It packs that head's keys and values from where
//! they lie, and then goes through the queries in blocks whose scores never leave the cache.

use std::ops::Range;

use fearless_simd::{Level, dispatch};
use opweave_plugin::Result;

use crate::linalg::gemm::{self, Output};
use crate::linalg::interleave::to_panel;
use crate::linalg::operand::{Right, pack_panel, panel_width};
use crate::linalg::product::Product;
use crate::linalg::tile::{Rows, columns};
use crate::reduce::normalise;
use crate::support::cpu::{Core, Cpu, share};
use crate::support::shape;

/// The most queries of a block.
const BLOCK: usize = 36;

/// A tensor with its four axes in another order. It steps by 0 along an axis of size 1.
#[derive(Clone, Copy)]
pub(super) struct Strided<'a> {
    pub(super) data: &'a [f32],
    pub(super) steps: [usize; 4],
}

/// The steps of a [`Strided`]. A shape of lower rank gets axes of size 1 in front.
pub(super) fn steps(shape: &[usize], axes: [usize; 4]) -> [usize; 4] {
    let steps = shape::broadcast_steps::<4>(shape);
    axes.map(|axis| steps[axis])
}

impl<'a> Strided<'a> {
    /// From the start of a row on.
    #[inline(always)]
    fn row(&self, [batch, head]: [usize; 2], row: usize) -> &'a [f32] {
        let start = batch * self.steps[0] + head * self.steps[1] + row * self.steps[2];
        &self.data[start.min(self.data.len())..]
    }

    /// Calls `merge` with each element of `to` and the one of a row that belongs to it.
    #[inline(always)]
    fn merge_row(
        &self,
        head: [usize; 2],
        row: usize,
        to: &mut [f32],
        merge: impl Fn(&mut f32, f32),
    ) {
        match (self.row(head, row), self.steps[3]) {
            (from, 1) => to.iter_mut().zip(from).for_each(|(to, &from)| merge(to, from)),
            (from, step) => {
                to.iter_mut().enumerate().for_each(|(at, to)| merge(to, from[at * step]))
            }
        }
    }

    /// Packs one head's `k` by `n` matrix as a right operand.
    fn pack(&self, level: Level, head: [usize; 2], [k, n]: [usize; 2], packed: &mut [f32]) {
        let (matrix, [_, _, down, across]) = (self.row(head, 0), self.steps);
        dispatch!(level, simd => {
            let width = columns(simd);
            for (first, panel) in (0..n).step_by(width).zip(packed.chunks_exact_mut((k * width).max(1))) {
                let (from, count) = (&matrix[first * across..], width.min(n - first));
                match (down, across) {
                    (_, 1) => pack_panel(simd, Rows { first: from, step: down }, count, panel),
                    (1, _) => to_panel(simd, from, across, count, panel),
                    _ => panel.iter_mut().enumerate().for_each(|(at, to)| {
                        let (row, column) = (at / width, at % width);
                        *to = if column < count { from[row * down + column * across] } else { 0.0 };
                    }),
                }
            }
        });
    }
}

pub(super) struct Job<'a> {
    pub(super) q: Strided<'a>,
    pub(super) k: Strided<'a>,
    pub(super) v: Strided<'a>,
    pub(super) mask: Option<Strided<'a>>,
    pub(super) scale: f32,
    /// The batch, the heads, the queries and the width of a value.
    pub(super) result: [usize; 4],
    pub(super) depth: usize,
    pub(super) keys: usize,
    /// Where the result lies in the output. Its rows are consecutive.
    pub(super) out_steps: [usize; 4],
}

impl Job<'_> {
    pub(super) fn attend(&self, cpu: Cpu<'_>, out: &mut [f32]) -> Result<()> {
        let &Self { result: [batch, heads, queries, width], depth, keys, .. } = self;
        assert_eq!(out.len(), batch * heads * queries * width);
        if out.is_empty() || keys == 0 {
            out.fill(0.0);
            return Ok(());
        }
        let work =
            (batch * heads * queries).saturating_mul(keys).saturating_mul(4 + (depth + width) / 4);
        let (level, threads, out) = (cpu.level, cpu.threads_for(work), &Output::new(out));
        let parts = threads.div_ceil(batch * heads).min(queries);
        let padded = |len: usize| len.next_multiple_of(panel_width(level));
        // Whole cache lines, so that each buffer is aligned.
        let rooms = [
            (depth, padded(keys)),
            (keys, padded(width)),
            (BLOCK, keys),
            (BLOCK, depth),
            (BLOCK, width),
        ]
        .map(|(rows, columns)| rows.saturating_mul(columns).saturating_add(15) / 16 * 16);
        let room = rooms.into_iter().fold(0, usize::saturating_add);
        let core = cpu.core();
        cpu.for_each_with(batch * heads * parts, threads, room, &|task, mut room| {
            let rooms = rooms.map(|len| room.split_off_mut(..len).expect("`room` has counted it"));
            let (head, rows) = (task / parts, share(queries, parts, task % parts));
            // SAFETY: the output has the result's size, and no other task has these rows of this head.
            unsafe { self.attend_head(core, [head / heads, head % heads], rows, rooms, out) }
        })
    }

    /// # Safety
    /// `out` is the whole output, and nothing else uses this part of it meanwhile.
    unsafe fn attend_head(
        &self,
        core: Core<'_>,
        head: [usize; 2],
        rows: Range<usize>,
        [k, v, scores, q, sums]: [&mut [f32]; 5],
        out: &Output,
    ) -> Result<()> {
        let (cpu, &Self { result: [.., width], depth, keys, scale, .. }) = (core.alone(), self);
        let level = cpu.level;
        self.k.pack(level, head, [depth, keys], k);
        self.v.pack(level, head, [keys, width], v);
        for first in rows.clone().step_by(BLOCK) {
            core.check()?;
            let count = BLOCK.min(rows.end - first);
            let (q, scores) = (&mut q[..count * depth], &mut scores[..count * keys]);
            dispatch!(level, _ => for (row, q) in (first..).zip(q.chunks_exact_mut(depth.max(1))) {
                self.q.merge_row(head, row, q, |to, from| *to = from * scale);
            });
            gemm::multiply(cpu, &Product::single(count, depth, keys), q, Right::Packed(k), scores)?;
            if let Some(mask) = &self.mask {
                dispatch!(level, _ => for (row, scores) in (first..).zip(scores.chunks_exact_mut(keys)) {
                    mask.merge_row(head, row, scores, |to, from| *to += from);
                });
            }
            normalise::vectorised::<false>(level, scores, keys, 1);
            let sums = &mut sums[..count * width];
            gemm::multiply(
                cpu,
                &Product::single(count, keys, width),
                scores,
                Right::Packed(v),
                sums,
            )?;
            for (row, sums) in (first..).zip(sums.chunks_exact(width)) {
                let start = head[0] * self.out_steps[0]
                    + head[1] * self.out_steps[1]
                    + row * self.out_steps[2];
                // SAFETY: the caller's promise.
                unsafe { out.slice(start, width) }.copy_from_slice(sums);
            }
        }
        Ok(())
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
            let [batch, heads] = [random.size(2), random.size(3)];
            let [queries, keys] = [(); 2].map(|()| random.pick(&[1, 5, 16, 37, 75]));
            let [depth, width] = [(); 2].map(|()| random.pick(&[1, 3, 16, 35]));
            let q = Operand::new(&mut random, [batch, heads, queries, depth], 3);
            let k = Operand::new(&mut random, [batch, heads, depth, keys], 2);
            let v = Operand::new(&mut random, [batch, heads, keys, width], 2);
            let mask = Operand::new(&mut random, [batch, heads, queries, keys], 4);
            let attend = |index: Vec<usize>| {
                let [b, h, i] = index[..] else { unreachable!() };
                let dot =
                    |j| (0..depth).map(|d| q.at([b, h, i, d]) * k.at([b, h, d, j])).sum::<f64>();
                let scores: Vec<_> =
                    (0..keys).map(|j| dot(j) / 32.0 + mask.at([b, h, i, j])).collect();
                let most = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
                let powers: Vec<_> = scores.iter().map(|score| (score - most).exp()).collect();
                let (total, v) = (powers.iter().sum::<f64>(), &v);
                (0..width).map(move |x| {
                    (0..keys).map(|j| powers[j] / total * v.at([b, h, j, x])).sum::<f64>() as f32
                })
            };
            let expected: Vec<_> = indices(&[batch, heads, queries]).flat_map(attend).collect();
            let result = [batch, heads, queries, width];
            let out_steps = steps(&result, [0, 1, 2, 3]);
            let ([q, k, v], mask) = ([&q, &k, &v].map(Operand::strided), Some(mask.strided()));
            let job = Job { q, k, v, mask, scale: 1.0 / 32.0, result, depth, keys, out_steps };
            for cpu in cpus() {
                let mut out = vec![7.0; expected.len()];
                job.attend(cpu, &mut out).unwrap();
                assert_close(&out, &expected, 1e-5, (result, depth, keys, cpu.level));
            }
        }
    }
}
