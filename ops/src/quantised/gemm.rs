//! The product of 8-bit matrices, with exact 32-bit sums.
//!
//! For other families: make [`Weights`] in the kernel's constructor. In a call, take its
//! [`matrices`](Weights::matrices) once, [`quantise`] the floats on the left if need be, and then
//! [`multiply_scaled`], or [`multiply_rows`] for other results. These take no scratch memory, so they can be called in
//! a loop, or by a task that has only its own thread.
//!
//! A task gathers a few rows, which stay in the second cache, and runs [panels](super::tile) past them.

use std::ops::Range;

use opweave_plugin::{Call, DType, Node, Result};

use super::ending::{self, Ending, Finished, STRIP};
use super::packed::{self, Packed, Recipe};
pub(crate) use super::round::quantise;
use super::tile::{self, Line, PANEL, WHOLE_TILES, Word};
use crate::linalg::operand::Windows;
use crate::simd::{Level, dispatch};
use crate::support::cpu::{Cpu, share};
use crate::support::parts::Parts;
use crate::support::walk::{Axis, Walk};
use crate::support::wide;

/// The most rows of a task, and the bytes that they should take.
const TASK_ROWS: usize = 12 * WHOLE_TILES;
const TASK_BYTES: usize = 256 << 10;
/// How many multiply-adds take as long as one unit of [`Cpu::tasks_for`].
const PRODUCTS_PER_UNIT: usize = 12;

/// An `i8` or `u8` input whose last two axes are K by N matrices. A constant is packed once.
#[derive(Default)]
pub(crate) struct Weights {
    input: usize,
    is_transposed: bool,
    packed: Packed<u8>,
}

impl Weights {
    /// Releases a constant, of which calls can then read only the type and shape. If
    /// `is_transposed`, the matrices are given as N by K.
    pub(crate) fn new(node: &Node<'_>, input: usize, is_transposed: bool) -> Result<Self> {
        let mut weights = Self { input, is_transposed, packed: Packed::default() };
        if let Some(tensor) = packed::constant(node, input) {
            let layout = if is_transposed { "transposed quads" } else { "quads" };
            weights.packed = Packed::new(node, input, layout, weights.recipe(tensor.shape()))?;
        }
        Ok(weights)
    }

    /// The first matrix, from which [`Matrix::nth`] reaches the others.
    pub(crate) fn matrices<'c>(&'c self, call: &'c Call<'_>) -> Result<Matrix<'c>> {
        let (shape, dtype) = (call.shape(self.input)?, call.dtype(self.input)?);
        let (_, [k, n]) = self.sizes(shape);
        let packed = self.packed.get(call, self.input, self.recipe(shape))?;
        Ok(Matrix { packed, k, n, is_signed: dtype == DType::I8 })
    }

    /// The number of matrices, K and N. A vector is one column.
    fn sizes(&self, shape: &[usize]) -> (usize, [usize; 2]) {
        let &[ref batch @ .., rows, columns] = shape else {
            return (1, [shape.iter().product(), 1]);
        };
        let count = batch.iter().copied().fold(1, usize::saturating_mul);
        (count, if self.is_transposed { [columns, rows] } else { [rows, columns] })
    }

    fn recipe(&self, shape: &[usize]) -> Recipe<'static, u8> {
        let (count, [k, n]) = self.sizes(shape);
        let (len, [down, across]) =
            (tile::packed_len(k, n), if self.is_transposed { [1, k] } else { [n, 1] });
        Recipe::new(len.saturating_mul(count), move |tensor, packed| {
            let (from, is_signed) = (tensor.bytes()?, tensor.dtype() == DType::I8);
            for (index, packed) in packed.chunks_exact_mut(len.max(1)).enumerate() {
                tile::pack(
                    &from[index * k * n..],
                    is_signed,
                    [k, n],
                    &|i| i * down,
                    across,
                    packed,
                );
            }
            Ok(())
        })
    }
}

/// A packed K by N matrix.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub(super) packed: &'a [u8],
    pub(crate) k: usize,
    pub(crate) n: usize,
    pub(super) is_signed: bool,
}

impl Matrix<'_> {
    /// The matrix that comes `index` after this one.
    pub(crate) fn nth(self, index: usize) -> Self {
        Self { packed: &self.packed[index * tile::packed_len(self.k, self.n)..], ..self }
    }
}

