//! `SVMClassifier` and `SVMRegressor`.

mod classifier;
mod supports;

use classifier::{Classifier, score_count};
use opweave_plugin::{Attr, Call, DType, Example, Kernel, Node, Operator, Result};
use supports::Supports;

use super::linear::{Linear, Vectors};
use super::scores::{self, infer_classifier};
use super::{check_len, floats, floats_attr, infer_rows, ints_attr};
use crate::support::wide;

pub(super) fn operators() -> [Operator; 2] {
    let shared = |operator: Operator| {
        let kernel = Attr::new::<String>("kernel_type").default("LINEAR");
        let coefficients = "The weights of the support vectors, or without any of the features.";
        operator
            .attr(kernel.doc("`LINEAR`, `POLY`, `RBF` or `SIGMOID`."))
            .attr(floats_attr("kernel_params", "Gamma, the constant term and the degree."))
            .attr(floats_attr("support_vectors", "A row of features for each."))
            .attr(Attr::new::<Vec<f32>>("coefficients").doc(coefficients))
            .attr(Attr::new::<Vec<f32>>("rho").doc("What to add to each decision."))
    };
    let example = || {
        (Example::new().attr("support_vectors", [1.0, 2.0]).attr("coefficients", [1.0, -1.0]))
            .attr("rho", [0.5])
            .input([[3.0_f32]])
    };
    let doc = "Classifies by a support vector machine, in which each pair of classes has a vote. \
               The scores are probabilities if `prob_a` is set, and otherwise the decisions.";
    let classifier = shared(scores::classifier("SVMClassifier", doc, "classlabels_ints"))
        .attr(ints_attr("vectors_per_class", "How many support vectors each class has."))
        .attr(floats_attr("prob_a", "For each pair of classes, the slope of Platt's scaling."))
        .attr(floats_attr("prob_b", "For each pair of classes, the offset of Platt's scaling."))
        .example(example().attr("vectors_per_class", [1, 1]).attr("classlabels_ints", [3, 4]))
        .infer(|node| {
            let labels = scores::labels(node, "classlabels_ints")?;
            infer_classifier(node, &labels, score_count(node, labels.len())?)
        })
        .cpu(Classifier::new);
    let doc = "Predicts one value by a support vector machine. `post_transform` has no effect.";
    let one_class = Attr::new::<i64>("one_class").doc("Whether to give only the sign, as 1 or -1.");
    let regressor = shared(scores::regressor("SVMRegressor", doc))
        .attr(Attr::new::<i64>("n_supports").doc("The number of support vectors.").default(0))
        .attr(one_class.default(0))
        .example(example().attr("n_supports", 2).output([[-2.5_f32]]))
        .infer(|node| infer_rows(node, 0, 1))
        .cpu(Regressor::new);
    [classifier, regressor]
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum()
}

/// A machine without support vectors.
fn linear(node: &Node<'_>, count: usize) -> Result<Linear> {
    let weights = Vectors::new(node, "coefficients", count)?;
    Ok(Linear { weights, intercepts: vec![at_least(node, "rho", 1)?[0]; count] })
}

fn at_least(node: &Node<'_>, name: &str, len: usize) -> Result<Vec<f32>> {
    let items = floats(node, name)?;
    check_len(name, items.len().min(len), len).map(|()| items)
}

enum Machine {
    Linear(Linear),
    Dual { supports: Supports, coefficients: Vec<f32>, rho: Vec<f32> },
}

struct Regressor {
    machine: Machine,
    gives_sign: bool,
}

impl Regressor {
    fn new(node: &Node<'_>) -> Result<Self> {
        let machine = match usize::try_from(node.attr::<i64>("n_supports")?) {
            Ok(count @ 1..) => Machine::Dual {
                supports: Supports::new(node, count)?,
                coefficients: at_least(node, "coefficients", count)?,
                rho: at_least(node, "rho", 1)?,
            },
            _ => Machine::Linear(linear(node, 1)?),
        };
        Ok(Self { machine, gives_sign: node.attr::<i64>("one_class")? != 0 })
    }
}

impl Kernel for Regressor {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let scores = match &self.machine {
            Machine::Linear(linear) => linear.scores(call, 1)?,
            Machine::Dual { supports, coefficients, rho } => {
                supports.decisions(call, [1, 1], &|values, out| {
                    out[0] = dot(values, coefficients) + f64::from(rho[0])
                })?
            }
        };
        if self.gives_sign {
            scores.iter_mut().for_each(|x| *x = if *x > 0.0 { 1.0 } else { -1.0 });
        }
        wide::write(call, 0, DType::F32, &[scores.len(), 1], scores)
    }
}
