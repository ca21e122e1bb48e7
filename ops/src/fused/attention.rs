//! `Attention`.

use opweave_plugin::{
    Array, Attr, Call, DType, Dim, Example, Kernel, Node, Operator, Result, ensure,
};

use super::attend::{Job, Replacement, Strided, steps};
use super::{attention_cuda, floats, private};
use crate::linalg::product::product_shape;
use crate::support::cpu::Cpu;
use crate::support::shape::{self, Dims};
use crate::support::{gpu, known_shape, run_dims, wide};

const AXES: [&str; 3] = ["q_axes", "k_axes", "v_axes"];
pub(super) const MASK: usize = 3;
pub(super) const CONDITION: usize = 4;

pub(super) fn operator() -> Operator {
    let rows = |rows, elements: &[f32]| Array::new([1, 1, rows, elements.len() / rows], elements);
    let example = Example::new().input(rows(1, &[1.0])).input(rows(1, &[0.0, 3_f32.ln()]));
    let operator =
        private("Attention", "Computes softmax(`scale` · Q · K + mask) · V for each head.")
            .input(
                floats("Q", "Batch, heads, queries and depth, in the order of `q_axes`.").rank(4),
            )
            .input(floats("K", "Batch, heads, depth and keys, in the order of `k_axes`.").rank(4))
            .input(floats("V", "Batch, heads, keys and width, in the order of `v_axes`.").rank(4))
            .input(
                floats("mask", "What to add to the scores, with which it broadcasts.").optional(),
            )
            .input(
                floats("condition", "Where to replace scores before that. It broadcasts too.")
                    .types(&[DType::Bool])
                    .optional(),
            )
            .attr(
                Attr::new::<bool>("when")
                    .doc("The value of `condition` that replaces.")
                    .default(true),
            )
            .attr(Attr::new::<f32>("replacement").doc("The new score.").default(0.0))
            .attr(
                Attr::new::<usize>("members")
                    .doc("How many heads of `Q` share one of `K` and `V`.")
                    .default(1),
            )
            .attr(
                Attr::new::<bool>("clears_nan")
                    .doc("Whether weights that are NaN become 0.")
                    .default(false),
            )
            .output(floats("Y", "Batch, heads, queries and width.").rank(4))
            .attr(Attr::new::<f32>("scale").doc("The factor of the scores.").default(1.0))
            .attr(
                Attr::new::<bool>("heads_inside")
                    .doc("Whether `Y` has queries before heads.")
                    .default(false),
            )
            .example(example.input(rows(2, &[4.0, 8.0])).output(rows(1, &[7.0])))
            .infer(infer)
            .cpu(Attention::new)
            .cuda(on_cuda);
    AXES.iter().fold(operator, |operator, name| {
        operator.attr(
            Attr::new::<[usize; 4]>(name).doc("As `Transpose` takes it.").default([0, 1, 2, 3]),
        )
    })
}

fn infer(node: &Node<'_>) -> Result<()> {
    let attention = Attention::new(node)?;
    let operands = [0, 1, 2].map(|index| known_shape(node, index).unwrap_or(&[Dim::UNKNOWN; 4]));
    let mask = |at| node.has_input(at).then(|| known_shape(node, at).unwrap_or(&[Dim::UNKNOWN; 4]));
    let (_, shape) = attention.shapes(operands, [MASK, CONDITION].map(mask))?;
    node.infer_output(
        0,
        node.input(0)?.dtype(),
        Some(&attention.output_axes.map(|axis| shape[axis])),
    )
}

pub(super) struct Attention {
    pub(super) scale: f32,
    pub(super) members: usize,
    /// The value of the condition that replaces a score, and the new score.
    pub(super) replacement: (bool, f32),
    pub(super) clears_nan: bool,
    axes: [[usize; 4]; 3],
    /// This order is its own inverse.
    output_axes: [usize; 4],
}

