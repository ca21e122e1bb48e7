//! The `f32` matrix product: how it is cut up for threads, caches and [tiles](super::tile).
//!
//! B is cut into *panels*, each as wide as a tile. A task owns some rows and panels of one
//! product. It takes a *slab* of the shared axis at a time, and runs each panel's part of the slab
//! past all of its rows: that part stays in the first cache, and the rows' part in the second.
//! Each sum is taken in the order of the shared axis, so no result depends on how work is divided.

use std::ops::Range;
use std::slice;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;
use opweave_plugin::Result;

use super::operand::{Left, Right, SLAB, pack_panel, panel_width, slab_depth};
use super::product::Product;
use super::strip::{compute_columns, compute_strip, dot};
use super::tile::{self, MAX_COLUMNS, MAX_ROWS, Rows, Tile};
use crate::support::cpu::{Core, Cpu, MOST_UNCHECKED, share};

/// The slab of a wide B that is read where it lies: as many rows as the hardware reads ahead in.
const THIN_SLAB: usize = 16;
/// The most rows of a task. With a slab, they fill 216 KiB.
const TASK_ROWS: usize = 144;
/// The most results of a task that finishes them, which then are still in the second cache.
const TASK_RESULTS: usize = 32 * 1024;
/// How many multiply-adds take as long as one unit of [`Cpu::tasks_for`].
const PRODUCTS_PER_UNIT: usize = 4;

/// Changes complete results, given the row of the whole output and the first column.
pub(crate) type Finish<'a> = dyn Fn(usize, usize, &mut [f32]) + Sync + 'a;

/// Computes `product` into `out`.
pub(crate) fn multiply(
    cpu: Cpu<'_>,
    product: &Product,
    a: &[f32],
    b: Right<'_>,
    out: &mut [f32],
) -> Result<()> {
    let &Product { k, n, .. } = product;
    if out.is_empty() || k == 0 {
        out.fill(0.0);
        return Ok(());
    }
    if let (1, Right::Plain(b)) = (n, b) {
        return multiply_by_vectors(cpu, product, a, b, out);
    }
    multiply_then(cpu, product, Left::Plain(a), b, out, None)
}

/// Like [`multiply`] for a product with no size of 0, and hands each result to `finish` once.
pub(crate) fn multiply_then(
    cpu: Cpu<'_>,
    product: &Product,
    a: Left<'_>,
    b: Right<'_>,
    out: &mut [f32],
    finish: Option<&Finish<'_>>,
) -> Result<()> {
    let (level, &Product { m, k, n, .. }) = (cpu.level, product);
    let (matrices, panels) = (product.batch.len(), n.div_ceil(panel_width(level)));
    assert_eq!(out.len(), matrices * m * n);

    // Threads take different panels before different rows, so that each weight is fetched once.
    let work = (matrices * m.max(MAX_ROWS) * n).saturating_mul(k) / PRODUCTS_PER_UNIT;
    let tasks = cpu.tasks_for(work);
    let fewest = finish.map_or(1, |_| (m.min(TASK_ROWS) * n).div_ceil(TASK_RESULTS));
    let across = tasks.div_ceil(matrices * m.div_ceil(TASK_ROWS)).max(fewest).min(panels);
    let down = tasks.div_ceil(matrices * across).clamp(m.div_ceil(TASK_ROWS), m.div_ceil(MAX_ROWS));
    let (blocks, out) = (matrices * down * across, &Output::new(out));
    let tasks = if tasks == 1 { 1 } else { blocks };
    let watched = Some(cpu.core()).filter(|_| work > MOST_UNCHECKED);
    cpu.for_each(tasks, &|task| {
        for index in share(blocks, tasks, task) {
            let (matrix, rows) = (index / across / down, share(m, down, index / across % down));
            let panels = share(panels, across, index % across);
            let block = Block { product, matrix, rows, panels, watched };
            // SAFETY: `out` has the product's size, and no two blocks overlap.
            dispatch!(level, simd => unsafe {
                block.compute(simd, a, b, out)?;
                finish.inspect(|&finish| block.finish(tile::columns(simd), finish, out));
                Result::<()>::Ok(())
            })?;
        }
        Ok(())
    })
}

/// A result, of which each task writes a part that is not consecutive.
pub(crate) struct Output(*mut f32);

