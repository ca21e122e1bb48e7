//! Operators of object detectors: they choose among boxes, or sample images at computed places.

mod affine_grid;
mod crop_and_resize;
mod grid_sample;
mod max_roi_pool;
mod non_max_suppression;
pub(crate) mod points;
mod regions;
mod roi_align;

use std::ops::{Add, Div, Mul, Sub};

use opweave_plugin::Operator;

use crate::support::number::Number;

pub(crate) fn operators() -> Vec<Operator> {
    let mut operators = vec![
        affine_grid::operator(),
        crop_and_resize::operator(),
        max_roi_pool::operator(),
        non_max_suppression::operator(),
    ];
    operators.extend(grid_sample::operators());
    operators.extend(roi_align::operators());
    operators
}

/// A float in which positions are computed. Their rounding decides which pixels are read, so it is
/// the input's own type, as in other runtimes.
trait Real:
    Number + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn of(count: usize) -> Self {
        Self::from_f64(count as f64)
    }
}

impl Real for f32 {}
impl Real for f64 {}
