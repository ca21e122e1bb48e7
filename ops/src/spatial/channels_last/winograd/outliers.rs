//! Finding inputs that Winograd's method would round too much.
//!
//! Its rounding error follows the largest pixel of a patch, and reaches every output of the tile.
//! That is harmless unless some output sees only far smaller pixels, as beside a raster's no-data
//! value. Such an input needs sums that each take only their own pixels.

use std::ops::Range;

use opweave_plugin::Result;

use super::transform::TILE;
use crate::simd::{Floats, Simd, dispatch};
use crate::spatial::window::Slide;
use crate::support::cpu::Cpu;

/// How many times larger than all that an output sees a pixel of its patch may be. One that large
/// adds about 1e-5 of the output's size, as much as the method's usual error.
const WIDEST_RANGE: f32 = 256.0;
const TAPS: usize = 3;

/// Each channel's largest weight, which makes the sizes of different channels comparable.
pub(crate) fn gains(weights: &[f32], depth: usize) -> Vec<f32> {
    let mut largest = vec![0.0; depth];
    for filter in weights.chunks_exact(depth) {
        for (largest, size) in largest.iter_mut().zip(filter.iter().map(|weight| weight.abs())) {
            *largest = if size > *largest { size } else { *largest };
        }
    }
    largest.chunks_exact(TAPS * TAPS).map(|taps| taps.iter().copied().fold(0.0, f32::max)).collect()
}

/// Whether any tile has an output that sees only pixels far smaller than another of its patch.
pub(crate) fn any(cpu: Cpu<'_>, slides: [Slide; 2], input: &[f32], gains: &[f32]) -> Result<bool> {
    let (level, channels, plane) = (cpu.level, gains.len(), slides[0].input * slides[1].input);
    if plane == 0 {
        return Ok(false);
    }
    let sizes = cpu.scratch::<f32>(input.len() / channels)?;
    cpu.split(sizes, 1, channels, &|start, sizes| {
        dispatch!(level, simd => for (size, pixel) in sizes.iter_mut().zip(input[start * channels..].chunks_exact(channels)) {
            *size = largest(simd, pixel, gains);
        });
        Ok(())
    })?;
    Ok(sizes.chunks_exact(plane).any(|sizes| is_in_image(slides, sizes)))
}

/// The greatest size of a value times its gain. NaN is left out.
#[inline(always)]
fn largest<S: Simd>(simd: S, values: &[f32], gains: &[f32]) -> f32 {
    let mut largest = Floats::splat(simd, 0.0);
    for (values, gains) in values.chunks(S::LANES).zip(gains.chunks(S::LANES)) {
        largest = (Floats::load(simd, values).abs() * Floats::load(simd, gains)).max(largest);
    }
    largest.greatest()
}

/// The same question for one image, given the size of each pixel.
fn is_in_image([down, across]: [Slide; 2], sizes: &[f32]) -> bool {
    let overall = sizes.iter().copied().fold(0.0, f32::max);
    let is_all_seen = [down, across].iter().all(|slide| slide.pads.iter().all(|&pad| pad < TAPS));
    if is_all_seen && sizes.iter().all(|size| size * WIDEST_RANGE >= overall) {
        return false;
    }
    // The largest pixel that any of these outputs sees.
    let largest = |rows: Range<usize>, columns: Range<usize>| {
        let columns = seen(across, columns);
        let pixels = seen(down, rows).flat_map(|row| &sizes[row * across.input..][columns.clone()]);
        pixels.copied().fold(0.0, f32::max)
    };
    tiles(down).any(|rows| {
        tiles(across).any(|columns| {
            let least = largest(rows.clone(), columns.clone()) / WIDEST_RANGE;
            rows.clone().any(|y| columns.clone().any(|x| largest(y..y + 1, x..x + 1) < least))
        })
    })
}

fn tiles(slide: Slide) -> impl Iterator<Item = Range<usize>> {
    (0..slide.output).step_by(TILE).map(move |first| first..slide.output.min(first + TILE))
}

/// The positions in the input that some outputs see.
fn seen(slide: Slide, outputs: Range<usize>) -> Range<usize> {
    let unpadded = |position: usize| position.saturating_sub(slide.pads[0]).min(slide.input);
    unpadded(outputs.start)..unpadded(outputs.end + TAPS - 1)
}
