//! `GroupQueryAttention`.

mod run;

use opweave_plugin::{Attr, DType, Dim, Example, Node, Operator, Port, Result, ensure};

use super::attend::{Extents, Stage};
use super::{check_groups, known_length, masked, port, rotary};
use crate::support::inputs::{
    ANY, Inputs, infer_outputs, per_head, positive, refuse_if, sample, times,
};
use crate::support::staged::SINGLES;
use crate::support::{microsoft, shape};

const PAST: [usize; 2] = [3, 4];
const LAST_KEYS: usize = 5;
const TOTAL: usize = 6;
const COS: usize = 7;
const POSITIONS: usize = 9;
const BIAS: usize = 10;
const SINKS: usize = 11;
const NORM_WEIGHTS: [usize; 2] = [14, 15];
const QUERY_LENGTHS: usize = 16;
const SCORES: usize = 3;

pub(super) fn operator() -> Operator {
    let doc = "Adds keys and values to a cache, \
               and lets several heads of queries attend to each head of it.";
    let integers = |name, doc| Port::new(name).doc(doc).types(&[DType::I32]);
    let past = |name, doc| {
        Port::new(name)
            .doc(doc)
            .types(&[SINGLES, &[DType::I8, DType::U8]].concat())
            .rank(4)
            .optional()
    };
    let positions = Port::new("position_ids").doc(
        "The rows of the angles, if not the tokens' places. A prompt counts on from the first.",
    );
    let flag = |name, doc| Attr::new::<bool>(name).doc(doc).default(false);
    let number = |name, doc, default: i64| Attr::new::<i64>(name).doc(doc).default(default);
    let example =
        Example::new().attr("num_heads", 2).attr("kv_num_heads", 1).input(sample(&[1, 2, 8]));
    let example =
        example.omit_input().omit_input().input(sample(&[1, 1, 1, 2])).input(sample(&[1, 1, 1, 2]));
    let operator = microsoft("GroupQueryAttention", doc)
        .costly()
        .input(
            port(
                "query",
                "A batch, tokens and all heads; without `key`, then those of the keys and values.",
            )
            .rank(3),
        )
        .input(port("key", "A batch, as many tokens or none, and all heads.").rank(3).optional())
        .input(port("value", "The values, likewise.").rank(3).optional())
        .input(past("past_key", "Earlier keys: a batch, heads, room for keys, and depth."))
        .input(past("past_value", "Earlier values, likewise."))
        .input(integers(
            "seqlens_k",
            "For each sample, the place of its last key, counting the new ones.",
        ))
        .input(integers("total_sequence_length", "The most keys that a sample has."))
        .input(
            port("cos_cache", "The cosines, as `RotaryEmbedding` takes them.").rank(2).optional(),
        )
        .input(port("sin_cache", "The sines, likewise.").rank(2).optional())
        .input(positions.types(&[DType::I64]).rank(2).optional())
        .input(masked::bias_port())
        .input(
            port("head_sink", "For each head, a score that joins the softmax but has no value.")
                .rank(1)
                .optional(),
        );
    let unsupported = ["k_scale", "v_scale", "q_norm_weight", "k_norm_weight"];
    let operator = unsupported
        .iter()
        .fold(operator, |it, name| it.input(port(name, "Not supported.").optional()))
        .input(
            integers("query_seqlens", "How many of each sample's new tokens are not padding.")
                .rank(1)
                .optional(),
        )
        .output(port("output", "A batch, tokens and the results of all heads.").rank(3))
        .output(
            port("present_key", "The cache with the new keys, grown if they do not fit.")
                .rank(4)
                .optional(),
        )
        .output(port("present_value", "The same for the values.").rank(4).optional())
        .output(port("output_qk", "The scores, which are 0 for hidden keys.").rank(4).optional())
        .attr(Attr::new::<i64>("num_heads").doc("The heads of the queries."))
        .attr(Attr::new::<i64>("kv_num_heads").doc("The heads of the keys and values."))
        .attr(super::scale())
        .attr(super::softcap())
        .attr(flag("causal", "Whether to hide later keys.").default(true))
        .attr(number(
            "local_window_size",
            "How many keys a query sees, with its own, or -1 for all.",
            -1,
        ))
        .attr(flag(
            "sliding_window_cache",
            "Whether the cache drops keys that have left the window.",
        ))
        .attr(flag("do_rotary", "Whether to turn the queries and the new keys."))
        .attr(rotary::interleaved("rotary_interleaved"))
        .attr(number("smooth_softmax", "1 stands for a `head_sink` of zeros.", -1))
        .attr(number(
            "qk_output",
            "Whether `output_qk` is taken before (1) or after (2) the softmax.",
            0,
        ))
        .attr(Attr::new::<Option<i64>>("kv_cache_bit_width").doc("Has no effect."))
        .example(example.input([2]).input(3))
        .infer(|node| {
            let Shapes { dtype, extents, y, cache } =
                Grouped::new(node)?.check(Inputs::Node(node))?;
            infer_outputs(node, &[&y[..], &cache, &cache, &extents.scores()].map(|it| (dtype, it)))
        })
        .cpu(Grouped::new);
    let types = ["k_quant_type", "v_quant_type"]
        .map(|name| Attr::new::<String>(name).doc("Only `NONE` is supported.").default("NONE"));
    let epsilons = ["q_norm_epsilon", "k_norm_epsilon", "qk_norm_epsilon"]
        .map(|name| Attr::new::<Option<f32>>(name).doc("Has no effect."));
    types.into_iter().chain(epsilons).fold(operator, Operator::attr)
}

