//! `MatMulBnb4`, for weights that the bitsandbytes library has quantised.

use opweave_plugin::{Attr, Call, DType, Error, Example, Node, Operator, Port, Result, ensure};

use super::blocks::{self, Layout};
use super::rule::{self, Facts, Inputs, Rule};
use super::tile::PANEL;
use super::{SCALES, nbits};
use crate::support::cpu::Cpu;
use crate::support::{microsoft, wide};

/// What the codes of FP4 stand for, in twelfths. Codes from 8 on are the negatives.
const FP4: [f32; 8] = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];
/// What the codes of NormalFloat4 stand for: quantiles of a normal distribution.
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

pub(super) fn operator() -> Operator {
    let doc =
        "Multiplies floats by a matrix of 4-bit codes, each of which picks one of 16 numbers.";
    let b = "The codes of an N by K matrix, two to a byte, with the first at the high end.";
    let flag = |name, doc, default| Attr::new::<bool>(name).doc(doc).default(default);
    let example = Example::new().attr("K", 2).attr("N", 1).attr("block_size", 16);
    let example = example.attr("quant_type", 0).input([[1.0_f32, 2.0]]).input([0x35_u8]);
    let operator = nbits::declare(microsoft("MatMulBnb4", doc))
        .input(Port::new("B").doc(b).types(&[DType::U8]))
        .input(
            Port::new("absmax").doc("A scale for each block of consecutive codes.").types(SCALES),
        )
        .attr(Attr::new::<i64>("quant_type").doc("The numbers: 0 is FP4, and 1 is NF4."))
        .attr(flag("training_mode", "Has no effect.", false))
        .attr(flag("transB", "Must be set.", true))
        .example(example.input([2.0_f32]).output([[4.0_f32]]));
    rule::implement(operator, Bnb::new)
}

struct Bnb {
    layout: Layout,
    table: [f32; 16],
}

impl Bnb {
    fn new(node: &Node<'_>) -> Result<Self> {
        if !node.attr::<bool>("transB")? {
            return Err(Error::unsupported(
                "`transB` = 0, which is for training, is not supported",
            ));
        }
        let kind: i64 = node.attr("quant_type")?;
        ensure!(matches!(kind, 0 | 1), "`quant_type` must be 0 or 1, not {kind}");
        let fp4 = |code: usize| FP4[code % 8] / if code < 8 { 12.0 } else { -12.0 };
        let table = if kind == 0 { std::array::from_fn(fp4) } else { NF4 };
        Ok(Self { layout: nbits::layout(node, 4)?, table })
    }
}

impl Rule for Bnb {
    fn output(&self, inputs: &Inputs) -> Result<Facts> {
        let Layout { k, n, block, .. } = self.layout;
        inputs.check_count(1, "B", (k * n).div_ceil(2))?;
        inputs.check_count(2, "absmax", (k * n).div_ceil(block))?;
        let shape = inputs.shape(0).map(|a| nbits::rows_shape(a, [k.into(), n.into()]));
        Ok((inputs.shared_type(&[0, 2])?, shape.transpose()?))
    }

    fn compute(&self, call: &Call<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
        let (Layout { k, n, block, .. }, a) = (self.layout, wide::input(call, 0)?);
        let (codes, scales) = (call.input(1)?.bytes()?, wide::input::<f32>(call, 2)?);
        let dequantise = |panel: usize, to: &mut [f32], step: usize| {
            for (place, column) in (panel * PANEL..n).take(PANEL).enumerate() {
                for (at, to) in (column * k..).take(k).zip(to[place..].iter_mut().step_by(step)) {
                    let code = codes[at / 2] >> (4 - at % 2 * 4) & 15;
                    *to = self.table[usize::from(code)] * scales[at >> block.ilog2()];
                }
            }
        };
        rule::output_floats(call, dtype, shape, &|out| {
            blocks::by_strips(Cpu::of(call), a, [k, n], None, out, &dequantise)
        })
    }
}
