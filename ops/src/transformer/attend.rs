//! The loops that all attention operators share.
//!
//! A task takes one head of keys and values, with all or some of the queries of every head that
//! shares it. It packs the keys once, and then goes through those queries in blocks, each of which
//! is multiplied only by the keys that one of its queries may see.

use std::ops::Range;

use opweave_plugin::{Dim, Result};

use super::heads::Heads;
use crate::elementwise::map;
use crate::elementwise::unary::Tanh;
use crate::linalg::gemm::{self, FEW_ROWS};
use crate::linalg::operand::{Right, pack_columns, panel_width};
use crate::linalg::product::Product;
use crate::linalg::tile::Rows;
use crate::reduce::normalise;
use crate::support::cpu::{Core, Cpu, share};
use crate::support::inputs::sizes;
use crate::support::parts::Parts;

/// The most queries of a block.
const BLOCK: usize = 36;

/// The sizes of one attention.
#[derive(Clone, Copy)]
pub(super) struct Extents<T> {
    pub(super) batch: T,
    pub(super) heads: T,
    /// The heads of the keys and values. Each serves as many consecutive heads of queries.
    pub(super) groups: T,
    pub(super) queries: T,
    /// Those of the past too.
    pub(super) keys: T,
    /// The elements of a query or a key.
    pub(super) depth: T,
    /// The elements of a value.
    pub(super) width: T,
}

impl<T: Copy> Extents<T> {
    /// The shapes of all keys and of all values, with the heads outside.
    pub(super) fn caches(&self) -> [[T; 4]; 2] {
        [self.depth, self.width].map(|len| [self.batch, self.groups, self.keys, len])
    }

    pub(super) fn scores(&self) -> [T; 4] {
        [self.batch, self.heads, self.queries, self.keys]
    }
}

impl Extents<Dim> {
    /// The sizes of a run. No tensor's product of them overflows.
    pub(super) fn sizes(&self) -> Result<Extents<usize>> {
        let [batch, heads, queries, keys] = sizes(self.scores())?;
        let [.., depth] = sizes([self.batch, self.heads, self.queries, self.depth])?;
        let [.., width] = sizes([self.batch, self.heads, self.queries, self.width])?;
        let [[_, groups, ..], _] = [sizes(self.caches()[0])?, sizes(self.caches()[1])?];
        Ok(Extents { batch, heads, groups, queries, keys, depth, width })
    }
}

/// How far the scores have come when they are reported.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Scaled,
    Capped,
    /// With the bias, and with this number for each key that the query does not see.
    Masked(f32),
    Weights,
}

/// Adds to the scores of a sample, head and query, which start at the given key.
pub(super) type AddBias<'a> = dyn Fn([usize; 3], usize, &mut [f32]) + Sync + 'a;

pub(super) struct Job<'a> {
    pub(super) extents: Extents<usize>,
    /// The queries, keys and values.
    pub(super) operands: [Heads<'a>; 3],
    /// The factor of the scores, if it is not the usual one.
    pub(super) scale: Option<f32>,
    /// If it is positive, the scores are squashed to within this.
    pub(super) softcap: f32,
    /// The keys that a sample's query sees. With none, its result is 0.
    pub(super) visible: &'a (dyn Fn(usize, usize) -> Range<usize> + Sync),
    pub(super) bias: &'a AddBias<'a>,
    /// For each head, a score that takes part in the softmax but has no value.
    pub(super) sinks: Option<&'a [f32]>,
    /// Whether the result has the queries before the heads.
    pub(super) heads_inside: bool,
}

/// Where the tasks write.
struct Outputs<'a> {
    result: Parts<'a, f32>,
    scores: Option<(Stage, Parts<'a, f32>)>,
}

