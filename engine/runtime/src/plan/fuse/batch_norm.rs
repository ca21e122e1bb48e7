//! Batch normalisation by constants after a convolution, as a factor and a bias for each filter, and
//! likewise a product or a sum with a constant for each channel. The weights stay as they are, so
//! loading copies none.

use super::editor::{Editor, either_way, floats};
use super::epilogue::{BIAS, CONV, SCALE};
use super::{Fused, Operand};
use crate::plan::{FlatNode, ValueId};
use crate::tensor::{DType, Tensor, bf16, f16};

/// For each channel, the map from `x` to `(x - mean) * factor + shift`, as those three.
pub(super) type Maps = Vec<[f64; 3]>;

pub(super) fn rule(graph: &Editor<'_>, root: &FlatNode) -> Option<Fused> {
    if let Some(maps) = normalisation(root, |value| graph.constant(value)) {
        return after_conv(graph, root.input(0)?, &maps);
    }
    [("Mul", 1), ("Add", 2)].into_iter().find_map(|(operator, place)| {
        either_way(root, operator).find_map(|(sums, numbers)| {
            let (numbers, shape) = (graph.constant(numbers)?, graph.shape(sums)?);
            let along_channels = numbers.shape().iter().rev().nth(shape.len().checked_sub(2)?)
                == Some(&numbers.len());
            let map = |&number: &f32| {
                std::array::from_fn(
                    |at| if at == place { number.into() } else { [0.0, 1.0, 0.0][at] },
                )
            };
            let numbers = Some(numbers).filter(|_| along_channels).and_then(floats)?;
            conv_behind(graph, sums)
                .and_then(|_| after_conv(graph, sums, &numbers.iter().map(map).collect::<Maps>()))
        })
    })
}

/// What a node does, if it is a batch normalisation by constants.
pub(super) fn normalisation<'c>(
    node: &FlatNode,
    constant: impl Fn(ValueId) -> Option<&'c Tensor>,
) -> Option<Maps> {
    (node.built_in()? == "BatchNormalization" && !node.flag("training_mode")).then_some(())?;
    let floats = |at| floats(constant(node.input(at)?).filter(|it| it.shape().len() == 1)?);
    let (scale, shift, mean, variance, epsilon) =
        (floats(1)?, floats(2)?, floats(3)?, floats(4)?, node.float("epsilon")?);
    [&shift, &mean, &variance].iter().all(|it| it.len() == scale.len()).then_some(())?;
    let map = |at: usize| {
        [
            mean[at].into(),
            f64::from(scale[at]) / (f64::from(variance[at]) + epsilon).sqrt(),
            shift[at].into(),
        ]
    };
    Some((0..scale.len()).map(map).collect())
}

fn conv_behind<'g>(graph: &'g Editor<'_>, sums: ValueId) -> Option<&'g FlatNode> {
    graph.producer(sums, 1).filter(|node| {
        node.built_in() == Some("Conv") || node.is(CONV) && node.attr("activation").is_none()
    })
}

fn after_conv(graph: &Editor<'_>, sums: ValueId, maps: &Maps) -> Option<Fused> {
    let conv =
        conv_behind(graph, sums).filter(|conv| conv.input(super::epilogue::RESIDUAL).is_none())?;
    (*graph.shape(sums)?.get(1)? == maps.len() as i64).then_some(())?;
    let floats = |value| floats(graph.constant(value)?).filter(|all| all.len() == maps.len());
    let [scale, bias] = [SCALE, BIAS].map(|at| conv.input(at).map_or(Some(vec![]), floats));
    let (scale, bias) = (scale?, bias?);
    let fold = |(at, &[mean, factor, shift]): (usize, &[f64; 3])| {
        let own = |numbers: &[f32], default| numbers.get(at).map_or(default, |&it| f64::from(it));
        ((own(&scale, 1.0) * factor) as f32, ((own(&bias, 0.0) - mean) * factor + shift) as f32)
    };
    let (factors, biases): (Vec<_>, Vec<_>) = maps.iter().enumerate().map(fold).unzip();
    factors.iter().all(|factor| factor.is_finite()).then_some(())?;
    let [factors, biases] = [factors, biases].map(|all| narrowed(all, graph.dtype(sums)?));
    let fused = Fused::like(conv, CONV).input(SCALE, Operand::Constant(factors?));
    Some(fused.input(BIAS, Operand::Constant(biases?)))
}

/// `None` if a number is too large for the type.
fn narrowed(numbers: Vec<f32>, dtype: DType) -> Option<Tensor> {
    let all = numbers.iter().copied();
    match dtype {
        DType::F16 if all.clone().any(|it| it.abs() > f16::MAX.into()) => None,
        DType::F16 => Some(all.map(f16::from_f32).collect::<Vec<_>>().into()),
        DType::BF16 => Some(all.map(bf16::from_f32).collect::<Vec<_>>().into()),
        _ => Some(numbers.into()),
    }
}
