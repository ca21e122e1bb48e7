//! `MultiHeadAttention` and `DecoderMaskedMultiHeadAttention`.

use opweave_plugin::{
    Attr, Call, DType, Dim, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use super::attend::Extents;
use super::heads::{Heads, join};
use super::masked::{self, Masked};
use super::{known_length, port};
use crate::support::cpu::Cpu;
use crate::support::inputs::{
    ANY, Inputs, infer_outputs, per_head, plus, refuse_if, sample, sizes, times,
};
use crate::support::staged::{Staged, add};
use crate::support::{microsoft, wide};

const INDIRECTION: usize = 9;
const SCORES: usize = 3;

pub(super) fn operators() -> [Operator; 2] {
    let integers = |name, doc| Port::new(name).doc(doc).types(&[DType::I32]).optional();
    let bias = port("bias", "What to add to the columns of the queries, the keys and the values.")
        .rank(1)
        .optional();
    let cached = [
        masked::bias_port(),
        port("past_key", "Earlier keys: a batch, heads, keys and depth.").rank(4).optional(),
        port("past_value", "Earlier values, likewise.").rank(4).optional(),
        integers("past_sequence_length", "How much of a past of fixed size is filled."),
    ];
    let indirection = integers(
        "cache_indirection",
        "For each sample, beam and earlier token, the beam that holds it.",
    )
    .rank(3);

    let general =
        declare("MultiHeadAttention", "Lets each head of the queries attend to its keys.", false);
    let general = general.input(bias.clone()).input(masked::mask_port("key_padding_mask"));
    let general = cached.iter().cloned().fold(general, Operator::input).input(indirection.clone());

    let doc = "Computes `MultiHeadAttention`, with the ports of a beam search.";
    let decoder = declare("DecoderMaskedMultiHeadAttention", doc, true)
        .input(masked::mask_port("mask_index"));
    let ignored =
        |name| Attr::new::<Option<i64>>(name).doc("Has no effect, since the ports tell it.");
    let decoder = (cached.into_iter().fold(decoder, Operator::input))
        .input(integers("beam_width", "The number of beams, or else 1."))
        .input(indirection)
        .input(bias)
        .attr(ignored("output_qk"))
        .attr(ignored("past_present_share_buffer"));
    [general.attr(masked::unidirectional()), decoder]
}

fn declare(name: &str, doc: &str, is_decoder: bool) -> Operator {
    let key = "Like `query`; or, without a past or a bias, a batch, heads, keys and depth.";
    let example = Example::new().attr("num_heads", 2).input(sample(&[1, 1, 4]));
    masked::declare(microsoft(name, doc))
        .input(port("query", "A batch, tokens and the columns of all heads."))
        .input(port("key", key).optional())
        .input(port("value", "The values, likewise.").optional())
        .output(port("output", "A batch, tokens and the results of all heads.").rank(3))
        .output(port("present_key", "The earlier keys and then the new ones.").rank(4).optional())
        .output(
            port("present_value", "The earlier values and then the new ones.").rank(4).optional(),
        )
        .output(port("qk", "The scores before the softmax.").rank(4).optional())
        .example(example.input(sample(&[1, 3, 4])).input(sample(&[1, 3, 2])))
        .infer(move |node| {
            let Shapes { dtype, extents, y, caches, .. } =
                MultiHead::new(node, is_decoder)?.check(Inputs::Node(node))?;
            infer_outputs(
                node,
                &[&y[..], &caches[0], &caches[1], &extents.scores()].map(|it| (dtype, it)),
            )
        })
        .cpu(move |node| MultiHead::new(node, is_decoder))
}

struct MultiHead {
    masked: Masked,
    /// The positions of inputs. The past's values and its length follow its keys.
    bias: usize,
    past: usize,
    beams: Option<usize>,
}

struct Shapes {
    dtype: Option<DType>,
    extents: Extents<Dim>,
    past: Dim,
    y: [Dim; 3],
    caches: [[Dim; 4]; 2],
}

impl MultiHead {
    fn new(node: &Node<'_>, is_decoder: bool) -> Result<Self> {
        Ok(match is_decoder {
            true => Self {
                masked: Masked::new(node, false, [3, 4])?,
                bias: 10,
                past: 5,
                beams: Some(8),
            },
            false => {
                let masked = Masked::new(node, node.attr("unidirectional")?, [4, 5])?;
                Self { masked, bias: 3, past: 6, beams: None }
            }
        })
    }

    fn has_fixed_size(&self, inputs: Inputs<'_>) -> bool {
        inputs.has(self.past) && inputs.has(self.past + 2)
    }

    fn check(&self, inputs: Inputs<'_>) -> Result<Shapes> {
        refuse_if(
            !inputs.has(1) || !inputs.has(2),
            "packing the keys or values with another input",
        )?;
        let (count, heads) = (self.masked.heads, Dim::from(self.masked.heads));
        let [batch, queries, columns] = inputs.fit(0, "query", [ANY; 3])?;
        let depth = per_head(columns, count, "query")?;
        let (new, width) = if inputs.rank(1).or(inputs.rank(2)) == Some(4) {
            ensure!(!inputs.has(self.past), "keys of rank 4 exclude a past");
            let [_, _, new, _] = inputs.fit(1, "key", [batch, heads, ANY, depth])?;
            let [_, _, new, width] = inputs.fit(2, "value", [batch, heads, new, ANY])?;
            (new, width)
        } else {
            let [_, new, _] = inputs.fit(1, "key", [batch, ANY, columns])?;
            let [_, new, columns] = inputs.fit(2, "value", [batch, new, ANY])?;
            (new, per_head(columns, count, "value")?)
        };
        let y = [batch, queries, times(width, count)?];
        inputs.fit(self.bias, "bias", [plus(times(columns, 2)?, y[2])?])?;

        inputs.together(&[self.past, self.past + 1], "`past_key` and `past_value`")?;
        let held = if inputs.has(self.past) { ANY } else { 0.into() };
        let [_, _, held, _] = inputs.fit(self.past, "past_key", [batch, heads, held, depth])?;
        inputs.fit(self.past + 1, "past_value", [batch, heads, held, width])?;
        let is_fixed = self.has_fixed_size(inputs);
        let past = if is_fixed {
            known_length(inputs, self.past + 2, "past_sequence_length")?
        } else {
            held
        };
        let keys = plus(new, past)?;
        let capacity = if is_fixed { held } else { keys };
        ensure!(
            capacity.size().is_none_or(|it| keys.size() <= Some(it)),
            "{keys:?} keys do not fit into a past of {held:?}"
        );

        let extents = Extents { batch, heads, groups: heads, queries, keys, depth, width };
        self.masked.check(inputs, &extents)?;
        let dtype = inputs.dtype(&[0, 1, 2, self.bias, self.past, self.past + 1])?;
        Ok(Shapes {
            dtype,
            extents,
            past,
            y,
            caches: Extents { keys: capacity, ..extents }.caches(),
        })
    }

    /// An input with its part of the bias.
    fn operand<'c>(&self, call: &'c Call<'_>, index: usize, len: usize) -> Result<Heads<'c>> {
        let (shape, bias) = (call.shape(index)?, wide::optional::<f32>(call, self.bias)?);
        let (Some(bias), &[_, _, columns @ (1..)]) = (bias, shape) else {
            return Heads::input(call, index, len);
        };
        let (sums, bias) =
            (call.scratch(call.input(index)?.len())?, &bias[index * call.shape(0)?[2]..]);
        sums.copy_from_slice(wide::input(call, index)?);
        sums.chunks_exact_mut(columns).for_each(|row| add(row, bias));
        Ok(Heads::inside(sums, shape, 0, len))
    }

    /// Takes each earlier token of a cache from the beam that `cache_indirection` names.
    fn follow_beams<'c>(
        &self,
        call: &'c Call<'_>,
        cache: Heads<'c>,
        past: usize,
        shape @ [batch, heads, keys, len]: [usize; 4],
    ) -> Result<Heads<'c>> {
        let table = call.has_input(INDIRECTION).then(|| call.input(INDIRECTION)).transpose()?;
        let beams = match self.beams {
            Some(input) => wide::scalar::<i64>(call, input, "beam_width")?.unwrap_or(1) as usize,
            None => table.filter(|_| keys == past + 1).map_or(1, |table| table.shape()[1]),
        };
        if beams == 1 || past == 0 || shape.contains(&0) {
            return Ok(cache);
        }
        let (found, table) = table
            .map_or(Ok((&[][..], &[][..])), |it| it.data::<i32>().map(|data| (it.shape(), data)))?;
        let fits = batch.checked_rem(beams) == Some(0)
            && found.starts_with(&[batch / beams, beams])
            && found[2] >= past;
        ensure!(fits, "`cache_indirection` is {found:?}, for a batch of {batch} in {beams} beams");
        let all = call.scratch(shape.iter().product())?;
        for (row, to) in all.chunks_exact_mut(len).enumerate() {
            let [sample, head, key] = [row / keys / heads, row / keys % heads, row % keys];
            let beam =
                if key < past { table[sample * found[2] + key] as usize } else { sample % beams };
            ensure!(beam < beams, "index {} is out of range for {beams} beams", beam as i32);
            to.copy_from_slice(&cache.from([sample - sample % beams + beam, head, key])[..len]);
        }
        Ok(Heads::outside(all, &shape))
    }
}

