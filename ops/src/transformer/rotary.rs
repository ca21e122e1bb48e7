//! `RotaryEmbedding`, of the standard and of `com.microsoft`, and `MRotaryEmbedding`.

use opweave_plugin::{
    Array, Attr, Call, DType, Dim, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use super::angles::{Angles, Sections};
use super::port;
use crate::support::cpu::Cpu;
use crate::support::inputs::{ANY, Inputs, per_head, sample, times};
use crate::support::{infer_like_input, microsoft, onnx, shape, wide};

#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    Standard,
    Microsoft,
    Multimodal,
}

pub(super) fn operators() -> [Operator; 3] {
    let doc = "Turns pairs of elements of each head by angles that depend on the token's position.";
    let x = |name| {
        port(name, "A batch, heads, tokens and depth; or a batch, tokens and all heads.")
            .rank(3)
            .rank(4)
    };
    let y = |name| port(name, "The result, in the same type and shape.").reuses_input();
    let cos =
        port("cos_cache", "The cosines: a row for each position, with a column for each pair.")
            .rank(2);
    let sin = port("sin_cache", "The sines, likewise.").rank(2);
    let ids = |doc| Port::new("position_ids").doc(doc).types(&[DType::I64]);
    let example = || Example::new().input(sample(&[1, 2, 2, 4]));
    let angles = |example: Example| example.input(sample(&[3, 2])).input(sample(&[3, 2]));
    let positions = || Array::new([1, 2], [2_i64, 0]);
    let standard = onnx("RotaryEmbedding", doc)
        .opsets(23..)
        .input(x("X"))
        .input(cos.clone().rank(3))
        .input(sin.clone().rank(3))
        .input(
            ids("Each token's position. Without it, the angles have a row for each token.")
                .rank(2)
                .optional(),
        )
        .output(y("Y"))
        .example(angles(example()).input(positions()));
    let extended = |name, doc, ids, example| {
        let inputs = [x("input"), ids, cos.clone(), sin.clone()];
        (inputs.into_iter().fold(microsoft(name, doc), Operator::input))
            .output(y("output"))
            .attr(Attr::new::<Option<i64>>("is_packed_batching").doc("Has no effect."))
            .example(angles(example))
    };
    let first = ids("Each token's position, or only that of the first.").rank(0).rank(1).rank(2);
    let plain = extended("RotaryEmbedding", doc, first, example().input(positions()))
        .attr(Attr::new::<Option<f32>>("scale").doc("Has no effect."));
    let multimodal = Sections::declare(extended(
        "MRotaryEmbedding",
        "Computes `RotaryEmbedding` for tokens that have a time, a height and a width.",
        ids("The three positions, a batch and tokens.").rank(3),
        example()
            .attr("mrope_section", [1, 0, 1])
            .input(Array::new([3, 1, 2], [0_i64, 1, 1, 1, 2, 0])),
    ));
    [
        declare(standard, Dialect::Standard),
        declare(plain, Dialect::Microsoft),
        declare(multimodal, Dialect::Multimodal),
    ]
}

fn declare(operator: Operator, dialect: Dialect) -> Operator {
    let size = |name, doc| Attr::new::<usize>(name).doc(doc).default(0);
    operator
        .attr(interleaved("interleaved"))
        .attr(size("num_heads", "The heads of an input of rank 3."))
        .attr(size("rotary_embedding_dim", "How many of a head's elements to turn, or 0 for all."))
        .infer(move |node| {
            Rotary::new(node, dialect)?.check(Inputs::Node(node))?;
            infer_like_input(node)
        })
        .cpu(move |node| Rotary::new(node, dialect))
}

pub(super) fn interleaved(name: &str) -> Attr {
    let doc = "Whether a pair is two neighbours, rather than an element of each half.";
    Attr::new::<bool>(name).doc(doc).default(false)
}

struct Rotary {
    dialect: Dialect,
    sections: Option<Sections>,
    is_interleaved: bool,
    heads: usize,
    turned: usize,
}

impl Rotary {
    fn new(node: &Node<'_>, dialect: Dialect) -> Result<Self> {
        let (heads, turned) = (node.attr("num_heads")?, node.attr("rotary_embedding_dim")?);
        let sections = (dialect == Dialect::Multimodal).then(|| Sections::new(node)).transpose()?;
        Ok(Self { dialect, sections, is_interleaved: node.attr("interleaved")?, heads, turned })
    }

