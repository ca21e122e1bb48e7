//! Microsoft's operators that dequantise each element, compute in `f32` and quantise the result.

use std::array;

use opweave_plugin::{Attr, Call, DType, Dim, Example, Operator, Port, Result, ensure};

use super::rule::{self, Affine, Facts, Inputs, Rule};
use super::{BYTES, SCALES, bytes, scale, zero};
use crate::simd::{Simd, dispatch};
use crate::support::cpu::Cpu;
use crate::support::microsoft;
use crate::support::shape::{self, Dims};
use crate::support::walk::Walk;

pub(super) fn operators() -> [Operator; 6] {
    let alpha = Attr::new::<f32>("alpha").doc("The slope below zero.").default(0.01);
    let leaky = unary("QLinearLeakyRelu", "`LeakyRelu` of a quantised tensor.").attr(alpha);
    [
        rule::implement(binary("QLinearAdd", "Adds quantised tensors."), |_| Ok(Binary::Add)),
        rule::implement(binary("QLinearMul", "Multiplies quantised tensors."), |_| Ok(Binary::Mul)),
        rule::implement(leaky, |node| Ok(Unary::LeakyRelu(node.attr("alpha")?))),
        rule::implement(unary("QLinearSigmoid", "`Sigmoid` of a quantised tensor."), |_| {
            Ok(Unary::Sigmoid)
        }),
        rule::implement(select(), |_| Ok(Where)),
        rule::implement(concat(), |node| Ok(Concat { axis: node.attr("axis")? })),
    ]
}

/// Adds the inputs for a tensor, its scale and its zero point.
fn operand(operator: Operator, name: &str, doc: &str) -> Operator {
    operator.input(bytes(name, doc)).input(scale(name)).input(zero(name).optional())
}

/// Adds the inputs for the output's scale and zero point, and the output.
fn result(operator: Operator, name: &str) -> Operator {
    let output = bytes(name, "The result, in the type of the inputs.");
    operator.input(scale(name)).input(zero(name).optional()).output(output)
}

/// Declares the ports of an operator of one quantised tensor.
pub(super) fn one_operand(name: &str, doc: &str, input: &str) -> Operator {
    result(operand(microsoft(name, doc), "X", input), "Y")
}

/// Checks those ports, and tells the output's type.
pub(super) fn check_one_operand(inputs: &Inputs) -> Result<Option<DType>> {
    inputs.check_per_tensor(1)?;
    inputs.check_per_tensor(3)?;
    inputs.shared_type(&[0, 2, 4])
}

/// Adds a scale and a zero point.
pub(super) fn parameters(example: Example) -> Example {
    example.input(0.5_f32).input(1_u8)
}

fn with_operand(example: Example) -> Example {
    parameters(example.input([1_u8, 2, 9]))
}

fn unary(name: &str, doc: &str) -> Operator {
    one_operand(name, doc, "The input.")
        .elementwise()
        .example(parameters(with_operand(Example::new())))
}

fn binary(name: &str, doc: &str) -> Operator {
    let operator = operand(microsoft(name, doc).elementwise(), "A", "The left operand.");
    result(operand(operator, "B", "The right operand. The two broadcast."), "C")
        .example(parameters(with_operand(with_operand(Example::new()))))
}

fn select() -> Operator {
    let condition = Port::new("condition").doc("Where to take `X`. All three broadcast.");
    let operator = microsoft("QLinearWhere", "`Where` for quantised tensors.");
    let operator = operand(operator.input(condition.types(&[DType::Bool])), "X", "For true.");
    let example = with_operand(with_operand(Example::new().input([true, false, true])));
    result(operand(operator, "Y", "For false."), "Z").example(parameters(example))
}

fn concat() -> Operator {
    let inputs = Port::new("inputs").doc("Each tensor, followed by its scale and its zero point.");
    result(microsoft("QLinearConcat", "Joins quantised tensors along an axis."), "Y")
        .input(inputs.types(&[BYTES, SCALES].concat()).variadic())
        .attr(Attr::new::<i64>("axis").doc("The axis along which the sizes add up."))
        .example(with_operand(with_operand(parameters(Example::new().attr("axis", 0)))))
}

