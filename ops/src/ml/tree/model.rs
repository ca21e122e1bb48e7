//! From a forest's sums to the outputs of regressors and classifiers.

use opweave_plugin::{Call, DType, Dim, Kernel, Node, Result, ensure};

use super::forest::{Aggregate, Demands, Forest, is_scored};
use super::read;
use crate::ml::scores::{self, Transform, classify, room};
use crate::ml::table::Items;
use crate::ml::{as_matrix, check_len, ints, known_samples, positive};
use crate::support::cpu::Cpu;
use crate::support::number::{Number, convert};
use crate::support::{choice, wide};

/// In the order of the numbers that `TreeEnsemble` gives them.
const AGGREGATES: [(&str, Aggregate); 4] = [
    ("AVERAGE", Aggregate::Average),
    ("SUM", Aggregate::Sum),
    ("MIN", Aggregate::Min),
    ("MAX", Aggregate::Max),
];

/// A forest in each precision that its input may need. Sums of `f32` stay in `f32`, because votes
/// often tie, and the rounding then decides the label.
struct Trees {
    single: Option<Forest<f32>>,
    double: Option<Forest<f64>>,
    demands: Demands,
    targets: usize,
    count: usize,
}

impl Trees {
    fn new(
        node: &Node<'_>,
        (forest, demands): (Forest<f64>, Demands),
        targets: usize,
    ) -> Result<Self> {
        let dtype = node.input(0)?.dtype();
        let trees = Self {
            single: (dtype != Some(DType::F64)).then(|| forest.convert()),
            double: dtype.is_none_or(|dtype| dtype == DType::F64).then(|| forest.convert()),
            demands,
            targets,
            count: forest.roots.len(),
        };
        trees.check_features(known_samples(node)?[1]).map(|()| trees)
    }

    fn check_features(&self, found: Dim) -> Result<()> {
        let wanted = self.demands.features;
        let fits = found.size().is_none_or(|found| found >= wanted);
        ensure!(fits, "`X` has {found:?} features, but the trees test feature {}", wanted - 1);
        Ok(())
    }

    /// The raw scores of the first input, and what rounds to the precision that they have.
    #[allow(clippy::mut_from_ref, reason = "each block is new")]
    fn score<'c>(
        &self,
        call: &'c Call<'_>,
        aggregate: Aggregate,
    ) -> Result<(&'c mut [f64], Round)> {
        match (&self.single, &self.double) {
            (Some(forest), double) if double.is_none() || call.dtype(0)? != DType::F64 => {
                let narrow = self.score_in(call, forest, aggregate)?;
                let scores = call.scratch(narrow.len())?;
                convert(narrow, scores);
                Ok((scores, |x| f64::from(x as f32)))
            }
            (_, double) => {
                let forest = double.as_ref().expect("every type has a forest");
                Ok((self.score_in(call, forest, aggregate)?, |x| x))
            }
        }
    }

    #[allow(clippy::mut_from_ref, reason = "each block is new")]
    fn score_in<'c, T: Number>(
        &self,
        call: &'c Call<'_>,
        forest: &Forest<T>,
        aggregate: Aggregate,
    ) -> Result<&'c mut [T]> {
        let [rows, features] = as_matrix(call.shape(0)?)?;
        self.check_features(features.into())?;
        let out = room(call, rows, self.targets)?;
        // Even a leaf looks at the first feature, whatever its value.
        let x = if features == 0 { call.scratch(rows)? } else { wide::input(call, 0)? };
        if rows > 0 {
            forest.score(Cpu::of(call), x, [self.targets, self.demands.cost], aggregate, out)?;
        }
        Ok(out)
    }
}

type Round = fn(f64) -> f64;

pub(super) struct Regressor {
    trees: Trees,
    aggregate: Aggregate,
    bases: Vec<f64>,
    transform: Transform,
    /// Without one, the output has the input's.
    dtype: Option<DType>,
}

impl Regressor {
    /// For `TreeEnsembleRegressor`.
    pub(super) fn by_id(node: &Node<'_>) -> Result<Self> {
        let (targets, bases) = (positive(node, "n_targets")?, read::numbers(node, "base_values")?);
        if !bases.is_empty() {
            check_len("base_values", bases.len(), targets)?;
        }
        Ok(Self {
            trees: Trees::new(node, read::by_id(node, "target", targets)?, targets)?,
            aggregate: choice(node, "aggregate_function", &AGGREGATES)?,
            bases,
            transform: Transform::read(node)?,
            dtype: Some(DType::F32),
        })
    }

