//! What the operators share that make a small image of each *region* of a large one.
//!
//! A pixel of the small image is a *bin*. It combines the elements where some weighted rows and
//! some weighted columns of the large one cross.

use opweave_plugin::{Array, Call, Dim, Error, Example, Operator, Port, Result, ensure};

use super::points;
use crate::simd::{Floats, Simd, dispatch, transpose};
use crate::support::cpu::Cpu;
use crate::support::number::{FLOATS, Number, as_type, as_type_mut};
use crate::support::shape::{self, Dims};
use crate::support::wide;

/// Declares the images, the regions and the output.
pub(super) fn declare(operator: Operator, rois: &str) -> Operator {
    let port = |name, doc| Port::new(name).doc(doc).types(FLOATS);
    operator
        .costly()
        .input(port("X", "A batch, channels, rows and columns.").rank(4))
        .input(port("rois", rois).rank(2))
        .output(port("Y", "For each region and channel, the rows and columns of bins.").rank(4))
}

/// A call with an image of 2 by 2 and one region.
pub(super) fn example(region: &[f32]) -> Example {
    let image = Array::new([1, 1, 2, 2], [1.0_f32, 2.0, 3.0, 4.0]);
    Example::new().input(image).input(Array::new([1, region.len()], region))
}

/// The output's shape, from those of the images, of regions of `columns` numbers, and of the
/// indices of their images.
pub(super) fn pooled(
    [x, rois, images]: [Option<&[Dim]>; 3],
    columns: usize,
    bins: [Dim; 2],
) -> Result<Dims> {
    let (x, rois) = (x.unwrap_or(&[Dim::UNKNOWN; 4]), rois.unwrap_or(&[Dim::UNKNOWN; 2]));
    ensure!(x.len() == 4, "{x:?} is not a batch, channels, rows and columns");
    let is_table = shape::agree(rois, &[Dim::UNKNOWN, columns.into()]);
    ensure!(is_table, "`rois` must have {columns} columns, not the shape {rois:?}");
    let images = images.unwrap_or(&rois[..1]);
    ensure!(shape::agree(images, &rois[..1]), "`batch_indices` is {images:?}, for `rois` {rois:?}");
    let shape = Dims::from_slice(&[rois[0], x[1], bins[0], bins[1]]);
    shape::count(&shape).map(|_| shape)
}

/// The numbers of bins along both axes.
pub(super) fn bins(sizes: &[i64]) -> Result<[Dim; 2]> {
    let &[rows @ 1..=i64::MAX, columns @ 1..=i64::MAX] = sizes else {
        return Err(Error::invalid(format!("the bins need two positive sizes, not {sizes:?}")));
    };
    Ok([rows, columns].map(|size| (size as usize).into()))
}

/// One row or column of the bins of a region.
#[derive(Clone, Copy)]
pub(super) struct Band {
    pub(super) region: usize,
    /// 0 for a row, and 1 for a column.
    pub(super) axis: usize,
    pub(super) index: usize,
    /// The sizes of the output and of the image along the axis, which are not 0.
    pub(super) bins: usize,
    pub(super) size: usize,
}

/// Is told each index along the axis that a band reads, and its weight.
pub(super) type Visit<'a> = dyn FnMut(usize, f64) + 'a;

pub(super) struct Regions<'a> {
    /// The index of a region's image.
    pub(super) image: &'a dyn Fn(usize) -> i64,
    pub(super) taps: &'a dyn Fn(Band, &mut Visit<'_>) -> Result<()>,
    /// Whether a bin is the greatest of its weighted elements, and not their sum.
    pub(super) takes_max: bool,
    /// A bin without elements.
    pub(super) empty: f64,
}

