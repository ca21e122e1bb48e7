//! `Bernoulli` and `Multinomial`, which draw by the probabilities that an input gives.

use opweave_plugin::{
    Attr, Call, DType, Dim, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use super::stream::Stream;
use super::{chosen_type, draw, random};
use crate::ml::positive;
use crate::support::list::INDICES;
use crate::support::number::{FLOATS, NUMBERS};
use crate::support::{known_shape, shape, wide};

pub(super) fn operators() -> [Operator; 2] {
    let dtype = |doc| Attr::new::<Option<i64>>("dtype").doc(doc);
    let bernoulli =
        random("Bernoulli", "Draws 1 with each element's probability, and otherwise 0.")
            .opsets(15..)
            .input(Port::new("input").doc("The probabilities.").types(FLOATS))
            .output(Port::new("output").doc("Ones and zeros.").types(&outcome_types()))
            .attr(dtype("The type, as ONNX numbers it. Without it, the input's."))
            .infer(|node| {
                let dtype = Bernoulli::new(node)?.dtype.or(node.input(0)?.dtype());
                node.infer_output(0, dtype, known_shape(node, 0))
            })
            .cpu(Bernoulli::new);
    let logits = "For each of N rows, the logarithm of each class's weight. A class is left out \
                  unless that is finite.";
    let multinomial = random("Multinomial", "Draws classes, with replacement.")
        .opsets(7..)
        .input(Port::new("input").doc(logits).types(FLOATS).rank(2))
        .output(Port::new("output").doc("N rows of classes.").types(INDICES).rank(2))
        .attr(dtype("The type, as ONNX numbers it: 7 is i64. Without it, i32."))
        .attr(Attr::new::<i64>("sample_size").doc("How many to draw for each row.").default(1))
        .example(Example::new().input([[f32::NEG_INFINITY, 0.0]]).output([[1_i32]]))
        .infer(|node| {
            let (draws, input) = (Multinomial::new(node)?, known_shape(node, 0));
            let shape = draws.shape(input.unwrap_or(&[Dim::UNKNOWN; 2]))?;
            node.infer_output(0, Some(draws.dtype), Some(&shape))
        })
        .cpu(Multinomial::new);
    [bernoulli, multinomial]
}

fn outcome_types() -> Vec<DType> {
    [NUMBERS, &[DType::Bool]].concat()
}

struct Bernoulli {
    dtype: Option<DType>,
    seed: Option<f32>,
}

impl Bernoulli {
    fn new(node: &Node<'_>) -> Result<Self> {
        Ok(Self { dtype: chosen_type(node, &outcome_types())?, seed: node.attr("seed")? })
    }
}

impl Kernel for Bernoulli {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (chances, own) = (wide::input::<f64>(call, 0)?, call.dtype(0)?);
        let mut stream = Stream::new(call, self.seed, own);
        let mut next = |at: usize| f64::from(stream.fraction() < chances[at]);
        draw::<f32>(call, self.dtype.unwrap_or(own), call.shape(0)?, &mut next)
    }
}

struct Multinomial {
    dtype: DType,
    samples: usize,
    seed: Option<f32>,
}

impl Multinomial {
    fn new(node: &Node<'_>) -> Result<Self> {
        let dtype = chosen_type(node, INDICES)?.unwrap_or(DType::I32);
        Ok(Self { dtype, samples: positive(node, "sample_size")?, seed: node.attr("seed")? })
    }

    fn shape(&self, input: &[Dim]) -> Result<[Dim; 2]> {
        ensure!(input[1].size() != Some(0), "there is no class to draw");
        let shape = [input[0], self.samples.into()];
        shape::count(&shape).map(|_| shape)
    }
}

impl Kernel for Multinomial {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let input = call.input(0)?;
        let (shape, classes) =
            (shape::sizes(&self.shape(&shape::dims(input.shape()))?)?, input.shape()[1]);
        let totals = call.scratch::<f64>(input.len())?;
        wide::read(input, totals)?;
        for (index, row) in totals.chunks_exact_mut(classes).enumerate() {
            let most = row.iter().copied().filter(|logit| logit.is_finite()).reduce(f64::max);
            ensure!(most.is_some(), "the row at index {index} has no finite element");
            let (most, mut total) = (most.unwrap_or_default(), 0.0);
            for logit in row {
                total += if logit.is_finite() { (*logit - most).exp() } else { 0.0 };
                *logit = total;
            }
        }
        let mut stream = Stream::new(call, self.seed, DType::F64);
        draw::<i64>(call, self.dtype, &shape, &mut |at| {
            let row = &totals[at / self.samples * classes..][..classes];
            let point = stream.fraction() * row[classes - 1];
            row.partition_point(|&total| total <= point) as f64
        })
    }
}
