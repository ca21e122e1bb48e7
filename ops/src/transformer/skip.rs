//! `SkipLayerNormalization` and `SkipSimplifiedLayerNormalization`.

use opweave_plugin::{Call, DType, Example, Kernel, Node, Operator, Port, Result, ensure};

use super::normalise::Norm;
use crate::support::cpu::Cpu;
use crate::support::inputs::{Inputs, sample};
use crate::support::number::{FLOATS, Number};
use crate::support::shape::{self, Dims};
use crate::support::wide::{self, with_float};
use crate::support::{infer_shared_type, microsoft, shared_type};

const GAMMA: usize = 2;
const SUM: usize = 3;

pub(super) fn operators() -> [Operator; 2] {
    let rms = "Adds a residual and a bias, divides each row by its root mean square, and scales.";
    [
        operator(
            "SkipLayerNormalization",
            "Adds a residual and a bias, standardises each row, then scales and shifts.",
            true,
        ),
        operator("SkipSimplifiedLayerNormalization", rms, false),
    ]
}

fn operator(name: &str, doc: &str, is_centred: bool) -> Operator {
    let port = |name, doc| Port::new(name).doc(doc).types(FLOATS);
    let statistic = |name, doc| Port::new(name).doc(doc).types(&[DType::F32]).optional();
    let operator = microsoft(name, doc)
        .input(port("input", "Rows, perhaps in a batch.").rank(2).rank(3))
        .input(port("skip", "The residual, which all samples may share.").rank(2).rank(3))
        .input(port("gamma", "A factor for each column.").rank(1));
    let beta = is_centred
        .then(|| port("beta", "What to add to each column at the end.").rank(1).optional());
    let new =
        move |node: &Node<'_>| node.attr("epsilon").map(|epsilon| Skip { epsilon, is_centred });
    (beta.into_iter().fold(operator, Operator::input))
        .input(port("bias", "What to add to each column at the start.").rank(1).optional())
        .output(port("output", "The result, in the input's type and shape."))
        .output(statistic("mean", "What is taken from each row, with a last axis of size 1."))
        .output(statistic("inv_std_var", "The reciprocal of what it is divided by, likewise."))
        .output(port("input_skip_bias_sum", "The rows before they are normalised.").optional())
        .attr(super::epsilon(1e-12))
        .example(
            Example::new().input(sample(&[2, 2, 3])).input(sample(&[2, 3])).input(sample(&[3])),
        )
        .infer(move |node| {
            let (statistics, dtype) =
                (new(node)?.check(Inputs::Node(node))?, infer_shared_type(node)?);
            (0..node.num_outputs()).try_for_each(|index| match index {
                0 | SUM => node.infer_output(index, dtype, node.input(0)?.shape()),
                _ => node.infer_output(index, Some(DType::F32), statistics.as_deref()),
            })
        })
        .cpu(new)
}

struct Skip {
    epsilon: f64,
    is_centred: bool,
}

impl Skip {
    fn bias(&self) -> usize {
        GAMMA + 1 + usize::from(self.is_centred)
    }

    /// Checks the inputs, and tells the shape of the statistics.
    fn check(&self, inputs: Inputs<'_>) -> Result<Option<Dims>> {
        let Some(mut x) = inputs.shape(0) else { return Ok(None) };
        shape::count(&x)?;
        let [.., rows, columns] = x[..] else { return Ok(None) };
        if let Some(skip) = inputs.shape(1) {
            let (batch, own) = skip.split_at(skip.len().saturating_sub(2));
            let fits = shape::agree(own, &[rows, columns])
                && shape::stretches(batch, &[if x.len() == 3 { x[0] } else { 1.into() }]);
            ensure!(fits, "`skip` is {skip:?}, but the input is {x:?}");
        }
        inputs.fit(GAMMA, "gamma", [columns])?;
        inputs.fit(self.bias(), "bias", [columns])?;
        inputs.fit(GAMMA + 1, "beta", [columns])?;
        x.pop();
        x.push(1.into());
        Ok(Some(x))
    }

    fn normalise<T: Number>(&self, call: &Call<'_>, reduced: &[usize]) -> Result<()> {
        let (cpu, shape, dtype) = (Cpu::of(call), call.shape(0)?, call.dtype(0)?);
        let (x, skip, len) =
            (wide::input::<T>(call, 0)?, wide::input::<T>(call, 1)?, shape[shape.len() - 1]);
        let bias = wide::optional::<T>(call, self.bias())?.unwrap_or(&[]);
        let (has_sum, is_converted) = (SUM < call.num_outputs(), dtype != T::DTYPE);
        let sums = if has_sum && !is_converted {
            call.output(SUM, shape)?
        } else {
            call.scratch(x.len())?
        };
        cpu.split(sums, len, 2, &|start, sums| {
            for (at, row) in (start..).step_by(len).zip(sums.chunks_exact_mut(len)) {
                let terms = x[at..].iter().zip(&skip[at % skip.len()..]);
                row.iter_mut().zip(terms).for_each(|(to, (x, &skip))| *to = x.add(skip));
                row.iter_mut().zip(bias).for_each(|(to, &bias): (&mut T, _)| *to = to.add(bias));
            }
            Ok(())
        })?;
        if has_sum && is_converted {
            wide::write(call, SUM, dtype, shape, sums)?;
        }
        let norm = Norm { len, epsilon: self.epsilon, is_centred: self.is_centred };
        if call.num_outputs() > 1 {
            let statistics = norm.measure(cpu, reduced.iter().product(), sums)?;
            for index in 1..call.num_outputs().min(SUM) {
                statistics.report(index - 1, call.output(index, reduced)?);
            }
        }
        wide::output(call, shape, |out| {
            let beta = if self.is_centred { wide::optional(call, GAMMA + 1)? } else { None };
            norm.normalise(cpu, sums, (wide::input(call, GAMMA)?, beta), out)
        })
    }
}

impl Kernel for Skip {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let reduced = shape::sizes(&self.check(Inputs::Call(call))?.unwrap_or_default())?;
        with_float!(shared_type(call)?, T => self.normalise::<T>(call, &reduced))
    }
}
