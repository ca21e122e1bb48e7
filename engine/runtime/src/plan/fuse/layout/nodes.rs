//! How each kind of node works with the channels last.

use opweave_abi as abi;

use super::{Layout, channels_first, reordered};
use crate::graph::Attr;
use crate::operator::host::{Known, NodeSpec};
use crate::plan::fuse::epilogue::{CONV, RESIDUAL};
use crate::plan::fuse::quantised::{self, MICROSOFT};
use crate::plan::fuse::rewriter::Rewriter;
use crate::plan::fuse::{Fused, Operand, PRIVATE, batch_norm};
use crate::plan::{FlatNode, ValueId};
use crate::tensor::DType;

/// With fewer filters, most lanes of a vector would be idle.
const FEWEST_FILTERS: usize = 5;
/// The padding is copied, so a convolution with more keeps the loops that skip what no tap reads.
const MOST_PADDING: i64 = 256;

impl Layout {
    /// The nodes that are worth transposing for.
    pub(super) fn convolution(&mut self, graph: &mut Rewriter<'_>, node: &FlatNode) -> Option<()> {
        let is_float = graph.known(*node.outputs.first()?).dtype == Some(DType::F32);
        let (fused, weights) = match node.built_in() {
            _ if !node.is_plain() => return None,
            Some("Conv") if is_float => (self.float_convolution(node), 1),
            None if node.is(CONV) => (self.float_convolution(node), 1),
            Some("ConvTranspose") if is_float => {
                (Fused::like(node, (PRIVATE, "ChannelsLastConvTranspose")), 1)
            }
            Some("QLinearConv") => {
                (Fused::like(node, (MICROSOFT, "QLinearConv")).attr("channels_last", true), 3)
            }
            None if node.is(quantised::CONV) => {
                (Fused::like(node, quantised::CONV).attr("channels_last", true), 3)
            }
            _ => return None,
        };
        let (tensor, groups) =
            (graph.known(node.input(weights)?).constant.as_ref()?, node.int("group")?);
        let (&[first, second, ..], rank @ (3 | 4)) = (tensor.shape(), tensor.shape().len()) else {
            return None;
        };
        let is_finite =
            || tensor.data::<f32>().unwrap_or_default().iter().all(|weight| weight.is_finite());
        let suits = match node.built_in() {
            Some("ConvTranspose") => second >= FEWEST_FILTERS,
            _ => {
                first >= FEWEST_FILTERS
                    && (weights == 3
                        || groups == 1
                        || groups == first as i64 && second == 1 && is_finite())
            }
        };
        let distances =
            ["pads", "dilations"].into_iter().flat_map(|name| node.ints(name)).flatten();
        (suits && !tensor.is_empty() && distances.max() <= Some(MOST_PADDING)).then_some(())?;

        let mut fused =
            fused.input(0, Operand::Value(self.last(graph, node, node.input(0)?, rank)?));
        if let Some(residual) = node.input(RESIDUAL).filter(|_| node.is(CONV)) {
            fused = fused.input(RESIDUAL, Operand::Value(self.last(graph, node, residual, rank)?));
        }
        self.replace(graph, node, rank, |graph, outputs| graph.add(node, fused, outputs[0]))
    }

    fn float_convolution(&self, node: &FlatNode) -> Fused {
        Fused::like(node, (PRIVATE, "ChannelsLastConv")).attr("winograd", self.allows_winograd)
    }

    /// The nodes that keep the channels last if an input has them there.
    pub(super) fn follower(&mut self, graph: &mut Rewriter<'_>, node: &FlatNode) -> Option<()> {
        let leader = node.inputs.iter().flatten().find(|input| self.inside.contains(input))?;
        let rank = graph.known(*leader).rank()?;
        if node.spec.operator.declares(abi::OPERATOR_HINT_ELEMENTWISE)
            || quantises_per_tensor(graph, node)
        {
            return self.elementwise(graph, node, rank);
        }
        let name = node.built_in()?;
        if name != "Concat" && node.input(0) != Some(*leader) {
            return None;
        }
        let (x, mut spec, mut inputs) =
            (self.last(graph, node, *leader, rank)?, node.spec.clone(), node.inputs.clone());
        let place = |axis: i64| {
            channels_first(rank)
                .get(usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok()?)
                .copied()
        };
        inputs[0] = Some(x);
        match name {
            "AveragePool" | "MaxPool" if node.outputs.len() == 1 => {
                let mut fused = Fused::like(node, (PRIVATE, "ChannelsLastPool"))
                    .attr("average", name == "AveragePool");
                fused.attrs.remove("storage_order");
                return self.replace(graph, node, rank, |graph, outputs| {
                    graph.add(node, fused.input(0, Operand::Value(x)), outputs[0])
                });
            }
            "GlobalAveragePool" | "GlobalMaxPool" => {
                let reduction = if name == "GlobalMaxPool" { "ReduceMax" } else { "ReduceMean" };
                let axes = graph.constant((1..rank as i64 - 1).collect::<Vec<_>>());
                let fused = Fused::new(node, ("", reduction), &[Some(x), Some(axes)]);
                return self.replace(graph, node, rank, |graph, outputs| {
                    graph.add(node, fused, outputs[0])
                });
            }
            "BatchNormalization" => return self.batch_norm(graph, node, x, rank),
            "Shape"
                if node.int("start").is_none_or(|start| start == 0)
                    && node.attr("end").is_none() =>
            {
                let sizes =
                    graph.value(Known { constant: None, ..graph.known(node.outputs[0]).clone() });
                let order = graph.constant(channels_first(rank));
                graph.push(node, spec, inputs, vec![sizes])?;
                return graph
                    .convert(
                        node,
                        Fused::new(node, ("", "Gather"), &[Some(sizes), Some(order)]),
                        node.outputs[0],
                    )
                    .map(drop);
            }
            "Concat" | "Split" => {
                set(&mut spec, "axis", place(node.int("axis")?)?.into())?;
                for (at, input) in inputs.iter_mut().enumerate().filter(|_| name == "Concat") {
                    let own =
                        node.input(at).filter(|&value| graph.known(value).rank() == Some(rank))?;
                    *input = Some(self.last(graph, node, own, rank)?);
                }
            }
            "Slice" => _ = move_axes(graph, node, 3, &place, &mut spec, &mut inputs)?,
            "Pad" if node.input(3).is_none() => {
                let pads = graph.known(node.input(1)?).constant.as_ref()?.data::<i64>().ok()?;
                let mut pads = Some(pads.to_vec()).filter(|pads| pads.len() == 2 * rank)?;
                pads.chunks_mut(rank).for_each(|side| side[1..].rotate_left(1));
                inputs[1] = Some(graph.constant(pads));
            }
            "ReduceL2" | "ReduceMax" | "ReduceMean" | "ReduceMin" | "ReduceSum" => {
                let axes = move_axes(graph, node, 1, &place, &mut spec, &mut inputs)?;
                if !node.flag("keepdims") {
                    // The axes that are left must be in their old order.
                    let is_reduced = |axis| axes.contains(&(axis as i64));
                    (is_reduced(rank - 1) || (1..rank - 1).all(is_reduced)).then_some(())?;
                    return graph.push(node, spec, inputs, node.outputs.clone());
                }
            }
            _ => return None,
        }
        self.replace(graph, node, rank, |graph, outputs| graph.push(node, spec, inputs, outputs))
    }

