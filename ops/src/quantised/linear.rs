//! `QuantizeLinear` and `DequantizeLinear`, in ONNX's spelling and in Microsoft's.

use opweave_plugin::{Attr, Call, DType, Node, Operator, Port, Result, bf16, ensure, f16};

use super::groups::{Elements, Grouping, Parameters, RUN};
use super::round::Range;
use super::rule::{self, Facts, Inputs, OnCuda, Rule};
use super::{SCALES, cuda};
use crate::elementwise::cast::onnx_type;
use crate::elementwise::narrow::{self, Rounding};
use crate::simd::{Level, dispatch};
use crate::support::cpu::Cpu;
use crate::support::gpu::{self, Device};
use crate::support::number::Exact;
use crate::support::shape::Dims;
use crate::support::{microsoft, onnx};

/// The types that can be dequantised. Nothing is quantised to the last.
pub(super) const CODES: &[DType] = {
    use DType::*;
    &[U8, I8, U16, I16, U4, I4, U2, I2, F8E4M3FN, F8E4M3FNUZ, F8E5M2, F8E5M2FNUZ, F4E2M1, I32]
};
const TARGETS: &[DType] = CODES.split_at(CODES.len() - 1).0;
const INPUTS: [usize; 3] = [0, 1, 2];

/// The opset whose attributes Microsoft's spelling has.
const AXIS_SINCE: i64 = 13;
const SATURATE_SINCE: i64 = 19;
const BLOCKS_SINCE: i64 = 21;
const PRECISION_SINCE: i64 = 23;

pub(super) fn operators() -> [Operator; 11] {
    let q = |first| quantise(onnx, first);
    let dq = |first| dequantise(onnx, first);
    [
        q(10).opsets(10..AXIS_SINCE),
        q(AXIS_SINCE).opsets(AXIS_SINCE..SATURATE_SINCE),
        q(SATURATE_SINCE).opsets(SATURATE_SINCE..BLOCKS_SINCE),
        q(BLOCKS_SINCE).opsets(BLOCKS_SINCE..PRECISION_SINCE),
        q(PRECISION_SINCE).opsets(PRECISION_SINCE..),
        quantise(microsoft, AXIS_SINCE),
        dq(10).opsets(10..AXIS_SINCE),
        dq(AXIS_SINCE).opsets(AXIS_SINCE..BLOCKS_SINCE),
        dq(BLOCKS_SINCE).opsets(BLOCKS_SINCE..PRECISION_SINCE),
        dq(PRECISION_SINCE).opsets(PRECISION_SINCE..),
        dequantise(microsoft, AXIS_SINCE),
    ]
}

fn quantise(start: fn(&str, &str) -> Operator, version: i64) -> Operator {
    let doc = "Divides by a scale, rounds with ties to even, adds a zero point and saturates.";
    let saturate = "Whether an 8-bit float becomes the greatest one, not infinity or NaN.";
    let floats = [SCALES, &[DType::I32]].concat();
    let operator = start("QuantizeLinear", doc)
        .input(Port::new("x").doc("The numbers.").types(&floats))
        .input(scale_port("y_scale").types(&[&floats[..], &[DType::F8E8M0]].concat()))
        .input(zero_port("y_zero_point").types(TARGETS))
        .output(Port::new("y").doc("In the zero point's type, or else `u8`.").types(TARGETS));
    let attrs = [
        (SATURATE_SINCE, Attr::new::<bool>("saturate").doc(saturate).default(true)),
        (BLOCKS_SINCE, type_attr("output_dtype", "The output's type")),
        (PRECISION_SINCE, type_attr("precision", "The type to divide in, in place of the scale's")),
    ];
    rule::implement_with_cuda(declare(operator, version, attrs), move |node| {
        let precision = read_type(node, "precision", version >= PRECISION_SINCE, SCALES)?;
        Ok(Quantise {
            grouping: grouping(node, version)?,
            saturates: version < SATURATE_SINCE || node.attr("saturate")?,
            dtype: read_type(node, "output_dtype", version >= BLOCKS_SINCE, TARGETS)?,
            precision: precision.or((version < PRECISION_SINCE).then_some(DType::F32)),
        })
    })
}

