//! The votes and the probabilities of `SVMClassifier`.

use std::ops::Range;

use opweave_plugin::{Call, Kernel, Node, Result, ensure};

use super::supports::Supports;
use super::{Machine, at_least, dot, linear};
use crate::ml::scores::{self, Transform, best, classify, logistic, room};
use crate::ml::table::Items;
use crate::ml::{check_len, floats, ints};

fn pair_count(classes: usize) -> usize {
    classes * (classes - 1) / 2
}

/// The pairs of classes, in the order of their decisions.
fn pairs(classes: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..classes).flat_map(move |i| (i + 1..classes).map(move |j| (i, j)))
}

/// The width of a classifier's scores.
pub(super) fn score_count(node: &Node<'_>, classes: usize) -> Result<usize> {
    let is_dual = ints(node, "vectors_per_class")?.iter().any(|&count| count != 0);
    let gives_decisions = is_dual && floats(node, "prob_a")?.is_empty();
    Ok(if gives_decisions { pair_count(classes).max(2) } else { classes })
}

pub(super) struct Classifier {
    machine: Machine,
    labels: Items,
    transform: Transform,
    width: usize,
    /// The support vectors of each class.
    spans: Vec<Range<usize>>,
    /// The slope and the offset for each pair, or none.
    scaling: Vec<(f32, f32)>,
    /// In a linear machine with two classes, the best score from which on the second wins anyway.
    second_wins_from: Option<f64>,
}

impl Classifier {
    pub(super) fn new(node: &Node<'_>) -> Result<Self> {
        let labels = scores::labels(node, "classlabels_ints")?;
        let (classes, mut spans, mut end) = (labels.len(), vec![], 0_usize);
        for count in ints(node, "vectors_per_class")? {
            ensure!((0..=u32::MAX.into()).contains(&count), "a class cannot have {count} vectors");
            spans.push(end..end + count as usize);
            end += count as usize;
        }
        let (slopes, offsets) = (floats(node, "prob_a")?, floats(node, "prob_b")?);
        check_len("prob_b", offsets.len(), slopes.len())?;
        let machine = if end == 0 {
            Machine::Linear(linear(node, classes)?)
        } else {
            ensure!(classes > 1, "a machine with support vectors needs at least two classes");
            check_len("vectors_per_class", spans.len(), classes)?;
            if !slopes.is_empty() {
                at_least(node, "prob_a", pair_count(classes))?;
            }
            Machine::Dual {
                supports: Supports::new(node, end)?,
                coefficients: at_least(node, "coefficients", (classes - 1) * end)?,
                rho: at_least(node, "rho", pair_count(classes))?,
            }
        };
        let is_positive = floats(node, "coefficients")?.iter().all(|&weight| weight >= 0.0);
        let least = if is_positive { 0.5 } else { f64::MIN_POSITIVE };
        Ok(Self {
            machine,
            labels,
            transform: Transform::read(node)?,
            width: score_count(node, classes)?,
            spans,
            second_wins_from: (classes == 2 && slopes.is_empty()).then_some(least),
            scaling: slopes.into_iter().zip(offsets).collect(),
        })
    }

    /// Turns the decisions of one sample into its scores, and returns its class.
    fn vote(&self, decisions: &[f64], scores: &mut [f64], room: &mut [f64]) -> usize {
        let classes = self.labels.len();
        let (votes, room) = room.split_at_mut(classes);
        votes.fill(0.0);
        for ((i, j), &decision) in pairs(classes).zip(decisions) {
            votes[if decision > 0.0 { i } else { j }] += 1.0;
        }
        let class = best(votes);
        if !self.scaling.is_empty() {
            let wins = decisions.iter().zip(&self.scaling).map(|(&decision, &(slope, offset))| {
                logistic(-(decision * f64::from(slope) + f64::from(offset))).clamp(1e-7, 1.0 - 1e-7)
            });
            couple(wins, scores, room, votes);
        } else if let [decision] = *decisions {
            let is_probability = self.transform != Transform::None;
            scores.copy_from_slice(&self.transform.both_classes(decision, is_probability));
            return class;
        } else {
            scores.copy_from_slice(decisions);
        }
        self.transform.apply(scores);
        class
    }
}

impl Kernel for Classifier {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (classes, width) = (self.labels.len(), self.width);
        let (supports, coefficients, rho) = match &self.machine {
            Machine::Dual { supports, coefficients, rho } => (supports, coefficients, rho),
            Machine::Linear(linear) => {
                return classify(
                    call,
                    &self.labels,
                    linear.scores(call, width)?,
                    width,
                    &mut |row| {
                        let class = best(row);
                        let is_second =
                            self.second_wins_from.is_some_and(|least| row[class] >= least);
                        self.transform.apply(row);
                        Ok(if is_second { 1 } else { class })
                    },
                );
            }
        };
        let decisions =
            supports.decisions(call, [pair_count(classes), classes], &|values, out| {
                // The weights of a class's vectors have a row for each of the other classes.
                let sum = |class: usize, row: usize| {
                    let span = self.spans[class].clone();
                    dot(&coefficients[row * supports.count..][span.clone()], &values[span])
                };
                for (((i, j), out), &rho) in pairs(classes).zip(out).zip(rho) {
                    *out = sum(i, j - 1) + sum(j, i) + f64::from(rho);
                }
            })?;
        let mut decisions = decisions.chunks_exact(pair_count(classes));
        let (scores, room) =
            (room(call, decisions.len(), width)?, room(call, classes + 1, classes)?);
        classify(call, &self.labels, scores, width, &mut |row| {
            call.cancellation().check()?;
            Ok(self.vote(decisions.next().unwrap_or_default(), row, room))
        })
    }
}

/// The probability `p` of each class, given for each pair the probability that the first wins, by
/// the second method of Wu, Lin and Weng (2004). It minimises pᵀQp one coordinate at a time, and
/// stops where LIBSVM does.
fn couple(wins: impl Iterator<Item = f64>, p: &mut [f64], q: &mut [f64], qp: &mut [f64]) {
    let classes = p.len();
    let inner = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    q.fill(0.0);
    for ((i, j), win) in pairs(classes).zip(wins) {
        let loss = 1.0 - win;
        q[i * classes + i] += loss * loss;
        q[j * classes + j] += win * win;
        (q[i * classes + j], q[j * classes + i]) = (-win * loss, -win * loss);
    }
    p.fill(1.0 / classes as f64);
    for _ in 0..100 {
        qp.iter_mut().zip(q.chunks_exact(classes)).for_each(|(qp, row)| *qp = inner(row, p));
        let objective = inner(p, qp);
        if !qp.iter().any(|qp| (qp - objective).abs() >= 0.005 / classes as f64) {
            return;
        }
        for (i, row) in q.chunks_exact(classes).enumerate() {
            let step = (inner(p, qp) - qp[i]) / row[i];
            p[i] += step;
            p.iter_mut().for_each(|p| *p /= 1.0 + step);
            qp.iter_mut().zip(row).for_each(|(qp, q)| *qp = (*qp + step * q) / (1.0 + step));
        }
    }
}