impl Kernel for MultiHead {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, dtype, shapes) = (Cpu::of(call), call.dtype(0)?, self.check(Inputs::Call(call))?);
        let (extents @ Extents { keys, depth, width, .. }, [past]) =
            (shapes.extents.sizes()?, sizes([shapes.past])?);
        let mut operands = [
            self.operand(call, 0, depth)?,
            self.operand(call, 1, depth)?,
            self.operand(call, 2, width)?,
        ];
        let mut caches = [None, None];
        for (at, cache) in caches.iter_mut().enumerate() {
            if past == 0 && 1 + at >= call.num_outputs() {
                continue;
            }
            let cache =
                &mut *cache.insert(Staged::new(call, 1 + at, dtype, &shapes.caches[at])?).data;
            let (shape, new) = (sizes(shapes.caches[at])?, operands[1 + at]);
            operands[1 + at] = if self.has_fixed_size(Inputs::Call(call)) {
                cache.copy_from_slice(wide::input(call, self.past + at)?);
                for (index, head) in
                    cache.chunks_exact_mut((shape[2] * shape[3]).max(1)).enumerate()
                {
                    let at = [index / shape[1], index % shape[1]];
                    new.copy(at, 0..keys - past, shape[3], &mut head[past * shape[3]..]);
                }
                self.follow_beams(call, Heads::outside(cache, &shape), past, extents.caches()[at])?
            } else {
                let parts = [Heads::input(call, self.past + at, 0)?, new];
                join(cpu, parts, &|_| [0..past, 0..keys - past], shape, cache)?
            };
        }
        let y = Staged::new(call, 0, dtype, &shapes.y)?;
        let scores = (SCORES < call.num_outputs())
            .then(|| Staged::new(call, SCORES, dtype, &shapes.extents.scores()));
        self.masked.attend(call, (extents, past), operands, y, scores.transpose()?)?;
        caches.into_iter().flatten().try_for_each(|cache| cache.finish(call))
    }
}