impl Attention {
    fn new(node: &Node<'_>) -> Result<Self> {
        let axes: [[usize; 4]; 3] = [node.attr(AXES[0])?, node.attr(AXES[1])?, node.attr(AXES[2])?];
        for order in axes {
            ensure!(
                (0..4).all(|axis| order.contains(&axis)),
                "{order:?} is not an order of 4 axes"
            );
        }
        let output_axes = if node.attr("heads_inside")? { [0, 2, 1, 3] } else { [0, 1, 2, 3] };
        let (members, replacement) =
            (node.attr("members")?, (node.attr("when")?, node.attr("replacement")?));
        ensure!(members > 0, "`members` must be positive");
        Ok(Self {
            scale: node.attr("scale")?,
            members,
            replacement,
            clears_nan: node.attr("clears_nan")?,
            axes,
            output_axes,
        })
    }

    /// Those of the scores and of the result, both with the heads outside.
    fn shapes(&self, operands: [&[Dim]; 3], masks: [Option<&[Dim]>; 2]) -> Result<(Dims, Dims)> {
        let [q, mut k, mut v] =
            [0, 1, 2].map(|index| self.axes[index].map(|axis| operands[index][axis]));
        for heads in [&mut k[1], &mut v[1]].into_iter().filter(|_| self.members > 1) {
            *heads = shape::product(&[*heads, shape::dim(self.members)?])?;
        }
        let mut masks = masks.into_iter().flatten();
        let scores =
            masks.try_fold(product_shape(&q, &k)?, |all, mask| shape::broadcast(&all, mask))?;
        ensure!(scores.len() == 4, "the mask has more than 4 axes");
        let result = product_shape(&scores, &v)?;
        Ok((scores, result))
    }

    fn layout(&self, call: &Call<'_>) -> Result<Layout> {
        let shapes = [call.shape(0)?, call.shape(1)?, call.shape(2)?];
        let dims = shapes.map(shape::dims);
        let masks = [MASK, CONDITION].map(|at| run_dims(call, at));
        let (scores, result) = self.shapes(
            dims.each_ref().map(|dims| &dims[..]),
            masks.each_ref().map(Option::as_deref),
        )?;
        let (keys, result) = (shape::sizes(&scores)?[3], shape::sizes(&result)?);
        let [q, k, v] = [0, 1, 2].map(|index| steps(shapes[index], self.axes[index]));
        let mask = if call.has_input(MASK) { call.shape(MASK)? } else { &[] };
        let shape = self.output_axes.map(|axis| result[axis]);
        Ok(Layout {
            result: [0, 1, 2, 3].map(|axis| result[axis]),
            depth: shapes[0][self.axes[0][3]],
            keys,
            steps: [q, k, v, shape::broadcast_steps(mask)],
            shape,
            out_steps: steps(&shape, self.output_axes),
        })
    }
}

/// The sizes of a run, and where its tensors have their elements. See [`Job`].
pub(super) struct Layout {
    pub(super) result: [usize; 4],
    pub(super) depth: usize,
    pub(super) keys: usize,
    /// Those of each input.
    pub(super) steps: [[usize; 4]; 4],
    /// That of the output.
    pub(super) shape: [usize; 4],
    pub(super) out_steps: [usize; 4],
}

impl Kernel for Attention {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let Layout { result, depth, keys, steps, shape, out_steps } = self.layout(call)?;
        let operand = |index| -> Result<_> {
            Ok(Strided { data: wide::input(call, index)?, steps: steps[index] })
        };
        let (q, k, v) = (operand(0)?, operand(1)?, operand(2)?);
        let mask = call.has_input(MASK).then(|| operand(MASK)).transpose()?;
        let &Self { scale, members, replacement: (when, score), clears_nan, .. } = self;
        let replacement = call.has_input(CONDITION).then(|| -> Result<_> {
            let condition = call.input(CONDITION)?;
            let condition = Strided {
                data: condition.data()?,
                steps: shape::broadcast_steps(condition.shape()),
            };
            Ok(Replacement { condition, when, score })
        });
        let replacement = replacement.transpose()?;
        let job = Job {
            q,
            k,
            v,
            members,
            scale,
            replacement,
            mask,
            clears_nan,
            result,
            depth,
            keys,
            out_steps,
        };
        wide::output(call, &shape, |out| job.attend(Cpu::of(call), out))
    }
}

fn on_cuda(node: &Node<'_>) -> Result<impl Kernel + use<>> {
    gpu::require_floats(node, CONDITION)?;
    let (attention, device) = (Attention::new(node)?, gpu::Device::of(node));
    Ok(move |call: &Call<'_>| {
        attention_cuda::launch(call, device, &attention, &attention.layout(call)?)
    })
}
