"""What goes in and what comes out."""

import gc
import sys
import weakref
from typing import Any

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from support import Array, eventually, fails, predictor, unary

TYPES = {"bool": "?", "f16": "f2", "f32": "f4", "f64": "f8"}
TYPES |= {f"{kind}{8 * size}": f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)}


def echo(given: Any, dtype: str = "f32") -> Array:
    array: Array = predictor(unary("Identity", dtype)).run({"x": given})["y"]
    return array


def address(array: Array) -> int:
    return array.ctypes.data


class Foreign:
    """Another library's array, which has only DLPack."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __dlpack__(self, **wishes: Any) -> Any:
        return self.array.__dlpack__(**wishes)


class OldForeign(Foreign):
    """The same from before DLPack 1.0."""

    def __dlpack__(self) -> Any:  # type: ignore[override]
        return self.array.__dlpack__()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (2, 3), (1,) * 32])
@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_and_shape_comes_back(dtype: str, shape: tuple[int, ...]) -> None:
    x = np.arange(int(np.prod(shape))).astype(TYPES[dtype]).reshape(shape)
    assert_array_equal(echo(x, dtype), x, strict=True)


def test_nothing_is_copied_on_the_way_in_or_out() -> None:
    witness, x = predictor(unary("witness.Address")), np.arange(12, dtype="f4").reshape(3, 4)
    frozen = np.frombuffer(bytes(48), "f4")
    cases: list[tuple[Any, Array]] = [(array, array) for array in (x, x[1:], frozen)]
    cases += [(Foreign(x), x), (OldForeign(x), x), (pa.array(x[1]), x[1])]
    cases += [(x.data, x)]
    for given, memory in cases:
        seen = witness.run({"x": given})["y"]
        assert list(seen) == [address(memory), address(seen)]


def test_awkward_layouts_give_the_right_result() -> None:
    x = np.arange(24, dtype="f4").reshape(2, 3, 4)
    misaligned = np.frombuffer(b"." + x.tobytes(), "f4", offset=1)
    packed = np.zeros(5, [("flag", "u1"), ("value", "f4")])
    packed["value"] = range(5)
    assert not misaligned.flags.aligned and packed["value"].strides == (5,)
    layouts = [x.T, x[:, ::2], x[::-1, :, ::-3], np.broadcast_to(x[0, 0], (5, 4))]
    layouts += [x.astype(">f4"), x.astype(">f8").T, misaligned, packed["value"]]
    negate = predictor(unary("Neg"))
    for given in layouts:
        assert_array_equal(negate.run({"x": given})["y"], -given.astype("f4"), strict=True)
    assert_array_equal(negate.run({"x": Foreign(x.T)})["y"], -x.T)


def test_any_byte_but_zero_is_true() -> None:
    assert echo(np.array([0, 7], "u1").view(bool), "bool").tobytes() == b"\0\1"


@pytest.mark.parametrize(
    ("given", "dtype", "expected"),
    [
        (np.array([0.1, np.inf]), "f32", [0.1, np.inf]),
        (np.array([0.1]), "f16", [0.1]),
        (np.array([-7], "i4"), "i64", [-7]),
        (np.array([255]), "u8", [255]),
        (Foreign(np.array([0.1])), "f32", [0.1]),
        (np.ma.masked_equal([1.0, 2.0], 3), "f32", [1, 2]),
        (np.float32(2), "f32", 2),
        (2, "f32", 2),
        ([[1, 2], (3, 4)], "f32", [[1, 2], [3, 4]]),
        ([0.1, 2], "f16", [0.1, 2]),
        ([np.ones(2, "f4")], "f64", [[1, 1]]),
        (range(3), "i32", [0, 1, 2]),
        ([2**64 - 1, 1], "u64", [2**64 - 1, 1]),
        ([True, False], "bool", [True, False]),
        ([[], []], "i64", [[], []]),
    ],
)
def test_default_widths_and_lists_are_converted(given: Any, dtype: str, expected: Any) -> None:
    assert_array_equal(echo(given, dtype), np.array(expected, TYPES[dtype]), strict=True)


@pytest.mark.parametrize(
    ("given", "dtype", "message"),
    [
        (np.array([1e300]), "f32", ": element 0, 1e300, does not fit f32"),
        (np.array([1, -7]), "u8", ": element 1, -7, does not fit u8"),
        ([300], "i8", ": element 0, 300, does not fit i8"),
        ([2**70], "i64", ": Python int too large"),
        ([1.5], "i64", " must be i64 of any shape, not f64 [1]"),
        (np.array([1]), "f32", " must be f32 of any shape, not i64 [1]"),
        ([[1], [2, 3]], "f32", ": setting an array element with a sequence"),
        (np.array([1j]), "f32", ": an array of complex128 cannot serve as f32"),
        (["1"], "f32", ": an array of <U1 cannot serve as f32"),
        (np.ma.masked_equal([1.0, 2.0], 2), "f32", ": a tensor cannot have masked elements"),
        (None, "f32", " must be f32 of any shape, not none"),
        (np.zeros((1,) * 33, "f4"), "f32", ": rank 33 is above the limit"),
        (["a", None], "string", ": element 1 must be str or bytes, not NoneType"),
        ([["a"], []], "string", ": element 0 must be str or bytes, not list"),
        (np.zeros(1), "string", ": element 0 must be str or bytes, not float"),
    ],
)
def test_what_would_lose_something_is_refused(given: Any, dtype: str, message: str) -> None:
    with fails("invalid_input", "input `x`" + message):
        echo(given, dtype)


def test_bf16_is_float32_in_numpy() -> None:
    x = np.array([1.5, 0.1], "f4")
    rounded = x.astype(ml_dtypes.bfloat16)
    for given in x, rounded, [1.5, 0.1]:
        y = echo(given, "bf16")
        assert_array_equal(y, rounded.astype("f4"), strict=True)
        assert y.flags.writeable


def test_strings_of_every_kind_come_back_as_str() -> None:
    words = ["Zürich", "", "今日"]
    arrays = [np.array(words, dtype) for dtype in (str, object, np.dtypes.StringDType())]
    encoded = [word.encode() for word in words]
    for given in words, tuple(words), encoded, np.array(encoded), pa.array(words), *arrays:
        assert_array_equal(echo(given, "string"), np.array(words, object), strict=True)
    assert echo(np.array([["a", "b"], ["c", "d"]]).T, "string").tolist() == [["a", "c"], ["b", "d"]]
    assert echo("one", "string").tolist() == echo(b"one", "string").tolist() == "one"
    assert echo([], "string").shape == (0,)


def test_bytes_that_are_not_text_survive() -> None:
    twice = echo(echo([b"\xff\0"], "string"), "string")
    assert twice[0].encode(errors="surrogateescape") == b"\xff\0"


def test_only_an_output_that_shares_nothing_is_writable() -> None:
    model = predictor("""
        outputs = { own = "own", input = "x", weight = "w", one = "twice", other = "twice" }
        inputs.x.type = "f32"
        constants.w = { type = "f32", value = [1, 2] }
        nodes.own = { op = "Add", inputs = ["x", "w"] }
        nodes.twice = { op = "Neg", inputs = ["x"] }
    """)
    x = np.ones(2, "f4")
    for _ in range(100):
        outputs = model.run({"x": x})
        writable = [name for name, array in outputs.items() if array.flags.writeable]
        assert writable == ["own", "input"]
        assert list(outputs["own"]) == [2, 3]
        outputs["own"][:] = outputs["input"][:] = 0
    with pytest.raises(ValueError, match="WRITEABLE"):
        outputs["weight"].flags.writeable = True
    assert list(x) == [1, 1]


def test_an_output_outlives_its_predictor_and_later_runs() -> None:
    negate = predictor(unary("Neg"))
    outputs = [negate.run({"x": [number]})["y"] for number in range(50)]
    del negate
    gc.collect()
    assert [y.item() for y in outputs] == [-number for number in range(50)]


def test_an_input_is_let_go_when_the_run_returns() -> None:
    x, negate = np.ones(3, "f4"), predictor(unary("Neg"))
    before = sys.getrefcount(x)
    for _ in range(100):
        negate.run({"x": x})
        assert sys.getrefcount(x) == before
    with fails("invalid_input", "priority"):
        negate.run({"x": x}, priority="urgent")  # type: ignore[arg-type]
    gc.collect()  # The traceback holds the arguments.
    assert sys.getrefcount(x) == before


@pytest.mark.parametrize("op", ["Identity", "Flatten"])
def test_an_output_never_shares_the_buffer_of_an_input(op: str) -> None:
    model, x, kept = predictor(unary(op)), np.zeros((1, 1), "f4"), []
    for number in range(3):
        x[:] = number
        kept.append(model.run({"x": x})["y"])
    assert [y.item() for y in kept] == [0, 1, 2]
    input_alive = weakref.ref(x)
    del x
    eventually(lambda: input_alive() is None)
