//! The product with [blocks](super::blocks) of 4-bit codes, by dot products of bytes.
//!
//! Each block of each row on the left is first rounded to `i8`, with a scale of its own. Masking a
//! word of eight codes then gives a quad of the even ones, and a quad of the odd ones.

use opweave_plugin::Result;

use super::blocks::{Blocks, Layout, finish};
use super::tile::PANEL;
use crate::simd::math::ROUND;
use crate::simd::{Dot, Floats, Ints, Simd, dispatch, dispatch_dot, prefetch};
use crate::support::cpu::{Cpu, share};
use crate::support::parts::Parts;

/// The rows that share the unpacking of the codes.
const ROWS: usize = 4;
/// The most rows that a task runs past its panels at a time, so that they stay in the cache.
const BAND: usize = 16 * ROWS;
/// The largest block, whose sums still are exact as floats.
const LARGEST_BLOCK: usize = 256;
/// How many lines ahead the codes are asked for.
const AHEAD: usize = 32;

/// The rounded rows.
#[derive(Clone, Copy)]
struct Left<'a> {
    /// For each word of the codes: the quads that meet its even codes and its odd ones.
    quads: &'a [[i32; 2]],
    /// For each block: its scale, and the sum of its bytes.
    blocks: &'a [[f32; 2]],
}

impl Blocks<'_> {
    pub(super) fn suits_bytes(&self) -> bool {
        let Layout { k, bits, block, .. } = self.layout;
        bits == 4
            && k > 0
            && block.is_multiple_of(16)
            && block <= LARGEST_BLOCK
            && self.order.is_none()
    }

    /// Like [`multiply`](Self::multiply), for a matrix that [suits](Self::suits_bytes).
    pub(super) fn multiply_as_bytes(
        &self,
        cpu: Cpu<'_>,
        a: &[f32],
        bias: Option<&[f32]>,
        out: &mut [f32],
    ) -> Result<()> {
        let (level, Layout { k, n, block, .. }) = (cpu.level, self.layout);
        let (m, blocks, words) = (out.len() / n, self.layout.blocks(), block / 8);
        let quads = cpu.scratch::<i32>(2 * m * blocks * words)?.as_chunks_mut().0;
        let numbers = cpu.scratch::<f32>(2 * m * blocks)?.as_chunks_mut().0;
        let all = a.chunks_exact(k).flat_map(|row| row.chunks(block));
        dispatch!(level, simd => {
            let mut bytes = [0; LARGEST_BLOCK];
            for ((from, quads), numbers) in all.zip(quads.chunks_exact_mut(words)).zip(&mut *numbers) {
                *numbers = round(simd, from, &mut bytes[..block], quads);
            }
        });

        let (left, panels, bands) =
            (Left { quads, blocks: numbers }, n.div_ceil(PANEL), m.div_ceil(BAND));
        let (core, out) = (cpu.core(), &Parts::new(out));
        let tasks = cpu.tasks_for((m.max(2) * n).saturating_mul(k) / 8).min(panels);
        cpu.for_each(tasks, &|task| {
            for rows in (0..bands).map(|band| band * BAND..m.min((band + 1) * BAND)) {
                core.check()?;
                for panel in share(panels, tasks, task) {
                    let (mut row, first) = (rows.start, panel * PANEL);
                    while row < rows.end {
                        let (sums, count) = (
                            &mut [[0.0; PANEL]; ROWS],
                            if rows.end - row >= ROWS { ROWS } else { 1 },
                        );
                        dispatch_dot!(level, dot => match count {
                            1 => self.tile::<_, 1>(dot, left, [row, panel], sums),
                            _ => self.tile::<_, ROWS>(dot, left, [row, panel], sums),
                        });
                        for sums in &sums[..count] {
                            // SAFETY: each task has its own panels.
                            let out = unsafe { out.slice(row * n + first, PANEL.min(n - first)) };
                            finish(sums, bias.map(|bias| &bias[first..]), out);
                            row += 1;
                        }
                    }
                }
            }
            Ok(())
        })
    }

    /// Multiplies `COUNT` rows from `row` on by a panel.
    #[inline(always)]
    fn tile<D: Dot, const COUNT: usize>(
        &self,
        dot: D,
        left: Left<'_>,
        [row, panel]: [usize; 2],
        out: &mut [[f32; PANEL]; ROWS],
    ) {
        let (simd, blocks, words) = (dot.simd(), self.layout.blocks(), self.layout.block / 8);
        let lines = &self.words.as_chunks::<PANEL>().0[panel * blocks * words..][..blocks * words];
        let quads = &left.quads[row * blocks * words..][..COUNT * blocks * words];
        let numbers = &left.blocks[row * blocks..][..COUNT * blocks];
        for column in (0..PANEL).step_by(D::S::LANES) {
            let mut totals = [Floats::splat(simd, 0.0); COUNT];
            for block in 0..blocks {
                let mut sums = [[Ints::splat(simd, 0); 2]; COUNT];
                prefetch(
                    self.scales.as_ptr().wrapping_add((panel * blocks + block + AHEAD / 4) * PANEL),
                );
                for word in block * words..(block + 1) * words {
                    prefetch(lines.as_ptr().wrapping_add(word + AHEAD));
                    // SAFETY: the slices have this many words, and a line has whole vectors.
                    let line =
                        unsafe { Ints::read(simd, lines.get_unchecked(word).as_ptr().add(column)) };
                    let codes = [line & 0x0f0f_0f0f, (line >> 4) & 0x0f0f_0f0f];
                    for (row, sums) in sums.iter_mut().enumerate() {
                        // SAFETY: as above.
                        let quads = unsafe { quads.get_unchecked(row * blocks * words + word) };
                        for half in 0..2 {
                            sums[half] = dot.dot_small(
                                sums[half],
                                codes[half],
                                Ints::splat(simd, quads[half]),
                            );
                        }
                    }
                }
                let [scales, zeros] = self.parameters(simd, panel * blocks + block, column);
                for (row, (total, [even, odd])) in totals.iter_mut().zip(sums).enumerate() {
                    let [scale, sum] = numbers[row * blocks + block];
                    *total = zeros
                        .mul_add(-sum, (even + odd).to_floats())
                        .mul_add(scales * scale, *total);
                }
            }
            for (total, out) in totals.iter().zip(&mut *out) {
                total.store(&mut out[column..]);
            }
        }
    }
}

