//! `Elementwise`, which takes a block of elements at a time through several operators.

use opweave_plugin::{Attr, Call, DType, Error, Example, Kernel, Node, Operator, Result, ensure};
use smallvec::SmallVec;

use super::epilogue::Activation;
use super::{function, port};
use crate::elementwise::binary::{self, infer_shape, output_shape};
use crate::elementwise::zip::{Loop, Run};
use crate::simd::Level;
use crate::support::cpu::Cpu;
use crate::support::walk::Walk;

/// The most elements of a block. One for each step and input stays in the first cache.
const BLOCK: usize = 512;
const MOST_VALUES: usize = 32;

pub(super) fn operator() -> Operator {
    let operands =
        "Two for each step: an input or, counting on from those, an earlier step. -1 is none.";
    let example = Example::new().attr("operators", ["Add", "Neg"]).attr("operands", [0, 1, 2, -1]);
    let example = example.attr("counts", [0, 0]).input([1.0_f32, 2.0]).input(3.0_f32);
    (Operator::new(super::DOMAIN, "Elementwise").pure().never_blocks().predictable().elementwise())
        .doc("Applies elementwise operators one after another.")
        .input(port("inputs", "Tensors that broadcast.").variadic())
        .output(port("Y", "The result of the last step.").reuses_input())
        .attr(Attr::new::<Vec<String>>("operators").doc("That of each step."))
        .attr(Attr::new::<Vec<i64>>("operands").doc(operands))
        .attr(Attr::new::<Vec<usize>>("counts").doc("How many parameters each step has."))
        .attr(Attr::new::<Option<Vec<f32>>>("parameters").doc("Those of all steps."))
        .example(example.output([-4.0_f32, -5.0]))
        .infer(|node| {
            Chain::new(node)
                .and_then(|_| node.infer_output(0, Some(DType::F32), infer_shape(node)?.as_deref()))
        })
        .cpu(Chain::new)
}

enum Step {
    Unary(Activation, usize),
    Binary(Loop<f32>, [usize; 2]),
}

struct Chain(Vec<Step>);

/// How an input gets into a block.
enum Source<'a> {
    /// The output has taken over its buffer.
    Output,
    Whole(&'a [f32]),
    Single(f32),
    /// It is broadcast, and with `is_periodic` every block has the same elements of it.
    Spread {
        data: &'a [f32],
        walk: Walk<1>,
        is_periodic: bool,
    },
}

impl Chain {
    fn new(node: &Node<'_>) -> Result<Self> {
        let (names, operands) =
            (node.attr::<Vec<String>>("operators")?, node.attr::<Vec<i64>>("operands")?);
        let (counts, parameters) =
            (node.attr::<Vec<usize>>("counts")?, node.attr::<Option<Vec<f32>>>("parameters")?);
        let fits =
            !names.is_empty() && operands.len() == 2 * names.len() && counts.len() == names.len();
        ensure!(fits, "each step needs an operator, two operands and a count");
        ensure!(
            node.num_inputs() + names.len() <= MOST_VALUES,
            "there are more than {MOST_VALUES} inputs and steps"
        );
        let mut parameters = parameters.as_deref().unwrap_or_default();
        let step = |(at, name): (usize, &String)| {
            let operand = |side: usize| {
                let operand = usize::try_from(operands[2 * at + side])
                    .ok()
                    .filter(|&it| it < node.num_inputs() + at);
                operand.ok_or_else(|| Error::invalid(format_args!("step {at} lacks an operand")))
            };
            let own = parameters
                .split_off(..counts[at])
                .ok_or_else(|| Error::invalid("there are too few parameters"))?;
            Ok(match binary::named(name) {
                Some(function) => Step::Binary(function, [operand(0)?, operand(1)?]),
                None if operands[2 * at + 1] < 0 => {
                    Step::Unary(function::named(name, own)?, operand(0)?)
                }
                None => return Err(Error::invalid(format_args!("{name} takes no two operands"))),
            })
        };
        names.iter().enumerate().map(step).collect::<Result<_>>().map(Self)
    }

