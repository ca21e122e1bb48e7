//! `Clip`.

use std::slice;

use opweave_plugin::{Attr, Call, Kernel, Node, Operator, Port, Result};

use super::{map, unary};
use crate::support::number::{NUMBERS, Number};
use crate::support::wide::{self, with_wide};
use crate::support::{check_scalar, gpu, infer_like_input, infer_shared_type, shared_type};

const INPUTS_SINCE: i64 = 11;

pub(super) fn operators() -> [Operator; 2] {
    let (min, max) = ("The least result.", "The greatest result, which wins over `min`.");
    let operator = || {
        let doc = "Moves each element into a range. NaN stays.";
        unary::declare("Clip", doc, ["input", "output"], NUMBERS)
            .infer(infer)
            .cpu(Clip::new)
            .cuda(on_cuda)
    };
    [
        (operator().opsets(6..INPUTS_SINCE))
            .attr(Attr::new::<f32>("min").doc(min).default(f32::MIN))
            .attr(Attr::new::<f32>("max").doc(max).default(f32::MAX)),
        (operator().opsets(INPUTS_SINCE..))
            .input(Port::new("min").doc(min).types(NUMBERS).optional())
            .input(Port::new("max").doc(max).types(NUMBERS).optional()),
    ]
}

fn infer(node: &Node<'_>) -> Result<()> {
    infer_shared_type(node)?;
    check_scalar(node, 1, "min")?;
    check_scalar(node, 2, "max")?;
    infer_like_input(node)
}

/// The bounds must be constants.
fn on_cuda(node: &Node<'_>) -> Result<impl Kernel + use<>> {
    gpu::require_floats(node, node.num_inputs())?;
    let mut bounds = Clip::new(node)?.attributes.unwrap_or([f32::NEG_INFINITY, f32::INFINITY]);
    for (bound, index) in bounds.iter_mut().zip(1..).filter(|&(_, index)| node.has_input(index)) {
        let value = node.input(index)?.value().filter(|value| value.len() == 1);
        wide::read(
            value.ok_or_else(|| gpu::takes_only("constant bounds"))?,
            slice::from_mut(bound),
        )?;
    }
    unary::on_cuda(node, "Clip", bounds)
}

struct Clip {
    attributes: Option<[f32; 2]>,
}

impl Clip {
    fn new(node: &Node<'_>) -> Result<Self> {
        let read = || -> Result<_> { Ok([node.attr("min")?, node.attr("max")?]) };
        Ok(Self { attributes: (node.opset() < INPUTS_SINCE).then(read).transpose()? })
    }

    fn clip<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let [min, max] = match self.attributes {
            Some(range) => range.map(|end| T::from_f64(end.into())),
            None => [
                wide::scalar(call, 1, "min")?.unwrap_or(T::LOWEST),
                wide::scalar(call, 2, "max")?.unwrap_or(T::HIGHEST),
            ],
        };
        unary::apply(call, &map::simple(move |x: T| x.clipped(min, max)))
    }
}

impl Kernel for Clip {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        with_wide!(shared_type(call)?, T => self.clip::<T>(call))
    }
}