impl Regions<'_> {
    /// Sets the output, whose shape is [`pooled`].
    pub(super) fn pool<T: Number>(&self, call: &Call<'_>, shape: &[usize]) -> Result<()> {
        let (x, sizes) = (wide::input::<T>(call, 0)?, call.shape(0)?);
        let (channels, rows, columns) = (shape[1], shape[2], shape[3]);
        let (takes_max, empty) = (self.takes_max, T::from_f64(self.empty));
        wide::output(call, shape, |out| {
            let (images, table) = (self.images(call, shape[0])?, self.table::<T>(call, shape)?);
            let (len, bands) = (rows * columns, rows + columns);
            let cost = (table.indices.len() / (shape[0] * bands) + 1).saturating_pow(2);
            // Transposing the images pays once the regions read more than they hold.
            if let (Some(x), Some(weights), Some(out)) =
                (as_type(x), as_type(table.weights), as_type_mut(out))
                && !takes_max
                && self.empty == 0.0
                && channels >= 8
                && !x.is_empty()
                && out.len().saturating_mul(cost) > 2 * x.len()
            {
                let table = Table { starts: table.starts, indices: table.indices, weights };
                return table.sum_by_channels(
                    Cpu::of(call),
                    x,
                    sizes,
                    images,
                    [rows, columns],
                    out,
                );
            }
            Cpu::of(call).split(out, len, cost.saturating_mul(8), &|start, out| {
                for (plane, out) in (start / len..).zip(out.chunks_exact_mut(len)) {
                    let (region, channel) = (plane / channels, plane % channels);
                    let x =
                        &x[(images[region] as usize * channels + channel) * sizes[2] * sizes[3]..];
                    for (row, out) in (region * bands..).zip(out.chunks_exact_mut(columns)) {
                        for (column, out) in (region * bands + rows..).zip(out) {
                            let bin = match takes_max {
                                true => table.fold(x, sizes[3], [row, column], T::greater),
                                false => table.fold(x, sizes[3], [row, column], T::add),
                            };
                            *out = bin.unwrap_or(empty);
                        }
                    }
                }
                Ok(())
            })
        })
    }

    fn images<'c>(&self, call: &'c Call<'_>, regions: usize) -> Result<&'c [u64]> {
        let (images, batch) = (call.scratch(regions)?, call.shape(0)?[0]);
        for (region, to) in images.iter_mut().enumerate() {
            let index = (self.image)(region);
            *to = points::inside(index, batch).ok_or_else(|| {
                Error::invalid(format!("index {index} is out of range for a batch of {batch}"))
            })? as u64;
        }
        Ok(images)
    }

    /// Lists the taps of all bands, after counting them.
    fn table<'c, T: Number>(&self, call: &'c Call<'_>, shape: &[usize]) -> Result<Table<'c, T>> {
        let (sizes, bands) = (call.shape(0)?, shape[2] + shape[3]);
        let visit = |band: usize, visit: &mut Visit<'_>| {
            let (region, index) = (band / bands, band % bands);
            let (axis, index) = index.checked_sub(shape[2]).map_or((0, index), |index| (1, index));
            call.cancellation().check()?;
            let (bins, size) = (shape[2 + axis], sizes[2 + axis]);
            match sizes.contains(&0) {
                true => Ok(()),
                false => (self.taps)(Band { region, axis, index, bins, size }, visit),
            }
        };
        let (starts, mut len) = (call.scratch::<u64>(shape[0] * bands + 1)?, 0);
        starts[0] = 0;
        for (band, end) in starts[1..].iter_mut().enumerate() {
            visit(band, &mut |_, _| len += 1)?;
            *end = len as u64;
        }
        let (indices, weights) = (call.scratch(len)?, call.scratch(len)?);
        let mut at = 0;
        for band in 0..starts.len() - 1 {
            visit(band, &mut |index, weight| {
                (indices[at], weights[at]) = (index as u64, T::from_f64(weight));
                at += 1;
            })?;
        }
        Ok(Table { starts, indices, weights })
    }
}

/// The taps of the rows and then of the columns of each region.
struct Table<'a, T> {
    starts: &'a [u64],
    indices: &'a [u64],
    weights: &'a [T],
}

impl<T: Number> Table<'_, T> {
    #[inline(always)]
    fn band(&self, band: usize) -> impl Iterator<Item = (usize, T)> + Clone {
        let taps = self.starts[band] as usize..self.starts[band + 1] as usize;
        let indices = self.indices[taps.clone()].iter().map(|&index| index as usize);
        indices.zip(self.weights[taps].iter().copied())
    }

    /// Combines the weighted elements where two bands cross, in a channel of this width.
    #[inline(always)]
    fn fold(
        &self,
        channel: &[T],
        width: usize,
        [row, column]: [usize; 2],
        combine: impl Fn(T, T) -> T + Copy,
    ) -> Option<T> {
        let columns = self.band(column);
        let along = |(y, weight): (usize, T)| {
            let terms = columns.clone().map(|(x, weight)| channel[y * width + x].mul(weight));
            terms.reduce(combine).map(|line| line.mul(weight))
        };
        self.band(row).filter_map(along).reduce(combine)
    }
}

impl Table<'_, f32> {
    /// Sums all bins with the channels last, so that a vector of them shares each tap.
    fn sum_by_channels(
        &self,
        cpu: Cpu<'_>,
        x: &[f32],
        sizes: &[usize],
        images: &[u64],
        [rows, columns]: [usize; 2],
        out: &mut [f32],
    ) -> Result<()> {
        const VECTORS: usize = 4;
        let (level, channels, width, pixels) = (cpu.level, sizes[1], sizes[3], sizes[2] * sizes[3]);
        let (last, len) = (cpu.scratch(x.len())?, rows * columns * channels);
        for (from, to) in
            x.chunks_exact(channels * pixels).zip(last.chunks_exact_mut(channels * pixels))
        {
            transpose(level, from, to, [channels, pixels], [pixels, channels]);
        }
        cpu.split_with(out, len, 16, len, &|start, out, bins: &mut [f32]| {
            for (region, out) in (start / len..).zip(out.chunks_exact_mut(len)) {
                let (image, first) = (&last[images[region] as usize * channels * pixels..], region * (rows + columns));
                dispatch!(level, simd => for (bin, to) in bins.chunks_exact_mut(channels).enumerate() {
                    let (down, across) = (self.band(first + bin / columns), self.band(first + rows + bin % columns));
                    for (group, to) in to.chunks_mut(VECTORS * simd.lanes()).enumerate() {
                        let mut sums = [Floats::splat(simd, 0.0); VECTORS];
                        for (y, row_weight) in down.clone() {
                            for (x, weight) in across.clone() {
                                let from = &image[(y * width + x) * channels + group * VECTORS * simd.lanes()..];
                                for (vector, sum) in sums.iter_mut().enumerate() {
                                    let from = from.get(vector * simd.lanes()..).unwrap_or_default();
                                    *sum = Floats::load(simd, from).mul_add(row_weight * weight, *sum);
                                }
                            }
                        }
                        for (sum, to) in sums.into_iter().zip(to.chunks_mut(simd.lanes())) {
                            sum.store(to);
                        }
                    }
                });
                transpose(level, bins, out, [rows * columns, channels], [channels, rows * columns]);
            }
            Ok(())
        })
    }
}
