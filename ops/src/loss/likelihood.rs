//! `NegativeLogLikelihoodLoss`, and `SoftmaxCrossEntropyLoss`, which takes a `LogSoftmax` first.

use opweave_plugin::{
    Attr, Call, DType, Dim, Error, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use crate::reduce::normalise::{self, Loop};
use crate::support::cpu::Cpu;
use crate::support::list::INDICES;
use crate::support::number::{FLOATS, Number};
use crate::support::shape::{self, Dims};
use crate::support::{choice, known_shape, onnx, run_dims, wide};

pub(super) fn operators() -> [Operator; 2] {
    let port = |name, doc| Port::new(name).doc(doc).types(FLOATS);
    let declare = |operator: Operator, [scores, labels, weights, loss]: [_; 4], normalises| {
        let classes = "The right class at each position of the other axes.";
        let ignored = "A label whose positions have no loss and no weight.";
        let reduction = "`none` keeps each loss, `sum` adds them, and `mean` then divides by the \
                         sum of their weights.";
        operator
            .opsets(12..)
            .input(port(scores, "A batch, classes and any further axes."))
            .input(Port::new(labels).doc(classes).types(INDICES))
            .input(port(weights, "A weight for each class. Without it, 1.").rank(1).optional())
            .output(port(loss, "One number, or one for each label."))
            .attr(Attr::new::<Option<i64>>("ignore_index").doc(ignored))
            .attr(Attr::new::<String>("reduction").doc(reduction).default("mean"))
            .example(Example::new().input([[-1.0_f32, -2.0]]).input([1_i64]))
            .infer(move |node| Loss::new(node, normalises)?.infer(node))
            .cpu(move |node| Loss::new(node, normalises))
    };
    let likelihood = "Negates and weighs the score of the right class at each position.";
    let entropy = "Computes `NegativeLogLikelihoodLoss` of the `LogSoftmax` over the classes.";
    let (likelihood, entropy) =
        (onnx("NegativeLogLikelihoodLoss", likelihood), onnx("SoftmaxCrossEntropyLoss", entropy));
    [
        declare(likelihood, ["input", "target", "weight", "loss"], false),
        declare(entropy, ["scores", "labels", "weights", "output"], true)
            .output(port("log_prob", "The `LogSoftmax` of the scores.").optional()),
    ]
}

#[derive(Clone, Copy, PartialEq)]
enum Reduction {
    None,
    Sum,
    Mean,
}

struct Loss {
    normalises: bool,
    ignored: Option<i64>,
    reduction: Reduction,
}

impl Loss {
    fn new(node: &Node<'_>, normalises: bool) -> Result<Self> {
        let options =
            [("none", Reduction::None), ("sum", Reduction::Sum), ("mean", Reduction::Mean)];
        let reduction = choice(node, "reduction", &options)?;
        Ok(Self { normalises, ignored: node.attr("ignore_index")?, reduction })
    }

    /// Checks the shapes of the inputs, and tells that of the loss.
    fn shape(&self, [scores, labels, weights]: [Option<&[Dim]>; 3]) -> Result<Option<Dims>> {
        if let Some(scores) = scores {
            ensure!(scores.len() >= 2, "{scores:?} is not a batch, classes and further axes");
            let mut positions = Dims::from_slice(scores);
            let classes = [positions.remove(1)];
            for (name, found, needed) in
                [("labels", labels, &*positions), ("weights", weights, &classes)]
            {
                let found = found.unwrap_or(needed);
                ensure!(shape::agree(found, needed), "the {name} are {found:?}, not {needed:?}");
            }
        }
        Ok(if self.reduction == Reduction::None {
            labels.map(Dims::from_slice)
        } else {
            Some(Dims::new())
        })
    }

    fn infer(&self, node: &Node<'_>) -> Result<()> {
        let (scores, shape) =
            (node.input(0)?, self.shape([0, 1, 2].map(|i| known_shape(node, i)))?);
        if node.num_outputs() > 1 {
            node.infer_output(1, scores.dtype(), scores.shape())?;
        }
        node.infer_output(0, scores.dtype(), shape.as_deref())
    }

    fn measure<T: Number>(
        &self,
        call: &Call<'_>,
        shape: &[usize],
        log_softmax: Loop<T>,
    ) -> Result<()> {
        let (mut scores, sizes) = (wide::input::<T>(call, 0)?, call.shape(0)?);
        let (classes, width) = (sizes[1], sizes[2..].iter().product::<usize>());
        if self.normalises {
            let (cpu, logs) = (Cpu::of(call), call.scratch(scores.len())?);
            let level = cpu.level;
            cpu.split(logs, classes * width, 4, &|start, logs| {
                logs.copy_from_slice(&scores[start..][..logs.len()]);
                log_softmax(level, logs, classes, width);
                Ok(())
            })?;
            scores = logs;
        }
        if call.num_outputs() > 1 {
            wide::write(call, 1, call.dtype(0)?, sizes, scores)?;
        }
        let (labels, weights) = (wide::input::<i64>(call, 1)?, wide::optional::<f64>(call, 2)?);
        wide::output(call, shape, |out| {
            let (mut total, mut total_weight) = (0.0, 0.0);
            for (at, &label) in labels.iter().enumerate() {
                let mut loss = 0.0;
                if Some(label) != self.ignored {
                    let class = shape::wrap(label, classes).ok_or_else(|| {
                        Error::invalid(format!(
                            "index {label} is out of range for {classes} classes"
                        ))
                    })?;
                    let weight = weights.map_or(1.0, |weights| weights[class]);
                    let score = scores[(at / width * classes + class) * width + at % width];
                    loss = -score.cast::<f64>() * weight;
                    (total, total_weight) = (total + loss, total_weight + weight);
                }
                if self.reduction == Reduction::None {
                    out[at] = T::from_f64(loss);
                }
            }
            match self.reduction {
                Reduction::None => {}
                Reduction::Sum => out[0] = T::from_f64(total),
                Reduction::Mean => out[0] = T::from_f64(total / total_weight),
            }
            Ok(())
        })
    }
}

impl Kernel for Loss {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let shapes = [0, 1, 2].map(|index| run_dims(call, index));
        let shape = self.shape(shapes.each_ref().map(Option::as_deref))?;
        let shape = shape::sizes(&shape.unwrap_or_default())?;
        match call.dtype(0)? {
            DType::F64 => self.measure(call, &shape, normalise::plain::<f64, true>),
            _ => self.measure(call, &shape, normalise::vectorised::<true>),
        }
    }
}
