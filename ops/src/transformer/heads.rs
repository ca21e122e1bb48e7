//! Where attention finds its operands, and how it adds keys and values to a cache.

use std::ops::Range;

use opweave_plugin::{Call, Result};

use crate::support::cpu::Cpu;
use crate::support::staged::add;
use crate::support::{shape, wide};

/// A row of consecutive elements for each sample, head and token.
#[derive(Clone, Copy, Default)]
pub(super) struct Heads<'a> {
    data: &'a [f32],
    steps: [usize; 3],
}

impl<'a> Heads<'a> {
    /// For a batch, heads, tokens and the elements of a row.
    pub(super) fn outside(data: &'a [f32], shape: &[usize]) -> Self {
        let strides = shape::strides(shape);
        Self { data, steps: [strides[0], strides[1], strides[2]] }
    }

    /// For a batch, tokens and columns, in which heads of `len` elements start at `first`.
    pub(super) fn inside(data: &'a [f32], shape: &[usize], first: usize, len: usize) -> Self {
        let strides = shape::strides(shape);
        Self { data: data.get(first..).unwrap_or(&[]), steps: [strides[0], len, strides[1]] }
    }

    /// An input in either layout, with heads of `len` elements. One that is omitted has no rows.
    pub(super) fn input(call: &'a Call<'_>, index: usize, len: usize) -> Result<Self> {
        let Some(data) = wide::optional(call, index)? else { return Ok(Self::default()) };
        Ok(match call.shape(index)? {
            shape @ [_, _, _] => Self::inside(data, shape, 0, len),
            shape => Self::outside(data, shape),
        })
    }

    /// The distance between the rows of a head.
    pub(super) fn step(&self) -> usize {
        self.steps[2]
    }

    /// All from the start of a row on.
    #[inline(always)]
    pub(super) fn from(&self, [sample, head, token]: [usize; 3]) -> &'a [f32] {
        let start = sample * self.steps[0] + head * self.steps[1] + token * self.steps[2];
        self.data.get(start..).unwrap_or(&[])
    }

    /// Copies rows of `len` elements to the start of `to`.
    pub(super) fn copy(
        &self,
        [sample, head]: [usize; 2],
        rows: Range<usize>,
        len: usize,
        to: &mut [f32],
    ) {
        for (token, to) in rows.zip(to.chunks_exact_mut(len.max(1))) {
            to.copy_from_slice(&self.from([sample, head, token])[..len]);
        }
    }
}

/// Fills a cache, with the heads outside. Each sample gets the rows that `rows` names of each of
/// the parts, and then zeros.
pub(super) fn join<'c>(
    cpu: Cpu<'_>,
    parts: [Heads<'_>; 2],
    rows: &(dyn Fn(usize) -> [Range<usize>; 2] + Sync),
    shape @ [_, heads, capacity, len]: [usize; 4],
    cache: &'c mut [f32],
) -> Result<Heads<'c>> {
    let unit = capacity * len;
    cpu.split(cache, unit, 1, &|start, cache| {
        for (index, mut to) in (start / unit..).zip(cache.chunks_exact_mut(unit)) {
            let at = [index / heads, index % heads];
            for (part, rows) in parts.iter().zip(rows(at[0])) {
                let to = to.split_off_mut(..rows.len() * len).expect("the capacity is checked");
                part.copy(at, rows, len, to);
            }
            to.fill(0.0);
        }
        Ok(())
    })?;
    Ok(Heads::outside(cache, &shape))
}

/// What is added to the scores, with which it broadcasts.
#[derive(Clone, Copy)]
pub(super) struct Bias<'a> {
    pub(super) data: &'a [f32],
    pub(super) steps: [usize; 4],
}

impl<'a> Bias<'a> {
    pub(super) fn new(data: &'a [f32], shape: &[usize]) -> Self {
        Self { data, steps: shape::broadcast_steps(shape) }
    }

    pub(super) fn input(call: &'a Call<'_>, index: usize) -> Result<Option<Self>> {
        let data = wide::optional(call, index)?;
        data.map(|data| Ok(Self::new(data, call.shape(index)?))).transpose()
    }

    /// See [`AddBias`](super::attend::AddBias).
    pub(super) fn add(&self, [sample, head, query]: [usize; 3], first: usize, scores: &mut [f32]) {
        let row =
            &self.data[sample * self.steps[0] + head * self.steps[1] + query * self.steps[2]..];
        match self.steps[3] {
            0 => scores.iter_mut().for_each(|score| *score += row[0]),
            _ => add(scores, &row[first..]),
        }
    }
}
