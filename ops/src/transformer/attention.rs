//! The standard's `Attention`.

use opweave_plugin::{
    Attr, Call, DType, Dim, Error, Example, Kernel, Node, Operator, Port, Result, ensure,
};
use smallvec::smallvec;

use super::attend::{Extents, Job, Stage};
use super::heads::{Bias, Heads, join};
use super::{check_groups, port};
use crate::support::cpu::Cpu;
use crate::support::inputs::{ANY, Inputs, per_head, plus, sample, times};
use crate::support::number::NUMBERS;
use crate::support::shape::{self, Dims};
use crate::support::staged::Staged;
use crate::support::{onnx, wide};

const LENGTHS_SINCE: i64 = 24;
const WINDOWS_SINCE: i64 = 25;

const MASK: usize = 3;
const PAST: [usize; 2] = [4, 5];
const LENGTHS: usize = 6;
const SCORES: usize = 3;

pub(super) fn operators() -> [Operator; 3] {
    let lengths =
        "How many of each sample's keys are not padding. The queries are the last of them.";
    let lengths =
        Port::new("nonpad_kv_seqlen").doc(lengths).types(&[DType::I64]).rank(1).optional();
    let window = |side: &str| {
        let doc = format!("How many keys a query sees to the {side} of its own, or -1 for all.");
        Attr::new::<i64>(&format!("{side}_window_size")).doc(&doc).default(-1)
    };
    [
        operator().opsets(23..LENGTHS_SINCE),
        operator().opsets(LENGTHS_SINCE..WINDOWS_SINCE).input(lengths.clone()),
        operator()
            .opsets(WINDOWS_SINCE..)
            .input(lengths)
            .attr(window("left"))
            .attr(window("right")),
    ]
}

fn operator() -> Operator {
    let doc = "Computes softmax(`scale` · Q · Kᵀ + mask) · V for each head. \
               A query that sees no key gives 0.";
    let operand = |name, doc| port(name, doc).rank(3).rank(4);
    let cache = |name, doc| port(name, doc).rank(4).optional();
    let mask =
        "What to add to the scores, or which to keep. It hides the keys that it is too short for.";
    let heads = |name, doc| Attr::new::<Option<usize>>(name).doc(doc);
    let mode = "Whether `qk_matmul_output` is taken after the product (0), the cap (1), \
                the mask (2) or the softmax (3).";
    let precision = "The type to compute the softmax in. It is always computed in f32.";
    let example = Example::new().input(sample(&[1, 2, 3, 2])).input(sample(&[1, 1, 4, 2]));
    onnx("Attention", doc)
        .costly()
        .input(operand(
            "Q",
            "A batch, heads, queries and depth; or a batch, queries and all heads.",
        ))
        .input(operand("K", "The keys, likewise. Several heads of `Q` may share each head."))
        .input(operand("V", "The values, likewise."))
        .input(
            Port::new("attn_mask").doc(mask).types(&[NUMBERS, &[DType::Bool]].concat()).optional(),
        )
        .input(cache("past_key", "Earlier keys: a batch, heads, keys and depth."))
        .input(cache("past_value", "Earlier values, likewise."))
        .output(operand("Y", "A weighted sum of values for each query, laid out like `Q`."))
        .output(cache("present_key", "The earlier keys and then the new ones."))
        .output(cache("present_value", "The earlier values and then the new ones."))
        .output(cache("qk_matmul_output", "The scores: a batch, heads, queries and all keys."))
        .attr(Attr::new::<bool>("is_causal").doc("Whether to hide later keys.").default(false))
        .attr(heads("q_num_heads", "The heads of a `Q` of rank 3."))
        .attr(heads("kv_num_heads", "The heads of a `K` and `V` of rank 3."))
        .attr(Attr::new::<i64>("qk_matmul_output_mode").doc(mode).default(0))
        .attr(
            Attr::new::<Option<f32>>("scale").doc("The factor of the scores, or else 1 / √depth."),
        )
        .attr(super::softcap())
        .attr(Attr::new::<Option<i64>>("softmax_precision").doc(precision))
        .example(example.input(sample(&[1, 1, 4, 3])))
        .infer(infer)
        .cpu(Attention::new)
}

