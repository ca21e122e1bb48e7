//! A bias, a residual and an activation, in that order, after a matrix product or a convolution.

use opweave_abi as abi;

use super::editor::{Editor, either_way};
use super::{Fused, Operand, PRIVATE};
use crate::plan::{FlatNode, ValueId};

pub(super) const CONV: (&str, &str) = (PRIVATE, "Conv");
pub(super) const DENSE: (&str, &str) = (PRIVATE, "Dense");

/// The positions of their inputs. Only the convolution has the last.
pub(super) const BIAS: usize = 2;
pub(super) const RESIDUAL: usize = 3;
pub(super) const SCALE: usize = 4;

pub(super) fn rule(graph: &Editor<'_>, root: &FlatNode) -> Option<Fused> {
    // Where both terms of a sum would do, the later one is ready last anyway.
    let terms =
        either_way(root, "Add").filter_map(|(sums, term)| Some((sums, added(graph, sums, term)?)));
    let added = terms.max_by_key(|&(sums, _)| sums).map(|(_, fused)| fused);
    added.or_else(|| activated(graph, root))
}

fn added(graph: &Editor<'_>, sums: ValueId, term: ValueId) -> Option<Fused> {
    let fused = open(graph, sums, 1).filter(|fused| !fused.has_input(RESIDUAL))?;
    if fused.operator == DENSE && !fused.has_input(BIAS) && graph.is_row_for(term, sums) {
        let bias = graph.constant(term)?;
        return Some(fused.input(BIAS, Operand::Constant(bias.reshape(&[bias.len()]).ok()?)));
    }
    let shape = graph.shape(sums).filter(|shape| !shape.contains(&-1))?;
    let fits =
        graph.shape(term) == Some(shape) && graph.is_float(term) && !graph.could_delay(term, sums);
    fits.then(|| fused.input(RESIDUAL, Operand::Value(term)))
}

fn activated(graph: &Editor<'_>, root: &FlatNode) -> Option<Fused> {
    let is_gate = |&(x, gate): &(_, _)| {
        graph.inner(gate, "Sigmoid").is_some_and(|gate| gate.input(0) == Some(x))
    };
    if let Some((x, _)) = either_way(root, "Mul").find(is_gate) {
        return Some(open(graph, x, 2)?.attr("activation", "Swish"));
    }
    let (name, parameters) = function(graph, root)?;
    let has_cuda_kernel =
        ["Clip", "Gelu", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh", "TanhGelu"]
            .contains(&name);
    (has_cuda_kernel || graph.is_on_cpu()).then_some(())?;
    let fused =
        open(graph, root.input(0)?, 1)?.attr("activation", name).attr("parameters", parameters);
    (has_cuda_kernel || super::elementwise::is_step(graph, root)).then_some(fused)
}

/// The name and the parameters of a node, as fused operators take them, if it is a function of its first input.
pub(super) fn function<'n>(graph: &Editor<'_>, node: &'n FlatNode) -> Option<(&'n str, Vec<f64>)> {
    let bound = |at, name, default| match node.input(at) {
        Some(bound) => graph.scalar(bound),
        None => Some(node.float(name).unwrap_or(default)),
    };
    Some(
        match node
            .built_in()
            .filter(|_| node.spec.operator.declares(abi::OPERATOR_HINT_ELEMENTWISE))?
        {
            "Gelu" => (
                if node.attr("approximate")? == &"tanh".into() { "TanhGelu" } else { "Gelu" },
                vec![],
            ),
            "Clip" => {
                ("Clip", vec![bound(1, "min", -f64::INFINITY)?, bound(2, "max", f64::INFINITY)?])
            }
            name if node.inputs.len() == 1 => {
                let attrs = node.spec.operator.info.attrs.iter().map(|attr| node.float(&attr.name));
                (name, attrs.collect::<Option<_>>()?)
            }
            _ => return None,
        },
    )
}

/// The node that makes `sums`, as one with an epilogue, if that has no activation yet.
fn open(graph: &Editor<'_>, sums: ValueId, uses: usize) -> Option<Fused> {
    let node = graph.producer(sums, uses).filter(|node| node.attr("activation").is_none())?;
    if let Some(fused) = [CONV, DENSE].into_iter().find(|&fused| node.is(fused)) {
        return Some(Fused::like(node, fused));
    }
    let has_matrix = || {
        let matrix = graph.constant(node.input(1)?)?;
        (matrix.shape().len() == 2 && matrix.shape().iter().all(|&size| size > 1)).then_some(())
    };
    match node.built_in()? {
        "Conv" => Some(Fused::like(node, CONV)),
        "MatMul" => has_matrix().map(|()| Fused::new(node, DENSE, &node.inputs)),
        "Gemm" => {
            let is_row = |bias| {
                graph.is_row_for(bias, sums)
                    && graph.shape(bias).is_some_and(|shape| shape.len() == 1)
            };
            let is_plain = ["alpha", "beta"].iter().all(|factor| node.float(factor) == Some(1.0))
                && !node.flag("transA")
                && node.input(BIAS).is_none_or(is_row);
            let fused =
                Fused::new(node, DENSE, &node.inputs).attr("transposed", node.flag("transB"));
            has_matrix().filter(|()| is_plain).map(|()| fused)
        }
        _ => None,
    }
}
