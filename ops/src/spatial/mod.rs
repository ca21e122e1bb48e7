//! Operators on images, or on signals and volumes: a batch, channels, and then spatial axes.

pub(crate) mod channels_last;
mod col2im;
pub(crate) mod conv;
mod conv_transpose;
pub(crate) mod convolve;
mod cuda;
mod deform;
mod pool;
pub(crate) mod pooling;
mod resize;
mod sampling;
mod spread;
#[cfg(test)]
mod tests;
mod unpool;
pub(crate) mod window;

use opweave_plugin::Operator;

pub(crate) fn operators() -> Vec<Operator> {
    let mut operators = vec![
        col2im::operator(),
        conv::operator(),
        conv_transpose::operator(),
        deform::operator(),
        unpool::operator(),
    ];
    operators.extend(channels_last::operators());
    operators.extend(pool::operators());
    operators.extend(resize::operators());
    operators
}
