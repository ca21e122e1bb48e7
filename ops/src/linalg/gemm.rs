//! The `f32` matrix product, and how it is cut into [blocks](super::block) for threads.

use opweave_plugin::Result;

use super::block::Block;
use super::dots::dots;
use super::epilogue::Epilogue;
use super::operand::{Left, Panels, Right};
use super::product::Product;
use super::tile::{MAX_ROWS, Rows};
use crate::support::cpu::{Cpu, MOST_UNCHECKED, share};
use crate::support::parts::Parts;

/// The most rows of a block. With a slab, they fill at most 288 KiB.
const BLOCK_ROWS: usize = 144;
/// The most results of a block, which stay in the second cache from slab to slab.
const BLOCK_RESULTS: usize = 32 * 1024;
/// How many multiply-adds take as long as one unit of [`Cpu::tasks_for`].
const PRODUCTS_PER_UNIT: usize = 4;
/// The most rows for which dot products with B's columns are quicker than transposing those.
pub(crate) const FEW_ROWS: usize = 4;

/// Computes `product` into `out`.
pub(crate) fn multiply(
    cpu: Cpu<'_>,
    product: &Product,
    a: &[f32],
    b: Right<'_>,
    out: &mut [f32],
) -> Result<()> {
    let (level, &Product { m, k, n, .. }) = (cpu.level, product);
    if out.is_empty() || k == 0 {
        out.fill(0.0);
        return Ok(());
    }
    match b {
        // A tile would be nearly all padding.
        Right::Plain(b) if n == 1 => cpu.split(out, 1, k, &|mut row, mut out| {
            while let Some(out) =
                out.split_off_mut(..out.len().min(m - row % m)).filter(|it| !it.is_empty())
            {
                let [left, right] = product.batch.offsets(row / m);
                dots(
                    level,
                    &b[right * k..][..k],
                    Rows { first: &a[(left * m + row % m) * k..], step: k },
                    out,
                );
                row += out.len();
            }
            Ok(())
        }),
        Right::Columns(b) if m <= FEW_ROWS => {
            a.chunks_exact(k).zip(out.chunks_exact_mut(n)).try_for_each(|(a, out)| {
                cpu.split(out, 16, k, &|first, out| {
                    dots(level, a, Rows { first: &b.first[first * b.step..], ..b }, out);
                    Ok(())
                })
            })
        }
        _ => multiply_then(cpu, product, Left::Plain(a), b, &Epilogue::default(), out),
    }
}

/// Like [`multiply`] for a product with no size of 0, and with an epilogue.
pub(crate) fn multiply_then(
    cpu: Cpu<'_>,
    product: &Product,
    a: Left<'_>,
    b: Right<'_>,
    epilogue: &Epilogue<'_>,
    out: &mut [f32],
) -> Result<()> {
    let (level, &Product { m, k, n, .. }) = (cpu.level, product);
    let (matrices, panels) = (product.batch.len(), Panels::new(level, n).count());
    assert_eq!(out.len(), matrices * m * n);
    epilogue.check(n, out.len());

    // Threads take different panels before different rows, so that each weight is fetched once.
    let work = (matrices * m.max(MAX_ROWS) * n).saturating_mul(k) / PRODUCTS_PER_UNIT;
    let (tasks, bands) = (cpu.tasks_for(work), m.div_ceil(BLOCK_ROWS));
    let fewest = (m.div_ceil(bands) * n).div_ceil(BLOCK_RESULTS);
    let across = tasks.div_ceil(matrices * bands).max(fewest).min(panels);
    let mut down = tasks.div_ceil(matrices * across).clamp(bands, m.div_ceil(MAX_ROWS));
    if across < tasks && matrices * down * across < 2 * tasks {
        // So few blocks must divide evenly.
        down = down.next_multiple_of(cpu.threads_for(work)).min(m.div_ceil(MAX_ROWS));
    }
    let (blocks, out) = (matrices * down * across, &Parts::new(out));
    let tasks = if tasks == 1 { 1 } else { blocks };
    let watched = Some(cpu.core()).filter(|_| work > MOST_UNCHECKED);
    cpu.for_each(tasks, &|task| {
        share(blocks, tasks, task).try_for_each(|index| {
            let (matrix, rows) = (index / across / down, share(m, down, index / across % down));
            let panels = share(panels, across, index % across);
            // SAFETY: `out` has the product's size, and no two blocks overlap.
            unsafe {
                Block { level, product, a, b, epilogue, matrix, rows, panels, watched }.compute(out)
            }
        })
    })
}

#[cfg(test)]
mod tests {
    use opweave_plugin::{bf16, f16};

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
            if b.is_empty() {
                continue;
            }
            let (k, n, panels) = (*k, *n, Panels::new(cpu.level, *n));
            let mut packed = vec![f32::NAN; packed_len(cpu.level, b.len(), n)];
            for (first, to) in b.chunks(k * n).zip(packed.chunks_mut(panels.len(k))) {
                pack(cpu.level, Rows { first, step: n }, [k, n], to);
            }
            check("packed", &|out| multiply(cpu, &product, a, Right::Packed(&packed), out));
            for is_f16 in [false, true] {
                let narrow = |&x| {
                    if is_f16 { f16::from_f32(x).to_bits() } else { bf16::from_f32(x).to_bits() }
                };
                let packed = &packed.iter().map(narrow).collect::<Vec<_>>();
                check("narrow", &|out| {
                    multiply(cpu, &product, a, Right::Narrow { packed, is_f16 }, out)
                });
            }
            if b.len() == k * n {
                let first = &(0..k * n).map(|at| b[at % k * n + at / k]).collect::<Vec<_>>()[..];
                check("by columns", &|out| {
                    multiply(cpu, &product, a, Right::Columns(Rows { first, step: k }), out)
                });
            }
        }
    }

    #[test]
    fn every_edge_of_a_tile_matches_the_definition() {
        for m in 0..=13 {
            for n in [0, 1, 2, 7, 8, 9, 16, 17, 31, 32, 33, 49, 64, 65] {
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
    fn the_epilogue_reaches_each_result_once() {
        for mut random in Random::cases(40) {
            let [m, k, n] =
                random.pick(&[[14, 800, 70], [300, 9, 300]]).map(|most| random.size(most));
            let (a, b, residual) = (eighths(&[m, k], 1), eighths(&[k, n], 2), eighths(&[m, n], 3));
            let (scale, bias) = (eighths(&[n], 4), eighths(&[n], 5));
            let finish = |offset: usize, results: &mut [f32]| {
                (offset..).zip(results).for_each(|(at, result)| *result -= (at % 7) as f32);
            };
            let (scale, bias, residual) = (Some(&scale[..]), Some(&bias[..]), Some(&residual[..]));
            let epilogue = Epilogue { scale, bias, residual, finish: Some(&finish) };
            let result = |at: usize| {
                let sum: f32 = (0..k).map(|i| a[at / n * k + i] * b[i * n + at % n]).sum();
                sum * scale.unwrap()[at % n] + bias.unwrap()[at % n] + residual.unwrap()[at]
                    - (at % 7) as f32
            };
            let expected: Vec<_> = (0..m * n).map(result).collect();
            for cpu in cpus() {
                let (product, mut out) = (Product::single(m, k, n), vec![f32::NAN; m * n]);
                multiply_then(
                    cpu,
                    &product,
                    Left::Plain(&a),
                    Right::Plain(&b),
                    &epilogue,
                    &mut out,
                )
                .unwrap();
                assert_close(&out, &expected, 0.0, ([m, k, n], cpu.level));
            }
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
