//! `com.microsoft`'s `Attention` and `QAttention`, which make their own queries, keys and values.

use opweave_plugin::{
    Array, Attr, Call, DType, Dim, Example, Node, Operator, Port, Result, ensure,
};

use super::attend::Extents;
use super::heads::{Heads, join};
use super::masked::{self, Masked};
use super::port;
use crate::linalg::gemm;
use crate::linalg::operand::Right;
use crate::linalg::product::Product;
use crate::linalg::weights::Packed;
use crate::quantised::gemm::{self as integer, Rows, Weights};
use crate::support::cpu::Cpu;
use crate::support::inputs::{ANY, Inputs, infer_outputs, per_head, plus, refuse_if, sample};
use crate::support::shape;
use crate::support::staged::{Staged, add};
use crate::support::{microsoft, wide};

const BIAS: usize = 2;
const SCALES: [usize; 2] = [3, 4];
const ZEROS: [usize; 2] = [6, 7];
const BYTES: &[DType] = &[DType::I8, DType::U8];

const INPUT: &str = "A batch, tokens and features.";
const WEIGHTS: &str = "The features, and the columns of the queries, the keys and the values.";
const PAST: &str = "Earlier keys and values: the two, a batch, heads, tokens and depth.";

pub(super) fn operators() -> [Operator; 2] {
    let doc = "Projects tokens to queries, keys and values, and lets each head attend.";
    let sizes = "The columns of the queries, the keys and the values, if they differ.";
    let float = microsoft("Attention", doc)
        .input(port("input", INPUT).rank(3))
        .input(port("weights", WEIGHTS).rank(2))
        .input(port("bias", "What to add to each column.").rank(1).optional())
        .input(masked::mask_port("mask_index"))
        .input(port("past", PAST).rank(5).optional())
        .input(masked::bias_port())
        .input(
            Port::new("past_sequence_length").doc("Has no effect.").types(&[DType::I32]).optional(),
        )
        .attr(Attr::new::<Option<[usize; 3]>>("qkv_hidden_sizes").doc(sizes))
        .attr(Attr::new::<Option<i64>>("rotary_embedding_dim").doc("Has no effect."))
        .example(
            Example::new().attr("num_heads", 2).input(sample(&[1, 3, 2])).input(sample(&[2, 6])),
        );

    let bytes = |name, doc| Port::new(name).doc(doc).types(BYTES);
    let floats = |name, doc| Port::new(name).doc(doc).types(&[DType::F32]);
    let example = Example::new().attr("num_heads", 1).input(Array::new([1, 2, 1], [1_u8, 3]));
    let example = example.input(Array::new([1, 3], [1_i8, -2, 3])).input(sample(&[3]));
    let quantised =
        microsoft("QAttention", "Computes `com.microsoft.Attention` with an 8-bit projection.")
            .input(bytes("input", INPUT).rank(3))
            .input(bytes("weight", WEIGHTS).rank(2))
            .input(floats("bias", "What to add to each column.").rank(1))
            .input(floats("input_scale", "One scale."))
            .input(floats("weight_scale", "One scale, or one for each column."))
            .input(masked::mask_port("mask_index"))
            .input(bytes("input_zero_point", "One zero point.").optional())
            .input(bytes("weight_zero_point", "One zero point, or one for each column.").optional())
            .input(floats("past", PAST).rank(5).optional())
            .example(example.input(0.5_f32).input(0.25_f32));
    [declare(float, false).cpu(with_floats), declare(quantised, true).cpu(with_bytes)]
}