// SAFETY: the address is only used by unsafe functions, whose callers keep threads apart.
unsafe impl Sync for Output {}

impl Output {
    pub(crate) fn new(out: &mut [f32]) -> Self {
        Self(out.as_mut_ptr())
    }

    /// # Safety
    /// The result is still there and has these elements, and nothing else uses them meanwhile.
    #[allow(clippy::mut_from_ref, reason = "the caller keeps the borrows apart")]
    #[inline]
    pub(crate) unsafe fn slice(&self, start: usize, len: usize) -> &mut [f32] {
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts_mut(self.0.add(start), len) }
    }
}

/// Room for a panel's part of a slab, and a spare row.
#[repr(align(64))]
struct PanelBuffer([f32; (SLAB + 1) * MAX_COLUMNS]);

impl PanelBuffer {
    fn new() -> Self {
        Self([0.0; _])
    }
}

/// A rectangle of one matrix of the result.
struct Block<'a> {
    product: &'a Product,
    matrix: usize,
    rows: Range<usize>,
    panels: Range<usize>,
    /// For a product that takes long enough to be worth stopping.
    watched: Option<Core<'a>>,
}

impl Block<'_> {
    /// # Safety
    /// `out` points at the whole result, and nothing else uses this rectangle meanwhile.
    #[inline(always)]
    unsafe fn compute<S: Simd>(
        &self,
        simd: S,
        a: Left<'_>,
        b: Right<'_>,
        out: &Output,
    ) -> Result<()> {
        let (&Product { m, k, n, .. }, width) = (self.product, tile::columns(simd));
        let [left, right] = self.product.batch.offsets(self.matrix);
        // Rows far apart evict each other, so a wide B is packed if enough tiles will read it.
        let is_wide = matches!((a, b), (Left::Plain(_), Right::Plain(_))) && n > 128;
        let repacks = is_wide && self.rows.len() > 2 * MAX_ROWS;
        let slab = if is_wide && !repacks { THIN_SLAB } else { slab_depth(k) };
        let mut buffer = None;
        // Small images leave a last panel that is nearly all padding, such as 1 column of 7 by 7.
        let by_dots = |columns, depth| {
            matches!(b, Right::Gathered(_)) && columns <= width / 4 && depth >= 32 * columns
        };

        for start in (0..k).step_by(slab) {
            let depth = slab.min(k - start);
            let (matrix, row) = (left * m * k, self.rows.start);
            let a = match a {
                Left::Plain(a) => Rows { first: &a[matrix + row * k + start..], step: k },
                Left::Packed(a) => {
                    Rows { first: &a[matrix + start * m + row * depth..], step: depth }
                }
            };
            for panel in self.panels.clone() {
                self.watched.map_or(Ok(()), Core::check)?;
                let (column, mut ahead) = (panel * width, &a.first[..0]);
                let b = match b {
                    Right::Packed(b) => {
                        let at = |panel, start| {
                            ((right * n.div_ceil(width) + panel) * k + start) * width
                        };
                        let next = match panel + 1 < self.panels.end || start + depth == k {
                            true => at(panel + 1, start),
                            false => at(self.panels.start, start + depth),
                        };
                        ahead = b.get(next..next + depth * width).unwrap_or(ahead);
                        Rows { first: &b[at(panel, start)..], step: width }
                    }
                    Right::Gathered(b) => {
                        let buffer = &mut buffer.get_or_insert_with(PanelBuffer::new).0;
                        b.pack_panel(simd, [start, depth], [column, width.min(n - column)], buffer);
                        Rows { first: &buffer[..], step: width }
                    }
                    Right::Plain(b) => {
                        let b = Rows { first: &b[(right * k + start) * n + column..], step: n };
                        if repacks || n - column < width {
                            let buffer = buffer.get_or_insert_with(PanelBuffer::new);
                            pack_panel(simd, b, n - column, &mut buffer.0[..depth * width]);
                            Rows { first: &buffer.0[..], step: width }
                        } else {
                            b
                        }
                    }
                };
                let first = out.0.wrapping_add((self.matrix * m + self.rows.start) * n + column);
                let (rows, c) = (self.rows.len(), Rows { first, step: n });
                let strip = Tile { rows, depth, a, b, c, resume: start > 0, ahead };
                // SAFETY: these rows and columns lie within the rectangle.
                unsafe {
                    match width.min(n - column) {
                        columns if by_dots(columns, depth) => compute_columns(simd, strip, columns),
                        columns => compute_strip(simd, strip, columns),
                    }
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`compute`](Self::compute), with panels of this width.
    unsafe fn finish(&self, width: usize, finish: &Finish<'_>, out: &Output) {
        let &Product { m, n, .. } = self.product;
        let columns = self.panels.start * width..n.min(self.panels.end * width);
        for row in self.rows.clone().map(|row| self.matrix * m + row) {
            // SAFETY: one row of the rectangle.
            finish(row, columns.start, unsafe {
                out.slice(row * n + columns.start, columns.len())
            });
        }
    }
}

/// The product for `n` = 1, where a tile would be nearly all padding.
fn multiply_by_vectors(
    cpu: Cpu<'_>,
    product: &Product,
    a: &[f32],
    b: &[f32],
    out: &mut [f32],
) -> Result<()> {
    let (level, &Product { m, k, .. }) = (cpu.level, product);
    cpu.split(out, 1, k, &|start, out| {
        for (row, out) in (start..).zip(out) {
            let [left, right] = product.batch.offsets(row / m);
            let (a, b) = (&a[(left * m + row % m) * k..][..k], &b[right * k..][..k]);
            *out = dispatch!(level, simd => dot(simd, a, b));
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::linalg::operand::{pack, packed_len};
    use crate::support::testing::{Random, assert_close, cpus, eighths, indices, offset};

    /// Checks every routine against the definition, for operands of rank 2 or more.
    fn check(left: &[usize], right: &[usize]) {
        check_with(left, &eighths(left, 1), right, &eighths(right, 2));
    }

    fn check_with(left: &[usize], a: &[f32], right: &[usize], b: &[f32]) {
        let (product, shape) = Product::new(left, right).unwrap();
        let (Product { k, n, .. }, rank) = (&product, shape.len());
        let element = |index: Vec<usize>| -> f32 {
            let row = offset(&index[..rank - 1], &left[..left.len() - 1]) * k;
            let matrix = offset(&index[..rank - 2], &right[..right.len() - 2]) * k * n;
            (0..*k).map(|i| a[row + i] * b[matrix + i * n + index[rank - 1]]).sum()
        };
        let expected: Vec<_> = indices(&shape).map(element).collect();
        for cpu in cpus() {
            let check = |name, routine: &dyn Fn(&mut [f32]) -> Result<()>| {
                let mut out = vec![f32::NAN; expected.len()];
                routine(&mut out).unwrap();
                assert_close(&out, &expected, 0.0, (name, left, right, cpu.level));
            };
            check("plain", &|out| product.plain(cpu, a, b, out));
            check("tiled", &|out| multiply(cpu, &product, a, Right::Plain(b), out));
            if !b.is_empty() {
                let mut packed = vec![f32::NAN; packed_len(cpu.level, b.len(), *n)];
                pack(cpu.level, b, *k, *n, &mut packed);
                check("packed", &|out| multiply(cpu, &product, a, Right::Packed(&packed), out));
            }
        }
    }

    #[test]
    fn every_edge_of_a_tile_matches_the_definition() {
        for m in 0..=13 {
            for n in [0, 1, 2, 7, 8, 9, 16, 17, 31, 32, 33] {
                [0, 1, 5, 70].into_iter().for_each(|k| check(&[m, k], &[k, n]));
            }
        }
    }

    #[test]
    fn slabs_and_tasks_match_the_definition() {
        for [m, k, n] in
            [[1, 800, 300], [13, 385, 131], [150, 771, 35], [301, 40, 130], [500, 300, 1]]
        {
            check(&[m, k], &[k, n]);
        }
    }

    #[test]
    fn nan_and_infinities_reach_only_their_own_sums() {
        for mut random in Random::cases(100) {
            let [m, k, n] = [20, 50, 150].map(|most| random.size(most));
            check_with(&[m, k], &random.floats(&[m, k]), &[k, n], &random.floats(&[k, n]));
        }
    }

    #[test]
    fn batches_broadcast() {
        check(&[3, 5, 7], &[7, 19]);
        check(&[5, 7], &[3, 7, 19]);
        check(&[2, 1, 31, 40], &[3, 40, 50]);
        check(&[4, 5, 70], &[4, 70, 1]);
        check(&[0, 5, 7], &[1, 7, 3]);
    }
}
