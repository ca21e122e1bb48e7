"""The random operators: against ONNX Runtime where a seed fixes them, or else by their laws."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from versus import agree, model_of, ours

COUNT = 20_000


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT, TensorProto.DOUBLE])
@pytest.mark.parametrize("seed", [0.0, 5.7, -3.0])
def test_a_seed_gives_the_same_first_run(dtype, seed):
    x = np.zeros((3, 333), "i")
    agree("RandomNormal", opset=21, shape=[7], dtype=dtype, seed=seed)
    agree("RandomUniform", opset=21, shape=[7], dtype=dtype, seed=seed)
    agree("RandomNormalLike", x, opset=21, dtype=dtype, seed=seed, mean=1.0, scale=3.0)
    agree("RandomUniformLike", x, opset=21, dtype=dtype, seed=seed, low=-1.0, high=3.0)


def test_a_seed_gives_the_same_classes():
    logits = np.array([[0, 1, -np.inf, 2], [5, 5, 5, 5]], "f")
    agree("Multinomial", logits, opset=21, seed=3.0, sample_size=50)


def twice(operator, x, **attributes):
    nodes = [helper.make_node(operator, ["x"], [name], **attributes) for name in "ab"]
    first, second = ours(model_of(nodes, {"x": x}, "ab"), {"x": x}).values()
    assert not np.array_equal(first, second)
    return first.astype(float)


@pytest.mark.parametrize("dtype", ["e", "f", "d"])
def test_laws(dtype):
    x = np.full(COUNT, 0.2, dtype)
    normal, uniform = twice("RandomNormalLike", x), twice("RandomUniformLike", x)
    assert [normal.mean(), normal.std()] == pytest.approx([0, 1], abs=0.03)
    assert (abs(normal) < 1).mean() == pytest.approx(0.683, abs=0.02)
    assert uniform.min() >= 0 and uniform.max() < 1
    assert np.histogram(uniform, 4)[0] / COUNT == pytest.approx([0.25] * 4, abs=0.02)
    assert twice("Bernoulli", x).mean() == pytest.approx(0.2, abs=0.02)
    classes = twice("Multinomial", np.log([[1, 3]]).astype(dtype), sample_size=COUNT)
    assert classes.mean() == pytest.approx(0.75, abs=0.02)
