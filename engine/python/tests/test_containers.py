"""Sequences, maps, optional values and narrow types."""

import pickle
import sys
from typing import Any

import ml_dtypes
import numpy as np
import opweave
import pytest
from numpy.testing import assert_array_equal
from opweave import ValueInfo
from support import fails, pipeline, unary


def identity(dtype: str) -> opweave.Predictor:
    return opweave.Predictor(pipeline(unary("Identity", dtype)))


def echo(given: Any, dtype: str) -> Any:
    return identity(dtype).run({"x": given})["y"]


def test_a_sequence_is_a_list_whose_items_are_converted() -> None:
    given = [np.ones((2, 1), "f4"), np.array([0.5]), [1, 2], [], 3]
    found = echo(given, "sequence of f32")
    assert type(found) is list
    for item, wanted in zip(found, given, strict=True):
        assert_array_equal(item, np.asarray(wanted, "f4"), strict=True)
    assert found[0].flags.writeable and not np.shares_memory(found[0], given[0])
    assert echo((), "sequence of f32") == []
    assert [item.tolist() for item in echo(["a", ["b"]], "sequence of string")] == ["a", ["b"]]


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        ("string to f32", {"a": 0.5, "\udcff": -1.0}),
        ("i64 to string", {3: "é", -1: ""}),
        ("i64 to u64", {0: 2**64 - 1}),
        ("string to bool", {"": True}),
        ("string to i4", {"a": -8}),
        ("i64 to f64", {}),
    ],
)
def test_a_map_is_a_dict_of_pythons_own_values(dtype: str, given: dict[Any, Any]) -> None:
    assert repr(echo(given, f"map from {dtype}")) == repr(given)
    assert echo([given], f"map from {dtype}") == given
    rows = [given, given, {}, given]
    assert echo(rows, f"sequence of map from {dtype}") == rows


def test_numpys_scalars_serve_in_a_map() -> None:
    found = echo({np.int32(1): np.float64(2), 2: 3}, "map from i64 to f32")
    assert repr(found) == "{1: 2.0, 2: 3.0}"


def test_an_optional_is_none_or_its_value() -> None:
    model = pickle.loads(pickle.dumps(identity("optional sequence of i64")))
    assert model.run({}) == model.run({"x": None}) == {"y": None}
    assert model.run({"x": [7]}) == {"y": [7]}


def test_descriptions_name_the_containers() -> None:
    f32, i64 = np.dtype("f4"), np.dtype("i8")
    model = identity("sequence of map from i64 to f32")
    assert model.inputs == (ValueInfo("x", f32, None, ("sequence", "map"), i64),)
    assert model.outputs == (ValueInfo("y", None, None, ("sequence",)),)
    assert identity("optional f32").inputs == (ValueInfo("x", f32, None, ("optional",)),)


@pytest.mark.parametrize(
    ("dtype", "given", "message"),
    [
        ("sequence of f32", np.ones(2), "input `x`: a sequence must be a list, not ndarray"),
        ("sequence of string", "ab", "a sequence must be a list, not str"),
        ("sequence of f32", [1, None], "input `x`: item 1: "),
        ("sequence of u8", [1, 256], "input `x`: item 1: element 0, 256, does not fit u8"),
        ("sequence of f32", [np.ones(1, "i4")], "must be sequence of f32, not sequence of i32"),
        ("sequence of f32", None, "must be sequence of f32, not none"),
        ("map from i64 to f32", {0.5: 1}, "the keys must be i64"),
        ("map from string to f32", {1: 1}, "the keys must be string"),
        ("map from string to f32", {"a": [1]}, "a vector of keys and one of as many values"),
        ("map from string to f32", [{}, {}], "a run takes one dict, not a list of 2"),
        ("map from string to f32", 1, "a map must be a dict, not int"),
        ("i4", [8], "8, does not fit i4"),
        ("f8e5m2", np.zeros(1, ml_dtypes.float8_e4m3fn), "cannot serve as f8e5m2"),
    ],
)
def test_what_does_not_fit_is_refused(dtype: str, given: Any, message: str) -> None:
    with fails("invalid_input", message):
        echo(given, dtype)


@pytest.mark.parametrize(
    ("dtype", "theirs", "count"),
    [
        ("i4", ml_dtypes.int4, 16),
        ("u4", ml_dtypes.uint4, 16),
        ("i2", ml_dtypes.int2, 4),
        ("u2", ml_dtypes.uint2, 4),
        ("f8e4m3fn", ml_dtypes.float8_e4m3fn, 256),
        ("f8e4m3fnuz", ml_dtypes.float8_e4m3fnuz, 256),
        ("f8e5m2", ml_dtypes.float8_e5m2, 256),
        ("f8e5m2fnuz", ml_dtypes.float8_e5m2fnuz, 256),
        ("f8e8m0", ml_dtypes.float8_e8m0fnu, 256),
        ("f4e2m1", ml_dtypes.float4_e2m1fn, 16),
    ],
)
def test_narrow_types_are_those_of_ml_dtypes(dtype: str, theirs: Any, count: int) -> None:
    every = np.arange(count, dtype="u1").view(theirs)
    found = echo(every, dtype)
    assert found.dtype == identity(dtype).inputs[0].dtype == theirs
    assert_array_equal(found.astype("f4"), every.astype("f4"))
    assert echo([1], dtype).astype(int) == [1]


def test_a_narrow_output_needs_ml_dtypes(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    assert identity("u4").inputs[0].dtype is None
    with fails("unsupported", "output `y` is u4, which NumPy lacks"):
        echo([1], "u4")
