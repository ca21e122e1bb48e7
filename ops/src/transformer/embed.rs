//! `EmbedLayerNormalization` and `QEmbedLayerNormalization`.

use opweave_plugin::{
    Array, Attr, Call, DType, Dim, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use super::normalise::Norm;
use super::{port, table};
use crate::support::cpu::Cpu;
use crate::support::inputs::{ANY, Inputs, infer_outputs, sample, sizes};
use crate::support::list::INDICES;
use crate::support::staged::{SINGLES, Staged, add};
use crate::support::{microsoft, shape, wide};

const SEGMENT_IDS: usize = 1;
/// The inputs from 2 on. Each of them has a scale and a zero point if they are quantised.
const TABLES: [&str; 5] =
    ["word_embedding", "position_embedding", "segment_embedding", "gamma", "beta"];
const WORDS: usize = 2;
const POSITIONS: usize = 3;
const SEGMENTS: usize = 4;
const GAMMA: usize = 5;
const BETA: usize = 6;
const MASK: usize = 7;
const POSITION_IDS: usize = 8;
/// How far a scale and a zero point come after their table.
const PARAMETERS: [usize; 2] = [6, 11];

pub(super) fn operators() -> [Operator; 2] {
    let example = Example::new().input(Array::new([1, 2], [1, 0])).omit_input();
    let doc =
        "Adds the embeddings of each token's word, position and segment, and normalises the sum.";
    let tables = example.clone().input(sample(&[2, 3])).input(sample(&[3, 3])).omit_input();
    let float = declare(microsoft("EmbedLayerNormalization", doc), SINGLES, false)
        .input(
            ids("position_ids", "The tokens' positions, which all samples may share.").optional(),
        )
        .output(port("embedding_sum", "The sums before they are normalised.").rank(3).optional())
        .attr(Attr::new::<Option<i64>>("mask_index_type").doc("Has no effect."))
        .example(tables.input(sample(&[3])).input(sample(&[3])));

    let (doc, bytes) =
        ("Computes `EmbedLayerNormalization` with 8-bit weights.", &[DType::I8, DType::U8][..]);
    let mut quantised = declare(microsoft("QEmbedLayerNormalization", doc), bytes, true);
    let table = || Array::new([2, 2], [1_u8, 9, 4, 2]);
    let mut example = example
        .input(table())
        .input(table())
        .omit_input()
        .input([2_u8, 3])
        .input([0_u8, 5])
        .omit_input();
    for (what, types, value) in
        [("scale", &[DType::F32][..], Array::from(0.5_f32)), ("zero_point", bytes, 1_u8.into())]
    {
        for (index, name) in (WORDS..).zip(TABLES) {
            let port =
                Port::new(&format!("{name}_{what}")).doc("One for all elements.").types(types);
            (quantised, example) = match index {
                SEGMENTS => (quantised.input(port.optional()), example.omit_input()),
                _ => (quantised.input(port), example.input(value.clone())),
            };
        }
    }
    [float, quantised.example(example)]
}

fn ids(name: &str, doc: &str) -> Port {
    Port::new(name).doc(doc).types(INDICES).rank(2)
}

fn declare(operator: Operator, types: &[DType], is_quantised: bool) -> Operator {
    let table = |index: usize, doc| Port::new(TABLES[index - WORDS]).doc(doc).types(types);
    let counts =
        Port::new("mask_index").doc("How many ones each sample's mask has, or 0 without one.");
    let new =
        move |node: &Node<'_>| node.attr("epsilon").map(|epsilon| Embed { epsilon, is_quantised });
    operator
        .input(ids("input_ids", "The words of a batch of tokens."))
        .input(ids("segment_ids", "Their segments.").optional())
        .input(table(WORDS, "A row for each word.").rank(2))
        .input(table(POSITIONS, "A row for each position.").rank(2))
        .input(table(SEGMENTS, "A row for each segment.").rank(2).optional())
        .input(table(GAMMA, "A factor for each column.").rank(1))
        .input(table(BETA, "What to add to each column at the end.").rank(1))
        .input(ids("mask", "1 for each token that is not padding.").optional())
        .output(port("output", "A batch, tokens and columns.").rank(3))
        .output(counts.types(&[DType::I32]).rank(1).optional())
        .attr(super::epsilon(1e-12))
        .infer(move |node| {
            let (dtype, y) = new(node)?.check(Inputs::Node(node))?;
            infer_outputs(node, &[(dtype, &y), (Some(DType::I32), &y[..1]), (dtype, &y)])
        })
        .cpu(new)
}

struct Embed {
    epsilon: f64,
    is_quantised: bool,
}

impl Embed {
    /// The output's type and shape.
    fn check(&self, inputs: Inputs<'_>) -> Result<(Option<DType>, [Dim; 3])> {
        let ids @ [batch, tokens] = inputs.fit(0, "input_ids", [ANY; 2])?;
        inputs.together(&[SEGMENT_IDS, SEGMENTS], "`segment_ids` and `segment_embedding`")?;
        inputs.fit(SEGMENT_IDS, "segment_ids", ids)?;
        inputs.fit(MASK, "mask", ids)?;
        let mut columns = ANY;
        for (index, name) in (WORDS..).zip(TABLES) {
            columns = match index {
                GAMMA | BETA => inputs.fit(index, name, [columns])?[0],
                _ => inputs.fit(index, name, [ANY, columns])?[1],
            };
            for parameter in
                PARAMETERS.map(|offset| index + offset).into_iter().filter(|_| self.is_quantised)
            {
                inputs.together(&[index, parameter], "a table, its scale and its zero point")?;
                shape::check_single(
                    &inputs.shape(parameter).unwrap_or_default(),
                    "a scale or zero point",
                )?;
            }
        }
        if self.is_quantised {
            return Ok((Some(DType::F32), [batch, tokens, columns]));
        }
        let [samples, _] = inputs.fit(POSITION_IDS, "position_ids", [ANY, tokens])?;
        ensure!(
            shape::stretches(&[samples], &[batch]),
            "`position_ids` has {samples:?} samples, not {batch:?}"
        );
        Ok((inputs.dtype(&[WORDS, POSITIONS, SEGMENTS, GAMMA, BETA])?, [batch, tokens, columns]))
    }

    /// The real numbers of some rows of a table.
    fn rows<'c>(
        &self,
        call: &'c Call<'_>,
        input: usize,
        count: usize,
        index: &dyn Fn(usize) -> i64,
    ) -> Result<&'c [f32]> {
        let rows = table::rows(call, (input, TABLES[input - WORDS]), count, index)?;
        if self.is_quantised {
            let [scale, zero] = PARAMETERS.map(|offset| wide::input::<f32>(call, input + offset));
            let (scale, zero) = (scale?[0], zero?[0]);
            rows.iter_mut().for_each(|x| *x = (*x - zero) * scale);
        }
        Ok(rows)
    }
}

