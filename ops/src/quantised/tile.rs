//! The layout of packed 8-bit weights, and the innermost loop of the integer product.
//!
//! A matrix is cut into *panels* of 16 columns. A panel has a 64-byte line for each *quad* of four
//! rows, which holds the four `i8` of each column side by side, as dot-product instructions take
//! them. A last line holds the sum of each column as an `i32`. Missing rows and columns are zeros.

use std::array;

use super::ending::STRIP;
use crate::simd::{Dot, Ints, Level, Simd, dispatch_dot, prefetch};

/// The columns of a panel.
pub(super) const PANEL: usize = 16;
/// A multiple of the rows of a tile at every level.
pub(super) const WHOLE_TILES: usize = 12;

pub(super) type Line = [u8; 4 * PANEL];
/// Four bytes of the left operand, or [a part](Dot::PARTS) of them.
pub(super) type Word = [u8; 4];

/// The bytes of a packed `k` by `n` matrix.
pub(super) fn packed_len(k: usize, n: usize) -> usize {
    (k.div_ceil(4) + 1).saturating_mul(n.div_ceil(PANEL)).saturating_mul(size_of::<Line>())
}

/// Packs a matrix whose element lies at `row(i) + j * column_step`. Unsigned ones lose 128.
pub(super) fn pack(
    from: &[u8],
    is_signed: bool,
    [k, n]: [usize; 2],
    row: &dyn Fn(usize) -> usize,
    column_step: usize,
    packed: &mut [u8],
) {
    let (flip, quads) = (if is_signed { 0 } else { 0x80 }, k.div_ceil(4));
    if n == 0 {
        return;
    }
    // Where the bytes of each quad lie in a column. The last may have fewer.
    let rows: Vec<_> = (0..k).map(row).collect();
    let (whole, rest) = rows.as_chunks::<4>();
    let panels = packed.as_chunks_mut::<{ 4 * PANEL }>().0.chunks_exact_mut(quads + 1);
    for (first, panel) in (0..n).step_by(PANEL).zip(panels) {
        let (mut sums, columns) = ([0_i32; PANEL], PANEL.min(n - first));
        for (quad, line) in panel[..quads].iter_mut().enumerate() {
            let mut words = [[0; 4]; PANEL];
            match whole.get(quad) {
                Some(rows) if column_step == 1 && columns == PANEL => {
                    let rows = rows.map(|row| &from[row + first..][..PANEL]);
                    words = std::array::from_fn(|j| rows.map(|row| row[j] ^ flip));
                }
                Some(rows) => {
                    for (j, word) in (first..first + columns).zip(&mut words) {
                        let column = &from[j * column_step..];
                        *word = rows.map(|row| column[row] ^ flip);
                    }
                }
                None => {
                    for (j, word) in (first..first + columns).zip(&mut words) {
                        let bytes = rest.iter().map(|row| from[row + j * column_step] ^ flip);
                        word.iter_mut().zip(bytes).for_each(|(to, byte)| *to = byte);
                    }
                }
            }
            line.copy_from_slice(words.as_flattened());
            for (sum, word) in sums.iter_mut().zip(words.map(i32::from_ne_bytes)) {
                let bytes = [24, 16, 8, 0].map(|shift| word << shift >> 24);
                *sum = sum.wrapping_add(bytes.iter().sum());
            }
        }
        panel[quads].copy_from_slice(sums.map(i32::to_ne_bytes).as_flattened());
    }
}

/// The sums in a panel's last line.
#[inline(always)]
pub(super) fn column_sums(line: &Line) -> [i32; PANEL] {
    std::array::from_fn(|j| i32::from_ne_bytes(line.as_chunks().0[j]))
}

/// Whether the level's left operand is `i8`, and the words that it has for each quad.
pub(super) fn left_format(level: Level) -> (bool, usize) {
    fn format<D: Dot>(_: D) -> (bool, usize) {
        (D::IS_SIGNED, D::PARTS)
    }
    dispatch_dot!(level, dot => format(dot))
}

/// Sets the sums of each row of `left` with at most a strip of `panels`, which have `quads` each.
/// They are exact until they wrap. Meanwhile it brings `ahead` into the cache.
pub(super) fn multiply(
    level: Level,
    left: &[Word],
    quads: usize,
    [panels, ahead]: [&[Line]; 2],
    sums: &mut [[i32; STRIP]],
) {
    dispatch_dot!(level, dot => each_tile(dot, left, quads, [panels, ahead], sums));
}

