"""The operators of classical machine learning, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx import helper, numpy_helper
from versus import agree, model_of, ours

RNG = np.random.default_rng(0)
ML = "ai.onnx.ml."
MODES = ["BRANCH_" + test for test in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]


def samples(dtype="f", rows=20):
    """Small integers, so that they often equal a threshold, and some missing values."""
    x = RNG.integers(0, 4, (rows, 3)).astype(dtype)
    return np.where(RNG.random(x.shape) < 0.1, np.nan, x) if x.dtype.kind == "f" else x


def numbers(*shape):
    return RNG.normal(size=shape).astype("f")


def forest(prefix, targets, least=-1.0, trees=11):
    """Full trees of seven branches, whose leaves have a weight for each of `targets`."""
    tree, node = np.divmod(np.arange(trees * 15), 15)
    is_leaf = node >= 7
    weights = is_leaf.sum() * len(targets)
    attributes = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_modes": np.where(is_leaf, "LEAF", RNG.choice(MODES, node.size)),
        "nodes_featureids": RNG.integers(0, 3, node.size),
        "nodes_values": RNG.integers(0, 4, node.size).astype("f"),
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * node + 1),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * node + 2),
        "nodes_missing_value_tracks_true": RNG.integers(0, 2, node.size),
        f"{prefix}_treeids": tree[is_leaf].repeat(len(targets)),
        f"{prefix}_nodeids": node[is_leaf].repeat(len(targets)),
        f"{prefix}_ids": np.resize(targets, weights),
        f"{prefix}_weights": RNG.uniform(least, 1, weights) / trees,
    }
    return {name: value.tolist() for name, value in attributes.items()}


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_tree_regressor(aggregate):
    for count, targets, transform in (1, [0], "LOGISTIC"), (3, [0, 2], "SOFTMAX_ZERO"):
        trees = forest("target", targets) | {"aggregate_function": aggregate, "n_targets": count}
        agree(ML + "TreeEnsembleRegressor", samples(), **trees, post_transform=transform)
        agree(ML + "TreeEnsembleRegressor", samples("d"), **trees, base_values=[0.5] * count)


@pytest.mark.parametrize("targets", [[0], [1], [0, 1]])
@pytest.mark.parametrize("bases", [None, [0.1], [0.1, -0.2]])
def test_two_classes_of_trees(targets, bases):
    ints, strings = {"classlabels_int64s": [5, 9]}, {"classlabels_strings": ["a", "b"]}
    labels = itertools.cycle([ints, strings])
    for least, transform in itertools.product([-1.0, 0.0], TRANSFORMS[:3]):
        trees = forest("class", targets, least) | next(labels)
        trees |= {"base_values": bases, "post_transform": transform}
        agree(ML + "TreeEnsembleClassifier", samples(), outputs=2, **trees)


@pytest.mark.parametrize("dtype", ["f", "d", "i", "q"])
def test_other_numbers_of_classes(dtype):
    for count, targets, bases in (1, [0], None), (4, [1, 3], None), (3, [0, 1], [0.1, 0.0, 0.2]):
        trees = forest("class", targets) | {"classlabels_int64s": list(range(5, 5 + count))}
        trees |= {"base_values": bases, "post_transform": "SOFTMAX"}
        agree(ML + "TreeEnsembleClassifier", samples(dtype), outputs=2, **trees)


def test_thresholds_and_weights_as_tensors():
    trees = forest("target", [0, 1]) | {"base_values": [0.25, 0.5]}
    for name in "nodes_values", "target_weights", "base_values":
        trees[name + "_as_tensor"] = numpy_helper.from_array(np.array(trees.pop(name)) - 1e-12)
    agree(ML + "TreeEnsembleRegressor", samples("d"), **trees, n_targets=2)


@pytest.mark.parametrize("aggregate", range(4))
def test_tree_ensemble(aggregate):
    dtype, node = "fd"[aggregate % 2], np.arange(21)
    first, is_last = node // 3 * 3, node % 3 > 0
    children = np.where(is_last, 2 * node, first + 1)
    tensors = {
        "nodes_modes": (node % 7).astype("B"),
        "nodes_splits": RNG.integers(0, 4, 21).astype(dtype),
        "membership_values": np.array([1, 3, np.nan, 2, np.nan, 3, 2, 0, np.nan], dtype),
        "leaf_weights": numbers(42).astype(dtype),
    }
    lists = {
        "tree_roots": node[::3],
        "nodes_featureids": RNG.integers(0, 3, 21),
        "nodes_truenodeids": children,
        "nodes_falsenodeids": children + 1,
        "nodes_trueleafs": is_last.astype(int),
        "nodes_falseleafs": is_last.astype(int),
        "nodes_missing_value_tracks_true": RNG.integers(0, 2, 21),
        "leaf_targetids": RNG.integers(0, 2, 42),
    }
    trees = {name: numpy_helper.from_array(value) for name, value in tensors.items()}
    trees |= {name: value.tolist() for name, value in lists.items()}
    trees |= {"n_targets": 2, "aggregate_function": aggregate, "post_transform": aggregate % 2 * 3}
    agree(ML + "TreeEnsemble", samples(dtype), opset=5, **trees)


def regress(trees, x, **settings):
    node = helper.make_node("TreeEnsembleRegressor", ["x"], ["y"], domain=ML[:-1], **trees)
    return ours(model_of([node], {"x": x}, ["y"]), {"x": x}, **settings)["y"]


def test_threads_change_no_sum_of_trees():
    trees, x = forest("target", [0, 1], trees=20) | {"n_targets": 2}, samples(rows=500)
    one, three = (regress(trees, x, OPWEAVE_CPU_THREADS=count) for count in "13")
    np.testing.assert_array_equal(one, three)


def test_a_deep_tree_whose_branches_share_their_children():
    depth = 20_000
    trees = {
        "nodes_treeids": [0] * (depth + 1),
        "nodes_nodeids": range(depth + 1),
        "nodes_modes": ["BRANCH_LEQ"] * depth + ["LEAF"],
        "nodes_featureids": [0] * (depth + 1),
        "nodes_values": [0.0] * (depth + 1),
        "nodes_truenodeids": range(1, depth + 2),
        "nodes_falsenodeids": range(1, depth + 2),
        "target_treeids": [0],
        "target_nodeids": [depth],
        "target_ids": [0],
        "target_weights": [7.0],
    }
    assert regress(trees | {"n_targets": 1}, numbers(1, 1)) == 7


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linear_models(transform):
    for rows, labels in (1, [5, 9]), (2, [5, 9]), (3, [5, 6, 7]):
        weights = {"coefficients": numbers(rows * 4), "intercepts": numbers(rows)}
        weights["post_transform"] = transform
        agree(ML + "LinearClassifier", numbers(9, 4), outputs=2, **weights, classlabels_ints=labels)
        agree(ML + "LinearRegressor", numbers(9, 4), **weights, targets=rows)


def test_probit():
    x = np.linspace(0.01, 0.99, 9, dtype="f")[:, None]
    agree(ML + "LinearRegressor", x, coefficients=[1.0], post_transform="PROBIT")


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_machines(kernel):
    x, shared = numbers(9, 3), {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0]}
    for counts, transform in ([9, 10], "NONE"), ([1, 2], "SOFTMAX"), ([2, 3, 1, 4], "LOGISTIC"):
        total, pairs = sum(counts), len(counts) * (len(counts) - 1) // 2
        shared |= {"support_vectors": numbers(total * 3), "rho": numbers(pairs)}
        machine = shared | {"vectors_per_class": counts, "post_transform": transform}
        machine["coefficients"] = numbers(total * (len(counts) - 1))
        machine["classlabels_strings"] = list("abcd"[: len(counts)])
        agree(ML + "SVMClassifier", x, outputs=2, **machine)
        scaling = {"prob_a": numbers(pairs), "prob_b": numbers(pairs)}
        agree(ML + "SVMClassifier", x.astype("d"), outputs=2, **machine, **scaling)
        agree(ML + "SVMRegressor", x, **shared, coefficients=numbers(total), n_supports=total)


def test_machines_without_support_vectors():
    x, shared = numbers(20, 3), {"rho": [0.1], "kernel_params": [0.0] * 3}
    agree(ML + "SVMRegressor", x, **shared, coefficients=numbers(3), one_class=1)
    for weights in numbers(6), abs(numbers(6)), numbers(9):
        machine = {"coefficients": weights, "classlabels_ints": [5, 6, 7][: weights.size // 3]}
        agree(ML + "SVMClassifier", x, outputs=2, **shared, **machine)


@pytest.mark.parametrize("dtype", ["f", "d", "i", "q"])
def test_features(dtype):
    x = (numbers(4, 3) * 3).astype(dtype)
    agree(ML + "Scaler", x, offset=numbers(3), scale=numbers(3))
    agree(ML + "Scaler", x[0], offset=[1.5], scale=[2.0])
    for norm in "MAX", "L1", "L2":
        agree(ML + "Normalizer", x, norm=norm)
    agree(ML + "ArrayFeatureExtractor", x[None], np.array([[2], [0]]))
    agree(ML + "FeatureVectorizer", x, x, inputdimensions=[2, 4])


def test_missing_values_and_categories():
    x = samples()
    agree(ML + "Imputer", x, imputed_value_floats=[7.0, 8.0, 9.0], replaced_value_float=np.nan)
    agree(ML + "Imputer", samples("q"), imputed_value_int64s=[7, 8], replaced_value_int64=2)
    agree(ML + "OneHotEncoder", x + 0.5, cats_int64s=[3, 0, 1, 1])
    for opset in 2, 4:
        pairs = {"keys_floats": [np.nan, 1.0, 1.0], "values_strings": list("abc")}
        agree(ML + "LabelEncoder", x, opset=opset, **pairs)
    for keys in np.array(["a", "b", "c"], object), np.array([1, 2, 3]):
        agree(ML + "CategoryMapper", keys, cats_strings=list("aab"), cats_int64s=[1, 2, 2])
        agree(ML + "LabelEncoder", keys, opset=1, classes_strings=list("aab"))


def test_maps():
    agree(ML + "ZipMap", numbers(3, 2), classlabels_strings=["b", "a"])
    agree(ML + "ZipMap", numbers(3), classlabels_int64s=[4, 3, 4])
    agree(ML + "DictVectorizer", {"b": 1.5, "z": 2.5}, string_vocabulary=["a", "b"])
    for cast, form in itertools.product(["FLOAT", "INT64", "STRING"], ["DENSE", "SPARSE"]):
        agree(ML + "CastMap", {9: 1.5, 1: -2.25}, cast_to="TO_" + cast, map_form=form, max_map=3)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances(metric):
    agree("com.microsoft.CDist", numbers(3, 5), numbers(37, 5), metric=metric)
