//! Operators that scale elements by statistics of their neighbours.

mod batch;
pub(crate) mod cuda;
mod group;
mod image_scaler;
mod instance;
pub(crate) mod layer;
mod local;
mod lp;
mod mean_variance;
pub(crate) mod rows;
pub(crate) mod standardise;

use opweave_plugin::Operator;

pub(crate) fn operators() -> Vec<Operator> {
    let mut operators = vec![
        image_scaler::operator(),
        instance::operator(),
        layer::operator(),
        local::operator(),
        lp::operator(),
    ];
    operators.extend(batch::operators());
    operators.extend(group::operators());
    operators.extend(mean_variance::operators());
    operators
}
