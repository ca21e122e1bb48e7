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

use fearless_simd::dispatch;
use opweave_plugin::Result;

use super::convolve::{Convolution, Epilogue};
use super::window::Slide;
use crate::linalg::gemm::Output;
use crate::linalg::operand::panel_width;
use crate::support::cpu::{Cpu, share};
use band::Band;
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

/// One convolution.
struct Job<'a> {
    channels: usize,
    filters: usize,
    /// The vertical axis and the horizontal one.
    slides: [Slide; 2],
    /// The tiles of one image along those.
    tiles: [usize; 2],
    input: &'a [f32],
    packed: &'a [f32],
    epilogue: Epilogue<'a, f32>,
    out: Output,
}

/// Fills `out`, given the filters as the columns of a packed right operand.
///
/// Returns whether all sums were finite. If not, `out` must be computed in another way, since the
/// transforms turn infinities into NaN and spread NaN over whole tiles.
pub(super) fn convolve(
    cpu: Cpu<'_>,
    conv: &Convolution,
    input: &[f32],
    packed: &[f32],
    epilogue: Epilogue<'_, f32>,
    out: &mut [f32],
) -> Result<bool> {
    let (level, &Convolution { channels, filters, .. }) = (cpu.level, conv);
    let slides @ [down, across] = [conv.slides[0], conv.slides[1]];
    let tiles = slides.map(|slide| slide.output.div_ceil(TILE));
    let rows = out.len() / (filters * down.output * across.output) * tiles[0];
    let job =
        &Job { channels, filters, slides, tiles, input, packed, epilogue, out: Output::new(out) };

    // Tasks that share a band each transform its input, so there are no more of them than needed.
    let work = (rows * tiles[1] * filters).saturating_mul(channels * POINTS / 4);
    let (threads, panels) = (cpu.threads_for(work), filters.div_ceil(panel_width(level)));
    let bands = (rows * tiles[1]).div_ceil(BAND_TILES).min(rows);
    let parts = threads.div_ceil(bands).min(panels);
    let bands = bands.next_multiple_of(threads.div_ceil(parts)).min(rows);

    let room = Band::room(job, panel_width(level), rows.div_ceil(bands));
    let is_finite = AtomicBool::new(true);
    cpu.for_each_with(bands * parts, threads, room, &|task, room| {
        let mut band = Band::new(job, panel_width(level), share(rows, bands, task / parts), room);
        dispatch!(level, simd => {
            band.transform_input(simd);
            for panel in share(panels, parts, task % parts) {
                band.multiply(simd, panel);
                // SAFETY: `out` has the job's size, and no other task has these rows and this panel.
                is_finite.fetch_and(unsafe { band.write_output(simd, panel) }, Relaxed);
            }
        });
        Ok(())
    })?;
    Ok(is_finite.into_inner())
}