    fn elementwise(
        &mut self,
        graph: &mut Rewriter<'_>,
        node: &FlatNode,
        rank: usize,
    ) -> Option<()> {
        let ([output], 1) = (&node.outputs[..], node.spec.num_outputs) else { return None };
        graph.known(*output).rank().filter(|&own| own == rank)?;
        let mut inputs = node.inputs.clone();
        for input in inputs.iter_mut().flatten() {
            let known = graph.known(*input);
            let own = known.shape.as_ref()?;
            if own.len() < rank && own.iter().all(|&size| size == 1) {
                continue;
            }
            if own.len() < rank {
                let constant = known.constant.as_ref()?;
                let sizes = [&vec![1; rank - own.len()], constant.shape()].concat();
                *input = graph.constant(constant.reshape(&sizes).ok()?);
            }
            *input = self.last(graph, node, *input, rank)?;
        }
        self.replace(graph, node, rank, |graph, outputs| {
            graph.push(node, node.spec.clone(), inputs, outputs)
        })
    }

    /// Spells it out, for the `elementwise` pass to join.
    fn batch_norm(
        &mut self,
        graph: &mut Rewriter<'_>,
        node: &FlatNode,
        mut x: ValueId,
        rank: usize,
    ) -> Option<()> {
        let maps = batch_norm::normalisation(node, |value| graph.known(value).constant.as_ref())?;
        (node.outputs.len() == 1
            && graph.known(x).shape.as_ref()?.last() == Some(&(maps.len() as i64)))
        .then_some(())?;
        self.replace(graph, node, rank, |graph, outputs| {
            for (at, operator) in ["Sub", "Mul", "Add"].into_iter().enumerate() {
                let numbers =
                    graph.constant(maps.iter().map(|map| map[at] as f32).collect::<Vec<_>>());
                let y = if at == 2 { outputs[0] } else { reordered(graph, node.outputs[0], rank)? };
                graph.add(node, Fused::new(node, ("", operator), &[Some(x), Some(numbers)]), y)?;
                x = y;
            }
            Some(())
        })
    }
}

fn quantises_per_tensor(graph: &Rewriter<'_>, node: &FlatNode) -> bool {
    let is_single = |value: &ValueId| {
        graph.known(*value).shape.as_ref().is_some_and(|shape| matches!(shape[..], [] | [1]))
    };
    matches!(node.built_in(), Some("QuantizeLinear" | "DequantizeLinear"))
        && node.inputs[1..].iter().flatten().all(is_single)
}

fn set(spec: &mut NodeSpec, name: &str, value: Attr) -> Option<()> {
    let position = spec.operator.info.attrs.iter().position(|attr| attr.name == name)?;
    spec.attrs[position] = Some(value);
    Some(())
}

/// Changes the axes that a node names in its attribute or in a constant input, and returns them.
fn move_axes(
    graph: &mut Rewriter<'_>,
    node: &FlatNode,
    input: usize,
    place: &dyn Fn(i64) -> Option<i64>,
    spec: &mut NodeSpec,
    inputs: &mut [Option<ValueId>],
) -> Option<Vec<i64>> {
    let given =
        || Some(graph.known(node.input(input)?).constant.as_ref()?.data::<i64>().ok()?.to_vec());
    let axes = node.ints("axes").or_else(given).filter(|axes| !axes.is_empty())?;
    let axes: Vec<_> = axes.into_iter().map(place).collect::<Option<_>>()?;
    if set(spec, "axes", axes.clone().into()).is_none() {
        inputs[input] = Some(graph.constant(axes.clone()));
    }
    Some(axes)
}
