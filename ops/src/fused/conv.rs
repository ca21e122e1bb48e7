//! `FusedConv`.

use opweave_plugin::{Attr, Node, Operator, Port, Result};

use super::epilogue::Activation;
use super::function;
use crate::spatial::conv;
use crate::support::microsoft;
use crate::support::staged::SINGLES;

pub(super) fn operator() -> Operator {
    let operator = microsoft("FusedConv", "Computes `Conv`, adds a residual, and activates.");
    let residual = Port::new("Z").doc("What to add before the activation, in the result's shape.");
    let parameters = "The activation's attributes, or the bounds of `Clip`.";
    conv::activated(operator, SINGLES, activation)
        .input(residual.types(SINGLES).optional())
        .attr(Attr::new::<Option<String>>("activation").doc("An operator, such as `Relu`."))
        .attr(Attr::new::<Option<Vec<f32>>>("activation_params").doc(parameters))
}

fn activation(node: &Node<'_>) -> Result<Option<Activation>> {
    let parameters = node.attr::<Option<Vec<f32>>>("activation_params")?.unwrap_or_default();
    let name = node.attr::<Option<String>>("activation")?;
    name.map(|name| function::with_defaults(&name, &mut |at| parameters.get(at).copied()))
        .transpose()
}
