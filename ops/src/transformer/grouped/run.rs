//! The kernel: where each sample's tokens lie in the cache, and what they see.

use opweave_plugin::{Call, Kernel, Result, ensure};
use smallvec::SmallVec;

use super::{BIAS, COS, Grouped, LAST_KEYS, PAST, POSITIONS, QUERY_LENGTHS, SCORES, SINKS};
use crate::support::cpu::Cpu;
use crate::support::inputs::{Inputs, sizes};
use crate::support::staged::Staged;
use crate::support::wide;
use crate::transformer::angles::Angles;
use crate::transformer::attend::{Extents, Job};
use crate::transformer::heads::{Bias, Heads, join};

/// The tokens of one sample. Places count from its very first token.
#[derive(Clone, Copy)]
struct Tokens {
    /// The place of the first query.
    first: usize,
    /// How many there are in all, without padding.
    total: usize,
    /// The place of the first that the past holds.
    oldest: usize,
    /// How many rows the cache takes from the past, and from the new keys.
    kept: usize,
    added: usize,
}

impl Grouped {
    /// How many of a sample's last tokens a cache holds. One that slides is emptied down to the
    /// window whenever it overflows.
    fn resident(&self, total: usize, capacity: usize) -> usize {
        match self.window.filter(|_| self.slides && total > capacity) {
            Some(window) => window + (total - capacity - 1) % (capacity - window + 1),
            None => total,
        }
    }

    fn tokens(
        &self,
        call: &Call<'_>,
        extents: &Extents<usize>,
        capacity: usize,
    ) -> Result<SmallVec<[Tokens; 4]>> {
        let (queries, lengths) = (extents.queries, wide::optional::<i32>(call, QUERY_LENGTHS)?);
        let held = if call.has_input(PAST[0]) { call.shape(PAST[0])?[2] } else { 0 };
        let adds = !call.has_input(1) || call.shape(1)?[1] > 0;
        let columns = if call.has_input(BIAS) { call.shape(BIAS)?[3] } else { 1 };
        let tokens = |(index, &last): (usize, &i32)| {
            let total = usize::try_from(i64::from(last) + 1).unwrap_or(usize::MAX);
            let new = lengths.map_or(queries.min(total), |lengths| lengths[index] as usize);
            // Only a prompt may be padded without saying so.
            let is_whole = lengths.is_some() || new == queries || queries == extents.keys;
            let fits = last >= -1 && new <= queries.min(total) && is_whole;
            ensure!(
                fits,
                "at index {index}, a last key of {last} does not suit the {queries} new tokens"
            );
            let before = if adds { total - new } else { total };
            let (kept, added) =
                (self.resident(before, capacity), if lengths.is_some() { new } else { queries });
            let added = if adds { added } else { 0 };
            let room = if SCORES < call.num_outputs() { extents.keys } else { capacity };
            let fits = kept <= held && (self.slides || kept + added <= room);
            ensure!(
                fits,
                "index {last} is out of range for a cache that grows from {held} to {room} keys"
            );
            ensure!(
                columns == 1 || total <= columns,
                "index {last} is out of range for the {columns} columns of `attention_bias`"
            );
            let (first, oldest) = (total - new, before - kept);
            let is_held = (first + 1).saturating_sub(self.window.unwrap_or(usize::MAX)) >= oldest;
            ensure!(is_held, "at index {index}, the cache has dropped keys that the queries see");
            Ok(Tokens { first, total, oldest, kept, added })
        };
        call.input(LAST_KEYS)?.data()?.iter().enumerate().map(tokens).collect()
    }