    /// The inputs with the cosines, which the sines follow, and with the positions.
    fn ports(&self) -> [usize; 2] {
        if self.dialect == Dialect::Standard { [1, 3] } else { [2, 1] }
    }

    /// Whether the positions are given as that of the first token.
    fn counts_on(&self, inputs: Inputs<'_>) -> bool {
        inputs.rank(self.ports()[1]).is_some_and(|rank| rank < 2)
    }

    /// Checks the inputs, and tells the batch, the tokens and the elements of a head.
    fn check(&self, inputs: Inputs<'_>) -> Result<[Dim; 3]> {
        let [cos, ids] = self.ports();
        inputs.dtype(&[0, cos, cos + 1])?;
        let pairs = inputs.shape(cos).and_then(|shape| shape.last().copied()).unwrap_or(ANY);
        let [batch, tokens, depth] = match inputs.shape(0).as_deref() {
            Some(&[batch, _, tokens, depth]) => [batch, tokens, depth],
            Some(&[batch, tokens, all]) if self.heads == 0 => {
                ensure!(
                    self.dialect != Dialect::Standard && self.turned == 0,
                    "an input of rank 3 needs `num_heads`"
                );
                let depth = times(pairs, 2)?;
                let fits = all
                    .size()
                    .zip(depth.size())
                    .is_none_or(|(all, it)| all.checked_rem(it) == Some(0));
                ensure!(fits, "the input's {all:?} columns do not divide into heads of {depth:?}");
                [batch, tokens, depth]
            }
            Some(&[batch, tokens, all]) => [batch, tokens, per_head(all, self.heads, "the input")?],
            _ => [ANY; 3],
        };
        let turned = if self.turned == 0 { depth.size() } else { Some(self.turned) };
        if let Some(turned) = turned {
            let fits = turned % 2 == 0 && depth.size().is_none_or(|depth| turned <= depth);
            ensure!(fits, "cannot turn {turned} of a head's {depth:?} elements in pairs");
        }
        let pairs = turned.map_or(ANY, |turned| (turned / 2).into());
        if inputs.has(ids) {
            inputs.fit(cos + 1, "sin_cache", inputs.fit(cos, "cos_cache", [ANY, pairs])?)?;
        } else {
            inputs.fit(
                cos + 1,
                "sin_cache",
                inputs.fit(cos, "cos_cache", [batch, tokens, pairs])?,
            )?;
        }
        if let Some(sections) = &self.sections {
            inputs.fit(ids, "position_ids", [3.into(), batch, tokens])?;
            let fits = shape::unify(pairs, shape::dim(sections.pairs())?).is_some();
            ensure!(fits, "`mrope_section` must add up to the {pairs:?} pairs");
        } else if self.counts_on(inputs) {
            shape::check_single(&inputs.shape(ids).unwrap_or_default(), "position_ids")?;
        } else {
            inputs.fit(ids, "position_ids", [batch, tokens])?;
        }
        Ok([batch, tokens, depth])
    }
}

impl Kernel for Rotary {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let [batch, tokens, depth] =
            self.check(Inputs::Call(call))?.map(|it| it.size().unwrap_or(0));
        let ([cos, ids], counts_on) = (self.ports(), self.counts_on(Inputs::Call(call)));
        wide::update::<f32>(call, |input, out| {
            let ids = wide::optional::<i64>(call, ids)?;
            let position = |token: usize| match ids {
                Some(ids) if counts_on => ids[0].saturating_add((token % tokens) as i64),
                Some(ids) => ids[token],
                None => token as i64,
            };
            let angles = |stream: usize| {
                let position = |token| position(stream * batch * tokens + token);
                Angles::new(call, cos, batch * tokens, self.is_interleaved, &position)
            };
            let angles = match &self.sections {
                Some(sections) => sections.combine([angles(0)?, angles(1)?, angles(2)?]),
                None => angles(0)?,
            };
            let (heads, heads_inside) =
                (out.len() / (batch * tokens * depth), call.shape(0)?.len() == 3);
            Cpu::of(call).split(out, depth, 2, &|start, out| {
                input.inspect(|input| out.copy_from_slice(&input[start..][..out.len()]));
                for (row, head) in (start / depth..).zip(out.chunks_exact_mut(depth)) {
                    let token = if heads_inside {
                        row / heads
                    } else {
                        row / tokens / heads * tokens + row % tokens
                    };
                    angles.turn(token, head);
                }
                Ok(())
            })
        })
    }
}
