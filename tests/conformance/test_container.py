"""Sequences and optional values, against ONNX Runtime."""

import numpy as np
import pytest
from versus import agree

X = np.arange(24, dtype="f").reshape(2, 3, 4)
ITEMS = [X, X[:1], X + 1]


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("keepdims", [0, 1])
def test_split_to_sequence(axis, keepdims):
    for split in [None, np.array(1), np.array([1, 0, X.shape[axis] - 1], "i4")]:
        agree("SplitToSequence", X, split, axis=axis, keepdims=keepdims)
    agree("SplitToSequence", X.astype(str).astype(object), np.array(3), axis=axis)


@pytest.mark.parametrize("axis", [0, 1, -1, -3])
@pytest.mark.parametrize("new_axis", [0, 1])
def test_concat_from_sequence(axis, new_axis):
    for x in [X, X.astype(str).astype(object)]:
        agree("ConcatFromSequence", [x, x[::-1].copy()], axis=axis, new_axis=new_axis)


@pytest.mark.parametrize("position", [-3, -1, 0, 2])
def test_positions(position):
    agree("SequenceAt", ITEMS, np.array(position))
    agree("SequenceErase", ITEMS, np.array(position, "i4"))
    agree("SequenceInsert", ITEMS, -X, np.array(position))
