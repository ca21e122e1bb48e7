"""Arrays, lists and dicts to the native module's values, and back."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np
from numpy.ma import MaskedArray, is_masked
from numpy.typing import NDArray

from opweave._opweave import GpuArray, Offer, error

if TYPE_CHECKING:
    from typing_extensions import CapsuleType

    from opweave._opweave import _Output, _Value

_BY_WIDTH = [np.dtype(kind + size) for kind in "iu" for size in "1248"]
_BY_WIDTH += [np.dtype("f" + size) for size in "248"]
# NumPy's type for each of the engine's.
_DTYPES: dict[str, np.dtype[Any]] = {
    **{f"{dtype.kind}{8 * dtype.itemsize}": dtype for dtype in _BY_WIDTH},
    "bf16": np.dtype(np.float32),
    "bool": np.dtype(bool),
    "string": np.dtype(object),
}
ENGINE_TYPES = {dtype: name for name, dtype in _DTYPES.items() if name != "bf16"}
# For each narrow type: its name in ml_dtypes, and a type of NumPy's own that holds its values.
_NARROW = {
    "i4": ("int4", "i8"),
    "u4": ("uint4", "u8"),
    "i2": ("int2", "i8"),
    "u2": ("uint2", "u8"),
    "f8e4m3fn": ("float8_e4m3fn", "f32"),
    "f8e4m3fnuz": ("float8_e4m3fnuz", "f32"),
    "f8e5m2": ("float8_e5m2", "f32"),
    "f8e5m2fnuz": ("float8_e5m2fnuz", "f32"),
    "f8e8m0": ("float8_e8m0fnu", "f32"),
    "f4e2m1": ("float4_e2m1fn", "f32"),
}
_DLPACK_VERSION = (1, 0)
_DLPACK_CUDA = 2
# Any bytes survive the way out and back in.
_UTF8 = ("utf-8", "surrogateescape")


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


def numpy_type(dtype: str) -> np.dtype[Any] | None:
    """The type of the arrays that stand for tensors of the engine's type, if there is one."""
    if dtype not in _NARROW:
        return _DTYPES.get(dtype)
    try:
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, _NARROW[dtype][0])
        return np.dtype(scalar)
    except (AttributeError, ImportError):
        return None


def to_value(name: str, given: Any, types: list[str]) -> _Value:
    """What to pass for an input that has these of the engine's types, from the outside in."""
    try:
        return None if given is None else _value(given, types)
    except (BufferError, OverflowError, TypeError, ValueError) as cause:
        raise error("invalid_input", f"input `{name}`: {cause}") from cause


def to_array(
    what: str, given: Any, types: Sequence[str] = (), kind: str = "invalid_input"
) -> _Value:
    """What to pass for a tensor that nothing converts later. An array keeps its type.

    Python's own numbers get the first of `types` that can hold their kind.
    """
    try:
        if hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray):
            return _capsule(given)
        array = natural(given, types)
        return _value(array, ["string" if array.dtype == object else "a tensor"])
    except (BufferError, OverflowError, TypeError, ValueError) as cause:
        raise error(kind, f"{what}: {cause}") from None


def natural(given: Any, types: Sequence[str] = ()) -> NDArray[Any]:
    """An array, with strings as objects. Python's numbers become `f32` or `i64` by default."""
    if not isinstance(
        given, np.ndarray | np.generic | list | tuple | range | int | float | str | bytes
    ):
        if not hasattr(given, "__array__"):
            found = "None" if given is None else f"a {type(given).__name__}"
            raise TypeError(f"it must be an array, not {found}")
        given = np.asarray(given)
    if isinstance(given, np.ndarray) and given.dtype.kind not in "STU":
        return given
    array = np.asarray(given)
    if array.dtype.kind in "OSTU":
        return np.asarray(given, dtype=object)
    if isinstance(given, np.generic) or (isinstance(given, list | tuple) and _holds_arrays(given)):
        return array
    usual = np.dtype(np.float32) if array.dtype == np.float64 else array.dtype
    allowed = [_DTYPES[name] for name in types]
    kinds = {"f": "f", "i": "iuf", "u": "uif"}.get(usual.kind, "") if array.size else "fiubO"
    fitting = [dtype for kind in kinds for dtype in allowed if dtype.kind == kind]
    return np.asarray(given, usual if usual in allowed or not fitting else fitting[0])


def _holds_arrays(items: Sequence[Any]) -> bool:
    return bool(items) and isinstance(items[0], np.ndarray | np.generic)