impl Kernel for Embed {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, (dtype, shape)) = (Cpu::of(call), self.check(Inputs::Call(call))?);
        let (dtype, [batch, tokens, len]) = (dtype.unwrap_or(DType::F32), sizes(shape)?);
        let (y, sums) =
            (Staged::new(call, 0, dtype, &shape)?, Staged::new(call, 2, dtype, &shape)?);
        if !y.data.is_empty() {
            let count = batch * tokens;
            let positions =
                if self.is_quantised { None } else { wide::optional::<i64>(call, POSITION_IDS)? };
            let words = wide::input::<i64>(call, 0)?;
            sums.data.copy_from_slice(self.rows(call, WORDS, count, &|at| words[at])?);
            let position =
                |at: usize| positions.map_or((at % tokens) as i64, |ids| ids[at % ids.len()]);
            add(sums.data, self.rows(call, POSITIONS, count, &position)?);
            if let Some(segments) = wide::optional::<i64>(call, SEGMENT_IDS)? {
                add(sums.data, self.rows(call, SEGMENTS, count, &|at| segments[at])?);
            }
            let norm = Norm { len, epsilon: self.epsilon, is_centred: true };
            let parameters =
                (self.rows(call, GAMMA, 1, &|_| 0)?, Some(self.rows(call, BETA, 1, &|_| 0)?));
            norm.apply(
                cpu,
                norm.measure(cpu, count, sums.data)?,
                Some(sums.data),
                parameters,
                y.data,
            )?;
        }
        if call.num_outputs() > 1 {
            let (counts, mask) =
                (call.output::<i32>(1, &[batch])?, wide::optional::<i64>(call, MASK)?);
            counts.fill(0);
            for (count, mask) in counts.iter_mut().zip(mask.unwrap_or(&[]).chunks(tokens.max(1))) {
                *count = mask.iter().filter(|&&flag| flag == 1).count() as i32;
            }
        }
        y.finish(call).and_then(|()| sums.finish(call))
    }
}
