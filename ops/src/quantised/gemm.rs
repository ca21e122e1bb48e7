//! The product of 8-bit matrices, with exact 32-bit sums.
//!
//! For other families: make [`Weights`] in the kernel's constructor. In a call, take its
//! [`matrices`](Weights::matrices) once, [`quantise`] the floats on the left if need be, and then
//! [`multiply_scaled`], or [`multiply_rows`] for other results. These take no scratch memory, so they can be called in
//! a loop, or by a task that has only its own thread.
//!
//! A task widens a few rows, which stay in the second cache, and runs [panels](super::tile) past them.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use fearless_simd::dispatch;
use opweave_plugin::{Call, DType, Node, Result};

use super::ending::{self, Ending, Finished, STRIP};
use super::packed::{self, Packed, Recipe};
pub(crate) use super::round::quantise;
use super::tile::{self, Line, MAX_ROWS, PANEL, Quad};
use crate::support::cpu::{Cpu, share};
use crate::support::wide;

/// The most rows of a task, and the bytes that they should take when widened.
const TASK_ROWS: usize = 24 * MAX_ROWS;
const TASK_BYTES: usize = 128 << 10;
/// How many multiply-adds take as long as one unit of [`Cpu::tasks_for`].
const PRODUCTS_PER_UNIT: usize = 6;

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
    let row = &|row: usize, to: &mut [u8]| to.copy_from_slice(&bytes[row * b.k..][..b.k]);
    let m = out.len().checked_div(b.n).unwrap_or(0);
    Product { m, row, is_signed, zeros, b, b_zeros }.compute(cpu, ending, out, [b.n, 1])
}

/// A product whose left operand is fetched a row at a time.
pub(super) struct Product<'a> {
    pub(super) m: usize,
    pub(super) row: &'a (dyn Fn(usize, &mut [u8]) + Sync),
    pub(super) is_signed: bool,
    /// For each row. The list repeats.
    pub(super) zeros: &'a [i32],
    pub(super) b: Matrix<'a>,
    pub(super) b_zeros: &'a [i32],
}

/// Takes the sums of some rows and of at most a strip of columns.
type Sink<'a> = dyn Fn(Range<usize>, Range<usize>, &[[i32; STRIP]]) + Sync + 'a;

