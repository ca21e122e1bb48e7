//! The three stages of one task, and its buffers.

use std::ops::Range;

use super::Job;
use super::transform::{self, PATCH, POINTS, TILE};
use crate::linalg::block::compute_strip;
use crate::linalg::epilogue::Place;
use crate::linalg::operand::Panels;
use crate::linalg::tile::{Ahead, Rows, Strip};
use crate::simd::{Floats, Level, Simd};
use crate::support::parts::Parts;

/// The vectors of filters that are multiplied at a time. More would spill their kernels from the
/// second cache.
pub(super) const VECTORS: usize = 2;
/// The most channels of one product: a multiple of every vector's lanes.
const SLAB: usize = 64;
/// Lies between the matrices of two points, or they would compete for the same sets of the cache.
const GAP: usize = 16;

/// A matrix for each point.
struct Points<'a> {
    data: &'a mut [f32],
    /// The distance between two of them.
    step: usize,
}

impl Points<'_> {
    /// Checks that a vector fits at an offset in each matrix, and tells where it is for a point.
    #[inline(always)]
    fn vectors<S: Simd>(&mut self, offset: usize) -> impl Fn(usize, usize) -> *mut f32 + use<S> {
        let step = self.step;
        let first = self.data[offset..][..(POINTS - 1) * step + S::LANES].as_mut_ptr();
        move |row, column| first.wrapping_add((row * PATCH + column) * step)
    }

    /// Stores a vector for a row and a column of points, both below [`PATCH`].
    #[inline(always)]
    fn writer<S: Simd>(&mut self, offset: usize) -> impl FnMut(usize, usize, Floats<S>) {
        let place = self.vectors::<S>(offset);
        #[inline(always)]
        move |row, column, vector| {
            assert!(row < PATCH && column < PATCH);
            // SAFETY: `vectors` has checked the place, and the matrices are borrowed.
            vector.store(unsafe { std::slice::from_raw_parts_mut(place(row, column), S::LANES) });
        }
    }

    /// Loads a vector likewise.
    #[inline(always)]
    fn reader<S: Simd>(&mut self, simd: S, offset: usize) -> impl Fn(usize, usize) -> Floats<S> {
        let place = self.vectors::<S>(offset);
        #[inline(always)]
        move |row, column| {
            assert!(row < PATCH && column < PATCH);
            // SAFETY: as in `writer`.
            Floats::load(simd, unsafe { std::slice::from_raw_parts(place(row, column), S::LANES) })
        }
    }
}

/// Consecutive rows of tiles, counted through all images.
pub(super) struct Band<'a> {
    job: &'a Job<'a>,
    rows: Range<usize>,
    level: Level,
    /// The channels of a slab, rounded up to whole vectors.
    slab: usize,
    /// Where each tile starts in a matrix of `patches`.
    starts: Vec<usize>,
    /// Tiles by channels, for each slab in turn.
    patches: Points<'a>,
    /// One slab's channels by a few filters.
    kernels: Points<'a>,
    /// Tiles by those filters.
    sums: Points<'a>,
}

impl<'a> Band<'a> {
    /// The channels of a slab, and the steps of `patches`, `kernels` and `sums`.
    fn steps(job: &Job<'_>, width: usize, rows: usize) -> (usize, [usize; 3]) {
        let (slab, tiles) = (job.channels.next_multiple_of(width).min(SLAB), rows * job.tiles()[1]);
        (slab, [tiles * slab, slab * width, tiles * width].map(|len| len + GAP))
    }

    /// The working memory for at most this many rows, and `width` filters at a time.
    pub(super) fn room(job: &Job<'_>, width: usize, rows: usize) -> usize {
        let (_, [patches, kernels, sums]) = Self::steps(job, width, rows);
        patches
            .saturating_mul(job.channels.div_ceil(SLAB) * POINTS)
            .saturating_add((kernels + sums) * POINTS)
    }

    pub(super) fn new(
        job: &'a Job<'a>,
        level: Level,
        width: usize,
        rows: Range<usize>,
        mut room: &'a mut [f32],
    ) -> Self {
        let (slab, [patches, kernels, sums]) = Self::steps(job, width, rows.len());
        let mut take = |step, slabs: usize| {
            let data = room.split_off_mut(..slabs * POINTS * step).expect("`room` has counted it");
            Points { data, step }
        };
        let (patches, kernels, sums) =
            (take(patches, job.channels.div_ceil(SLAB)), take(kernels, 1), take(sums, 1));
        let starts = (0..rows.len() * job.tiles()[1]).map(|tile| tile * slab).collect();
        Self { job, rows, level, slab, starts, patches, kernels, sums }
    }

    /// For each tile: its image, and the row and the column of its first output.
    fn corners(&self) -> impl Iterator<Item = [usize; 3]> + use<> {
        let [down, across] = self.job.tiles();
        self.rows.clone().flat_map(move |row| {
            (0..across).map(move |column| [row / down, row % down * TILE, column * TILE])
        })
    }

    /// Fills `patches`.
    #[inline(always)]
    pub(super) fn transform_input<S: Simd>(&mut self, simd: S) {
        let &Job { channels, slides: [down, across], input, .. } = self.job;
        let len = down.input * across.input * channels;
        for (tile, [image, y, x]) in self.corners().enumerate() {
            // Padding before the input wraps around, and so lies outside it too.
            let (y, x) = (y.wrapping_sub(down.pads[0]), x.wrapping_sub(across.pads[0]));
            let image = input[image * len..][..len].as_ptr();
            for first in (0..channels).step_by(S::LANES) {
                let offset =
                    first / SLAB * POINTS * self.patches.step + tile * self.slab + first % SLAB;
                transform::patch(
                    simd,
                    #[inline(always)]
                    |i, j| match (y.wrapping_add(i), x.wrapping_add(j)) {
                        // SAFETY: the image has this pixel, and these channels of it.
                        (y, x) if y < down.input && x < across.input => unsafe {
                            Floats::read(
                                simd,
                                image.add((y * across.input + x) * channels + first),
                                channels - first,
                            )
                        },
                        _ => Floats::splat(simd, 0.0),
                    },
                    self.patches.writer::<S>(offset),
                );
            }
        }
    }

