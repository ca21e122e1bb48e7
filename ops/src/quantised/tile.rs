//! The layout of packed 8-bit weights, and the innermost loop of the integer product.
//!
//! A matrix is cut into *panels* of 16 columns. A panel has a 64-byte line for each *quad* of four
//! rows, which holds the four `i8` of each column side by side, as dot-product instructions take
//! them. A last line holds the sum of each column as an `i32`. Missing rows and columns are zeros.

use fearless_simd::{Level, dispatch};

/// The columns of a panel.
pub(super) const PANEL: usize = 16;
/// The most rows of a tile. More would need all the registers of AVX2 for their sums.
pub(super) const MAX_ROWS: usize = 4;

pub(super) type Line = [u8; 4 * PANEL];
/// Four `u8` of the left operand as 16-bit halves: the first and third, then the second and fourth.
pub(super) type Quad = [u32; 2];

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
    packed.fill(0);
    let panels = packed.as_chunks_mut::<{ 4 * PANEL }>().0.chunks_exact_mut(quads + 1);
    for (first, panel) in (0..n).step_by(PANEL).zip(panels) {
        let mut sums = [0_i32; PANEL];
        for i in 0..k {
            let (start, line) = (row(i) + first * column_step, &mut panel[i / 4]);
            for (j, sum) in sums.iter_mut().enumerate().take(n - first) {
                let weight = from[start + j * column_step] ^ flip;
                line[4 * j + i % 4] = weight;
                *sum = sum.wrapping_add(weight.cast_signed().into());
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

/// Widens a row, with `flip` applied to each byte, and returns its sum.
pub(super) fn widen(level: Level, row: &[u8], flip: u8, quads: &mut [Quad]) -> i32 {
    let flip = u32::from_ne_bytes([flip; 4]);
    dispatch!(level, _ => {
        let mut sum = 0_u32;
        for (quad, &bytes) in quads.iter_mut().zip(row.as_chunks().0) {
            let word = u32::from_le_bytes(bytes) ^ flip;
            *quad = [word & 0x00ff_00ff, word >> 8 & 0x00ff_00ff];
            let pairs = quad[0] + quad[1];
            sum = sum.wrapping_add((pairs & 0xffff) + (pairs >> 16));
        }
        sum.cast_signed()
    })
}

/// Multiplies `sums.len()` rows, at most [`MAX_ROWS`], by the quads of a panel. The sums are exact
/// until they wrap.
pub(super) fn multiply(level: Level, rows: &[Quad], panel: &[Line], sums: &mut [[i32; PANEL]]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = level.as_avx2() {
        return match sums.len() {
            1 => avx2::multiply::<1>(avx2, rows, panel, sums),
            2 => avx2::multiply::<2>(avx2, rows, panel, sums),
            3 => avx2::multiply::<3>(avx2, rows, panel, sums),
            _ => avx2::multiply::<MAX_ROWS>(avx2, rows, panel, sums),
        };
    }
    let _ = level;
    for (index, sums) in sums.iter_mut().enumerate() {
        *sums = [0; PANEL];
        for (&[even, odd], line) in rows[index * panel.len()..].iter().zip(panel) {
            let a = [even, odd, even >> 16, odd >> 16].map(|half| half as i16);
            for (sum, b) in sums.iter_mut().zip(line.as_chunks::<4>().0) {
                let product = |i: usize| i32::from(a[i] * i16::from(b[i].cast_signed()));
                *sum = sum.wrapping_add(product(0) + product(1) + product(2) + product(3));
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::{Line, PANEL, Quad};

    fearless_simd::kernel!(
        /// Widens the weights to 16 bits, since the 8-bit multiply-add saturates.
        #[inline(never)]
        pub(super) fn multiply<const ROWS: usize>(
            _avx2: Avx2,
            rows: &[Quad],
            panel: &[Line],
            out: &mut [[i32; PANEL]],
        ) {
            let rows: [_; ROWS] =
                std::array::from_fn(|row| &rows[row * panel.len()..][..panel.len()]);
            let mut sums = [[_mm256_setzero_si256(); 2]; ROWS];
            for (at, line) in panel.iter().enumerate() {
                // SAFETY: a line has the size of two vectors, and any bytes are a vector.
                let line = unsafe { line.as_ptr().cast::<[__m256i; 2]>().read_unaligned() };
                for half in [0, 1] {
                    let [left, right] = match half {
                        0 => [_mm256_slli_epi16::<8>(line[0]), _mm256_slli_epi16::<8>(line[1])],
                        _ => line,
                    };
                    let (left, right) =
                        (_mm256_srai_epi16::<8>(left), _mm256_srai_epi16::<8>(right));
                    for row in 0..ROWS {
                        // SAFETY: each row has as many quads as the panel.
                        let quad = unsafe { rows[row].get_unchecked(at) };
                        let a = _mm256_set1_epi32(quad[half].cast_signed());
                        sums[row] = [
                            _mm256_add_epi32(sums[row][0], _mm256_madd_epi16(a, left)),
                            _mm256_add_epi32(sums[row][1], _mm256_madd_epi16(a, right)),
                        ];
                    }
                }
            }
            for (out, sums) in out.iter_mut().zip(sums) {
                // SAFETY: the sizes are equal, and any bytes are integers.
                *out = unsafe { std::mem::transmute::<[__m256i; 2], [i32; PANEL]>(sums) };
            }
        }
    );
}
