//! `LinearAttention`, of the standard and of `com.microsoft`.

use opweave_plugin::{
    Attr, Call, DType, Dim, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use crate::simd::dispatch;
use crate::support::cpu::Cpu;
use crate::support::inputs::{
    ANY, Inputs, infer_outputs, per_head, positive, refuse_if, sample, sizes, times,
};
use crate::support::parts::Parts;
use crate::support::staged::{SINGLES, Staged};
use crate::support::{choice, microsoft, onnx, shape, wide};

const PAST: usize = 3;
const DECAY: usize = 4;
const BETA: usize = 5;

pub(super) fn operators() -> [Operator; 2] {
    let doc = "Adds each token's key times its value to a matrix for each head, \
               and multiplies the query by that.";
    let window = Attr::new::<i64>("state_window").doc("Only 0 is supported.").default(0);
    [
        declare(onnx("LinearAttention", doc).opsets(27..), false),
        declare(microsoft("LinearAttention", doc), true).attr(window),
    ]
}

fn declare(operator: Operator, is_extended: bool) -> Operator {
    let port = |name, doc, rank| Port::new(name).doc(doc).types(SINGLES).rank(rank);
    let rule = "`linear`, `gated` with `decay`, `delta` with `beta`, or `gated_delta` with both.";
    let example =
        Example::new().attr("q_num_heads", 2).attr("kv_num_heads", 1).attr("update_rule", "linear");
    operator
        .costly()
        .input(port("query", "A batch, tokens and the columns of all heads.", 3))
        .input(port("key", "The keys, likewise.", 3))
        .input(port("value", "The values, likewise.", 3))
        .input(port("past_state", "A batch, heads, depth and width, or else zeros.", 4).optional())
        .input(
            port(
                "decay",
                "The logarithm of the factor that a token first gives each matrix, or each row.",
                3,
            )
            .optional(),
        )
        .input(
            port(
                "beta",
                "How far a token moves what its key retrieves to its value, for each head or all.",
                3,
            )
            .optional(),
        )
        .output(port("output", "A batch, tokens and the results of all heads.", 3))
        .output(port("present_state", "The `past_state` of the next call.", 4).optional())
        .attr(Attr::new::<i64>("q_num_heads").doc("The heads of the queries."))
        .attr(Attr::new::<i64>("kv_num_heads").doc("The heads of the values and of the state."))
        .attr(
            Attr::new::<f32>("scale")
                .doc("The factor of the result, or 0 for 1 / √depth.")
                .default(0.0),
        )
        .attr(Attr::new::<String>("update_rule").doc(rule).default("gated_delta"))
        .attr(Attr::new::<i64>("chunk_size").doc("Has no effect.").default(64))
        .example(
            example.input(sample(&[1, 3, 4])).input(sample(&[1, 3, 2])).input(sample(&[1, 3, 3])),
        )
        .infer(move |node| {
            let Shapes { dtypes, y, state } =
                Linear::new(node, is_extended)?.check(Inputs::Node(node))?;
            infer_outputs(node, &[(dtypes[0], &y), (dtypes[1], &state)])
        })
        .cpu(move |node| Linear::new(node, is_extended))
}

struct Linear {
    /// Either number divides the other.
    heads: usize,
    states: usize,
    scale: f32,
    decays: bool,
    corrects: bool,
}

struct Shapes {
    dtypes: [Option<DType>; 2],
    y: [Dim; 3],
    state: [Dim; 4],
}

impl Linear {
    fn new(node: &Node<'_>, is_extended: bool) -> Result<Self> {
        refuse_if(is_extended && node.attr::<i64>("state_window")? != 0, "`state_window`")?;
        let (heads, states) = (positive(node, "q_num_heads")?, positive(node, "kv_num_heads")?);
        let divides = heads % states == 0 || is_extended && states % heads == 0;
        ensure!(divides, "{heads} heads of queries cannot share {states} of keys and values");
        let rules = [
            ("linear", [false, false]),
            ("gated", [true, false]),
            ("delta", [false, true]),
            ("gated_delta", [true, true]),
        ];
        let [decays, corrects] = choice(node, "update_rule", &rules)?;
        ensure!(!decays || node.has_input(DECAY), "this `update_rule` needs `decay`");
        ensure!(!corrects || node.has_input(BETA), "this `update_rule` needs `beta`");
        Ok(Self { heads, states, scale: node.attr("scale")?, decays, corrects })
    }

    fn check(&self, inputs: Inputs<'_>) -> Result<Shapes> {
        let [batch, tokens, columns] = inputs.fit(0, "query", [ANY; 3])?;
        let columns_of =
            |index, name| inputs.fit(index, name, [batch, tokens, ANY]).map(|it| it[2]);
        let (depth, states) = (per_head(columns, self.heads, "query")?, Dim::from(self.states));
        ensure!(depth.size() != Some(0), "the queries have no columns");
        let width = per_head(columns_of(2, "value")?, self.states, "value")?;
        let state = inputs.fit(PAST, "past_state", [batch, states, depth, width])?;
        if let Some((keys, depth)) = columns_of(1, "key")?.size().zip(depth.size()) {
            let fits = keys % depth == 0 && self.states.checked_rem(keys / depth) == Some(0);
            ensure!(fits, "the {keys} columns of `key` do not suit {states:?} heads of {depth}");
        }
        for (index, name, other) in
            [(DECAY, "decay", times(depth, states)?), (BETA, "beta", 1.into())]
        {
            let found = columns_of(index, name)?;
            let fits =
                [states, other].iter().any(|&allowed| shape::unify(found, allowed).is_some());
            ensure!(fits, "`{name}` must have {states:?} or {other:?} columns, not {found:?}");
        }
        let dtype = inputs.dtype(&[0, 1, 2])?;
        let dtypes = [dtype, if inputs.has(PAST) { inputs.dtype(&[PAST])? } else { dtype }];
        Ok(Shapes { dtypes, y: [batch, tokens, times(width, self.heads.max(self.states))?], state })
    }
}

/// An input with some columns for each token and head.
#[derive(Clone, Copy)]
struct Columns<'a> {
    data: &'a [f32],
    heads: usize,
    len: usize,
}

