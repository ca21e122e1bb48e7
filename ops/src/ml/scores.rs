//! What the models share once they have raw scores: transforming them, and choosing a label.

use std::f64::consts::{PI, SQRT_2};

use opweave_plugin::{Attr, Call, DType, Element, Node, Operator, Port, Result};

use super::table::Items;
use super::{f32_port, infer_rows, ints_attr, known_samples, samples_port, strings_attr};
use crate::support::cpu::Cpu;
use crate::support::{choice, ml, shape, wide};

/// The work of transforming one score, in the units of [`Cpu::split`].
const TRANSFORM_COST: usize = 64;

/// The attribute `post_transform`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transform {
    None,
    Softmax,
    Logistic,
    SoftmaxZero,
    Probit,
}

impl Transform {
    /// In the order of the numbers that `TreeEnsemble` gives them.
    pub(super) const ALL: [(&str, Self); 5] = [
        ("NONE", Self::None),
        ("SOFTMAX", Self::Softmax),
        ("LOGISTIC", Self::Logistic),
        ("SOFTMAX_ZERO", Self::SoftmaxZero),
        ("PROBIT", Self::Probit),
    ];

    pub(super) fn attr() -> Attr {
        let doc = "`NONE`, `SOFTMAX`, `LOGISTIC`, `SOFTMAX_ZERO`, which leaves zeros out, or \
                   `PROBIT`. Only `PROBIT` applies to an output of one column.";
        Attr::new::<String>("post_transform").doc(doc).default("NONE")
    }

    pub(super) fn read(node: &Node<'_>) -> Result<Self> {
        choice(node, "post_transform", &Self::ALL)
    }

    /// Transforms one row.
    pub(super) fn apply(self, row: &mut [f64]) {
        match self {
            Self::Probit => row.iter_mut().for_each(|x| *x = probit(*x)),
            _ if row.len() < 2 => {}
            Self::None => {}
            Self::Logistic => row.iter_mut().for_each(|x| *x = logistic(*x)),
            Self::Softmax | Self::SoftmaxZero => {
                let (most, mut sum) = (row.iter().copied().fold(f64::MIN, f64::max), 0.0);
                for x in row.iter_mut() {
                    let is_left_out = self == Self::SoftmaxZero && x.abs() <= 1e-7;
                    *x = if is_left_out { 0.0 } else { (*x - most).exp() };
                    sum += *x;
                }
                row.iter_mut().for_each(|x| *x /= sum);
            }
        }
    }

    /// Transforms rows of `width` scores.
    pub(super) fn apply_all(self, call: &Call<'_>, scores: &mut [f64], width: usize) -> Result<()> {
        if self == Self::None {
            return Ok(());
        }
        Cpu::of(call).split(scores, width, TRANSFORM_COST, &|_, rows| {
            rows.chunks_exact_mut(width).for_each(|row| self.apply(row));
            Ok(())
        })
    }

    /// The scores of two classes, from that of the second, which is a probability or a margin.
    pub(super) fn both_classes(self, score: f64, is_probability: bool) -> [f64; 2] {
        match self {
            Self::Logistic => [logistic(-score), logistic(score)],
            Self::Probit => [-probit(score), probit(score)],
            _ if is_probability => [1.0 - score, score],
            _ => [-score, score],
        }
    }
}

pub(super) fn logistic(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// The normal distribution's quantile, by Winitzki's approximation of the inverse error function,
/// which ONNX's reference implementation uses. It is within about 2e-3, relatively.
fn probit(p: f64) -> f64 {
    const A: f64 = 0.147;
    let x = 2.0 * p - 1.0;
    let log = ((1.0 - x) * (1.0 + x)).ln();
    let middle = 2.0 / (PI * A) + log / 2.0;
    (SQRT_2 * ((middle * middle - log / A).sqrt() - middle).abs().sqrt()).copysign(x)
}

/// The position of the first of the greatest.
pub(super) fn best(scores: &[f64]) -> usize {
    (1..scores.len()).fold(0, |best, at| if scores[at] > scores[best] { at } else { best })
}

/// Starts the declaration of a classifier, given its name for the list of integer labels.
pub(super) fn classifier(name: &str, doc: &str, int_labels: &str) -> Operator {
    let labels = Port::new("Y").doc("The label of each row's class.").rank(1);
    ml(name, doc)
        .costly()
        .input(samples_port())
        .output(labels.types(&[DType::I64, DType::String]))
        .output(f32_port("Z", "The scores of each row.").rank(2))
        .attr(ints_attr(int_labels, "The label of each class, if they are integers."))
        .attr(strings_attr("classlabels_strings", "The label of each class, if they are strings."))
        .attr(Transform::attr())
}

/// Starts the declaration of a regressor.
pub(super) fn regressor(name: &str, doc: &str) -> Operator {
    (ml(name, doc).costly().input(samples_port()))
        .output(f32_port("Y", "The value of each target, for each row.").rank(2))
        .attr(Transform::attr())
}

pub(super) fn labels(node: &Node<'_>, int_labels: &str) -> Result<Items> {
    Items::one_of(node, &[int_labels, "classlabels_strings"])
}

/// Inference for a classifier with `width` scores in a row.
pub(super) fn infer_classifier(node: &Node<'_>, labels: &Items, width: usize) -> Result<()> {
    node.infer_output(0, Some(labels.dtype()), Some(&known_samples(node)?[..1]))?;
    infer_rows(node, 1, width)
}

/// Working memory for `width` items in each row.
#[allow(clippy::mut_from_ref, reason = "each block is new")]
pub(super) fn room<'c, T: Element>(
    call: &'c Call<'_>,
    rows: usize,
    width: usize,
) -> Result<&'c mut [T]> {
    call.scratch(shape::sizes(&[rows.into(), width.into()])?.iter().product())
}

/// Sets a classifier's outputs. `decide` turns a row of `width` raw scores into the final ones, and
/// returns the position of its label.
pub(super) fn classify(
    call: &Call<'_>,
    labels: &Items,
    scores: &mut [f64],
    width: usize,
    decide: &mut dyn FnMut(&mut [f64]) -> Result<usize>,
) -> Result<()> {
    let rows = scores.len() / width;
    let chosen = call.scratch(rows)?;
    for (chosen, row) in chosen.iter_mut().zip(scores.chunks_exact_mut(width)) {
        *chosen = decide(row)? as u64;
    }
    labels.output(call, &[rows], chosen)?;
    wide::write(call, 1, DType::F32, &[rows, width], scores)
}
