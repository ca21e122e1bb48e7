//! Splits a `Gather` on a GPU in two: the host checks the indices, and the device then reads them.
//!
//! Otherwise they travel in the launches, which a recording could not replay for other indices.

use super::rewriter::Rewriter;
use super::{Fused, PRIVATE};
use crate::base::Device;
use crate::operator::host::Known;
use crate::plan::FlatNode;
use crate::tensor::DType;

pub(super) fn check_on_host(graph: Rewriter<'_>, _: &dyn Fn(&str) -> bool) {
    graph.each_node_on(|device| device != Device::Cpu, split);
}

fn split(graph: &mut Rewriter<'_>, node: &FlatNode) -> Option<()> {
    (node.built_in()? == "Gather").then_some(())?;
    let (data, indices) = (node.input(0)?, graph.known(node.input(1)?).clone());
    (indices.constant.is_none() && graph.known(data).dtype? != DType::String).then_some(())?;
    let checked = graph.value(Known { dtype: Some(DType::I32), ..indices });
    graph.convert(node, Fused::like(node, (PRIVATE, "CheckIndices")), checked)?;
    let take = Fused::new(node, (PRIVATE, "Take"), &[Some(data), Some(checked)]);
    graph.add(node, take.attr("axis", node.int("axis")?), node.outputs[0])
}
