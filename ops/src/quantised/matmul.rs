//! The spellings of the integer matrix product, which differ in their ports.

use opweave_plugin::{Attr, Call, DType, Dim, Example, Node, Operator, Port, Result};

use super::product::{IntegerProduct, NONE, Ports};
use super::rule::{self, Facts, Inputs, OnCuda, Rule};
use super::{BYTES, SCALES, bytes, cuda, scale, zero};
use crate::fused::private;
use crate::linalg::product::{Factor, Product, product_shape};
use crate::support::cpu::Cpu;
use crate::support::gpu::{self, Device};
use crate::support::{microsoft, onnx, wide};

const LEFT: &str = "M by K matrices. A zero point or scale is one number, or one for each row.";
const RIGHT: &str = "K by N matrices. A zero point or scale is one number, or one for each column.";
const RESULT: &str = "M by N matrices.";

/// The order of `QLinearMatMul`.
const LINEAR: Ports = Ports { a: [0, 1, 2], b: [3, 4, 5], y_scale: 6, bias: NONE };

pub(super) fn operators() -> [Operator; 7] {
    [integer(), linear(), to_float(), dynamic(), gemm(), fused(), integer16()]
}

fn finish(operator: Operator, ports: Ports) -> Operator {
    rule::implement(operator.costly().uses_every_thread(), move |_| Ok(IntegerProduct::new(ports)))
}

fn operands(operator: Operator, [a, b]: [Port; 2], [a_name, b_name]: [&str; 2]) -> Operator {
    let operator = operator.input(a).input(scale(a_name)).input(zero(a_name).optional());
    operator.input(b).input(scale(b_name)).input(zero(b_name).optional())
}

fn bias() -> Port {
    Port::new("bias").doc("A number to add to each column.").types(SCALES).optional()
}

fn integer() -> Operator {
    let operator = onnx("MatMulInteger", "Multiplies 8-bit matrices, less their zero points.")
        .opsets(10..)
        .input(bytes("A", LEFT))
        .input(bytes("B", RIGHT))
        .input(zero("a").optional())
        .input(zero("b").optional())
        .output(Port::new("Y").doc(RESULT).types(&[DType::I32]))
        .example(Example::new().input([[1_u8, 2]]).input([[3_i8], [-4]]).output([[-5]]));
    let ports = Ports { a: [0, NONE, 2], b: [1, NONE, 3], y_scale: NONE, bias: NONE };
    let operator = operator.costly().uses_every_thread();
    rule::implement_with_cuda(operator, move |_| Ok(IntegerProduct::new(ports)))
}

/// For `MatMulInteger` alone.
impl OnCuda for IntegerProduct {
    fn require(&self, node: &Node<'_>) -> Result<()> {
        gpu::require_plain(node, 4)
    }

    fn launch(&self, call: &Call<'_>, _: Device, _: DType, _: &[usize]) -> Result<()> {
        cuda::multiply_integers(call)
    }
}

fn linear() -> Operator {
    let operator =
        onnx("QLinearMatMul", "Multiplies quantised matrices, and quantises the result.");
    let operator =
        operands(operator.opsets(10..), [bytes("a", LEFT), bytes("b", RIGHT)], ["a", "b"])
            .input(scale("y"))
            .input(zero("y"))
            .output(bytes("y", RESULT))
            .example(example().input(0.5_f32).input(0_u8));
    finish(operator, LINEAR)
}

fn example() -> Example {
    let left = Example::new().input([[1_u8, 2]]).input(0.5_f32).input(1_u8);
    left.input([[3_i8], [4]]).input(2.0_f32).input(0_i8)
}

fn to_float() -> Operator {
    let example = Example::new().input([[1_u8, 2]]).input([[3_i8], [4]]);
    let operator = microsoft("MatMulIntegerToFloat", "Multiplies quantised matrices into floats.")
        .input(bytes("A", LEFT))
        .input(bytes("B", RIGHT))
        .input(scale("a"))
        .input(scale("b"))
        .input(zero("a").optional())
        .input(zero("b").optional())
        .input(bias())
        .output(Port::new("Y").doc(RESULT).types(SCALES))
        .example(example.input(0.5_f32).input(2.0_f32).output([[11.0_f32]]));
    let ports = Ports { a: [0, 2, 4], b: [1, 3, 5], y_scale: NONE, bias: 6 };
    rule::implement(operator.costly().uses_every_thread(), move |_| {
        Ok(IntegerProduct { may_swap_scales: true, ..IntegerProduct::new(ports) })
    })
}