/// Rounds a block into `bytes` and then `quads`, and tells its scale and the sum of its bytes. The
/// scale is NaN unless all numbers are finite.
#[inline(always)]
fn round<S: Simd>(simd: S, from: &[f32], bytes: &mut [u8], quads: &mut [[i32; 2]]) -> [f32; 2] {
    let zero = Floats::splat(simd, 0.0);
    let (mut largest, mut spoilt, mut sum) = (zero, zero, zero);
    for from in from.chunks(S::LANES) {
        let x = Floats::load(simd, from);
        (largest, spoilt) = (x.abs().max(largest), x.mul_add(0.0, spoilt));
    }
    let largest = largest.greatest().max(127.0 * f32::MIN_POSITIVE);
    let (scale, factor) = (largest / 127.0, 127.0 / largest);
    for (at, to) in (0..).step_by(S::LANES).zip(bytes.chunks_exact_mut(S::LANES)) {
        let rounded = Floats::load(simd, from.get(at..).unwrap_or_default()) * factor + ROUND;
        rounded.bits().store_bytes(to);
        sum += rounded - ROUND;
    }
    for (quads, &[a, b, c, d, e, f, g, h]) in quads.iter_mut().zip(bytes.as_chunks().0) {
        *quads = [i32::from_le_bytes([a, c, e, g]), i32::from_le_bytes([b, d, f, h])];
    }
    [scale + spoilt.sum(), sum.sum()]
}
