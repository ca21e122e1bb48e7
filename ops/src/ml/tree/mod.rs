//! `TreeEnsemble`, `TreeEnsembleClassifier` and `TreeEnsembleRegressor`.

mod forest;
mod model;
mod read;

use model::{Classifier, Regressor};
use opweave_plugin::{Array, Attr, Example, Operator, Port};
use read::TENSORS_SINCE;

use super::scores::{self, infer_classifier};
use super::{floats_attr, infer_rows, ints_attr, known_samples, positive, strings_attr};
use crate::support::number::FLOATS;
use crate::support::{ml, shape};

const FEATURES: &str = "The feature that each node tests.";
const HIT_RATES: &str = "Makes no difference.";
const MISSING: &str = "For each node, 1 if NaN goes to the true child.";
const THRESHOLDS: &str = "What each node compares its feature with.";

pub(super) fn operators() -> Vec<Operator> {
    let mut operators = vec![ensemble()];
    for takes_tensors in [false, true] {
        operators.push(with_trees(classifier(), "class", takes_tensors));
        operators.push(with_trees(regressor(), "target", takes_tensors));
    }
    operators
}

fn classifier() -> Operator {
    let doc = "Classifies by the summed weights of decision trees. With two classes, weights for \
               only the first make the second's probability, or its margin if any is negative.";
    scores::classifier("TreeEnsembleClassifier", doc, "classlabels_int64s")
        .example(
            stump("class")
                .attr("classlabels_int64s", [3, 4])
                .output([4_i64])
                .output([[0.25_f32, 0.75]]),
        )
        .infer(|node| {
            let labels = scores::labels(node, "classlabels_int64s")?;
            infer_classifier(node, &labels, labels.len())
        })
        .cpu(Classifier::new)
}

fn regressor() -> Operator {
    let aggregate = Attr::new::<String>("aggregate_function").default("SUM");
    scores::regressor("TreeEnsembleRegressor", "Predicts by the weights of decision trees.")
        .attr(aggregate.doc("How a target's weights combine: `AVERAGE`, `SUM`, `MIN` or `MAX`."))
        .attr(Attr::new::<i64>("n_targets").doc("The number of targets."))
        .example(stump("target").attr("n_targets", 1).output([[0.75_f32]]))
        .infer(|node| infer_rows(node, 0, positive(node, "n_targets")?))
        .cpu(Regressor::by_id)
}

/// Adds the attributes of trees whose nodes have ids. Those of the weights start with `prefix`.
fn with_trees(mut operator: Operator, prefix: &str, takes_tensors: bool) -> Operator {
    let modes = "For each node `LEAF`, or `BRANCH_` and `LEQ`, `LT`, `GTE`, `GT`, `EQ` or `NEQ`.";
    operator = operator.attr(strings_attr("nodes_modes", modes));
    for (name, doc) in [
        ("nodes_treeids", "The tree of each node. The first node of a tree is its root."),
        ("nodes_nodeids", "The id of each node within its tree."),
        ("nodes_featureids", FEATURES),
        ("nodes_truenodeids", "The id of each node's child for a test that holds."),
        ("nodes_falsenodeids", "The id of each node's other child."),
        ("nodes_missing_value_tracks_true", MISSING),
        (&format!("{prefix}_treeids"), "The tree of each weight."),
        (&format!("{prefix}_nodeids"), "The leaf of each weight."),
        (&format!("{prefix}_ids"), "The score that each weight is for."),
    ] {
        operator = operator.attr(ints_attr(name, doc));
    }
    for (name, doc) in [
        ("nodes_values", THRESHOLDS),
        ("nodes_hitrates", HIT_RATES),
        (&format!("{prefix}_weights"), "The weights."),
        ("base_values", "What to add to each score."),
    ] {
        operator = operator.attr(floats_attr(name, doc));
        if takes_tensors {
            let doc = format!("In place of `{name}`, for f64.");
            operator = operator.attr(Attr::tensor(&format!("{name}_as_tensor")).doc(&doc));
        }
    }
    if takes_tensors { operator.opsets(TENSORS_SINCE..) } else { operator.opsets(1..TENSORS_SINCE) }
}

