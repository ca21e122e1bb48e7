//! The product of floats with a matrix of 2, 4 or 8-bit codes, which is never dequantised as a whole.
//!
//! Each column is cut into *blocks* that share a scale and a zero point. A block's codes fill 32-bit
//! words from the low end. Words, scales and zero points are all stored in *panels* of 16 columns, so
//! that a vector holds one of each column. A few rows are multiplied while the codes are unpacked in
//! registers. For more, a task dequantises a strip of columns and hands it to the `f32` product.

use opweave_plugin::{Element, Result};

use super::tile::PANEL;
use crate::linalg::gemm;
use crate::linalg::operand::{Right, panel_width};
use crate::linalg::product::Product;
use crate::simd::{Floats, Ints, Level, Simd, dispatch};
use crate::support::cpu::Cpu;
use crate::support::parts::Parts;

/// The most rows for which unpacking the codes for each is quicker than storing them as floats.
const FEW_ROWS: usize = 2;
/// The most rows that share one dequantised strip.
const TASK_ROWS: usize = 512;

/// The sizes of a K by N matrix of codes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub(super) k: usize,
    pub(super) n: usize,
    pub(super) bits: usize,
    pub(super) block: usize,
}

impl Layout {
    pub(super) fn blocks(self) -> usize {
        self.k.div_ceil(self.block)
    }

    pub(super) fn per_word(self) -> usize {
        32 / self.bits
    }

    pub(super) fn words_per_block(self) -> usize {
        self.block.div_ceil(self.per_word())
    }

    /// The room for `rows` items of each column.
    pub(super) fn len(self, rows: usize) -> usize {
        self.n.next_multiple_of(PANEL).saturating_mul(rows)
    }