fn dequantise(start: fn(&str, &str) -> Operator, version: i64) -> Operator {
    let operator = start("DequantizeLinear", "Subtracts a zero point, and multiplies by a scale.")
        .uses_every_thread()
        .input(Port::new("x").doc("The quantised tensor.").types(CODES))
        .input(scale_port("x_scale").types(&[SCALES, &[DType::F8E8M0]].concat()))
        .input(zero_port("x_zero_point").types(CODES))
        .output(Port::new("y").doc("The numbers, by default in the scale's type.").types(SCALES));
    let attrs = [(PRECISION_SINCE, type_attr("output_dtype", "The output's type"))];
    rule::implement_with_cuda(declare(operator, version, attrs), move |node| {
        let dtype = read_type(node, "output_dtype", version >= PRECISION_SINCE, SCALES)?;
        Ok(Dequantise { grouping: grouping(node, version)?, dtype })
    })
}

pub(super) fn scale_port(name: &str) -> Port {
    Port::new(name).doc("One scale, one for each position of `axis`, or one for each block.")
}

pub(super) fn zero_port(name: &str) -> Port {
    Port::new(name).doc("What stands for 0, in the scale's shape. Without it, 0.").optional()
}

fn type_attr(name: &str, what: &str) -> Attr {
    Attr::new::<i64>(name).doc(&format!("{what}, as ONNX numbers it, or 0.")).default(0)
}

fn declare<const N: usize>(operator: Operator, version: i64, more: [(i64, Attr); N]) -> Operator {
    let attrs = [(AXIS_SINCE, Grouping::axis_attr()), (BLOCKS_SINCE, Grouping::block_attr())];
    let attrs = attrs.into_iter().chain(more).filter(|(since, _)| version >= *since);
    attrs.fold(operator, |operator, (_, attr)| operator.attr(attr))
}

fn grouping(node: &Node<'_>, version: i64) -> Result<Grouping> {
    match version {
        BLOCKS_SINCE.. => Grouping::new(node),
        AXIS_SINCE.. => Ok(Grouping { axis: node.attr("axis")?, block: 0 }),
        _ => Ok(Grouping { axis: 1, block: 0 }),
    }
}

fn read_type(node: &Node<'_>, name: &str, exists: bool, types: &[DType]) -> Result<Option<DType>> {
    let dtype = match if exists { node.attr(name)? } else { 0 } {
        0 => return Ok(None),
        number => onnx_type(number)?,
    };
    ensure!(types.contains(&dtype), "`{name}` cannot be {dtype}");
    Ok(Some(dtype))
}

struct Quantise {
    grouping: Grouping,
    saturates: bool,
    dtype: Option<DType>,
    /// `None` is that of the scale. Earlier versions divide in `f32`, as ONNX Runtime does.
    precision: Option<DType>,
}

impl Quantise {
    fn divide(level: Level, precision: DType, x: &mut [f32], scales: &[f32]) {
        let round: fn(f32) -> f32 = match precision {
            DType::F16 => |x| f16::from_f32(x).into(),
            DType::BF16 => |x| bf16::from_f32(x).into(),
            _ => {
                return dispatch!(level, _ => x.iter_mut().zip(scales).for_each(|(x, by)| *x /= by));
            }
        };
        x.iter_mut().zip(scales).for_each(|(x, &by)| *x = round(round(*x) / round(by)));
    }