impl Product<'_> {
    /// Writes results whose rows and columns lie `steps` apart. One of the steps is 1.
    pub(super) fn compute<T: Finished>(
        &self,
        cpu: Cpu<'_>,
        ending: &Ending<'_>,
        out: &mut [T],
        [down, across]: [usize; 2],
    ) -> Result<()> {
        let by_rows = across == 1 && down >= self.b.n;
        assert!(by_rows || down == 1 && across >= self.m, "the results would overlap");
        let (level, out) = (cpu.level, &Parts::new(out));
        self.sums(cpu, &|rows, columns, sums| {
            if by_rows {
                let mut strip = ending.strip(rows.start, columns.start);
                for (row, sums) in rows.zip(sums) {
                    if ending.differs_by_row() {
                        strip = ending.strip(row, columns.start);
                    }
                    // SAFETY: each result is handed over once, and no two share a place.
                    let out = unsafe { out.slice(row * down + columns.start, columns.len()) };
                    ending.row(level, &strip, sums, out);
                }
                return;
            }
            let mut line = [0; TASK_ROWS];
            for (at, column) in columns.enumerate() {
                line.iter_mut().zip(sums).for_each(|(sum, row)| *sum = row[at]);
                // SAFETY: as above.
                let out = unsafe { out.slice(column * across + rows.start, rows.len()) };
                ending.column(level, column, &line, out);
            }
        })
    }

    fn sums(&self, cpu: Cpu<'_>, sink: &Sink<'_>) -> Result<()> {
        let (m, Matrix { k, n, .. }) = (self.m, self.b);
        if m == 0 || n == 0 {
            return Ok(());
        }
        let (quads, strips) = (k.div_ceil(4), n.div_ceil(STRIP));
        let tiles = TASK_BYTES / (MAX_ROWS * size_of::<Quad>()) / quads.max(1);
        let work = (m.max(2) * n).saturating_mul(k + 32) / PRODUCTS_PER_UNIT;
        let tasks = cpu.tasks_for(work);
        let across = tasks.div_ceil(m.div_ceil(TASK_ROWS)).min(strips);
        let wanted = m.div_ceil(tasks.div_ceil(across)).next_multiple_of(MAX_ROWS);
        let height = (tiles.max(1) * MAX_ROWS).min(TASK_ROWS).min(wanted).min(m);
        let (blocks, core) = (m.div_ceil(height) * across, cpu.core());
        let tasks = tasks.min(blocks);
        cpu.for_each(tasks, &|task| {
            let mut room = Room::new(height, quads);
            for block in share(blocks, tasks, task) {
                let first = block / across * height;
                let rows = first..m.min(first + height);
                self.fetch(core.alone(), rows.clone(), &mut room);
                for strip in share(strips, across, block % across) {
                    core.check()?;
                    let columns = strip * STRIP..n.min((strip + 1) * STRIP);
                    self.strip(core.alone(), rows.len(), columns.clone(), &mut room);
                    sink(rows.clone(), columns, &room.sums[..rows.len()]);
                }
            }
            Ok(())
        })
    }

    fn fetch(&self, cpu: Cpu<'_>, rows: Range<usize>, room: &mut Room) {
        let (k, flip) = (self.b.k, if self.is_signed { 0x80 } else { 0 });
        room.bytes[k..].fill(flip);
        for (at, row) in rows.enumerate() {
            (self.row)(row, &mut room.bytes[..k]);
            let quads = &mut room.quads[at * k.div_ceil(4)..];
            let sum = tile::widen(cpu.level, &room.bytes, flip, quads);
            let zero = row.checked_rem(self.zeros.len()).map_or(0, |at| self.zeros[at]);
            let zero = zero + i32::from(flip);
            room.rows[at] = (zero, sum.wrapping_sub(zero.wrapping_mul(k as i32)));
        }
    }

    /// Σ (a - y)(b - z) = Σ ab - y Σ b - z Σ (a - y).
    fn strip(&self, cpu: Cpu<'_>, rows: usize, columns: Range<usize>, room: &mut Room) {
        let (level, quads) = (cpu.level, self.b.k.div_ceil(4));
        let lines: &[Line] = self.b.packed.as_chunks().0;
        let shift = if self.b.is_signed { 0 } else { 128 };
        for (place, column) in columns.step_by(PANEL).enumerate() {
            let (panel, rest) = lines[column / PANEL * (quads + 1)..].split_at(quads);
            let products = &mut room.products[..rows];
            for (index, tile) in products.chunks_mut(MAX_ROWS).enumerate() {
                tile::multiply(level, &room.quads[index * MAX_ROWS * quads..], panel, tile);
            }
            let b_zeros = ending::part::<_, PANEL>(self.b_zeros, column, 0).map(|z| z - shift);
            let b_sums = tile::column_sums(&rest[0]);
            dispatch!(level, _ => {
                let each = room.sums.iter_mut().zip(&room.rows).zip(&*products);
                for ((sums, &(a_zero, a_sum)), products) in each {
                    for (j, sum) in sums.as_chunks_mut::<PANEL>().0[place].iter_mut().enumerate() {
                        *sum = (products[j].wrapping_sub(a_zero.wrapping_mul(b_sums[j])))
                            .wrapping_sub(b_zeros[j].wrapping_mul(a_sum));
                    }
                }
            });
        }
    }
}

/// A task's working memory: a few hundred KiB, or a small multiple of a column of the weights.
struct Room {
    bytes: Vec<u8>,
    quads: Vec<Quad>,
    /// Each row's zero point, and the sum of its elements less that.
    rows: [(i32, i32); TASK_ROWS],
    products: Vec<[i32; PANEL]>,
    sums: Vec<[i32; STRIP]>,
}

impl Room {
    fn new(rows: usize, quads: usize) -> Self {
        let (bytes, sums) = (vec![0; 4 * quads], vec![[0; STRIP]; rows]);
        let products = vec![[0; PANEL]; rows];
        Self { bytes, quads: vec![[0; 2]; rows * quads], rows: [(0, 0); _], products, sums }
    }
}

/// A result, of which each task writes parts that are not consecutive.
pub(super) struct Parts<'a, T>(*mut T, usize, PhantomData<&'a mut [T]>);

// SAFETY: the elements are reached only through `slice`, whose callers keep threads apart.
unsafe impl<T: Send> Sync for Parts<'_, T> {}

impl<'a, T> Parts<'a, T> {
    pub(super) fn new(out: &'a mut [T]) -> Self {
        Self(out.as_mut_ptr(), out.len(), PhantomData)
    }

    /// # Safety
    /// Nothing else uses these elements meanwhile.
    #[allow(clippy::mut_from_ref, reason = "the caller keeps the borrows apart")]
    pub(super) unsafe fn slice(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start <= self.1 && len <= self.1 - start);
        // SAFETY: the assertion, and the caller's promise.
        unsafe { slice::from_raw_parts_mut(self.0.add(start), len) }
    }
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