    /// The queries and the new keys and values, turned if they are to be.
    fn operands<'c>(
        &self,
        call: &'c Call<'_>,
        extents: &Extents<usize>,
        tokens: &[Tokens],
    ) -> Result<[Heads<'c>; 3]> {
        let &Extents { batch, heads, groups, queries, depth, .. } = extents;
        let operand = |index: usize, first: usize| -> Result<_> {
            let (index, first) = if call.has_input(1) { (index, 0) } else { (0, first * depth) };
            Ok(Heads::inside(wide::input(call, index)?, call.shape(index)?, first, depth))
        };
        let mut operands = [operand(0, 0)?, operand(1, heads)?, operand(2, heads + groups)?];
        let Some(is_interleaved) = self.rotation.filter(|_| batch * queries * depth > 0) else {
            return Ok(operands);
        };
        let ids = wide::optional::<i64>(call, POSITIONS)?;
        let is_prompt = queries == extents.keys && !call.has_input(QUERY_LENGTHS);
        let position = |token: usize| match (ids, tokens[token / queries], token % queries) {
            (Some(ids), _, query) if is_prompt => ids[0].saturating_add(query as i64),
            (Some(ids), ..) => ids[token],
            (None, Tokens { first, total, .. }, query) if first + query < total || first == 0 => {
                (first + query) as i64
            }
            _ => 0,
        };
        let angles = Angles::new(call, COS, batch * queries, is_interleaved, &position)?;
        let turned = if tokens.iter().any(|tokens| tokens.added > 0) { 2 } else { 1 };
        for (operand, heads) in operands.iter_mut().zip([heads, groups]).take(turned) {
            let (from, all) = (*operand, call.scratch(batch * queries * heads * depth)?);
            Cpu::of(call).split(all, depth, 2, &|start, rows| {
                for (row, to) in (start / depth..).zip(rows.chunks_exact_mut(depth)) {
                    let token = row / heads;
                    to.copy_from_slice(
                        &from.from([token / queries, row % heads, token % queries])[..depth],
                    );
                    angles.turn(token, to);
                }
                Ok(())
            })?;
            *operand = Heads::inside(all, &[batch, queries, heads * depth], 0, depth);
        }
        Ok(operands)
    }
}

impl Kernel for Grouped {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, dtype, shapes) = (Cpu::of(call), call.dtype(0)?, self.check(Inputs::Call(call))?);
        let (mut extents, shape @ [batch, groups, capacity, depth]) =
            (shapes.extents.sizes()?, sizes(shapes.cache)?);
        let tokens = &self.tokens(call, &extents, capacity)?[..];
        let mut operands = self.operands(call, &extents, tokens)?;
        let has_scores = SCORES < call.num_outputs();
        if !has_scores {
            extents.keys =
                tokens.iter().map(|tokens| tokens.kept + tokens.added).max().unwrap_or(0);
        }

        let cache = |index| Staged::new(call, index, dtype, &shapes.cache);
        let mut caches = [cache(1)?, cache(2)?];
        for ((cache, operand), past) in caches.iter_mut().zip(&mut operands[1..]).zip(PAST) {
            let parts = [Heads::input(call, past, 0)?, *operand];
            let rows = |sample: usize| [0..tokens[sample].kept, 0..tokens[sample].added];
            if !self.slides {
                *operand = join(cpu, parts, &rows, shape, cache.data)?;
                continue;
            }
            // The queries may need keys that the cache is about to drop.
            let longer = sizes([batch, groups, extents.keys, depth].map(Into::into))?;
            *operand = join(cpu, parts, &rows, longer, call.scratch(longer.iter().product())?)?;
            let rows = |sample: usize| {
                let Tokens { total, oldest, .. } = tokens[sample];
                [
                    (total - self.resident(total, capacity)).saturating_sub(oldest)..total - oldest,
                    0..0,
                ]
            };
            join(cpu, [*operand; 2], &rows, shape, cache.data)?;
        }

        let sinks = match wide::optional(call, SINKS)? {
            None if self.is_smooth && !tokens.is_empty() => {
                let zeros = call.scratch(self.heads)?;
                zeros.fill(0.0);
                Some(&*zeros)
            }
            sinks => sinks,
        };
        let visible = |sample: usize, query: usize| {
            let Tokens { first, total, oldest, .. } = tokens[sample];
            let end = if self.is_causal { first + query + 1 } else { total };
            let start = self.window.map_or(0, |window| end.saturating_sub(window));
            start.saturating_sub(oldest)..end.min(total).saturating_sub(oldest)
        };
        let bias = Bias::input(call, BIAS)?;
        let job = Job {
            extents,
            operands,
            scale: self.scale,
            softcap: self.softcap,
            visible: &visible,
            bias: &|at, first, scores| {
                bias.iter().for_each(|it| it.add(at, first + tokens[at[0]].oldest, scores))
            },
            sinks,
            heads_inside: true,
        };
        let y = Staged::new(call, 0, dtype, &shapes.y)?;
        let mut scores = has_scores
            .then(|| Staged::new(call, SCORES, dtype, &shapes.extents.scores()))
            .transpose()?;
        job.attend(cpu, y.data, scores.as_mut().map(|scores| (self.stage, &mut *scores.data)))?;
        [y].into_iter().chain(caches).chain(scores).try_for_each(|output| output.finish(call))
    }
}
