//! `GatherBlockQuantized`, and the fused `Gather` from a tensor that `DequantizeLinear` would make.

use opweave_plugin::{Attr, Call, DType, Dim, Example, Node, Operator, Port, Result, ensure};

use super::SCALES;
use super::groups::{self, Elements, Grouping, Groups, Parameters, size_attr};
use super::linear::{CODES, scale_port, zero_port};
use super::packed::{self, Packed, Recipe};
use super::rule::{self, Facts, Inputs, Rule};
use crate::support::cpu::Cpu;
use crate::support::list::INDICES;
use crate::support::shape::{self, Dims, Sizes};
use crate::support::{microsoft, wide};

const SCALE: usize = 2;
const ZERO: usize = 3;
const DOC: &str = "Picks slices of a quantised tensor by their indices, and dequantises them.";

pub(super) fn operators() -> [Operator; 2] {
    let int = |name, doc, default: i64| Attr::new::<i64>(name).doc(doc).default(default);
    let data =
        "The quantised tensor. In one of `u8`, codes of `bits` are packed along the last axis.";
    let zeros = "One for each scale, packed like `data` into whole bytes. Without it, the middle of \
                 the range for `u8`, and otherwise 0.";
    let scales = "One for each block. The size 1 broadcasts on another axis.";
    let example =
        Example::new().input([[1_u8, 2], [3, 4]]).input([1_i64]).input([[0.5_f32], [2.0]]);
    let blocked = declare(microsoft("GatherBlockQuantized", DOC), data)
        .input(Port::new("scales").doc(scales).types(SCALES))
        .input(Port::new("zero_points").doc(zeros).types(CODES).optional())
        .attr(int("quantize_axis", "The axis that is cut into blocks.", 1))
        .attr(int("block_size", "How many neighbours share a scale. With 0, all.", 128))
        .attr(int("bits", "The bits of a code in `u8` data: 2, 4 or 8.", 4))
        .example(example);
    let fused = Operator::new("opweave.private", "QuantisedGather").doc(DOC);
    let fused = declare(fused.pure().never_blocks().predictable(), "The quantised tensor.")
        .input(scale_port("scale").types(SCALES))
        .input(zero_port("zero_point").types(CODES))
        .attr(Grouping::axis_attr())
        .attr(Grouping::block_attr())
        .example(Example::new().input([[1_u8, 2], [3, 4]]).input([1_i64]).input(0.5_f32));
    [
        rule::implement(blocked, |node| {
            let (axis, block) = (node.attr("quantize_axis")?, size_attr(node, "block_size")?);
            Gather::new(node, Grouping { axis, block }, Some(size_attr(node, "bits")?))
        }),
        rule::implement(fused, |node| Gather::new(node, Grouping::new(node)?, None)),
    ]
}

fn declare(operator: Operator, data: &str) -> Operator {
    let indices = "Indices along the axis, in any shape. A negative one counts from the end.";
    let output = "The slices, in the type of the scales.";
    operator
        .input(Port::new("data").doc(data).types(CODES))
        .input(Port::new("indices").doc(indices).types(INDICES))
        .output(Port::new("output").doc(output).types(SCALES))
        .attr(Attr::new::<i64>("gather_axis").doc("The axis to pick along.").default(0))
}

struct Gather {
    axis: i64,
    grouping: Grouping,
    /// Only `GatherBlockQuantized` has it.
    bits: Option<usize>,
    /// Constant data of 2 or 4 bits, with several elements to a byte.
    packed: Packed<u8>,
}

impl Gather {
    fn new(node: &Node<'_>, grouping: Grouping, bits: Option<usize>) -> Result<Self> {
        Ok(Self { axis: node.attr("gather_axis")?, grouping, bits, packed: Packed::default() })
    }

    /// The bits of a code, if the input packs them.
    fn packing(&self, dtype: DType) -> Option<usize> {
        self.bits.filter(|_| dtype == DType::U8)
    }

    /// The size of a block on an axis of this size.
    fn block(&self, size: usize) -> usize {
        if self.grouping.block == 0 { size.max(1) } else { self.grouping.block }
    }

    /// Checks the inputs of `GatherBlockQuantized`, and gives the shape of the unpacked data.
    fn check_blocks(&self, inputs: &Inputs, data: &[Dim], dtype: DType) -> Result<Dims> {
        let (mut data, bits) = (Dims::from_slice(data), self.packing(dtype).unwrap_or(8));
        ensure!(matches!(bits, 2 | 4 | 8), "`bits` must be 2, 4 or 8, not {bits}");
        let axis = shape::axis(self.grouping.axis, data.len())?;
        ensure!(bits == 8 || axis + 1 == data.len(), "packed codes need blocks on the last axis");
        data[axis] = shape::product(&[data[axis], (8 / bits).into()])?;
        let Some(scales) = inputs.shape(SCALE) else { return Ok(data) };
        let mut wanted = data.clone();
        wanted[axis] = groups::blocks(data[axis], self.block(data[axis].size().unwrap_or(1)));
        let fits = |(at, (&found, &wanted)): (usize, (&Dim, &Dim))| {
            shape::unify(found, wanted).is_some() || at != axis && found.size() == Some(1)
        };
        let fits = scales.len() == data.len() && scales.iter().zip(&wanted).enumerate().all(fits);
        ensure!(fits, "the scale is {scales:?}, but {data:?} needs {wanted:?}");
        let mut wanted = Dims::from_slice(scales);
        wanted[axis] = groups::blocks(scales[axis], 8 / bits);
        let zeros = inputs.shape(ZERO).unwrap_or(&wanted);
        ensure!(shape::agree(zeros, &wanted), "the zero point is {zeros:?}, not {wanted:?}");
        Ok(data)
    }