fn dynamic() -> Operator {
    let doc = "Quantises `A` as `DynamicQuantizeLinear` does, and multiplies it into floats.";
    let operator = microsoft("DynamicQuantizeMatMul", doc)
        .input(Port::new("A").doc("M by K matrices.").types(&[DType::F32]))
        .input(bytes("B", RIGHT))
        .input(scale("b").types(&[DType::F32]))
        .input(zero("b").optional())
        .input(bias())
        .output(Port::new("Y").doc(RESULT).types(&[DType::F32]))
        .example(Example::new().input([[1.0_f32, 2.0]]).input([[3_i8], [4]]).input(2.0_f32));
    finish(operator, Ports { a: [0, NONE, NONE], b: [1, 2, 3], y_scale: NONE, bias: 4 })
}

/// Ends the inputs of an operator whose output is quantised only if it has a scale.
pub(super) fn optional_output(operator: Operator, doc: &str) -> Operator {
    let doc = format!("{doc} They are `f32` if there is no `y_scale`.");
    let y = Port::new("Y").doc(&doc).types(&[BYTES, &[DType::F32]].concat());
    operator.input(scale("y").optional()).input(zero("y").optional()).output(y)
}

fn gemm() -> Operator {
    let c = "What to add to the integer sums. It broadcasts to M by N.";
    let flag = |name, doc| Attr::new::<bool>(name).doc(doc).default(false);
    let (a, b) = (bytes("A", "An M by K matrix.").rank(2), bytes("B", "A K by N matrix.").rank(2));
    let operator = microsoft("QGemm", "Computes `alpha * (A * B + C)` for quantised matrices.");
    let operator = operands(operator, [a, b], ["a", "b"])
        .input(Port::new("C").doc(c).types(&[DType::I32]).optional())
        .attr(flag("transA", "Whether `A` is K by M."))
        .attr(flag("transB", "Whether `B` is N by K."))
        .attr(Attr::new::<f32>("alpha").doc("A factor for the result.").default(1.0))
        .example(example());
    let operator = optional_output(operator, "M by N results.").costly().uses_every_thread();
    rule::implement(operator, |node| {
        Ok(IntegerProduct {
            is_transposed: [node.attr("transA")?, node.attr("transB")?],
            alpha: node.attr("alpha")?,
            ..IntegerProduct::new(Ports { bias: 6, y_scale: 7, ..LINEAR })
        })
    })
}

pub(super) fn relu_attr() -> Attr {
    Attr::new::<bool>("relu")
        .doc("Whether a quantised output stops at its zero point.")
        .default(false)
}

fn fused() -> Operator {
    let operator = private("IntegerDense", "Multiplies quantised matrices, and adds a bias.");
    let operator = operands(operator, [bytes("A", LEFT), bytes("B", RIGHT)], ["a", "b"]);
    let operator = optional_output(operator, RESULT)
        .uses_every_thread()
        .input(bias())
        .attr(Attr::new::<bool>("transposed").doc("Whether `B` is N by K.").default(false))
        .attr(relu_attr())
        .example(example());
    rule::implement(operator, |node| {
        Ok(IntegerProduct {
            is_transposed: [false, node.attr("transposed")?],
            has_relu: node.attr("relu")?,
            ..IntegerProduct::new(Ports { bias: 8, ..LINEAR })
        })
    })
}

fn integer16() -> Operator {
    let port = |name, doc| Port::new(name).doc(doc).types(&[DType::I16]);
    let operator = microsoft("MatMulInteger16", "Multiplies 16-bit matrices. The sums wrap.")
        .costly()
        .input(port("A", "M by K matrices."))
        .input(port("B", "K by N matrices."))
        .output(Port::new("Y").doc(RESULT).types(&[DType::I32]))
        .example(Example::new().input([[1_i16, 2]]).input([[3_i16], [-4]]).output([[-5]]));
    rule::implement(operator, |_: &Node<'_>| Ok(Integer16))
}

struct Integer16;

impl Rule for Integer16 {
    fn output(&self, inputs: &Inputs) -> Result<Facts> {
        let shapes: Option<(&[Dim], _)> = inputs.shape(0).zip(inputs.shape(1));
        Ok((Some(DType::I32), shapes.map(|(a, b)| product_shape(a, b)).transpose()?))
    }

    fn compute(&self, call: &Call<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
        let (product, _) = Product::new(call.shape(0)?, call.shape(1)?)?;
        let (a, b) = (wide::input(call, 0)?, wide::input(call, 1)?);
        let sums = call.scratch(shape.iter().product())?;
        i64::multiply(Cpu::of(call), &product, a, b, sums)?;
        wide::write(call, 0, dtype, shape, sums)
    }
}
