//! Operators between `DequantizeLinear` and `QuantizeLinear`, as kernels that read the quantised tensors.

use super::editor::{Editor, either_way};
use super::{Fused, Operand, PRIVATE};
use crate::plan::{FlatNode, ValueId};
use crate::tensor::{DType, Tensor};

pub(super) const MICROSOFT: &str = "com.microsoft";
pub(super) const CONV: (&str, &str) = (PRIVATE, "IntegerConv");
const DENSE: (&str, &str) = (PRIVATE, "IntegerDense");
const WEIGHT_ONLY: (&str, &str) = (PRIVATE, "WeightOnlyDense");
const TO_FLOAT: (&str, &str) = (MICROSOFT, "MatMulIntegerToFloat");

/// The positions of the inputs of the first two. A zero point follows the scale.
const Y_SCALE: usize = 6;
const BIAS: usize = 8;
/// The products that can take a bias, and its position.
const BIASES: [((&str, &str), usize); 4] =
    [(DENSE, BIAS), (WEIGHT_ONLY, 4), (TO_FLOAT, 6), ((MICROSOFT, "MatMulNBits"), 5)];
/// The most products of 8-bit differences whose sum fits 32 bits.
const DEEPEST_SUM: i64 = i32::MAX as i64 / (255 * 255);

pub(super) fn rule(graph: &Editor<'_>, root: &FlatNode) -> Option<Fused> {
    if let Some(result) = Quantised::new(graph, root, "QuantizeLinear") {
        return requantised(graph, &result);
    }
    match root.built_in()? {
        "Add" => either_way(root, "Add").find_map(|(sums, bias)| biased(graph, sums, bias)),
        "Conv" => conv(graph, root),
        "Gather" => gather(graph, root),
        "Gemm" | "MatMul" => product(graph, root),
        "Mul" => either_way(root, "Mul").find_map(|(sums, scale)| scaled(graph, sums, scale)),
        _ => None,
    }
}

/// A node that quantises or dequantises.
struct Quantised {
    /// The tensor, the scale and the zero point.
    inputs: [Option<ValueId>; 3],
    /// That of the quantised tensor.
    dtype: DType,
    axis: i64,
    block: i64,
    is_per_tensor: bool,
    /// Whether it is between bytes and `f32`, and has no blocks.
    suits_integers: bool,
}

impl Quantised {
    fn new(graph: &Editor<'_>, node: &FlatNode, name: &str) -> Option<Self> {
        let is_built_in = node.spec.operator.info.plugin.is_none();
        (is_built_in && (node.is(("", name)) || node.is((MICROSOFT, name)))).then_some(())?;
        let (inputs, ends) =
            ([0, 1, 2].map(|at| node.input(at)), [node.input(0)?, node.outputs[0]]);
        let [codes, floats] = if name == "QuantizeLinear" { [ends[1], ends[0]] } else { ends };
        let (dtype, block) = (graph.dtype(codes)?, node.int("block_size").unwrap_or(0));
        let is_per_tensor = graph.shape(inputs[1]?)?.iter().all(|&size| size == 1);
        let suits_integers = matches!(dtype, DType::U8 | DType::I8)
            && graph.is_f32(floats)
            && graph.is_f32(inputs[1]?)
            && (block == 0 || is_per_tensor)
            && node.int("precision").is_none_or(|precision| precision <= 1);
        let axis = node.int("axis").unwrap_or(1);
        Some(Self { inputs, dtype, axis, block, is_per_tensor, suits_integers })
    }

    /// What a value is dequantised from, however often it is used.
    fn behind(graph: &Editor<'_>, value: ValueId) -> Option<Self> {
        Self::new(graph, graph.source(value)?, "DequantizeLinear")
    }

    /// The same for an operand of an integer kernel that has one scale.
    fn activations(graph: &Editor<'_>, value: ValueId) -> Option<Self> {
        Self::behind(graph, value).filter(|it| it.suits_integers && it.is_per_tensor)
    }

    /// Whether an integer kernel can take it as weights, whose results lie along the axis `results`
    /// and whose sums run along the axes `sums`.
    fn suits_as_weights(&self, shape: &[i64], results: usize, sums: &[i64]) -> bool {
        let depth = sums.iter().fold(1_i64, |depth, &size| depth.saturating_mul(size.max(1)));
        let is_along = self.axis.rem_euclid(shape.len() as i64) == results as i64;
        self.suits_integers && (self.is_per_tensor || is_along) && depth <= DEEPEST_SUM
    }

    fn with_grouping(&self, fused: Fused) -> Fused {
        fused.attr("axis", self.axis).attr("block_size", self.block)
    }
}

fn conv(graph: &Editor<'_>, root: &FlatNode) -> Option<Fused> {
    let x = Quantised::activations(graph, root.input(0)?)?;
    let (w, shape) = (Quantised::behind(graph, root.input(1)?)?, graph.shape(root.input(1)?)?);
    w.suits_as_weights(shape, 0, shape.get(1..)?).then_some(())?;
    let inputs = [x.inputs, w.inputs].concat().into_iter().map(Operand::from).collect();
    Some(Fused { inputs, ..Fused::like(root, CONV) }.input(BIAS, root.input(2).into()))
}