fn declare(operator: Operator, is_quantised: bool) -> Operator {
    let refused = |name| Attr::new::<bool>(name).doc("Not supported.").default(false);
    masked::declare(operator)
        .uses_every_thread()
        .output(port("output", "A batch, tokens and the results of all heads.").rank(3))
        .output(
            port("present", "The earlier keys and values, and then the new ones.")
                .rank(5)
                .optional(),
        )
        .attr(masked::unidirectional())
        .attr(refused("do_rotary"))
        .attr(refused("past_present_share_buffer"))
        .infer(move |node| {
            let Shapes { dtype, y, present, .. } =
                Projected::new(node, is_quantised)?.check(Inputs::Node(node))?;
            infer_outputs(node, &[(dtype, &y), (dtype, &present)])
        })
}

fn with_floats(node: &Node<'_>) -> Result<impl Fn(&Call<'_>) -> Result<()> + use<>> {
    let (projected, packed) = (Projected::new(node, false)?, Packed::new(node, false)?);
    Ok(move |call: &Call<'_>| {
        projected.run(call, &|out| {
            let (&[k, n], cpu) = (&[call.shape(1)?[0], call.shape(1)?[1]], Cpu::of(call));
            let weights = match &packed {
                Some(packed) => packed.right(),
                None => Right::Plain(wide::input(call, 1)?),
            };
            gemm::multiply(
                cpu,
                &Product::single(out.len() / n, k, n),
                wide::input(call, 0)?,
                weights,
                out,
            )?;
            let bias = wide::optional(call, BIAS)?.unwrap_or(&[]);
            out.chunks_exact_mut(n).for_each(|row| add(row, bias));
            Ok(())
        })
    })
}

fn with_bytes(node: &Node<'_>) -> Result<impl Fn(&Call<'_>) -> Result<()> + use<>> {
    let (projected, weights) = (Projected::new(node, true)?, Weights::new(node, 1, false)?);
    Ok(move |call: &Call<'_>| {
        projected.run(call, &|out| {
            let (x, zeros) = (call.input(0)?, integer::zero_points(call, ZEROS[0])?);
            let rows = Rows { bytes: x.bytes()?, is_signed: x.dtype() == DType::I8, zeros };
            let left = (rows, wide::input(call, SCALES[0])?[0]);
            let right = (weights.matrices(call)?, wide::input(call, SCALES[1])?);
            let (zeros, bias) = (integer::zero_points(call, ZEROS[1])?, wide::input(call, BIAS)?);
            integer::multiply_scaled(Cpu::of(call), left, right, zeros, bias, out)
        })
    })
}

struct Projected {
    masked: Masked,
    is_quantised: bool,
    columns: Option<[usize; 3]>,
    /// The position of that input.
    past: usize,
    has_present: bool,
}

struct Shapes {
    dtype: Option<DType>,
    extents: Extents<Dim>,
    y: [Dim; 3],
    present: [Dim; 5],
}

impl Projected {
    fn new(node: &Node<'_>, is_quantised: bool) -> Result<Self> {
        for name in ["do_rotary", "past_present_share_buffer"] {
            refuse_if(node.attr(name)?, &format!("`{name}`"))?;
        }
        let (ports, past) = if is_quantised { ([5, 9], 8) } else { ([3, 5], 4) };
        let columns = if is_quantised { None } else { node.attr("qkv_hidden_sizes")? };
        let masked = Masked::new(node, node.attr("unidirectional")?, ports)?;
        Ok(Self { masked, is_quantised, columns, past, has_present: node.num_outputs() > 1 })
    }