    /// Fills `sums` for the filters from `first` on.
    #[inline(always)]
    pub(super) fn multiply<S: Simd>(&mut self, simd: S, first: usize) {
        let (&Job { channels, filters, packed, .. }, width) = (self.job, VECTORS * S::LANES);
        let (panels, columns) = (
            Panels::new(self.level, filters),
            width.min(filters - first).next_multiple_of(S::LANES),
        );
        let (panel, step) = (first / panels.width, panels.step(first / panels.width));
        let weights =
            &packed[panels.range(9 * channels, panel, 0..9 * channels)][first % panels.width..];
        for start in (0..channels).step_by(SLAB) {
            let depth = SLAB.min(channels - start);
            for channel in 0..depth {
                for lane in (0..columns).step_by(S::LANES) {
                    let taps = weights[(start + channel) * step + lane..]
                        [..8 * channels * step + S::LANES]
                        .as_ptr();
                    transform::kernel(
                        simd,
                        #[inline(always)]
                        // SAFETY: the slice reaches to the last tap.
                        |i, j| unsafe {
                            Floats::read(simd, taps.add((i * 3 + j) * channels * step), S::LANES)
                        },
                        self.kernels.writer::<S>(channel * width + lane),
                    );
                }
            }
            // The weights of the next slab, or of the first one for the next filters.
            let (panel, next) = if start + SLAB < channels {
                (panel, start + SLAB)
            } else {
                ((first + width) / panels.width % panels.count(), 0)
            };
            for point in 0..POINTS {
                let row = point / 4 * channels + next + point % 4 * depth / 4;
                let ahead =
                    Ahead::of(packed, panels.range(9 * channels, panel, row..row + depth / 4));
                let a = &self.patches.data[(start / SLAB * POINTS + point) * self.patches.step..];
                let b =
                    Rows { first: &self.kernels.data[point * self.kernels.step..], step: width };
                let c = &mut self.sums.data[point * self.sums.step..][..self.starts.len() * width];
                let (c, run, resume) =
                    (Rows { first: c.as_mut_ptr(), step: width }, 0..depth, start > 0);
                let runs = std::slice::from_ref(&run);
                let strip = Strip {
                    a,
                    starts: &self.starts,
                    runs,
                    b,
                    c,
                    columns,
                    resume,
                    epilogue: None,
                    ahead,
                };
                // SAFETY: `c` is borrowed, and has this many rows and columns.
                unsafe { compute_strip(self.level, &strip) };
            }
        }
    }

    /// Turns `sums` into the output for the filters from `first` on, and tells whether they are finite.
    ///
    /// # Safety
    /// The job's epilogue has been checked for `out`, and nothing else uses this part of it meanwhile.
    #[inline(always)]
    pub(super) unsafe fn write_output<S: Simd>(
        &mut self,
        simd: S,
        first: usize,
        out: &Parts<'_, f32>,
    ) -> bool {
        let &Job { filters, slides: [down, across], epilogue, .. } = self.job;
        let (width, mut spoilt) = (VECTORS * S::LANES, Floats::splat(simd, 0.0));
        for (tile, [image, y, x]) in self.corners().enumerate() {
            for column in (first..filters.min(first + width)).step_by(S::LANES) {
                let (lanes, mut pixels) = (S::LANES.min(filters - column), [[spoilt; TILE]; TILE]);
                transform::tile(
                    simd,
                    self.sums.reader(simd, tile * width + column - first),
                    #[inline(always)]
                    |i, j, sums| pixels[i][j] = sums,
                );
                let mut total = Floats::splat(simd, 0.0);
                for (y, pixels) in (y..down.output).zip(&pixels) {
                    for (x, &sums) in (x..across.output).zip(pixels) {
                        let place = Place {
                            row: (image * down.output + y) * across.output + x,
                            column,
                            step: filters,
                        };
                        let (to, mut results) = (out.address(place.offset(), lanes), [[sums]]);
                        // SAFETY: the output has these lanes, and the caller's promise.
                        unsafe {
                            epilogue.apply(simd, place, lanes, &mut results);
                            results[0][0].write(to, lanes);
                        }
                        total += sums;
                    }
                }
                spoilt = total.mul_add(0.0, spoilt); // NaN unless the total is finite
            }
        }
        spoilt.sum() == 0.0
    }

    /// Takes the epilogue's last step for some filters.
    ///
    /// # Safety
    /// Nothing else uses this part of `out` meanwhile.
    pub(super) unsafe fn finish(&self, own: Range<usize>, out: &Parts<'_, f32>) {
        let (&Job { filters, slides: [down, across], epilogue, .. }, [tiles, _]) =
            (self.job, self.job.tiles());
        let pixel = |row: usize| (row / tiles * down.output + row % tiles * TILE) * across.output;
        let pixels = pixel(self.rows.start)..pixel(self.rows.end);
        let (runs, len) = if own.len() == filters {
            (1, pixels.len() * filters)
        } else {
            (pixels.len(), own.len())
        };
        for offset in pixels.take(runs).map(|pixel| pixel * filters + own.start) {
            // SAFETY: the caller's promise.
            epilogue.finish(offset, unsafe { out.slice(offset, len) });
        }
    }
}