    fn store(&self, level: Level, x: &[f32], zeros: &[f32], dtype: DType, out: &mut [u8]) {
        let pairs = x.iter().copied().zip(zeros.iter().copied());
        let Some(range) = Range::of(dtype) else {
            let rounding = Rounding { saturates: self.saturates, ..Rounding::default() };
            for (out, (x, zero)) in out.iter_mut().zip(pairs) {
                let x = if zero == 0.0 { x } else { x + zero };
                *out = narrow::encode(Exact::Float(x.into()), dtype, rounding);
            }
            return;
        };
        if dtype.size() == 2 {
            for (out, (x, zero)) in out.as_chunks_mut().0.iter_mut().zip(pairs) {
                *out = (range.round(x, zero) as u16).to_ne_bytes();
            }
            return;
        }
        let mask = (range.high - range.low) as u8;
        dispatch!(level, _ => for (out, (x, zero)) in out.iter_mut().zip(pairs) {
            *out = range.round(x, zero) as u8 & mask;
        });
    }
}

impl Rule for Quantise {
    fn output(&self, inputs: &Inputs) -> Result<Facts> {
        self.grouping.check(inputs, INPUTS)?;
        if let Some((stated, zero)) = self.dtype.zip(inputs.dtype(2)) {
            ensure!(stated == zero, "`output_dtype` is {stated}, but the zero point is {zero}");
        }
        let implied = if inputs.has(2) { inputs.dtype(2) } else { Some(DType::U8) };
        Ok((self.dtype.or(implied), inputs.shape(0).map(Dims::from_slice)))
    }

    fn compute(&self, call: &Call<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
        let (cpu, parameters) = (Cpu::of(call), Parameters::new(call, self.grouping, INPUTS)?);
        let (level, x, size) = (cpu.level, Elements::of(call.input(0)?)?, dtype.size());
        let precision = self.precision.unwrap_or(parameters.scales.dtype);
        cpu.split(rule::output_bytes(call, dtype, shape)?, 64, 4, &|start, out| {
            let (start, mut buffer) = (start / size, [0.0; RUN]);
            parameters.each_run(
                level,
                start..start + out.len() / size,
                &mut |run, scales, zeros| {
                    let quotients = &mut buffer[..run.len()];
                    x.read(level, run.start, quotients);
                    Self::divide(level, precision, quotients, scales);
                    self.store(
                        level,
                        quotients,
                        zeros,
                        dtype,
                        &mut out[(run.start - start) * size..],
                    );
                },
            );
            Ok(())
        })
    }
}

impl OnCuda for Quantise {
    fn require(&self, node: &Node<'_>) -> Result<()> {
        let (precision, x) = (self.precision.or(node.input(1)?.dtype()), node.input(0)?.dtype());
        gpu::require(precision == Some(DType::F32) && x != Some(DType::I32), "divisions in f32")?;
        cuda::require_linear(node, self.output(&Inputs::of_node(node))?.0)
    }

    fn launch(&self, call: &Call<'_>, _: Device, dtype: DType, _: &[usize]) -> Result<()> {
        cuda::quantise(call, self.grouping, dtype)
    }
}

struct Dequantise {
    grouping: Grouping,
    dtype: Option<DType>,
}

impl Rule for Dequantise {
    fn output(&self, inputs: &Inputs) -> Result<Facts> {
        self.grouping.check(inputs, INPUTS)?;
        inputs.shared_type(&[0, 2])?;
        let dtype = self.dtype.or(inputs.dtype(1));
        ensure!(dtype != Some(DType::F8E8M0), "a scale of {} needs `output_dtype`", DType::F8E8M0);
        Ok((dtype, inputs.shape(0).map(Dims::from_slice)))
    }

    fn compute(&self, call: &Call<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
        let (cpu, parameters) = (Cpu::of(call), Parameters::new(call, self.grouping, INPUTS)?);
        let (level, x) = (cpu.level, Elements::of(call.input(0)?)?);
        rule::output_floats(call, dtype, shape, &|out| {
            cpu.split(out, 64, 3, &|start, out| {
                parameters.dequantise(level, x, start, out);
                Ok(())
            })
        })
    }
}

impl OnCuda for Dequantise {
    fn require(&self, node: &Node<'_>) -> Result<()> {
        cuda::require_linear(node, node.input(0)?.dtype())
    }

    fn launch(&self, call: &Call<'_>, _: Device, dtype: DType, _: &[usize]) -> Result<()> {
        cuda::dequantise(call, self.grouping, dtype)
    }
}