/// The left operand: rows of K bytes.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub(crate) bytes: &'a [u8],
    /// Whether they are `i8`.
    pub(crate) is_signed: bool,
    /// No zero point, one for all rows, or one for each.
    pub(crate) zeros: &'a [i32],
}

/// The elements of an input of zero points, or none if it is omitted.
pub(crate) fn zero_points<'c>(call: &'c Call<'_>, input: usize) -> Result<&'c [i32]> {
    Ok(wide::optional(call, input)?.unwrap_or_default())
}

/// Writes `(a - a.zeros) · (b - b_zeros)` times the scales to `out`, whose length decides the number of
/// rows, and adds a bias. A list for `b` is empty, or has one item for all columns, or one for each.
pub(crate) fn multiply_scaled(
    cpu: Cpu<'_>,
    (a, a_scale): (Rows<'_>, f32),
    (b, b_scales): (Matrix<'_>, &[f32]),
    b_zeros: &[i32],
    bias: &[f32],
    out: &mut [f32],
) -> Result<()> {
    let ending = Ending { a_scales: &[a_scale], b_scales, offsets: bias, ..Ending::PLAIN };
    multiply_rows(cpu, a, b, b_zeros, &ending, out)
}

/// The same with any ending. With [`Ending::PLAIN`], `i32` results are the sums.
pub(super) fn multiply_rows<T: Finished>(
    cpu: Cpu<'_>,
    Rows { bytes, is_signed, zeros }: Rows<'_>,
    b: Matrix<'_>,
    b_zeros: &[i32],
    ending: &Ending<'_>,
    out: &mut [T],
) -> Result<()> {
    let m = out.len().checked_div(b.n).unwrap_or(0);
    let starts = &Walk::new([Axis { size: m, steps: [b.k] }]);
    let a = Windows { data: bytes, starts, runs: &[0], len: b.k };
    Product { m, a, is_signed, zeros, b, b_zeros }.compute(cpu, ending, out, b.n)
}

pub(super) struct Product<'a> {
    pub(super) m: usize,
    pub(super) a: Windows<'a, u8>,
    pub(super) is_signed: bool,
    /// For each row. The list repeats.
    pub(super) zeros: &'a [i32],
    pub(super) b: Matrix<'a>,
    pub(super) b_zeros: &'a [i32],
}

/// Takes the raw sums of some rows and of at most a strip of columns, and each row's [terms](Room::terms).
type Sink<'a> = dyn Fn(Range<usize>, Range<usize>, &mut [[i32; STRIP]], &[[i32; 2]]) + Sync + 'a;

impl Product<'_> {
    /// Writes results whose rows lie `step` apart.
    ///
    /// Σ (a - y)(b - z) = Σ ab - y Σ b - z Σ (a - y).
    pub(super) fn compute<T: Finished>(
        &self,
        cpu: Cpu<'_>,
        ending: &Ending<'_>,
        out: &mut [T],
        step: usize,
    ) -> Result<()> {
        assert!(step >= self.b.n, "the results would overlap");
        let (level, out, has_b_zeros) = (cpu.level, &Parts::new(out), self.has_b_zeros());
        let differs_by_row = ending.differs_by_row() || self.zeros.len() > 1;
        self.sums(cpu, &|rows, columns, sums, terms| {
            let b_zeros = ending::part::<_, STRIP>(self.b_zeros, columns.start, 0).map(|zero| zero - self.b_shift());
            let mut b_sums = [0; STRIP];
            for (to, panel) in b_sums.as_chunks_mut().0.iter_mut().zip(self.panels(columns.clone()).chunks(self.quads() + 1)) {
                *to = tile::column_sums(&panel[self.quads()]);
            }
            let strip_of = |row, a_zero: i32| {
                let mut strip = ending.strip(row, columns.start);
                strip.bias.iter_mut().zip(b_sums).for_each(|(bias, sum)| *bias = bias.wrapping_sub(a_zero.wrapping_mul(sum)));
                strip
            };
            let mut strip = strip_of(rows.start, terms[0][0]);
            dispatch!(level, simd => for ((row, sums), &[a_zero, a_sum]) in rows.zip(sums).zip(terms) {
                if differs_by_row {
                    strip = strip_of(row, a_zero);
                }
                if has_b_zeros {
                    sums.iter_mut().zip(&b_zeros).for_each(|(sum, zero)| *sum = sum.wrapping_sub(zero.wrapping_mul(a_sum)));
                }
                // SAFETY: each result is handed over once, and no two share a place.
                ending.row(simd, &strip, sums, unsafe { out.slice(row * step + columns.start, columns.len()) });
            });
        })
    }

    fn quads(&self) -> usize {
        self.b.k.div_ceil(4)
    }

    /// What packing has taken from the weights.
    fn b_shift(&self) -> i32 {
        if self.b.is_signed { 0 } else { 128 }
    }

    /// Whether the packed weights have a zero point.
    fn has_b_zeros(&self) -> bool {
        let zeros = if self.b_zeros.is_empty() { &[0] } else { self.b_zeros };
        zeros.iter().any(|&zero| zero != self.b_shift())
    }

    fn panels(&self, columns: Range<usize>) -> &[Line] {
        let [first, end] = [columns.start, columns.end]
            .map(|at| at.min(self.b.n).div_ceil(PANEL) * (self.quads() + 1));
        &self.b.packed.as_chunks().0[first..end]
    }

    fn sums(&self, cpu: Cpu<'_>, sink: &Sink<'_>) -> Result<()> {
        let (level, m, Matrix { k, n, .. }) = (cpu.level, self.m, self.b);
        if m == 0 || n == 0 {
            return Ok(());
        }
        let (quads, strips) = (self.quads(), n.div_ceil(STRIP));
        let tiles = TASK_BYTES
            / (WHOLE_TILES * size_of::<Word>() * tile::left_format(level).1)
            / quads.max(1);
        let tasks = cpu.tasks_for((m.max(4) * n).saturating_mul(k + 32) / PRODUCTS_PER_UNIT);
        // Tasks that share rows each gather them, so there are no more of those than threads.
        let bands = m.div_ceil((tiles.max(1) * WHOLE_TILES).min(TASK_ROWS));
        let threads = cpu.threads_for(usize::MAX).min(tasks);
        let across = if bands < 4 * threads { threads.min(strips) } else { 1 };
        let height = m.div_ceil(bands.max(threads / across)).next_multiple_of(WHOLE_TILES / 2);
        let (blocks, core) = (m.div_ceil(height) * across, cpu.core());
        let tasks = tasks.min(blocks);
        cpu.for_each(tasks, &|task| {
            let (mut room, mut sums) = (Room::default(), vec![[0; STRIP]; height.min(m)]);
            for block in share(blocks, tasks, task) {
                let first = block / across * height;
                let rows = first..m.min(first + height);
                let ((left, terms), sums) =
                    (self.fetch(level, rows.clone(), &mut room), &mut sums[..rows.len()]);
                for start in share(strips, across, block % across).map(|strip| strip * STRIP) {
                    core.check()?;
                    let panels =
                        [start, start + STRIP].map(|start| self.panels(start..start + STRIP));
                    tile::multiply(level, left, quads, panels, sums);
                    sink(rows.clone(), start..n.min(start + STRIP), sums, terms);
                }
            }
            Ok(())
        })
    }

    /// Some rows as the level's tiles take them, and their [terms](Room::terms).
    fn fetch<'r>(
        &'r self,
        level: Level,
        rows: Range<usize>,
        room: &'r mut Room,
    ) -> (&'r [Word], &'r [[i32; 2]]) {
        let (k, len, a) = (self.b.k, 4 * self.quads(), self.a);
        let starts = &mut [0; TASK_ROWS][..rows.len()];
        a.list_starts(rows.start, starts);
        let lie_ready =
            a.runs == [0] && k == len && starts.windows(2).all(|pair| pair[1] == pair[0] + len);
        let bytes = if lie_ready {
            &a.data[starts[0]..][..rows.len() * len]
        } else {
            room.bytes.resize(rows.len() * len, 0);
            for (to, start) in room.bytes.chunks_exact_mut(len.max(1)).zip(&*starts) {
                for (to, &run) in to.chunks_exact_mut(a.len).zip(a.runs) {
                    to.copy_from_slice(&a.data[start + run as usize..][..a.len]);
                }
            }
            &room.bytes
        };

        let (wants_signed, parts) = tile::left_format(level);
        let (shift, has_b_zeros) =
            (128 * (i32::from(self.is_signed) - i32::from(wants_signed)), self.has_b_zeros());
        let (unsigned, flip) =
            (if self.is_signed { 0x80 } else { 0 }, if shift == 0 { 0 } else { 0x8080_8080_u32 });
        room.terms.clear();
        room.terms.extend(rows.enumerate().map(|(at, row)| {
            let zero = if self.zeros.len() > 1 { self.zeros[row % self.zeros.len()] } else { ending::item(self.zeros, 0, 0) };
            let row = if has_b_zeros { &bytes[at * len..][..k] } else { &[] };
            let sum = if row.is_empty() { 0 } else { dispatch!(level, _ => row.iter().fold(0_i32, |sum, &byte| sum.wrapping_add((byte ^ unsigned).into()))) };
            [zero + shift, sum.wrapping_sub((zero + i32::from(unsigned)).wrapping_mul(k as i32))]
        }));
        let quads = bytes.as_chunks().0;
        if parts == 1 && flip == 0 {
            return (quads, &room.terms);
        }
        room.words.resize(parts * quads.len(), [0; 4]);
        let (words, flipped) =
            (&mut room.words[..], quads.iter().map(|&quad| u32::from_le_bytes(quad) ^ flip));
        dispatch!(level, _ => if parts == 1 {
            for (to, quad) in words.iter_mut().zip(flipped) {
                *to = quad.to_le_bytes();
            }
        } else {
            for (to, quad) in words.as_chunks_mut().0.iter_mut().zip(flipped) {
                *to = [(quad & 0x00ff_00ff).to_le_bytes(), (quad >> 8 & 0x00ff_00ff).to_le_bytes()];
            }
        });
        (&room.words, &room.terms)
    }
}