    fn check(&self, inputs: Inputs<'_>) -> Result<Shapes> {
        let [batch, queries, features] = inputs.fit(0, "input", [ANY; 3])?;
        let given = self.columns.map(|columns| columns.map(Dim::from));
        let all = given.map_or(Ok(ANY), |[q, k, v]| plus(plus(q, k)?, v))?;
        let [all] = inputs.fit(BIAS, "bias", [inputs.fit(1, "weights", [features, all])?[1]])?;
        ensure!(
            given.is_some() || all.size().is_none_or(|all| all % 3 == 0),
            "the weights' {all:?} columns are not three equal parts"
        );
        let [q, k, v] = given.unwrap_or([all.size().map_or(ANY, |all| (all / 3).into()); 3]);
        ensure!(q.size() == k.size(), "the queries have {q:?} columns, but the keys {k:?}");
        let is_cached = self.has_present || inputs.has(self.past);
        ensure!(
            !is_cached || k.size() == v.size(),
            "keys and values in one cache must be equally wide"
        );

        let heads = Dim::from(self.masked.heads);
        let [depth, width] = [q, v].map(|columns| per_head(columns, self.masked.heads, "weights"));
        let (depth, width, past) =
            (depth?, width?, if inputs.has(self.past) { ANY } else { 0.into() });
        let [.., past, _] = inputs.fit(self.past, "past", [2.into(), batch, heads, past, depth])?;
        let keys = plus(queries, past)?;
        let extents = Extents { batch, heads, groups: heads, queries, keys, depth, width };
        self.masked.check(inputs, &extents)?;
        let dtype = match self.is_quantised {
            true => check_parameters(inputs, all).map(|()| Some(DType::F32))?,
            false => inputs.dtype(&[0, 1, BIAS, self.past])?,
        };
        Ok(Shapes {
            dtype,
            extents,
            y: [batch, queries, v],
            present: [2.into(), batch, heads, keys, depth],
        })
    }

    /// `project` fills a row of queries, keys and values for each token.
    fn run(&self, call: &Call<'_>, project: &dyn Fn(&mut [f32]) -> Result<()>) -> Result<()> {
        let (cpu, shapes) = (Cpu::of(call), self.check(Inputs::Call(call))?);
        let extents @ Extents { batch, heads, queries, keys, depth, width, .. } =
            shapes.extents.sizes()?;
        let (shape, dtype) =
            ([batch, queries, call.shape(1)?[1]], shapes.dtype.unwrap_or(DType::F32));
        let all = call.scratch((batch * queries).saturating_mul(shape[2]))?;
        if !all.is_empty() {
            project(all)?;
        }
        let mut operands = [(0, depth), (1, depth), (2, width)]
            .map(|(index, len)| Heads::inside(all, &shape, index * heads * depth, len));

        let (past, mut present) = (keys - queries, None);
        if self.has_present || past > 0 {
            let present = &mut *present.insert(Staged::new(call, 1, dtype, &shapes.present)?).data;
            let earlier = wide::optional(call, self.past)?.unwrap_or(&[]);
            let halves = <[_; 2]>::from(earlier.split_at(earlier.len() / 2))
                .into_iter()
                .zip(<[_; 2]>::from(present.split_at_mut(present.len() / 2)));
            for ((earlier, cache), operand) in halves.zip(&mut operands[1..]) {
                let parts = [Heads::outside(earlier, &[batch, heads, past, depth]), *operand];
                *operand =
                    join(cpu, parts, &|_| [0..past, 0..queries], extents.caches()[0], cache)?;
            }
        }
        self.masked.attend(
            call,
            (extents, past),
            operands,
            Staged::new(call, 0, dtype, &shapes.y)?,
            None,
        )?;
        present.map_or(Ok(()), |present| present.finish(call))
    }
}

fn check_parameters(inputs: Inputs<'_>, columns: Dim) -> Result<()> {
    for (index, name) in [(SCALES[0], "input_scale"), (ZEROS[0], "input_zero_point")] {
        shape::check_single(&inputs.shape(index).unwrap_or_default(), name)?;
    }
    for (index, name) in [(SCALES[1], "weight_scale"), (ZEROS[1], "weight_zero_point")] {
        let found = inputs.shape(index).unwrap_or_default();
        ensure!(
            shape::stretches(&found, &[columns]),
            "`{name}` is {found:?}, for {columns:?} columns"
        );
    }
    inputs.dtype(&[0, ZEROS[0]]).and(inputs.dtype(&[1, ZEROS[1]])).map(drop)
}