fn product(graph: &Editor<'_>, root: &FlatNode) -> Option<Fused> {
    let (a, mut b, bias) = (root.input(0)?, root.input(1)?, root.input(2));
    let is_one = |factor| root.float(factor).is_none_or(|factor| factor == 1.0);
    let columns = *graph.shape(b)?.iter().rev().nth(root.flag("transB").into())?;
    let is_row = |bias| matches!(graph.shape(bias), Some(&[len] | &[1, len]) if len == columns);
    let is_plain = is_one("alpha") && bias.is_none_or(|bias| is_one("beta") && is_row(bias));
    (is_plain && !root.flag("transA")).then_some(())?;

    let mut is_transposed = root.flag("transB");
    if let Some(transpose) = graph.source(b).filter(|node| node.built_in() == Some("Transpose")) {
        let swaps = transpose.ints("perm").is_none_or(|order| order == [1, 0]);
        (swaps && graph.shape(b)?.len() == 2).then_some(())?;
        (b, is_transposed) = (transpose.input(0)?, !is_transposed);
    }
    let (w, shape) = (Quantised::behind(graph, b)?, graph.shape(b)?);
    let rows = shape.len().checked_sub(2)?;
    let [sums, results] = if is_transposed { [rows + 1, rows] } else { [rows, rows + 1] };
    let fused = match Quantised::activations(graph, a) {
        Some(x) if w.suits_as_weights(shape, results, &shape[sums..=sums]) => {
            Fused::new(root, DENSE, &[x.inputs, w.inputs].concat()).input(BIAS, bias.into())
        }
        _ => {
            graph.constant(w.inputs[0]?)?;
            let inputs = [&[Some(a)][..], &w.inputs, &[bias]].concat();
            w.with_grouping(Fused::new(root, WEIGHT_ONLY, &inputs))
        }
    };
    Some(fused.attr("transposed", is_transposed))
}

fn gather(graph: &Editor<'_>, root: &FlatNode) -> Option<Fused> {
    let table = Quantised::behind(graph, root.input(0)?)?;
    let [data, scale, zero] = table.inputs;
    graph.constant(data?)?;
    let fused = Fused::new(root, (PRIVATE, "QuantisedGather"), &[data, root.input(1), scale, zero]);
    Some(table.with_grouping(fused).attr("gather_axis", root.int("axis")?))
}

/// The end of dynamic quantisation: integer sums, cast to `f32`, times a scale.
fn scaled(graph: &Editor<'_>, sums: ValueId, scale: ValueId) -> Option<Fused> {
    let product = graph.inner(graph.inner(sums, "Cast")?.input(0)?, "MatMulInteger")?;
    let [a, b, a_zero, b_zero] = [0, 1, 2, 3].map(|at| product.input(at));
    let &[_, columns] = graph.constant(b?)?.shape() else { return None };
    let fits = match *graph.shape(scale)? {
        [] => true,
        [len] => len == 1 || len == columns as i64,
        _ => false,
    };
    let fused = Fused::new(product, TO_FLOAT, &[a, b, None, Some(scale), a_zero, b_zero]);
    (fits && graph.is_f32(sums)).then(|| fused.input(2, Operand::Constant(Tensor::scalar(1.0_f32))))
}

fn biased(graph: &Editor<'_>, sums: ValueId, bias: ValueId) -> Option<Fused> {
    let product = graph.producer(sums, 1).filter(|_| graph.is_row_for(bias, sums))?;
    let (operator, position) = BIASES.into_iter().find(|&(operator, _)| product.is(operator))?;
    let fused = Some(Fused::like(product, operator)).filter(|fused| !fused.has_input(position))?;
    Some(fused.input(position, Operand::Value(bias)))
}

/// Has what makes the input of `QuantizeLinear` quantise its own output.
fn requantised(graph: &Editor<'_>, y: &Quantised) -> Option<Fused> {
    let [floats, scale, zero] = y.inputs;
    let has_type = zero.is_some() || y.dtype == DType::U8;
    let is_positive = graph.scalar(scale?).is_some_and(|scale| scale > 0.0);
    (y.suits_integers && has_type && is_positive).then_some(())?;
    let relu = graph.inner(floats?, "Relu");
    let node = graph.producer(relu.map_or(floats, |relu| relu.input(0))?, 1)?;
    if let Some(operator) = [CONV, DENSE].into_iter().find(|&operator| node.is(operator)) {
        let fused = Fused::like(node, operator).attr("relu", relu.is_some());
        return Some(fused.input(Y_SCALE, scale.into()).input(Y_SCALE + 1, zero.into()));
    }
    let operator = match node.built_in().filter(|_| relu.is_none())? {
        // Quantising keeps the order, so the greatest byte stands for the greatest number.
        "MaxPool" if graph.is_on_cpu() => {
            let x = Quantised::activations(graph, node.input(0)?).filter(|x| x.dtype == y.dtype)?;
            let parameters = |it: &Quantised| {
                Some((graph.scalar(it.inputs[1]?)?, graph.constant(it.inputs[2]?)?.bytes().ok()?))
            };
            return (parameters(&x)? == parameters(y)?)
                .then(|| Fused::like(node, ("", "MaxPool")).input(0, x.inputs[0].into()));
        }
        "Add" => "QLinearAdd",
        "Mul" => "QLinearMul",
        _ => return None,
    };
    let [a, b] = [0, 1].map(|at| Quantised::activations(graph, node.input(at)?));
    let inputs = [&a?.inputs[..], &b?.inputs, &[scale, zero]].concat();
    Some(Fused::new(node, (MICROSOFT, operator), &inputs))
}
