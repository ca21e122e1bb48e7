//! Any elementwise operators that feed only each other, as one that passes over the memory once.

use opweave_abi as abi;

use super::editor::Editor;
use super::epilogue::function;
use super::{Fused, PRIVATE};
use crate::plan::{FlatNode, ValueId};

/// With their inputs, they stay within the fused operator's limit.
const MOST_STEPS: usize = 15;

pub(super) fn rule(graph: &Editor<'_>, root: &FlatNode) -> Option<Fused> {
    let shape = graph.shape(root.outputs[0]).filter(|_| graph.is_on_cpu())?;
    // A smaller result would be computed again for each element that it is broadcast to.
    let is_as_large = |value| {
        graph.shape(value).is_some_and(|own| {
            own.len() == shape.len()
                && own.iter().zip(shape).all(|(&own, &all)| own != 1 || all == 1)
        })
    };
    // Each comes after all that read it.
    let mut steps = vec![root];
    let operands = |steps: &[&FlatNode]| {
        steps
            .iter()
            .flat_map(|step| Step::of(graph, step))
            .flat_map(|it| it.operands)
            .collect::<Vec<_>>()
    };
    while steps.len() < MOST_STEPS {
        let read = operands(&steps);
        let next = read
            .iter()
            .filter(|&&value| steps.iter().all(|step| step.outputs[0] != value))
            .find_map(|&value| {
                let producer =
                    graph.producer(value, read.iter().filter(|&&other| other == value).count())?;
                (is_as_large(value) && is_step(graph, producer)).then_some(producer)
            });
        let Some(next) = next else { break };
        steps.push(next);
    }
    steps.reverse();
    chain(graph, &steps).filter(|_| steps.len() > 1)
}

/// Whether the fused operator can compute a node.
pub(super) fn is_step(graph: &Editor<'_>, node: &FlatNode) -> bool {
    chain(graph, &[node]).is_some_and(|chain| graph.accepts(&chain))
}

struct Step<'n> {
    name: &'n str,
    operands: Vec<ValueId>,
    parameters: Vec<f64>,
}

impl<'n> Step<'n> {
    fn of(graph: &Editor<'_>, node: &'n FlatNode) -> Option<Self> {
        node.spec.operator.declares(abi::OPERATOR_HINT_ELEMENTWISE).then_some(())?;
        let step = match (function(graph, node), &node.inputs[..]) {
            (Some((name, parameters)), _) => {
                Self { name, operands: vec![node.input(0)?], parameters }
            }
            (None, &[Some(a), Some(b)]) => {
                Self { name: node.built_in()?, operands: vec![a, b], parameters: vec![] }
            }
            _ => return None,
        };
        step.operands.iter().chain(&node.outputs).all(|&value| graph.is_f32(value)).then_some(step)
    }
}

/// For nodes in their order.
fn chain(graph: &Editor<'_>, nodes: &[&FlatNode]) -> Option<Fused> {
    let steps: Vec<_> = nodes.iter().map(|node| Step::of(graph, node)).collect::<Option<_>>()?;
    let (made, mut inputs): (Vec<_>, _) =
        (nodes.iter().map(|node| node.outputs[0]).collect(), vec![]);
    for &operand in steps.iter().flat_map(|step| &step.operands) {
        if !made.contains(&operand) && !inputs.contains(&operand) {
            inputs.push(operand);
        }
    }
    let number = |operand: Option<&ValueId>| {
        inputs
            .iter()
            .chain(&made)
            .position(|value| Some(value) == operand)
            .map_or(-1, |at| at as i64)
    };
    let operands = steps.iter().flat_map(|step| [0, 1].map(|side| number(step.operands.get(side))));
    let fused = Fused::new(
        nodes.last()?,
        (PRIVATE, "Elementwise"),
        &inputs.iter().copied().map(Some).collect::<Vec<_>>(),
    )
    .attr("operators", steps.iter().map(|step| step.name).collect::<Vec<_>>())
    .attr("operands", operands.collect::<Vec<_>>())
    .attr("counts", steps.iter().map(|step| step.parameters.len() as i64).collect::<Vec<_>>());
    Some(
        fused.attr(
            "parameters",
            steps.into_iter().flat_map(|step| step.parameters).collect::<Vec<_>>(),
        ),
    )
}