    /// For `TreeEnsemble`.
    pub(super) fn by_position(node: &Node<'_>) -> Result<Self> {
        let numbered = |name, count: usize| {
            let number: i64 = node.attr(name)?;
            ensure!((0..count as i64).contains(&number), "`{name}` cannot be {number}");
            Ok(number as usize)
        };
        let targets = positive(node, "n_targets")?;
        Ok(Self {
            trees: Trees::new(node, read::by_position(node, targets)?, targets)?,
            aggregate: AGGREGATES[numbered("aggregate_function", AGGREGATES.len())?].1,
            bases: vec![],
            transform: Transform::ALL[numbered("post_transform", Transform::ALL.len())?].1,
            dtype: None,
        })
    }
}

impl Kernel for Regressor {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let ((scores, round), width) =
            (self.trees.score(call, self.aggregate)?, self.trees.targets);
        let divisor =
            if self.aggregate == Aggregate::Average { self.trees.count.max(1) } else { 1 };
        for row in scores.chunks_exact_mut(width) {
            for (target, score) in row.iter_mut().enumerate() {
                // Of several targets, one without a weight stays 0 despite its base value.
                let base = self.bases.get(target).filter(|_| width == 1 || is_scored(*score));
                *score = round(*score / divisor as f64) + base.unwrap_or(&0.0);
            }
        }
        self.transform.apply_all(call, scores, width)?;
        let dtype = self.dtype.unwrap_or(call.dtype(0)?);
        wide::write(call, 0, dtype, &[scores.len() / width, width], scores)
    }
}

pub(super) struct Classifier {
    trees: Trees,
    labels: Items,
    bases: Vec<f64>,
    transform: Transform,
    /// Whether there are two classes, and all weights are for one of them and not negative.
    gives_probability: bool,
}

impl Classifier {
    pub(super) fn new(node: &Node<'_>) -> Result<Self> {
        let mut labels = scores::labels(node, "classlabels_int64s")?;
        let (classes, bases) = (labels.len(), read::numbers(node, "base_values")?);
        if !bases.is_empty() && (classes, bases.len()) != (2, 1) {
            check_len("base_values", bases.len(), classes)?;
        }
        let trees = Trees::new(node, read::by_id(node, "class", classes)?, classes)?;
        let ids = ints(node, "class_ids")?;
        let is_binary = classes == 2 && !ids.is_empty() && ids.iter().all(|&id| id == ids[0]);
        // In these cases ONNX Runtime answers 0 or 1, whatever the integer labels are.
        if classes <= 2 && !is_binary && labels.dtype() == DType::I64 {
            labels = Items::Ints(DType::I64, vec![0, 1]);
        }
        let weights = read::numbers(node, "class_weights")?;
        let gives_probability = is_binary && !weights.iter().any(|&weight| weight < 0.0);
        Ok(Self { trees, labels, bases, transform: Transform::read(node)?, gives_probability })
    }

    /// Finishes the scores of two classes. One score decides: the second's, if it has weights.
    fn decide_between_two(&self, row: &mut [f64], round: Round) -> usize {
        let (has_first, has_second) = (is_scored(row[0]), is_scored(row[1]));
        match (&self.bases[..], has_second) {
            (&[_, base], true) => {
                row[1] = round(row[0] + base);
                row[0] = if has_first { -row[1] } else { 0.0 };
            }
            (&[base, ..], _) if has_first => row[0] = round(row[0] + base),
            _ => {}
        }
        row.iter_mut().for_each(|score| *score += 0.0);
        let score = row[usize::from(has_second)];
        match has_second || self.bases.len() == 2 {
            true => self.transform.apply(row),
            false => {
                row.copy_from_slice(&self.transform.both_classes(score, self.gives_probability))
            }
        }
        usize::from(score > if self.gives_probability { 0.5 } else { 0.0 })
    }

    /// Finishes the scores of any other number of classes. Only a class with a score can win.
    fn decide(&self, row: &mut [f64], round: Round) -> usize {
        let mut best = None;
        for class in 0..row.len() {
            let has_score = is_scored(row[class]) || !self.bases.is_empty();
            row[class] = round(row[class] + self.bases.get(class).unwrap_or(&0.0));
            if has_score && best.is_none_or(|best| row[class] > row[best]) {
                best = Some(class);
            }
        }
        let class = match *row {
            [only] => usize::from(only > 0.0).min(self.labels.len() - 1),
            _ => best.unwrap_or(0),
        };
        self.transform.apply(row);
        class
    }
}

impl Kernel for Classifier {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let ((scores, round), width) =
            (self.trees.score(call, Aggregate::Sum)?, self.trees.targets);
        let decide = if width == 2 { Self::decide_between_two } else { Self::decide };
        classify(call, &self.labels, scores, width, &mut |row| Ok(decide(self, row, round)))
    }
}