fn infer(node: &Node<'_>) -> Result<()> {
    let (extents, y, [dtype, value_type]) = Attention::new(node)?.check(Inputs::Node(node))?;
    let ([keys, values], scores) = (extents.caches(), extents.scores());
    let shapes = [y.as_deref(), Some(&keys), Some(&values), Some(&scores)];
    let mut outputs = (0..node.num_outputs()).zip([dtype, dtype, value_type, dtype]).zip(shapes);
    outputs.try_for_each(|((index, dtype), shape)| node.infer_output(index, dtype, shape))
}

struct Attention {
    /// Those of the queries, and of the keys and values.
    heads: [Option<usize>; 2],
    /// How far a query sees to either side.
    window: [Option<i64>; 2],
    scale: Option<f32>,
    softcap: f32,
    stage: Stage,
    /// Whether a mask with one column is too short, rather than broadcast.
    pads_one_column: bool,
}

/// The sizes, the shape of `Y`, and the types of the keys and of the values.
type Checked = (Extents<Dim>, Option<Dims>, [Option<DType>; 2]);

impl Attention {
    fn new(node: &Node<'_>) -> Result<Self> {
        let side = |name| -> Result<_> {
            let size = if node.opset() >= WINDOWS_SINCE { node.attr(name)? } else { -1 };
            ensure!(size >= -1, "`{name}` must be at least -1, not {size}");
            Ok((size >= 0).then_some(size))
        };
        let [left, right] = [side("left_window_size")?, side("right_window_size")?];
        let stages =
            [Stage::Scaled, Stage::Capped, Stage::Masked(f32::NEG_INFINITY), Stage::Weights];
        let mode = usize::try_from(node.attr::<i64>("qk_matmul_output_mode")?);
        let stage = mode.ok().and_then(|mode| stages.get(mode).copied());
        Ok(Self {
            heads: [node.attr("q_num_heads")?, node.attr("kv_num_heads")?],
            window: [left, if node.attr("is_causal")? { Some(0) } else { right }],
            scale: node.attr("scale")?,
            softcap: node.attr("softcap")?,
            stage: stage
                .ok_or_else(|| Error::invalid("`qk_matmul_output_mode` must be from 0 to 3"))?,
            pads_one_column: node.opset() >= LENGTHS_SINCE,
        })
    }

    /// An operand as a batch, heads, tokens and the elements of a row.
    fn operand(
        &self,
        inputs: Inputs<'_>,
        index: usize,
        name: &str,
        expected: [Dim; 4],
    ) -> Result<[Dim; 4]> {
        let [batch, _, tokens, len] = expected;
        if inputs.rank(index) != Some(3) {
            return inputs.fit(index, name, expected);
        }
        let missing = || Error::invalid("operands of rank 3 need `q_num_heads` and `kv_num_heads`");
        let heads = self.heads[index.min(1)].ok_or_else(missing)?;
        let [batch, tokens, all] = inputs.fit(index, name, [batch, tokens, times(len, heads)?])?;
        Ok([batch, heads.into(), tokens, per_head(all, heads, name)?])
    }

    fn check(&self, inputs: Inputs<'_>) -> Result<Checked> {
        let rank = (0..3).find_map(|index| inputs.rank(index));
        let is_uniform = (0..3).filter_map(|index| inputs.rank(index)).all(|it| Some(it) == rank);
        ensure!(is_uniform, "`Q`, `K` and `V` must have one rank");
        let [batch, heads, queries, depth] = self.operand(inputs, 0, "Q", [ANY; 4])?;
        let [_, groups, new, depth] = self.operand(inputs, 1, "K", [batch, ANY, ANY, depth])?;
        let [_, groups, new, width] = self.operand(inputs, 2, "V", [batch, groups, new, ANY])?;
        check_groups(heads, groups)?;

        inputs.together(&PAST, "`past_key` and `past_value`")?;
        ensure!(!inputs.has(PAST[0]) || !inputs.has(LENGTHS), "`nonpad_kv_seqlen` excludes a past");
        let past = if inputs.has(PAST[0]) { ANY } else { 0.into() };
        let [_, _, past, _] = inputs.fit(PAST[0], "past_key", [batch, groups, past, depth])?;
        inputs.fit(PAST[1], "past_value", [batch, groups, past, width])?;
        inputs.fit(LENGTHS, "nonpad_kv_seqlen", [batch])?;
        let extents =
            Extents { batch, heads, groups, queries, keys: plus(new, past)?, depth, width };

        if let Some(mask) = inputs.shape(MASK) {
            let (mut padded, scores) = (mask.clone(), extents.scores());
            let is_short = |last: &&mut Dim| last.size() < extents.keys.size();
            padded.last_mut().filter(is_short).into_iter().for_each(|last| *last = ANY);
            let fits = shape::stretches(&padded, &scores);
            ensure!(fits, "`attn_mask` is {mask:?}, which does not broadcast to {scores:?}");
        }
        let y = match rank {
            Some(3) => Some(smallvec![batch, queries, times(heads, width)?]),
            rank => rank.map(|_| smallvec![batch, heads, queries, width]),
        };
        Ok((extents, y, [inputs.dtype(&[0, 1, PAST[0]])?, inputs.dtype(&[2, PAST[1]])?]))
    }