/// The result for each byte.
fn table(from: Affine, to: Affine, function: &dyn Fn(f32) -> f32) -> [u8; 256] {
    array::from_fn(|byte| to.encode(function(from.decode(byte as u8))))
}

fn look_up(table: &[u8; 256], from: &[u8], to: &mut [u8]) {
    to.iter_mut().zip(from).for_each(|(to, &from)| *to = table[usize::from(from)]);
}

/// Checks operands that broadcast, each with its parameters, and then those of the output.
fn broadcast(inputs: &Inputs, first: usize) -> Result<Facts> {
    [1, 4, 6].into_iter().try_for_each(|scale| inputs.check_per_tensor(first + scale))?;
    let dtype = inputs.shared_type(&[0, 2, 3, 5, 7].map(|at| first + at))?;
    let shapes: Option<Vec<_>> = [0, first, first + 3].iter().map(|&at| inputs.shape(at)).collect();
    let join = |all: Dims, shape: &&[Dim]| shape::broadcast(&all, shape);
    Ok((dtype, shapes.map(|shapes| shapes.iter().try_fold(Dims::new(), join)).transpose()?))
}

enum Unary {
    LeakyRelu(f32),
    Sigmoid,
}

impl Rule for Unary {
    fn output(&self, inputs: &Inputs) -> Result<Facts> {
        Ok((check_one_operand(inputs)?, inputs.shape(0).map(Dims::from_slice)))
    }

    fn compute(&self, call: &Call<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
        let (from, to) = (Affine::read(call, 1, dtype)?, Affine::read(call, 3, dtype)?);
        let table = table(from, to, &|x| match *self {
            Self::LeakyRelu(alpha) if x < 0.0 => alpha * x,
            Self::LeakyRelu(_) => x,
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        });
        let x = call.input(0)?.bytes()?;
        Cpu::of(call).split(rule::output_bytes(call, dtype, shape)?, 64, 4, &|start, out| {
            look_up(&table, &x[start..], out);
            Ok(())
        })
    }
}

enum Binary {
    Add,
    Mul,
}

impl Rule for Binary {
    fn output(&self, inputs: &Inputs) -> Result<Facts> {
        broadcast(inputs, 0)
    }

    fn compute(&self, call: &Call<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
        const LANES: usize = 1024;
        let (cpu, a, b) = (Cpu::of(call), call.input(0)?, call.input(3)?);
        let [left, right, to] = [1, 4, 6].map(|scale| Affine::read(call, scale, dtype));
        let (walk, level) = (Walk::broadcast(shape, [a.shape(), b.shape()]), cpu.level);
        let (left, right, to, operands) = (left?, right?, to?, [a.bytes()?, b.bytes()?]);
        let is_sum = matches!(self, Self::Add);
        cpu.split(rule::output_bytes(call, dtype, shape)?, 64, 4, &|start, out| {
            let mut repeated = [[0; LANES]; 2];
            for (run, offsets) in walk.runs(start, out.len()) {
                for side in (0..2).filter(|&side| walk.inner.steps[side] == 0) {
                    repeated[side][..run.len().min(LANES)].fill(operands[side][offsets[side]]);
                }
                for (index, out) in out[run].chunks_mut(LANES).enumerate() {
                    let [a, b] = [0, 1].map(|side| match walk.inner.steps[side] {
                        0 => &repeated[side],
                        _ => &operands[side][offsets[side] + index * LANES..],
                    });
                    dispatch!(level, simd => {
                        let lanes = simd.lanes();
                        for ((out, a), b) in out.chunks_mut(lanes).zip(a.chunks(lanes)).zip(b.chunks(lanes)) {
                            let (a, b) = (left.decode_lanes(simd, a), right.decode_lanes(simd, b));
                            to.range.round_lanes((if is_sum { a + b } else { a * b }) / to.scale, to.zero).store_bytes(out);
                        }
                    });
                }
            }
            Ok(())
        })
    }
}