    /// Fills panels with the item for each row and column.
    pub(super) fn pack<T: Element>(self, packed: &mut [T], item: &dyn Fn(usize, usize) -> T) {
        let lines = packed.as_chunks_mut::<PANEL>().0;
        let rows = lines.len() / self.n.div_ceil(PANEL).max(1);
        for (index, line) in lines.iter_mut().enumerate() {
            let (row, first) = (index % rows, index / rows * PANEL);
            for (column, to) in (first..).zip(line) {
                *to = if column < self.n { item(row, column) } else { T::default() };
            }
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Zeros<'a> {
    Same(f32),
    Bytes(&'a [u8]),
    Floats(&'a [f32]),
}

/// A packed matrix.
pub(super) struct Blocks<'a> {
    pub(super) layout: Layout,
    pub(super) words: &'a [i32],
    pub(super) scales: &'a [f32],
    pub(super) zeros: Zeros<'a>,
    /// The block whose scale and zero point each row takes, if that is not its own.
    pub(super) order: Option<&'a [i32]>,
}

impl Blocks<'_> {
    /// Multiplies rows of K floats, and adds a bias to each column.
    pub(super) fn multiply(
        &self,
        cpu: Cpu<'_>,
        a: &[f32],
        bias: Option<&[f32]>,
        out: &mut [f32],
    ) -> Result<()> {
        let (level, Layout { k, n, bits, .. }) = (cpu.level, self.layout);
        if out.len() > FEW_ROWS * n || self.order.is_some() {
            return by_strips(cpu, a, [k, n], bias, out, &|panel, to, step| {
                dispatch!(level, simd => self.dequantise(simd, panel, to, step));
            });
        }
        out.chunks_exact_mut(n).enumerate().try_for_each(|(row, out)| {
            let a = &a[row * k..][..k];
            cpu.split(out, PANEL, k, &|start, out| {
                for (first, out) in (start..).step_by(PANEL).zip(out.chunks_mut(PANEL)) {
                    let sums = match bits {
                        2 => self.dot::<2>(level, a, first / PANEL),
                        4 => self.dot::<4>(level, a, first / PANEL),
                        _ => self.dot::<8>(level, a, first / PANEL),
                    };
                    finish(&sums, bias.map(|bias| &bias[first..]), out);
                }
                Ok(())
            })
        })
    }

    /// The words of a block.
    #[inline(always)]
    fn words(&self, panel: usize, block: usize) -> &[[i32; PANEL]] {
        let len = self.layout.words_per_block();
        &self.words.as_chunks().0[(panel * self.layout.blocks() + block) * len..][..len]
    }

    /// The scales and zero points of a block, counted over all panels, from one of its columns on.
    #[inline(always)]
    pub(super) fn parameters<S: Simd>(
        &self,
        simd: S,
        index: usize,
        column: usize,
    ) -> [Floats<S>; 2] {
        let lanes = index * PANEL + column..index * PANEL + column + S::LANES;
        let zeros = match self.zeros {
            Zeros::Same(zero) => Floats::splat(simd, zero),
            Zeros::Bytes(zeros) => Ints::load_bytes(simd, &zeros[lanes.clone()]).to_floats(),
            Zeros::Floats(zeros) => Floats::load(simd, &zeros[lanes.clone()]),
        };
        [Floats::load(simd, &self.scales[lanes]), zeros]
    }

    #[inline(never)]
    fn dot<const BITS: usize>(&self, level: Level, a: &[f32], panel: usize) -> [f32; PANEL] {
        let (first, words) = (panel * self.layout.blocks(), self.layout.words_per_block());
        let (lines, mut out): (&[[i32; PANEL]], _) =
            (&self.words.as_chunks().0[first * words..], [0.0; PANEL]);
        dispatch!(level, simd => for column in (0..PANEL).step_by(simd.lanes()) {
            let mut total = Floats::splat(simd, 0.0);
            for (block, a) in a.chunks(self.layout.block).enumerate() {
                let [scales, zeros] = self.parameters(simd, first + block, column);
                // Two sums, so that a multiply-add need not wait for the one before.
                let mut sums = [total.like(0.0); 2];
                for (a, line) in a.chunks(32 / BITS).zip(&lines[block * words..]) {
                    let line = Ints::load(simd, &line[column..][..simd.lanes()]);
                    if a.len() == 32 / BITS {
                        for at in 0..32 / BITS {
                            sums[at % 2] = (codes(line, at, BITS) - zeros).mul_add(a[at], sums[at % 2]);
                        }
                    } else {
                        for (at, &a) in a.iter().enumerate() {
                            sums[0] = (codes(line, at, BITS) - zeros).mul_add(a, sums[0]);
                        }
                    }
                }
                total = (sums[0] + sums[1]).mul_add(scales, total);
            }
            total.store(&mut out[column..]);
        });
        out
    }

    /// Writes the rows of a panel `step` apart.
    #[inline(always)]
    fn dequantise<S: Simd>(&self, simd: S, panel: usize, to: &mut [f32], step: usize) {
        let (Layout { k, bits, block: len, .. }, blocks) = (self.layout, self.layout.blocks());
        for block in 0..blocks {
            for column in (0..PANEL).step_by(S::LANES) {
                let [mut scales, mut zeros] = self.parameters(simd, panel * blocks + block, column);
                let mut rows = block * len..k.min((block + 1) * len);
                for line in self.words(panel, block) {
                    let line = Ints::load(simd, &line[column..][..S::LANES]);
                    for (at, row) in (0..self.layout.per_word()).zip(&mut rows) {
                        if let Some(order) = self.order {
                            [scales, zeros] =
                                self.parameters(simd, panel * blocks + order[row] as usize, column);
                        }
                        ((codes(line, at, bits) - zeros) * scales)
                            .store(&mut to[row * step + column..][..S::LANES]);
                    }
                }
            }
        }
    }
}

/// The code at one place of each word.
#[inline(always)]
fn codes<S: Simd>(words: Ints<S>, at: usize, bits: usize) -> Floats<S> {
    ((words >> (at * bits) as u32) & ((1 << bits) - 1)).to_floats()
}

pub(super) fn finish(sums: &[f32], bias: Option<&[f32]>, out: &mut [f32]) {
    out.copy_from_slice(&sums[..out.len()]);
    out.iter_mut().zip(bias.unwrap_or_default()).for_each(|(out, bias)| *out += bias);
}

/// Writes the K rows of the panel with this index, the given step apart.
pub(super) type Dequantise<'a> = dyn Fn(usize, &mut [f32], usize) + Sync + 'a;

/// Multiplies rows of K floats by a K by N matrix that is dequantised a strip at a time.
pub(super) fn by_strips(
    cpu: Cpu<'_>,
    a: &[f32],
    [k, n]: [usize; 2],
    bias: Option<&[f32]>,
    out: &mut [f32],
    dequantise: &Dequantise<'_>,
) -> Result<()> {
    let (m, width) = (out.len() / n, panel_width(cpu.level).max(PANEL));
    let (strips, threads) =
        (n.div_ceil(width), cpu.threads_for(((m + 8) * n).saturating_mul(k) / 4));
    let height = m.div_ceil(m.div_ceil(TASK_ROWS).max(threads / strips));
    let (core, out) = (cpu.core(), &Parts::new(out));
    let room = (k + height) * width;
    cpu.for_each_with(strips * m.div_ceil(height), threads, room, &|index, room: &mut [f32]| {
        let (first, top) = (index % strips * width, index / strips * height);
        let (columns, rows) = (width.min(n - first), height.min(m - top));
        let (b, sums) = room.split_at_mut(k * width);
        if columns < width {
            b.fill(0.0);
        }
        for column in (0..columns).step_by(PANEL).filter(|_| k > 0) {
            dequantise((first + column) / PANEL, &mut b[column..], width);
        }
        let (product, sums) = (Product::single(rows, k, width), &mut sums[..rows * width]);
        gemm::multiply(core.alone(), &product, &a[top * k..], Right::Plain(b), sums)?;
        for (row, sums) in (top..).zip(sums.chunks_exact(width)) {
            // SAFETY: each task has its own rows of its own strip.
            let out = unsafe { out.slice(row * n + first, columns) };
            finish(sums, bias.map(|bias| &bias[first..]), out);
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::testing::{Random, assert_close, cpus, eighths};

    #[test]
    fn both_methods_match_the_definition() {
        for mut random in Random::cases(100) {
            let [m, k, n] = [random.pick(&[1, 2, 3, 14]), random.below(70), random.size(40)];
            let (bits, block) = (random.pick(&[2, 4, 4, 8]), random.pick(&[5, 16, 32, 100]));
            let layout = Layout { k, n, bits, block };
            let code = |row: usize, column: usize| (row * row + 7 * column) % (1 << bits);
            let scale = |block: usize, column: usize| ((block + column) % 3) as f32 - 0.5;
            let zero = |block: usize, column: usize| ((block * column) % 4) as u8;

            let (per_block, per_word) = (layout.words_per_block(), layout.per_word());
            let mut words = vec![0; layout.len(layout.blocks() * per_block)];
            layout.pack(&mut words, &|word, column| {
                let first = word / per_block * block + word % per_block * per_word;
                (0..per_word).map(|at| code(first + at, column) << (at * bits)).sum::<usize>()
                    as i32
            });
            let mut scales = vec![0.0; layout.len(layout.blocks())];
            let mut zeros = vec![0; scales.len()];
            layout.pack(&mut scales, &scale);
            layout.pack(&mut zeros, &zero);

            let (mut a, bias) = (eighths(&[m, k], 1), eighths(&[n], 2));
            // With this as its largest number, a block becomes bytes without rounding.
            a.chunks_mut(k.max(1))
                .flat_map(|row| row.chunks_mut(block))
                .for_each(|it| it[0] = -127.0 / 8.0);
            let weight = |row, column| {
                let block = row / block;
                (code(row, column) as f32 - f32::from(zero(block, column))) * scale(block, column)
            };
            let sum = |i: usize, j| (0..k).map(|at| a[i * k + at] * weight(at, j)).sum::<f32>();
            let expected: Vec<_> =
                (0..m * n).map(|at| sum(at / n, at % n) + bias[at % n]).collect();
            let zeros = Zeros::Bytes(&zeros);
            let blocks = Blocks { layout, words: &words, scales: &scales, zeros, order: None };
            for cpu in cpus() {
                let mut out = vec![f32::NAN; m * n];
                blocks.multiply(cpu, &a, Some(&bias), &mut out).unwrap();
                assert_close(&out, &expected, 0.0, (layout, m, cpu.level));
                if blocks.suits_bytes() {
                    out.fill(f32::NAN);
                    blocks.multiply_as_bytes(cpu, &a, Some(&bias), &mut out).unwrap();
                    assert_close(&out, &expected, 0.0, (layout, m, cpu.level));
                }
            }
        }
    }
}
