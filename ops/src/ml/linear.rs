//! `LinearClassifier` and `LinearRegressor`.

use opweave_plugin::{Attr, Block, Call, DType, Example, Kernel, Node, Operator, Result, ensure};

use super::scores::{self, Transform, best, classify, infer_classifier, room};
use super::table::Items;
use super::{
    check_features, check_len, count_samples, floats, floats_attr, infer_rows, known_samples,
    positive,
};
use crate::linalg::gemm;
use crate::linalg::operand::{self, Right};
use crate::linalg::product::Product;
use crate::simd::Level;
use crate::support::cpu::Cpu;
use crate::support::wide;

pub(super) fn operators() -> [Operator; 2] {
    let coefficients = |doc| Attr::new::<Vec<f32>>("coefficients").doc(doc);
    let example = || Example::new().attr("coefficients", [1.0, -1.0]).input([[3.0_f32, 1.0]]);
    let doc = "Scores each class by a weighted sum of the features, and picks the best.";
    let classifier = scores::classifier("LinearClassifier", doc, "classlabels_ints")
        .attr(coefficients("A row of weights for each class, or one for the second of two."))
        .attr(floats_attr("intercepts", "What to add for each row of weights."))
        .attr(Attr::new::<i64>("multi_class").doc("Makes no difference.").default(0))
        .example(example().attr("intercepts", [0.5]).attr("classlabels_ints", [3, 4]))
        .infer(|node| {
            let labels = scores::labels(node, "classlabels_ints")?;
            infer_classifier(node, &labels, labels.len())
        })
        .cpu(Classifier::new);
    let regressor = scores::regressor("LinearRegressor", "Takes weighted sums of the features.")
        .attr(coefficients("A row of weights for each target."))
        .attr(floats_attr("intercepts", "What to add. Ignored unless each target has one."))
        .attr(Attr::new::<i64>("targets").doc("The number of targets.").default(1))
        .example(example().output([[2.0_f32]]))
        .infer(|node| infer_rows(node, 0, positive(node, "targets")?))
        .cpu(Regressor::new);
    [classifier, regressor]
}

/// Vectors to multiply each sample by, packed for the matrix product.
pub(super) struct Vectors {
    packed: Block<f32>,
    pub(super) count: usize,
    pub(super) features: usize,
}

/// The length of each of `count` rows that fill the attribute `name`, checked against the input.
pub(super) fn row_len(node: &Node<'_>, name: &str, len: usize, count: usize) -> Result<usize> {
    ensure!(
        len > 0 && len.is_multiple_of(count),
        "the {len} items of `{name}` do not make {count} rows"
    );
    check_features(known_samples(node)?[1], len / count).map(|()| len / count)
}

impl Vectors {
    /// Reads an attribute of `count` rows.
    pub(super) fn new(node: &Node<'_>, name: &str, count: usize) -> Result<Self> {
        let (rows, level) = (floats(node, name)?, Level::new());
        let features = row_len(node, name, rows.len(), count)?;
        let len = if count == 1 { features } else { operand::packed_len(level, rows.len(), count) };
        let mut packed = node.block(len)?;
        match count {
            1 => packed.copy_from_slice(&rows),
            _ => operand::pack_transposed(level, &rows, features, &mut packed),
        }
        Ok(Self { packed, count, features })
    }

    /// The product of each row of `x` with each vector.
    pub(super) fn multiply(&self, cpu: Cpu<'_>, x: &[f32], out: &mut [f32]) -> Result<()> {
        let product = Product::single(x.len() / self.features, self.features, self.count);
        let right = if self.count == 1 { Right::Plain } else { Right::Packed };
        gemm::multiply(cpu, &product, x, right(&self.packed), out)
    }
}

/// A row of weights and an intercept for each score.
pub(super) struct Linear {
    pub(super) weights: Vectors,
    pub(super) intercepts: Vec<f32>,
}

impl Linear {
    fn new(node: &Node<'_>, count: usize, mut intercepts: Vec<f32>) -> Result<Self> {
        let weights = Vectors::new(node, "coefficients", count)?;
        if intercepts.len() != count {
            intercepts = vec![0.0; count];
        }
        Ok(Self { weights, intercepts })
    }

    /// The scores of the first input, at the start of rows of `width`.
    #[allow(clippy::mut_from_ref, reason = "each block is new")]
    pub(super) fn scores<'c>(&self, call: &'c Call<'_>, width: usize) -> Result<&'c mut [f64]> {
        let (rows, count) = (count_samples(call, self.weights.features)?, self.weights.count);
        let (sums, scores) = (room(call, rows, count)?, room(call, rows, width)?);
        self.weights.multiply(Cpu::of(call), wide::input(call, 0)?, sums)?;
        for (scores, sums) in scores.chunks_exact_mut(width).zip(sums.chunks_exact(count)) {
            for ((score, sum), intercept) in scores.iter_mut().zip(sums).zip(&self.intercepts) {
                *score = f64::from(sum + intercept);
            }
        }
        Ok(scores)
    }
}

struct Classifier {
    linear: Linear,
    labels: Items,
    transform: Transform,
}

impl Classifier {
    fn new(node: &Node<'_>) -> Result<Self> {
        let (labels, intercepts) =
            (scores::labels(node, "classlabels_ints")?, floats(node, "intercepts")?);
        let count = if intercepts.is_empty() { labels.len() } else { intercepts.len() };
        check_len("classlabels_*", labels.len(), count.max(2))?;
        let linear = Linear::new(node, count, intercepts)?;
        Ok(Self { linear, labels, transform: Transform::read(node)? })
    }
}

impl Kernel for Classifier {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let width = self.labels.len();
        classify(call, &self.labels, self.linear.scores(call, width)?, width, &mut |row| {
            if self.linear.weights.count == 1 {
                let score = row[0];
                row.copy_from_slice(&self.transform.both_classes(score, true));
                return Ok(usize::from(score > 0.0));
            }
            let class = best(row);
            self.transform.apply(row);
            Ok(class)
        })
    }
}

struct Regressor {
    linear: Linear,
    transform: Transform,
}

impl Regressor {
    fn new(node: &Node<'_>) -> Result<Self> {
        let linear = Linear::new(node, positive(node, "targets")?, floats(node, "intercepts")?)?;
        Ok(Self { linear, transform: Transform::read(node)? })
    }
}

impl Kernel for Regressor {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let width = self.linear.weights.count;
        let scores = self.linear.scores(call, width)?;
        self.transform.apply_all(call, scores, width)?;
        wide::write(call, 0, DType::F32, &[scores.len() / width, width], scores)
    }
}