impl Job<'_> {
    /// Fills `out`, and `scores` with those of every query and key.
    pub(super) fn attend(
        &self,
        cpu: Cpu<'_>,
        out: &mut [f32],
        scores: Option<(Stage, &mut [f32])>,
    ) -> Result<()> {
        let Extents { batch, heads, groups, queries, keys, depth, width } = self.extents;
        let (all, scores) = (batch * heads * queries, scores.filter(|(_, it)| !it.is_empty()));
        assert!(
            out.len() == all * width && scores.as_ref().is_none_or(|it| it.1.len() == all * keys)
        );
        if keys == 0 || out.is_empty() && scores.is_none() {
            out.fill(0.0);
            return Ok(());
        }
        let work = (all * keys).saturating_mul(4 + depth / 4 + width / 4);
        let (threads, rows) = (cpu.threads_for(work), heads / groups * queries);
        let parts = threads.div_ceil(batch * groups).min(rows);
        let (block, padded) = (BLOCK.min(rows), keys.next_multiple_of(panel_width(cpu.level)));
        let copied = if self.operands[2].step() == width { 0 } else { keys };
        // Whole cache lines, so that each buffer is aligned.
        let rooms =
            [(depth, padded), (copied, width), (block, keys), (block, depth), (block, width)]
                .map(|(rows, columns)| rows.saturating_mul(columns).saturating_add(15) / 16 * 16);
        let room = rooms.into_iter().fold(0, usize::saturating_add);
        let scores = scores.map(|(stage, scores)| (stage, Parts::new(scores)));
        let (core, outputs) = (cpu.core(), &Outputs { result: Parts::new(out), scores });
        cpu.for_each_with(batch * groups * parts, threads, room, &|task, mut room| {
            let rooms = rooms.map(|len| room.split_off_mut(..len).expect("`room` has counted it"));
            let (group, rows) = (task / parts, share(rows, parts, task % parts));
            // SAFETY: the sizes are asserted above, and no other task has these rows of this group.
            unsafe {
                self.attend_group(core, [group / groups, group % groups], rows, rooms, outputs)
            }
        })
    }

    /// The rows of a group count its heads fastest.
    ///
    /// # Safety
    /// The outputs are whole, and nothing else uses these rows of them meanwhile.
    unsafe fn attend_group(
        &self,
        core: Core<'_>,
        [sample, group]: [usize; 2],
        rows: Range<usize>,
        [packed, copy, scores, scaled, sums]: [&mut [f32]; 5],
        outputs: &Outputs<'_>,
    ) -> Result<()> {
        let Extents { heads, groups, queries, keys, depth, width, .. } = self.extents;
        let (cpu, [q, k, v], members) = (core.alone(), self.operands, heads / groups);
        let (level, panel) = (cpu.level, panel_width(cpu.level));
        let scale = self.scale.unwrap_or((depth as f32).sqrt().recip());
        let position = |row: usize| [sample, group * members + row % members, row / members];
        let seen = |rows: Range<usize>| {
            let all = (rows.start / members..rows.end.div_ceil(members))
                .map(|query| (self.visible)(sample, query));
            let all = all.filter(|range| !range.is_empty());
            all.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
        };
        let scored = |rows| if outputs.scores.is_some() { 0..keys } else { seen(rows) };

        let span = scored(rows.clone());
        let keys_from = |key| Rows { first: k.from([sample, group, key]), step: k.step() };
        // Not by the rows of this task, or the rounding would depend on the threads.
        let packs = members * queries > FEW_ROWS;
        if packs {
            pack_columns(level, keys_from(span.start), [depth, span.len()], packed);
        }
        let values = match v.step() == width {
            true => v.from([sample, group, span.start]),
            false => {
                v.copy([sample, group], span.clone(), width, copy);
                copy
            }
        };
        for first in rows.clone().step_by(BLOCK) {
            core.check()?;
            let (block, count) = (first..rows.end.min(first + BLOCK), BLOCK.min(rows.end - first));
            let Range { start, end } = scored(block.clone());
            let skipped = start.saturating_sub(span.start) / panel * panel;
            // Whole panels, since the last one of a packed matrix is narrower.
            let end =
                span.end.min(span.start + end.saturating_sub(span.start).next_multiple_of(panel));
            let (start, len) = (span.start + skipped, end.saturating_sub(span.start + skipped));
            for (row, to) in block.clone().zip(scaled.chunks_exact_mut(depth.max(1))) {
                to.iter_mut().zip(q.from(position(row))).for_each(|(to, from)| *to = from * scale);
            }
            let (scores, sums) = (&mut scores[..count * len], &mut sums[..count * width]);
            let right = if packs {
                Right::Packed(&packed[skipped * depth..])
            } else {
                Right::Columns(keys_from(start))
            };
            gemm::multiply(cpu, &Product::single(count, depth, len), scaled, right, scores)?;
            for (row, scores) in block.clone().zip(scores.chunks_exact_mut(len.max(1))) {
                let at @ [_, head, query] = position(row);
                let report = outputs.scores.as_ref().map(|(stage, all)| {
                    // SAFETY: the caller's promise.
                    (*stage, unsafe {
                        all.slice(((sample * heads + head) * queries + query) * keys, keys)
                    })
                });
                self.weigh(cpu, at, start, scores, report);
            }
            // What no query sees may be padding, whose NaN must not meet even a weight of 0.
            let used =
                Some(seen(block.clone())).filter(|it| !it.is_empty()).unwrap_or(start..start);
            if used.len() < len {
                for row in 0..count {
                    let first = row * len + used.start - start;
                    scores.copy_within(first..first + used.len(), row * used.len());
                }
            }
            let right =
                Right::Plain(&values[(used.start - span.start) * width..][..used.len() * width]);
            gemm::multiply(cpu, &Product::single(count, used.len(), width), scores, right, sums)?;
            for (row, sums) in block.zip(sums.chunks_exact(width.max(1))) {
                let at = match (position(row), self.heads_inside) {
                    ([_, head, query], true) => (sample * queries + query) * heads + head,
                    ([_, head, query], false) => (sample * heads + head) * queries + query,
                };
                // SAFETY: the caller's promise.
                unsafe { outputs.result.slice(at * width, width) }.copy_from_slice(sums);
            }
        }
        Ok(())
    }

    /// Turns the scores of a query, which start at the key `first`, into weights.
    fn weigh(
        &self,
        cpu: Cpu<'_>,
        at @ [sample, head, query]: [usize; 3],
        first: usize,
        scores: &mut [f32],
        mut report: Option<(Stage, &mut [f32])>,
    ) {
        let hidden = if let Some((Stage::Masked(hidden), _)) = report { hidden } else { 0.0 };
        let mut reached = |stage, scores: &[f32]| {
            if let Some((_, to)) = report.as_mut().filter(|(wanted, _)| *wanted == stage) {
                to.copy_from_slice(scores);
            }
        };
        reached(Stage::Scaled, scores);
        if self.softcap > 0.0 {
            scores.iter_mut().for_each(|x| *x /= self.softcap);
            map::vectorised(Tanh {})(cpu.level, None, scores);
            scores.iter_mut().for_each(|x| *x *= self.softcap);
        }
        reached(Stage::Capped, scores);

        let visible = Some((self.visible)(sample, query)).filter(|range| !range.is_empty());
        let own = visible.map_or(0..0, |range| range.start - first..range.end - first);
        let hide = |scores: &mut [f32], value| {
            scores[..own.start].fill(value);
            scores[own.end..].fill(value);
        };
        if !own.is_empty() {
            (self.bias)(at, first + own.start, &mut scores[own.clone()]);
        }
        hide(scores, hidden);
        reached(Stage::Masked(hidden), scores);
        if hidden != 0.0 {
            hide(scores, 0.0);
        }

        let greatest = |scores: &[f32]| scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let own = &mut scores[own];
        if own.iter().all(|&score| score == f32::NEG_INFINITY) {
            own.fill(0.0);
        } else {
            let sink = self.sinks.map(|sinks| sinks[head] - greatest(own));
            normalise::vectorised::<false>(cpu.level, own, own.len(), 1);
            if let Some(sink) = sink {
                let rest = greatest(own).mul_add(sink.exp(), 1.0).recip();
                own.iter_mut().for_each(|weight| *weight *= rest);
            }
        }
        reached(Stage::Weights, scores);
    }
}