    /// The data's elements, their shape and their parameters.
    fn operands<'c>(&'c self, call: &'c Call<'_>) -> Result<(Elements<'c>, Sizes, Parameters<'c>)> {
        let (dtype, mut sizes) = (call.dtype(0)?, Sizes::from_slice(call.shape(0)?));
        let bits = self.packing(dtype).unwrap_or(8);
        let data = match self.packed.early() {
            Some(bytes) => Elements { bytes, dtype, per_byte: per_byte(dtype) },
            None => Elements::of(call.input(0)?)?.with_bits(bits),
        };
        if self.bits.is_none() {
            return Ok((data, sizes, Parameters::new(call, self.grouping, [0, SCALE, ZERO])?));
        }
        let (axis, scales) = (shape::axis(self.grouping.axis, sizes.len())?, call.input(SCALE)?);
        sizes[axis] *= 8 / bits;
        let mut padded = Sizes::from_slice(scales.shape());
        padded[axis] = padded[axis].next_multiple_of(8 / bits);
        let strides = [scales.shape(), &padded].map(shape::strides);
        let groups = Groups::new(sizes.iter().enumerate().map(|(at, &size)| {
            let steps = [0, 1].map(|it| if scales.shape()[at] == 1 { 0 } else { strides[it][at] });
            (size, if at == axis { self.block(size) } else { 1 }, steps)
        }));
        let zeros = Elements::optional(call, ZERO)?.map(|zeros| zeros.with_bits(bits));
        let zero = self.packing(dtype).map_or(0.0, |bits| (1 << (bits - 1)) as f32);
        Ok((data, sizes, Parameters { groups, scales: Elements::of(scales)?, zeros, zero }))
    }
}

/// How many elements fit a byte.
fn per_byte(dtype: DType) -> usize {
    match dtype {
        DType::U2 | DType::I2 => 4,
        DType::U4 | DType::I4 | DType::F4E2M1 => 2,
        _ => 1,
    }
}

impl Rule for Gather {
    fn output(&self, inputs: &Inputs) -> Result<Facts> {
        let (codes, dtype) = (inputs.shared_type(&[0, ZERO])?, inputs.dtype(SCALE));
        let data = match (inputs.shape(0), codes) {
            (Some(data), _) if self.bits.is_none() => {
                self.grouping.check(inputs, [0, SCALE, ZERO])?;
                data.into()
            }
            (Some(data), Some(codes)) => self.check_blocks(inputs, data, codes)?,
            _ => return Ok((dtype, None)),
        };
        let axis = shape::axis(self.axis, data.len())?;
        let Some(indices) = inputs.shape(1) else { return Ok((dtype, None)) };
        shape::check_rank(data.len() - 1 + indices.len())?;
        Ok((dtype, Some([&data[..axis], indices, &data[axis + 1..]].concat().into())))
    }

    fn prepare(&mut self, node: &Node<'_>) -> Result<()> {
        let Some(data) = packed::constant(node, 0) else { return Ok(()) };
        let count = per_byte(data.dtype());
        if count > 1 {
            let recipe = Recipe::new(data.len().div_ceil(count), |data, packed| {
                for (byte, codes) in packed.iter_mut().zip(data.bytes()?.chunks(count)) {
                    *byte = codes.iter().rev().fold(0, |byte, code| byte << (8 / count) | code);
                }
                Ok(())
            });
            self.packed = Packed::new(node, 0, "shared bytes", recipe)?;
        }
        Ok(())
    }

    fn compute(&self, call: &Call<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
        let (cpu, (data, sizes, parameters)) = (Cpu::of(call), self.operands(call)?);
        let (axis, indices) = (shape::axis(self.axis, sizes.len())?, wide::input::<i64>(call, 1)?);
        let (level, size, width) = (cpu.level, sizes[axis], sizes[axis + 1..].iter().product());
        // As in ONNX Runtime, which defines `GatherBlockQuantized`, other indices give zeros there.
        for &index in indices.iter().filter(|_| self.bits.is_none()) {
            let fits = shape::wrap(index, size).is_some();
            ensure!(fits, "index {index} is out of range for axis {axis} of {sizes:?}");
        }
        rule::output_floats(call, dtype, shape, &|out| {
            cpu.split(out, width, 8, &|start, out| {
                for (slice, out) in (start / width..).zip(out.chunks_exact_mut(width)) {
                    let Some(index) = shape::wrap(indices[slice % indices.len()], size) else {
                        out.fill(0.0);
                        continue;
                    };
                    let first = (slice / indices.len() * size + index) * width;
                    parameters.dequantise(level, data, first, out);
                }
                Ok(())
            })
        })
    }
}
