//! `RotaryEmbedding`, of the standard and of `com.microsoft`.

use opweave_plugin::{
    Array, Attr, Call, DType, Dim, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use super::{port, table};
use crate::support::cpu::Cpu;
use crate::support::inputs::{ANY, Inputs, per_head, sample, times};
use crate::support::shape;
use crate::support::{infer_like_input, microsoft, onnx, wide};

pub(super) fn operators() -> [Operator; 2] {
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
    let ids = |doc| Port::new("position_ids").doc(doc).types(&[DType::I64]).rank(2);
    let example = Example::new().input(sample(&[1, 2, 2, 4]));
    let angles = |example: Example| example.input(sample(&[3, 2])).input(sample(&[3, 2]));
    let positions = || Array::new([1, 2], [2_i64, 0]);
    let standard = onnx("RotaryEmbedding", doc)
        .opsets(23..)
        .input(x("X"))
        .input(cos.clone().rank(3))
        .input(sin.clone().rank(3))
        .input(
            ids("Each token's position. Without it, the angles have a row for each token.")
                .optional(),
        )
        .output(y("Y"))
        .example(angles(example.clone()).input(positions()));
    let microsoft = microsoft("RotaryEmbedding", doc)
        .input(x("input"))
        .input(ids("Each token's position, or only that of the first.").rank(0).rank(1))
        .input(cos)
        .input(sin)
        .output(y("output"))
        .attr(Attr::new::<Option<i64>>("is_packed_batching").doc("Has no effect."))
        .attr(Attr::new::<Option<f32>>("scale").doc("Has no effect."))
        .example(angles(example.input(positions())));
    [(standard, false), (microsoft, true)].map(|(operator, is_microsoft)| {
        let size = |name, doc| Attr::new::<usize>(name).doc(doc).default(0);
        operator
            .attr(interleaved("interleaved"))
            .attr(size("num_heads", "The heads of an input of rank 3."))
            .attr(size(
                "rotary_embedding_dim",
                "How many of a head's elements to turn, or 0 for all.",
            ))
            .infer(move |node| {
                Rotary::new(node, is_microsoft)?.check(Inputs::Node(node))?;
                infer_like_input(node)
            })
            .cpu(move |node| Rotary::new(node, is_microsoft))
    })
}

pub(super) fn interleaved(name: &str) -> Attr {
    let doc = "Whether a pair is two neighbours, rather than an element of each half.";
    Attr::new::<bool>(name).doc(doc).default(false)
}

struct Rotary {
    is_microsoft: bool,
    is_interleaved: bool,
    heads: usize,
    turned: usize,
}

impl Rotary {
    fn new(node: &Node<'_>, is_microsoft: bool) -> Result<Self> {
        let (heads, turned) = (node.attr("num_heads")?, node.attr("rotary_embedding_dim")?);
        Ok(Self { is_microsoft, is_interleaved: node.attr("interleaved")?, heads, turned })
    }

    /// The inputs with the cosines, which the sines follow, and with the positions.
    fn ports(&self) -> [usize; 2] {
        if self.is_microsoft { [2, 1] } else { [1, 3] }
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
                    self.is_microsoft && self.turned == 0,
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
        match self.counts_on(inputs) {
            true => shape::check_single(&inputs.shape(ids).unwrap_or_default(), "position_ids")?,
            false => _ = inputs.fit(ids, "position_ids", [batch, tokens])?,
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
            let angles = Angles::new(call, cos, batch * tokens, self.is_interleaved, &position)?;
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

/// The cosines and sines of each token of a batch.
pub(super) struct Angles<'a> {
    tables: [&'a [f32]; 2],
    pairs: usize,
    is_interleaved: bool,
}

impl<'a> Angles<'a> {
    /// Looks them up in the input `cos` and the next one.
    pub(super) fn new(
        call: &'a Call<'_>,
        cos: usize,
        tokens: usize,
        is_interleaved: bool,
        position: &dyn Fn(usize) -> i64,
    ) -> Result<Self> {
        let rows = |input| table::rows(call, input, tokens, position);
        let tables = [&*rows((cos, "cos_cache"))?, rows((cos + 1, "sin_cache"))?];
        Ok(Self { tables, pairs: call.shape(cos)?.last().copied().unwrap_or(0), is_interleaved })
    }

    /// Turns the first elements of one of a token's heads.
    pub(super) fn turn(&self, token: usize, head: &mut [f32]) {
        let [cos, sin] = self.tables.map(|table| &table[token * self.pairs..][..self.pairs]);
        let turn = |x: &mut f32, y: &mut f32, (cos, sin): (&f32, &f32)| {
            (*x, *y) = (*x * cos - *y * sin, *x * sin + *y * cos);
        };
        if self.is_interleaved {
            let pairs = head.as_chunks_mut::<2>().0.iter_mut();
            pairs.zip(cos.iter().zip(sin)).for_each(|([x, y], angle)| turn(x, y, angle));
        } else {
            let (xs, ys) = head.split_at_mut(self.pairs);
            xs.iter_mut()
                .zip(ys)
                .zip(cos.iter().zip(sin))
                .for_each(|((x, y), angle)| turn(x, y, angle));
        }
    }
}
