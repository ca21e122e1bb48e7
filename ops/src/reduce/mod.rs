//! Operators that combine the elements along some axes.

mod arg;
mod cumulative;
mod fold;
mod folds;
mod global_pool;
mod hardmax;
mod lines;
pub(crate) mod norm;
pub(crate) mod normalise;
mod reduction;
mod softmax;
mod top_k;

use opweave_plugin::Operator;

pub(crate) fn operators() -> Vec<Operator> {
    let mut operators = reduction::operators();
    operators.extend(global_pool::operators());
    operators.extend(softmax::operators());
    operators.extend(arg::operators());
    operators.extend(top_k::operators());
    operators.extend(cumulative::operators());
    operators.extend(hardmax::operators());
    operators
}
