//! Operators on images, or on signals and volumes: a batch, channels, and then spatial axes.

pub(crate) mod conv;
mod conv_transpose;
pub(crate) mod convolve;
mod cuda;
mod pool;
pub(crate) mod pooling;
mod resize;
mod sampling;
mod spread;
#[cfg(test)]
mod tests;
pub(crate) mod window;
mod winograd;

use opweave_plugin::Operator;

pub(crate) fn operators() -> Vec<Operator> {
    let mut operators = vec![conv::operator(), conv_transpose::operator()];
    operators.extend(pool::operators());
    operators.extend(resize::operators());
    operators
}
