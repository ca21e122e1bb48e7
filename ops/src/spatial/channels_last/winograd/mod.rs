//! Winograd's method for 3 by 3 kernels with stride 1, which needs a quarter of the multiplications.
//!
//! The output is cut into *tiles* of 4 by 4. Each tile's *patch* of the input and each kernel is
//! [transformed](transform) to 36 *points*, where the convolution is one matrix product for each
//! point: tiles by channels, times channels by filters.
//!
//! A task takes a *band* of rows of tiles, which may span images, and some panels of filters.
//! Kernels are transformed as they are needed: stored at their points they would take four times
//! the memory, and be slower to fetch than to compute.

mod band;
pub(super) mod outliers;
mod transform;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use opweave_plugin::Result;

use crate::linalg::epilogue::Epilogue;
use crate::simd::{Simd, dispatch};
use crate::spatial::window::Slide;
use crate::support::cpu::{Cpu, share};
use crate::support::parts::Parts;
use band::{Band, VECTORS};
use transform::{POINTS, TILE};

/// With fewer channels or filters, the transforms cost more than the products save.
const FEWEST_CHANNELS: usize = 12;
/// About the most tiles of a band. More would spill its sums from the second cache.
const BAND_TILES: usize = 60;

/// Whether to use the method for weights of this shape, if there is one group, and no stride or
/// dilation.
pub(super) fn suits(weights: &[usize]) -> bool {
    matches!(*weights, [filters, channels, 3, 3] if filters.min(channels) >= FEWEST_CHANNELS)
}

/// Whether an image has enough pixels to make up for its tiles, and for transforming the kernels.
pub(super) fn pays([down, across]: [Slide; 2]) -> bool {
    let tiles = down.output.div_ceil(TILE) * across.output.div_ceil(TILE);
    9 * down.output * across.output > POINTS * (tiles + 4)
}

/// One convolution.
pub(in crate::spatial) struct Job<'a> {
    pub(in crate::spatial) channels: usize,
    pub(in crate::spatial) filters: usize,
    /// The vertical axis and the horizontal one.
    pub(in crate::spatial) slides: [Slide; 2],
    pub(in crate::spatial) input: &'a [f32],
    /// The weights, as the direct product takes them.
    pub(in crate::spatial) packed: &'a [f32],
    pub(in crate::spatial) epilogue: &'a Epilogue<'a>,
}

impl Job<'_> {
    /// The tiles of one image along each axis.
    fn tiles(&self) -> [usize; 2] {
        self.slides.map(|slide| slide.output.div_ceil(TILE))
    }

    /// Fills `out`, and returns whether all sums were finite. If not, `out` must be computed in
    /// another way, since the transforms turn infinities into NaN and spread NaN over whole tiles.
    pub(in crate::spatial) fn convolve(&self, cpu: Cpu<'_>, out: &mut [f32]) -> Result<bool> {
        let (level, &Self { channels, filters, slides: [down, across], .. }) = (cpu.level, self);
        let (tiles, width) = (self.tiles(), dispatch!(level, simd => VECTORS * simd.lanes()));
        let rows = out.len() / (filters * down.output * across.output) * tiles[0];
        self.epilogue.check(filters, out.len());

        // Tasks that share a band each transform its input, so there are no more of them than needed.
        let work = (rows * tiles[1] * filters).saturating_mul(channels * POINTS / 4);
        let (threads, panels) = (cpu.threads_for(work), filters.div_ceil(width));
        let bands = (rows * tiles[1]).div_ceil(BAND_TILES).min(rows);
        let parts = threads.div_ceil(bands).min(panels);
        let bands = bands.next_multiple_of(threads.div_ceil(parts)).min(rows);

        let (room, out) = (Band::room(self, width, rows.div_ceil(bands)), &Parts::new(out));
        let is_finite = AtomicBool::new(true);
        cpu.for_each_with(bands * parts, threads, room, &|task, room| {
            let mut band = Band::new(self, level, width, share(rows, bands, task / parts), room);
            let panels = share(panels, parts, task % parts);
            let filters = panels.start * width..filters.min(panels.end * width);
            dispatch!(level, simd => {
                band.transform_input(simd);
                for first in filters.clone().step_by(width) {
                    band.multiply(simd, first);
                    // SAFETY: the epilogue is checked, and no other task has these rows and filters.
                    is_finite.fetch_and(unsafe { band.write_output(simd, first, out) }, Relaxed);
                }
            });
            // SAFETY: the same.
            unsafe { band.finish(filters, out) };
            Ok(())
        })?;
        Ok(is_finite.into_inner())
    }
}