struct Where;

impl Rule for Where {
    fn output(&self, inputs: &Inputs) -> Result<Facts> {
        broadcast(inputs, 1)
    }

    fn compute(&self, call: &Call<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
        let to = Affine::read(call, 7, dtype)?;
        let rescale = |scale| Affine::read(call, scale, dtype).map(|from| table(from, to, &|x| x));
        let (tables, condition) = ([rescale(2)?, rescale(5)?], call.input(0)?.data::<bool>()?);
        let operands = [call.input(1)?.bytes()?, call.input(4)?.bytes()?];
        let walk = Walk::broadcast(shape, [call.shape(1)?, call.shape(4)?, call.shape(0)?]);
        Cpu::of(call).split(rule::output_bytes(call, dtype, shape)?, 64, 8, &|start, out| {
            for (run, offsets) in walk.runs(start, out.len()) {
                for (index, out) in out[run].iter_mut().enumerate() {
                    let at = |tensor: usize| offsets[tensor] + index * walk.inner.steps[tensor];
                    let side = usize::from(!condition[at(2)]);
                    *out = tables[side][usize::from(operands[side][at(side)])];
                }
            }
            Ok(())
        })
    }
}

struct Concat {
    axis: i64,
}

impl Rule for Concat {
    fn output(&self, inputs: &Inputs) -> Result<Facts> {
        let is_whole = inputs.len() % 3 == 2 && (2..inputs.len()).all(|at| inputs.has(at));
        ensure!(is_whole, "each tensor needs a scale and a zero point");
        inputs.check_per_tensor(0)?;
        let tensors = (2..inputs.len()).step_by(3);
        let quantised: Vec<_> = tensors.clone().flat_map(|at| [at, at + 2]).chain([1]).collect();
        let dtype = inputs.shared_type(&quantised)?;
        ensure!(dtype.is_none_or(|dtype| BYTES.contains(&dtype)), "the tensors must have 8 bits");
        tensors.clone().try_for_each(|at| inputs.check_per_tensor(at + 1))?;
        let shapes: Option<Vec<_>> = tensors.map(|at| inputs.shape(at)).collect();
        let Some([first, rest @ ..]) = shapes.as_deref() else { return Ok((dtype, None)) };
        let (mut all, axis) = (Dims::from_slice(first), shape::axis(self.axis, first.len())?);
        for &next in rest {
            let fits = all.len() == next.len()
                && shape::agree(&all[..axis], &next[..axis])
                && shape::agree(&all[axis + 1..], &next[axis + 1..]);
            ensure!(fits, "cannot join {first:?} and {next:?} along axis {axis}");
            let sum = all[axis].size().zip(next[axis].size()).map(|(a, b)| shape::dim(a + b));
            all.iter_mut().zip(next).for_each(|(a, &b)| *a = shape::unify(*a, b).unwrap_or(b));
            all[axis] = sum.transpose()?.unwrap_or(Dim::UNKNOWN);
        }
        Ok((dtype, Some(all)))
    }

    fn compute(&self, call: &Call<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
        let (axis, to) = (shape::axis(self.axis, shape.len())?, Affine::read(call, 0, dtype)?);
        let (out, mut start) = (rule::output_bytes(call, dtype, shape)?, 0);
        for at in (2..call.num_inputs()).step_by(3) {
            let (x, table) =
                (call.input(at)?, table(Affine::read(call, at + 1, dtype)?, to, &|x| x));
            let width: usize = x.shape()[axis..].iter().product();
            let rows = out.chunks_exact_mut(shape[axis..].iter().product());
            for (out, from) in rows.zip(x.bytes()?.chunks_exact(width.max(1))) {
                look_up(&table, from, &mut out[start..]);
            }
            start += width;
        }
        Ok(())
    }
}