/// A tree of one branch, and a row that reaches its second leaf.
fn stump(prefix: &str) -> Example {
    Example::new()
        .attr("nodes_modes", ["BRANCH_LEQ", "LEAF", "LEAF"])
        .attr("nodes_treeids", [0; 3])
        .attr("nodes_nodeids", [0, 1, 2])
        .attr("nodes_featureids", [0; 3])
        .attr("nodes_values", [0.5; 3])
        .attr("nodes_truenodeids", [1, 0, 0])
        .attr("nodes_falsenodeids", [2, 0, 0])
        .attr(&format!("{prefix}_treeids"), [0; 2])
        .attr(&format!("{prefix}_nodeids"), [1, 2])
        .attr(&format!("{prefix}_ids"), [0; 2])
        .attr(&format!("{prefix}_weights"), [0.25, 0.75])
        .input([[1.0_f32]])
}

fn ensemble() -> Operator {
    let port = |name, doc| Port::new(name).doc(doc).types(FLOATS);
    let number = |name, doc| Attr::new::<i64>(name).doc(doc);
    let aggregates = "How a target's weights combine: 0 average, 1 sum, 2 least, 3 greatest.";
    let transforms = "0 none, 1 softmax, 2 logistic, 3 softmax without zeros, 4 probit. Only \
                      probit applies to a single target.";
    let mut operator = ml("TreeEnsemble", "Predicts by the weights of decision trees.")
        .opsets(5..)
        .costly()
        .input(port("X", "N rows of C features, or one row as a vector.").rank(1).rank(2))
        .output(port("Y", "The value of each target, for each row.").rank(2))
        .attr(number("n_targets", "The number of targets."))
        .attr(number("aggregate_function", aggregates).default(1))
        .attr(number("post_transform", transforms).default(0));
    for (name, doc) in [
        ("tree_roots", "The position of each tree's first node."),
        ("nodes_featureids", FEATURES),
        ("nodes_truenodeids", "The position of each node's child for a test that holds."),
        ("nodes_trueleafs", "For each node, 1 if that child is a leaf."),
        ("nodes_falsenodeids", "The position of each node's other child."),
        ("nodes_falseleafs", "For each node, 1 if that child is a leaf."),
        ("nodes_missing_value_tracks_true", MISSING),
        ("leaf_targetids", "The target of each leaf."),
    ] {
        operator = operator.attr(ints_attr(name, doc));
    }
    for (name, doc) in [
        ("nodes_modes", "The test of each node: 0 ≤, 1 <, 2 ≥, 3 >, 4 =, 5 ≠, 6 membership."),
        ("nodes_splits", THRESHOLDS),
        ("nodes_hitrates", HIT_RATES),
        ("membership_values", "The set of each node that tests membership, each ended by NaN."),
        ("leaf_weights", "The weight of each leaf."),
    ] {
        operator = operator.attr(Attr::tensor(name).doc(doc));
    }
    let example = Example::new()
        .attr("n_targets", 1)
        .attr("tree_roots", [0])
        .attr("nodes_modes", Array::from([0_u8]))
        .attr("nodes_featureids", [0])
        .attr("nodes_splits", Array::from([0.5_f32]))
        .attr("nodes_truenodeids", [0])
        .attr("nodes_trueleafs", [1])
        .attr("nodes_falsenodeids", [1])
        .attr("nodes_falseleafs", [1])
        .attr("leaf_targetids", [0; 2])
        .attr("leaf_weights", Array::from([0.25_f32, 0.75]));
    operator
        .example(example.input([[1.0_f32]]).output([[0.75_f32]]))
        .infer(|node| {
            let shape = [known_samples(node)?[0], positive(node, "n_targets")?.into()];
            shape::count(&shape)?;
            node.infer_output(0, node.input(0)?.dtype(), Some(&shape))
        })
        .cpu(Regressor::by_position)
}