/// A task's working memory: a few hundred KiB, or a small multiple of a column of the weights.
#[derive(Default)]
struct Room {
    bytes: Vec<u8>,
    words: Vec<Word>,
    /// Each row's zero point as the tiles see it and, if it is needed, the sum of its elements less that.
    terms: Vec<[i32; 2]>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::testing::{Random, cpus};

    #[test]
    fn sums_are_exact_at_every_edge_and_level() {
        for mut random in Random::cases(40) {
            let [m, k, n] = random.pick(&[[14, 20, 140], [200, 9, 20], [3, 900, 70]]);
            let [m, k, n] = [random.size(m), random.below(k), random.size(n)];
            let [a_is_signed, is_signed] = [(); 2].map(|()| random.pick(&[false, true]));
            // The extremes, whose pairs overflow 16 bits.
            let mut bytes = |len| (0..len).map(|_| random.pick(&[0, 3, 127, 128, 255])).collect();
            let [a, b, y, z]: [Vec<u8>; 4] = [m * k, k * n, m, n].map(&mut bytes);
            let numbers = |bytes: &[u8], is_signed| -> Vec<i32> {
                let number = |&x: &u8| if is_signed { x.cast_signed().into() } else { x.into() };
                bytes.iter().map(number).collect()
            };
            let [left, y] = [&a, &y].map(|bytes| numbers(bytes, a_is_signed));
            let [right, z] = [&b, &z].map(|bytes| numbers(bytes, is_signed));
            let sum = |i: usize, j: usize| -> i32 {
                (0..k).map(|at| (left[i * k + at] - y[i]) * (right[at * n + j] - z[j])).sum()
            };
            let expected: Vec<_> = (0..m * n).map(|at| sum(at / n, at % n)).collect();

            let mut packed = vec![1; tile::packed_len(k, n)];
            tile::pack(&b, is_signed, [k, n], &|i| i * n, 1, &mut packed);
            let rows = Rows { bytes: &a, is_signed: a_is_signed, zeros: &y };
            let b = Matrix { packed: &packed, k, n, is_signed };
            for cpu in cpus() {
                let mut out = vec![i32::MIN; m * n];
                multiply_rows(cpu, rows, b, &z, &Ending::PLAIN, &mut out).unwrap();
                assert!(out == expected, "{m} by {k} by {n} with {:?}", cpu.level);
            }
        }
    }
}