struct Grouped {
    heads: usize,
    groups: usize,
    scale: Option<f32>,
    softcap: f32,
    is_causal: bool,
    window: Option<usize>,
    slides: bool,
    /// If the operands are turned: whether their pairs are interleaved.
    rotation: Option<bool>,
    is_smooth: bool,
    stage: Stage,
}

struct Shapes {
    dtype: Option<DType>,
    /// Its keys are `total_sequence_length`.
    extents: Extents<Dim>,
    y: [Dim; 3],
    cache: [Dim; 4],
}

impl Grouped {
    fn new(node: &Node<'_>) -> Result<Self> {
        for name in ["k_quant_type", "v_quant_type"] {
            refuse_if(
                !node.attr::<String>(name)?.eq_ignore_ascii_case("NONE"),
                "a quantised cache",
            )?;
        }
        refuse_if(
            NORM_WEIGHTS.iter().any(|&it| node.has_input(it)),
            "normalising the queries and keys",
        )?;
        let (heads, groups) = (positive(node, "num_heads")?, positive(node, "kv_num_heads")?);
        check_groups(heads.into(), groups.into())?;
        let window = usize::try_from(node.attr::<i64>("local_window_size")?).ok();
        let (is_causal, slides, turns): (bool, bool, bool) =
            (node.attr("causal")?, node.attr("sliding_window_cache")?, node.attr("do_rotary")?);
        ensure!(is_causal || window.is_none(), "`local_window_size` needs `causal`");
        ensure!(
            !slides || window > Some(0) && node.has_input(PAST[0]),
            "`sliding_window_cache` needs a window and a past"
        );
        ensure!(
            !turns || node.has_input(COS) && node.has_input(COS + 1),
            "`do_rotary` needs `cos_cache` and `sin_cache`"
        );
        let (mode, has_scores) = (node.attr::<i64>("qk_output")?, SCORES < node.num_outputs());
        ensure!(!has_scores || matches!(mode, 1 | 2), "`output_qk` needs a `qk_output` of 1 or 2");
        refuse_if(has_scores && slides, "`output_qk` with `sliding_window_cache`")?;
        Ok(Self {
            heads,
            groups,
            scale: super::given_scale(node)?,
            softcap: node.attr("softcap")?,
            is_causal,
            window,
            slides,
            rotation: turns.then_some(node.attr("rotary_interleaved")?),
            is_smooth: node.attr::<i64>("smooth_softmax")? == 1,
            stage: if mode == 1 { Stage::Masked(0.0) } else { Stage::Weights },
        })
    }

    fn check(&self, inputs: Inputs<'_>) -> Result<Shapes> {
        inputs.together(&[1, 2], "`key` and `value`")?;
        inputs.together(&PAST, "`past_key` and `past_value`")?;
        let [heads, groups] = [self.heads, self.groups].map(Dim::from);
        let [batch, queries, columns] = inputs.fit(0, "query", [ANY; 3])?;
        let packed = if inputs.has(1) { 0 } else { 2 * self.groups };
        let depth = per_head(columns, self.heads.saturating_add(packed), "query")?;
        let key @ [_, new, _] = inputs.fit(1, "key", [batch, ANY, times(depth, groups)?])?;
        inputs.fit(2, "value", key)?;
        let fits = new.size() == Some(0) || shape::unify(new, queries).is_some();
        ensure!(fits, "`key` must have {queries:?} tokens or none, not {new:?}");

        let held = if inputs.has(PAST[0]) { ANY } else { 0.into() };
        let past @ [_, _, held, _] =
            inputs.fit(PAST[0], "past_key", [batch, groups, held, depth])?;
        inputs.fit(PAST[1], "past_value", past)?;
        let keys = known_length(inputs, TOTAL, "total_sequence_length")?;
        let capacity = match self.slides {
            true => held,
            false => held.size().zip(keys.size()).map_or(ANY, |(held, keys)| held.max(keys).into()),
        };
        let holds_window = !self.slides || held.size().is_none_or(|held| Some(held) >= self.window);
        ensure!(holds_window, "a cache of {held:?} keys cannot hold the window");
        if let Some(found) = inputs.shape(LAST_KEYS) {
            let fits = shape::unify(shape::product(&found)?, batch).is_some();
            ensure!(fits, "`seqlens_k` is {found:?}, but the batch is {batch:?}");
        }
        inputs.fit(QUERY_LENGTHS, "query_seqlens", [batch])?;
        inputs.fit(SINKS, "head_sink", [heads])?;
        if self.rotation.is_some() {
            let [_, pairs] =
                inputs.fit(COS + 1, "sin_cache", inputs.fit(COS, "cos_cache", [ANY; 2])?)?;
            let fits =
                pairs.size().zip(depth.size()).is_none_or(|(pairs, depth)| pairs <= depth / 2);
            ensure!(fits, "cannot turn {pairs:?} pairs of a head's {depth:?} elements");
            inputs.fit(POSITIONS, "position_ids", [batch, queries])?;
        }
        if let Some(bias) = inputs.shape(BIAS) {
            let fits = shape::stretches(&bias, &[batch, heads, queries, ANY]);
            ensure!(
                fits,
                "`attention_bias` is {bias:?}, but the scores are {:?}",
                [batch, heads, queries, keys]
            );
        }
        Ok(Shapes {
            dtype: inputs.dtype(&[0, 1, 2, PAST[0], PAST[1]])?,
            extents: Extents { batch, heads, groups, queries, keys, depth, width: depth },
            y: [batch, queries, times(depth, heads)?],
            cache: [batch, groups, capacity, depth],
        })
    }
}