impl<'a> Columns<'a> {
    fn new(call: &'a Call<'_>, index: usize, len: usize) -> Result<Self> {
        Ok(Self { data: wide::input(call, index)?, heads: call.shape(index)?[2] / len, len })
    }

    /// The columns that serve one of `heads`, which may be more than it has.
    fn of(&self, token: usize, head: usize, heads: usize) -> &'a [f32] {
        &self.data[(token * self.heads + head / (heads / self.heads)) * self.len..][..self.len]
    }
}

impl Kernel for Linear {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, shapes) = (Cpu::of(call), self.check(Inputs::Call(call))?);
        let [y_type, state_type] = shapes.dtypes.map(|dtype| dtype.unwrap_or(DType::F32));
        let (y, state) = (
            Staged::new(call, 0, y_type, &shapes.y)?,
            Staged::new(call, 1, state_type, &shapes.state)?,
        );
        match wide::optional(call, PAST)? {
            Some(past) => state.data.copy_from_slice(past),
            None => state.data.fill(0.0),
        }
        if !y.data.is_empty() {
            let ([_, states, depth, width], tokens) = (sizes(shapes.state)?, call.shape(0)?[1]);
            let [q, k, v] = [
                Columns::new(call, 0, depth)?,
                Columns::new(call, 1, depth)?,
                Columns::new(call, 2, width)?,
            ];
            let decay = self
                .decays
                .then(|| Columns::new(call, DECAY, call.shape(DECAY)?[2] / states))
                .transpose()?;
            let beta = self.corrects.then(|| Columns::new(call, BETA, 1)).transpose()?;
            let scale = if self.scale == 0.0 { (depth as f32).sqrt().recip() } else { self.scale };
            let (core, level, out, results) =
                (cpu.core(), cpu.level, &Parts::new(y.data), self.heads.max(states));

            let advance = |index: usize, matrix: &mut [f32], update: &mut [f32]| {
                let (sample, head) = (index / states, index % states);
                (sample * tokens..(sample + 1) * tokens).try_for_each(|token| {
                    let (key, value) = (k.of(token, head, states), v.of(token, head, states));
                    let decay = decay.map(|decay| decay.of(token, head, states));
                    let beta = beta.map(|beta| beta.of(token, head, states)[0]);
                    update.copy_from_slice(value);
                    dispatch!(level, _ => remember(matrix, decay, beta, key, update));
                    for result in head * (results / states)..(head + 1) * (results / states) {
                        // SAFETY: this lies within the output, and only this matrix serves it.
                        let out = unsafe { out.slice((token * results + result) * width, width) };
                        let query = q.of(token, result, results);
                        out.fill(0.0);
                        dispatch!(level, _ => retrieve(matrix, query, scale, out));
                    }
                    core.check()
                })
            };
            let len = depth * width;
            cpu.split_with(
                state.data,
                len,
                tokens.saturating_mul(4),
                width,
                &|start, matrices, update| {
                    let mut matrices = (start / len..).zip(matrices.chunks_exact_mut(len));
                    matrices.try_for_each(|(index, matrix)| advance(index, matrix, update))
                },
            )?;
        }
        y.finish(call).and_then(|()| state.finish(call))
    }
}

/// Takes one token into a matrix. `value` is used up.
#[inline(always)]
fn remember(
    matrix: &mut [f32],
    decay: Option<&[f32]>,
    beta: Option<f32>,
    key: &[f32],
    value: &mut [f32],
) {
    if let Some(decay) = decay {
        for (rows, log) in matrix.chunks_exact_mut(matrix.len() / decay.len()).zip(decay) {
            let factor = log.exp();
            rows.iter_mut().for_each(|x| *x *= factor);
        }
    }
    if let Some(beta) = beta {
        retrieve(matrix, key, -1.0, value);
        value.iter_mut().for_each(|x| *x *= beta);
    }
    for (row, &key) in matrix.chunks_exact_mut(value.len()).zip(key) {
        add_times(row, value, key);
    }
}

/// Adds `factor` times the product of a query and a matrix to `out`.
#[inline(always)]
fn retrieve(matrix: &[f32], query: &[f32], factor: f32, out: &mut [f32]) {
    for (row, query) in matrix.chunks_exact(out.len()).zip(query) {
        add_times(out, row, query * factor);
    }
}

#[inline(always)]
fn add_times(to: &mut [f32], from: &[f32], factor: f32) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to += from * factor);
}