    /// Computes the block of the output that starts at `start`. `room` has a block for each value.
    fn compute(
        &self,
        level: Level,
        sources: &[Source<'_>],
        start: usize,
        room: &mut [f32],
        out: &mut [f32],
    ) -> Result<()> {
        let (len, size) = (out.len(), room.len() / (sources.len() + self.0.len()));
        for (at, step) in self.0.iter().enumerate() {
            let (earlier, own) = room.split_at_mut((sources.len() + at) * size);
            let to = if at + 1 == self.0.len() { &mut *out } else { &mut own[..len] };
            let operand = |value: usize| match sources.get(value) {
                Some(Source::Whole(data)) => Run::Each(&data[start..][..len]),
                Some(&Source::Single(number)) => Run::Repeat(number),
                _ => Run::Each(&earlier[value * size..][..len]),
            };
            match *step {
                Step::Binary(function, [a, b]) => function(level, to, operand(a), operand(b))?,
                Step::Unary(ref function, x) => match operand(x) {
                    Run::Each(x) => function(level, Some(x), to),
                    Run::Repeat(x) => {
                        to[0] = x;
                        function(level, None, &mut to[..1]);
                        to.fill(to[0]);
                    }
                    Run::InPlace => unreachable!("no operand is"),
                },
            }
        }
        Ok(())
    }
}

impl Kernel for Chain {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, shape, mut reused) = (Cpu::of(call), output_shape(call)?, None);
        for input in 0..call.num_inputs() {
            if reused.is_none() && call.shape(input)? == &shape[..] {
                reused = call.reuse::<f32>(0, input)?.map(|out| (input, out));
            }
        }
        let (reused, out) = match reused {
            Some((input, out)) => (Some(input), out),
            None => (None, call.output(0, &shape)?),
        };
        if out.is_empty() {
            return Ok(());
        }
        // Whole rows, so that an operand with a number for each column is spread only once.
        let row = shape.last().copied().filter(|&row| row <= BLOCK).unwrap_or(1);
        let block = (BLOCK / row * row).min(out.len());
        let source = |input: usize| {
            if reused == Some(input) {
                return Ok(Source::Output);
            }
            Ok(match (call.input(input)?.data::<f32>()?, call.shape(input)?) {
                (&[number], _) => Source::Single(number),
                (data, _) if data.len() == out.len() => Source::Whole(data),
                (data, own) => {
                    let is_periodic = data.len() == row && own.last() == Some(&row);
                    Source::Spread { data, walk: Walk::broadcast(&shape, [own]), is_periodic }
                }
            })
        };
        let sources = (0..call.num_inputs()).map(source).collect::<Result<SmallVec<[_; 8]>>>()?;
        let (level, size) = (cpu.level, block.next_multiple_of(16));
        cpu.split_with(
            out,
            block,
            1 + self.0.len(),
            (sources.len() + self.0.len()) * size,
            &|first, out, room| {
                for (start, out) in (first..).step_by(block).zip(out.chunks_mut(block)) {
                    for (source, to) in sources.iter().zip(room.chunks_exact_mut(size)) {
                        match source {
                            Source::Output => to[..out.len()].copy_from_slice(out),
                            Source::Spread { data, walk, is_periodic }
                                if !is_periodic || start == first =>
                            {
                                for (run, [offset]) in walk.runs(start, out.len()) {
                                    match walk.inner.steps {
                                        [0] => to[run].fill(data[offset]),
                                        _ => to[run.clone()]
                                            .copy_from_slice(&data[offset..][..run.len()]),
                                    }
                                }
                            }
                            _ => {}
                        }
                    }
                    self.compute(level, &sources, start, room, out)?;
                }
                Ok(())
            },
        )
    }
}