def to_output(name: str, value: _Output) -> Any:
    """An output as an array, a list, a dict or `None`."""
    if value is None or isinstance(value, dict | GpuArray):
        return value
    if isinstance(value, list):
        are_maps = bool(value) and type(value[0]) is dict
        return value if are_maps else [to_output(name, item) for item in value]
    if not isinstance(value, tuple):
        return np.from_dlpack(Offer(value))
    if isinstance(value[0], list):
        shape, strings = value
        return np.array([string.decode(*_UTF8) for string in strings], object).reshape(shape)
    narrow, bits = value
    if (dtype := numpy_type(narrow)) is None:
        why = f"output `{name}` is {narrow}, which NumPy lacks; `pip install --upgrade ml_dtypes`"
        raise error("unsupported", why)
    return np.from_dlpack(Offer(bits)).view(dtype)


def _value(given: Any, types: list[str]) -> _Value:
    dtype = types[0]
    if dtype == "sequence":
        return _sequence(given, types[1:])
    if dtype == "map":
        return _map(given, *types[1:])
    if isinstance(given, MaskedArray) and is_masked(given):
        raise ValueError("a tensor cannot have masked elements; fill them first")
    if dtype == "string":
        return _strings(np.asarray(given, dtype=object))
    if isinstance(given, np.ndarray):
        return _numbers(given, dtype)
    if hasattr(given, "__dlpack__"):
        return _capsule(given)
    if isinstance(given, list | tuple | range | int | float):
        wanted = _DTYPES[_NARROW[dtype][1] if dtype in _NARROW else dtype]
        return _numbers(_from_list(given, wanted), dtype)
    return _numbers(np.asarray(given), dtype)


def _sequence(given: Any, types: list[str]) -> _Value:
    if not isinstance(given, Sequence) or isinstance(given, str | bytes):
        raise TypeError(f"a sequence must be a list, not {type(given).__name__}")
    items = []
    for index, item in enumerate(given):
        try:
            items.append(_value(item, types))
        except (BufferError, OverflowError, TypeError, ValueError) as cause:
            raise ValueError(f"item {index}: {cause}") from cause
    return items


def _map(given: Any, key_type: str, value_type: str) -> _Value:
    if isinstance(given, list | tuple):
        if len(given) != 1:
            raise ValueError(f"a run takes one dict, not a list of {len(given)}")
        given = given[0]
    if not isinstance(given, Mapping):
        raise TypeError(f"a map must be a dict, not {type(given).__name__}")
    try:
        keys = _value(
            [*given] if key_type == "string" else [*map(operator.index, given)], [key_type]
        )
    except TypeError as cause:
        raise TypeError(f"the keys must be {key_type}: {cause}") from cause
    return {"keys": keys, "values": _value(list(given.values()), [value_type])}


def _strings(array: NDArray[Any]) -> _Value:
    strings = [item.encode(*_UTF8) if isinstance(item, str) else item for item in array.flat]
    for index, item in enumerate(strings):
        if not isinstance(item, bytes):
            raise TypeError(f"element {index} must be str or bytes, not {type(item).__name__}")
    return list(array.shape), strings


def _from_list(given: Any, wanted: np.dtype[Any]) -> NDArray[Any]:
    """Python's numbers have no width, and its integers also serve as floats."""
    array = np.asarray(given)
    if array.size == 0:
        return array.astype(wanted)
    if wanted.kind == "f" and array.dtype.kind in "iuf" and array.dtype != wanted:
        return array.astype(np.float64, copy=False)
    if wanted.kind in "iu" and array.dtype.kind in "fO":
        # NumPy makes floats or objects of integers that do not all fit int64.
        exact = np.asarray(given, dtype=object)
        if all(isinstance(item, Integral) for item in exact.flat):
            return exact.astype(wanted)
    return array


def _numbers(array: NDArray[Any], dtype: str) -> CapsuleType | GpuArray:
    if dtype == "bf16" and array.dtype.name in ("float32", "bfloat16"):
        array = array.astype(np.float64)
    if dtype in _NARROW and array.dtype.name == _NARROW[dtype][0]:
        array = array.astype(_DTYPES[_NARROW[dtype][1]])
    if array.dtype.kind not in "biuf":
        raise TypeError(f"an array of {array.dtype} cannot serve as {dtype}")
    try:
        return _capsule(array)
    except BufferError:
        # DLPack has neither byte order nor strides of part of an element.
        return _capsule(array.astype(array.dtype.newbyteorder("="), order="C"))


def _capsule(producer: Any) -> CapsuleType | GpuArray:
    if isinstance(producer, GpuArray):
        return producer
    place = getattr(producer, "__dlpack_device__", None)
    # The engine reads a GPU's tensor on the default stream, so the producer makes that one wait.
    stream = {"stream": 1} if place and place()[0] == _DLPACK_CUDA else {}
    try:
        capsule = producer.__dlpack__(max_version=_DLPACK_VERSION, **stream)
    except TypeError:  # It is from before DLPack 1.0.
        capsule = producer.__dlpack__(**stream)
    return cast("CapsuleType", capsule)