#[inline(always)]
fn each_tile<D: Dot>(
    dot: D,
    left: &[Word],
    quads: usize,
    [panels, ahead]: [&[Line]; 2],
    sums: &mut [[i32; STRIP]],
) {
    let (count, height) = (panels.len() / (quads + 1), if D::S::REGISTERS < 32 { 4 } else { 6 });
    let (mut first, widest) = (0, if D::S::LANES < PANEL { 1 } else { 4 });
    let passes = count.div_ceil(widest) * sums.len().div_ceil(height);
    let mut ahead = (ahead.as_ptr(), size_of_val(ahead).div_ceil((passes * quads).max(1)));
    while first < count {
        let width = 1 << widest.min(count - first).ilog2();
        for (index, sums) in sums.chunks_mut(height).enumerate() {
            let (left, panels) =
                (&left[index * height * quads * D::PARTS..], &panels[first * (quads + 1)..]);
            let tile = Tile { left, quads, panels, column: first * PANEL, ahead };
            match width {
                _ if const { D::S::LANES == 4 } => tile.with_height::<D, 4>(dot, sums),
                _ if const { D::S::LANES == 8 } => tile.with_height::<D, 2>(dot, sums),
                1 => tile.with_height::<D, 1>(dot, sums),
                2 => tile.with_height::<D, 2>(dot, sums),
                _ => tile.with_height::<D, 4>(dot, sums),
            }
            ahead.0 = ahead.0.wrapping_byte_add(ahead.1 * quads);
        }
        first += width;
    }
}

struct Tile<'a> {
    left: &'a [Word],
    quads: usize,
    panels: &'a [Line],
    /// The first of its columns within the strip.
    column: usize,
    /// Memory to bring into the cache, and how many bytes of it for each quad.
    ahead: (*const Line, usize),
}

impl Tile<'_> {
    #[inline(always)]
    fn with_height<D: Dot, const VECTORS: usize>(&self, dot: D, sums: &mut [[i32; STRIP]]) {
        match sums.len() {
            1 => self.compute::<D, 1, VECTORS>(dot, sums),
            2 => self.compute::<D, 2, VECTORS>(dot, sums),
            3 => self.compute::<D, 3, VECTORS>(dot, sums),
            4 => self.compute::<D, 4, VECTORS>(dot, sums),
            _ if const { D::S::REGISTERS < 32 } => unreachable!(),
            5 => self.compute::<D, 5, VECTORS>(dot, sums),
            _ => self.compute::<D, 6, VECTORS>(dot, sums),
        }
    }

    /// A function of its own, so that the loop has every register to itself.
    #[inline(never)]
    fn compute<D: Dot, const ROWS: usize, const VECTORS: usize>(
        &self,
        dot: D,
        out: &mut [[i32; STRIP]],
    ) {
        let (&Self { left, quads, panels, ahead: (ahead, step), .. }, simd, lanes) =
            (self, dot.simd(), D::S::LANES);
        assert!(
            left.len() >= ROWS * quads * D::PARTS
                && panels.len() >= (VECTORS * lanes).div_ceil(PANEL) * (quads + 1)
        );
        let rows: [_; ROWS] =
            array::from_fn(|row| left.as_ptr().cast::<i32>().wrapping_add(row * quads * D::PARTS));
        let columns: [_; VECTORS] = array::from_fn(|vector| {
            let panel = panels.as_ptr().wrapping_add(vector * lanes / PANEL * (quads + 1));
            panel.cast::<i32>().wrapping_add(vector * lanes % PANEL)
        });
        dot.vectorize(
            #[inline(always)]
            || {
                let mut sums = [[Ints::splat(simd, 0); VECTORS]; ROWS];
                for quad in 0..quads {
                    prefetch(ahead.wrapping_byte_add(quad * step));
                    for part in 0..D::PARTS {
                        let mut right = sums[0];
                        for (right, column) in right.iter_mut().zip(columns) {
                            // SAFETY: the assertion.
                            *right = dot
                                .part(unsafe { Ints::read(simd, column.add(quad * PANEL)) }, part);
                        }
                        for (sums, row) in sums.iter_mut().zip(rows) {
                            // SAFETY: the assertion.
                            let left = Ints::splat(simd, unsafe {
                                row.add(quad * D::PARTS + part).read_unaligned()
                            });
                            for (sum, &right) in sums.iter_mut().zip(&right) {
                                *sum = dot.dot(*sum, left, right);
                            }
                        }
                    }
                }
                for (sums, out) in sums.iter().zip(&mut out[..ROWS]) {
                    let out = &mut out[self.column..][..VECTORS * lanes];
                    for (vector, sum) in sums.iter().enumerate() {
                        sum.store(&mut out[vector * lanes..]);
                    }
                }
            },
        );
    }
}
