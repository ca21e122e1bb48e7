//! Private operators on images and signals whose channels are their last axis.
//!
//! There a vector holds channels of one pixel, so no loop depends on the size of the image, and the
//! windows of a convolution are rows of a matrix product as they lie. The planner's `layout` pass
//! puts these in place of the standard's operators, and keeps that order of axes between them.

pub(super) mod conv;
pub(crate) mod depthwise;
mod pool;
mod transposed;
pub(crate) mod windows;
pub(super) mod winograd;

use opweave_plugin::{Dim, Operator, Result, ensure};

use super::window::Slide;
use crate::support::shape::{Dims, PerAxis};

pub(super) fn operators() -> [Operator; 3] {
    [conv::operator(), pool::operator(), transposed::operator()]
}

/// Applies a shape rule that wants the channels second to a tensor that may have them last.
pub(crate) fn with_channels_first(
    x: &[Dim],
    are_last: bool,
    rule: impl FnOnce(&[Dim]) -> Result<Dims>,
) -> Result<Dims> {
    let mut shape = rule(&channels_first(x, are_last))?;
    if are_last {
        shape[1..].rotate_left(1);
    }
    Ok(shape)
}

pub(crate) fn channels_first<T: Copy>(x: &[T], are_last: bool) -> PerAxis<T> {
    let mut x = PerAxis::from_slice(x);
    if are_last && x.len() > 1 {
        x[1..].rotate_right(1);
    }
    x
}

/// The vertical axis and the horizontal one. A signal is one row.
pub(crate) fn plane(slides: &[Slide]) -> Result<[Slide; 2]> {
    ensure!(slides.len() <= 2, "there are more than two spatial axes");
    let row = Slide { input: 1, output: 1, taps: 1, stride: 1, dilation: 1, pads: [0; 2] };
    Ok([if slides.len() == 2 { slides[0] } else { row }, slides[slides.len() - 1]])
}

impl Slide {
    /// The taps of an output that lie in the input, and where the first of them does.
    #[inline]
    fn taps_inside(&self, output: usize) -> (std::ops::Range<usize>, usize) {
        let first = output * self.stride;
        let taps = match first >= self.pads[0] && first + self.extent() <= self.pads[0] + self.input
        {
            true => 0..self.taps,
            false => self.inside(first, self.dilation, self.taps),
        };
        (taps.clone(), (first + taps.start * self.dilation).wrapping_sub(self.pads[0]))
    }
}