    /// The mask, and how many keys it covers.
    fn mask<'c>(&self, call: &'c Call<'_>) -> Result<(Option<Bias<'c>>, usize)> {
        if !call.has_input(MASK) {
            return Ok((None, usize::MAX));
        }
        let mask = call.input(MASK)?;
        let data = match mask.dtype() {
            DType::Bool => {
                let data = call.scratch(mask.len())?;
                for (to, &keeps) in data.iter_mut().zip(mask.data::<bool>()?) {
                    *to = if keeps { 0.0 } else { f32::NEG_INFINITY };
                }
                data
            }
            _ => wide::input(call, MASK)?,
        };
        let columns = mask.shape().last().filter(|&&columns| columns != 1 || self.pads_one_column);
        Ok((Some(Bias::new(data, mask.shape())), columns.copied().unwrap_or(usize::MAX)))
    }
}

impl Kernel for Attention {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, dtype) = (Cpu::of(call), call.dtype(0)?);
        let (dims, y, _) = self.check(Inputs::Call(call))?;
        let extents @ Extents { queries, keys, depth, width, .. } = dims.sizes()?;
        let past = if call.has_input(PAST[0]) { call.shape(PAST[0])?[2] } else { 0 };
        let lengths = wide::optional::<i64>(call, LENGTHS)?;
        for (index, &length) in lengths.unwrap_or(&[]).iter().enumerate() {
            let fits = usize::try_from(length).is_ok_and(|length| length <= keys);
            ensure!(fits, "the length at index {index} is {length}, but there are {keys} keys");
        }

        let operand = |index, len| Heads::input(call, index, len);
        let mut operands = [operand(0, depth)?, operand(1, depth)?, operand(2, width)?];
        let mut caches = [None, None];
        for (at, cache) in caches.iter_mut().enumerate() {
            if past > 0 || 1 + at < call.num_outputs() {
                let cache = cache.insert(Staged::new(
                    call,
                    1 + at,
                    call.dtype(1 + at)?,
                    &dims.caches()[at],
                )?);
                let (parts, shape) =
                    ([operand(PAST[at], 0)?, operands[1 + at]], extents.caches()[at]);
                operands[1 + at] =
                    join(cpu, parts, &|_| [0..past, 0..keys - past], shape, cache.data)?;
            }
        }

        let ((mask, covered), [left, right]) = (self.mask(call)?, self.window);
        let visible = |sample: usize, query: usize| {
            let end = lengths.map_or(keys as i64, |lengths| lengths[sample]);
            let own =
                query as i64 + if lengths.is_some() { end - queries as i64 } else { past as i64 };
            let start = left.map_or(0, |left| own.saturating_sub(left).max(0));
            let end = right.map_or(end, |right| own.saturating_add(right).clamp(-1, end - 1) + 1);
            start as usize..covered.min(end as usize)
        };
        let job = Job {
            extents,
            operands,
            scale: self.scale,
            softcap: self.softcap,
            visible: &visible,
            bias: &|at, first, scores| mask.iter().for_each(|mask| mask.add(at, first, scores)),
            sinks: None,
            heads_inside: call.shape(0)?.len() == 3,
        };
        let y = Staged::new(call, 0, dtype, &y.unwrap_or_default())?;
        let scores =
            (SCORES < call.num_outputs()).then(|| Staged::new(call, SCORES, dtype, &dims.scores()));
        let mut scores = scores.transpose()?;
        job.attend(cpu, y.data, scores.as_mut().map(|scores| (self.stage, &mut *scores.data)))?;
        [Some(y), scores]
            .into_iter()
            .chain(caches)
            .flatten()
            .try_for_each(|output| output.finish(call))
    }
}
