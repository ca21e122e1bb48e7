//! The operators of transformers: attention, and what stands around it.
//!
//! Each attention operator checks its own ports, finds its [heads](heads), and hands them to the
//! [same loops](attend). Nearly everything here is computed in `f32`.

mod angles;
mod attend;
mod attention;
mod embed;
mod experts;
mod gelu;
mod grouped;
mod heads;
mod masked;
mod multi_head;
pub(crate) mod normalise;
mod padding;
mod projected;
mod rms;
mod rotary;
mod scatter;
mod skip;
pub(crate) mod table;

use opweave_plugin::{Attr, Dim, Error, Node, Operator, Port, Result, ensure};

use crate::support::inputs::{ANY, Inputs};
use crate::support::shape;
use crate::support::staged::SINGLES;

pub(crate) fn operators() -> Vec<Operator> {
    let mut operators =
        vec![experts::operator(), grouped::operator(), padding::operator(), scatter::operator()];
    operators.extend(attention::operators());
    operators.extend(embed::operators());
    operators.extend(gelu::operators());
    operators.extend(multi_head::operators());
    operators.extend(projected::operators());
    operators.extend(rms::operators());
    operators.extend(rotary::operators());
    operators.extend(skip::operators());
    operators
}

fn port(name: &str, doc: &str) -> Port {
    Port::new(name).doc(doc).types(SINGLES)
}

fn epsilon(default: f32) -> Attr {
    Attr::new::<f64>("epsilon").doc("What is added under the root.").default(default)
}

fn softcap() -> Attr {
    let doc = "If positive, each score x becomes `softcap` · tanh(x / `softcap`) before the mask.";
    Attr::new::<f32>("softcap").doc(doc).default(0.0)
}

/// As `com.microsoft` has it.
fn scale() -> Attr {
    Attr::new::<f32>("scale").doc("The factor of the scores, or 0 for 1 / √depth.").default(0.0)
}

fn given_scale(node: &Node<'_>) -> Result<Option<f32>> {
    Ok(Some(node.attr("scale")?).filter(|&scale| scale != 0.0))
}

fn check_groups(heads: Dim, groups: Dim) -> Result<()> {
    let sizes = heads.size().zip(groups.size());
    let divides = sizes.is_none_or(|(heads, groups)| heads.checked_rem(groups) == Some(0));
    ensure!(divides, "{heads:?} heads of queries cannot share {groups:?} of keys and values");
    Ok(())
}

/// The size that an input with one `i32` gives, if it is known.
fn known_length(inputs: Inputs<'_>, index: usize, name: &str) -> Result<Dim> {
    shape::check_single(&inputs.shape(index).unwrap_or_default(), name)?;
    let Some(value) = inputs.value(index) else { return Ok(ANY) };
    let length = value.data::<i32>()?[0];
    let negative =
        |_| Error::invalid(format_args!("`{name}` must not be negative, but is {length}"));
    usize::try_from(length).map(Dim::from).map_err(negative)
}
