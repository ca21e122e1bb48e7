"""Reading an operator's ports and attributes from its annotations."""

from __future__ import annotations

import os
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import numpy as np

from opweave._arrays import ENGINE_TYPES, to_array, to_output
from opweave._opweave import error

# The ABI's kinds of attribute.
_CODES: dict[type, int] = {int: 1, float: 2, str: 3, bytes: 3, np.ndarray: 4, bool: 5}
_LIST = 256


@dataclass(frozen=True)
class Port:
    name: str
    types: list[str]
    optional: bool = False
    variadic: bool = False


@dataclass(frozen=True)
class Attribute:
    name: str
    element: type
    container: Callable[[Any], object] | None
    required: bool
    code: int
    is_file: bool
    lowered_default: object
    choices: tuple[object, ...]
    length: int | None

    def from_engine(self, value: Any) -> object:
        items = [_element(item, self.element) for item in (value if self.container else [value])]
        if self.choices and any(item not in self.choices for item in items):
            allowed = ", ".join(map(repr, self.choices))
            raise error("invalid_input", f"attribute `{self.name}` must be one of {allowed}")
        if self.length not in (None, len(items)):
            raise error("invalid_input", f"attribute `{self.name}` needs {self.length} elements")
        return self.container(items) if self.container else items[0]


def input_port(parameter: Parameter, hint: object) -> Port:
    if parameter.default not in (None, Parameter.empty):
        raise TypeError(
            f"the input `{parameter.name}` may default only to None;"
            " to make it an attribute, put `*` before it"
        )
    variadic = parameter.kind is Parameter.VAR_POSITIONAL
    dtypes = _types(hint, f"the input `{parameter.name}`", "; attributes come after `*`")
    return Port(parameter.name, dtypes, variadic or parameter.default is None, variadic)


def output_ports(hint: object) -> tuple[list[Port], bool]:
    """Also says whether they are returned as a tuple."""
    if hint is type(None):
        return [], False
    if is_named_tuple(hint):
        fields = typing.get_type_hints(hint).items()
        return [Port(name, _types(it, f"the output `{name}`")) for name, it in fields], True
    if hint is not tuple and typing.get_origin(hint) is not tuple:
        return [Port("y", _types(hint, "the result"))], False
    items = typing.get_args(hint) or (Any, ...)
    if items[-1] is ...:
        return [Port("y", _types(items[0], "the result"), variadic=True)], True
    return [Port(f"y{at}", _types(it, f"output {at}")) for at, it in enumerate(items)], True


def is_named_tuple(hint: object) -> bool:
    return isinstance(hint, type) and hasattr(hint, "_fields")


def attribute(parameter: Parameter, hint: object) -> Attribute:
    name, default = parameter.name, parameter.default
    if hint is Any and default is not None and default is not Parameter.empty:
        hint = type(default)
        if hint in (list, tuple) and default:
            hint = types.GenericAlias(hint, (type(default[0]), ...))
    options = _options(hint)
    element: Any = options[0] if len(options) == 1 else None
    origin, items, container = typing.get_origin(element), typing.get_args(element), None
    if origin in (list, tuple, Sequence) and len({*items} - {...}) == 1:
        element, container = items[0], tuple if origin is tuple else list
    length = len(items) if container is tuple and ... not in items else None
    choices = typing.get_args(element) if typing.get_origin(element) is typing.Literal else ()
    element = type(choices[0]) if choices else element
    element = np.ndarray if _is_array(element) else element
    if element not in _CODES:
        raise TypeError(
            f"the attribute `{name}` must be annotated as int, float, bool, str, bytes, NDArray"
            " or a list of one of these"
        )
    required = default is Parameter.empty
    # The engine shows plain defaults. The others are left to Python.
    is_plain = not required and container is None and type(default) is element is not np.ndarray
    code = _CODES[element] | (_LIST if container else 0)
    shown = to_attr(name, default) if is_plain else None
    return Attribute(
        name, element, container, required, code, element is bytes, shown, choices, length
    )


def to_attr(name: str, value: Any) -> object:
    """An attribute for the native module. A `Path` stands for the file's content."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | int | float | bytes):
        return value
    if isinstance(value, str):
        return value.encode("utf-8", "surrogateescape")
    if isinstance(value, os.PathLike):
        with open(value, "rb") as file:
            return file.read()
    if isinstance(value, list | tuple | range):
        return [to_attr(name, item) for item in value]
    if isinstance(value, np.ndarray):
        return to_array(f"attribute `{name}`", value)
    raise TypeError(f"the attribute `{name}` cannot be a {type(value).__name__}")


def undeclared(value: Any) -> object:
    """An attribute that goes to `**attrs`."""
    if isinstance(value, list):
        return [undeclared(item) for item in value]
    if isinstance(value, bytes):
        return _element(value, str)
    return value if isinstance(value, int | float) else _element(value, np.ndarray)


def _element(value: Any, wanted: type) -> object:
    if wanted is str:
        return value.decode("utf-8", "surrogateescape")
    return to_output("attribute", value) if wanted is np.ndarray else wanted(value)


def _options(hint: object) -> list[Any]:
    """The members of a union, without `None`."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return [it for it in (typing.get_args(hint) if is_union else [hint]) if it is not type(None)]


def _is_array(hint: object) -> bool:
    origin = typing.get_origin(hint) or hint
    return origin is np.ndarray or getattr(origin, "__name__", "") == "NDArray"


def _types(hint: object, what: str, advice: str = "") -> list[str]:
    """The engine's names for the element types that an annotation allows. Empty allows all."""
    scalars: list[Any] = []
    for option in _options(hint):
        if option is not Any and not _is_array(option):
            raise TypeError(f"{what} must be annotated as an NDArray, not as {option}{advice}")
        scalar = (typing.get_args(option) or [Any])[-1]
        if typing.get_origin(scalar) is np.dtype:
            scalar = typing.get_args(scalar)[0]
        scalars += getattr(scalar, "__constraints__", None) or _options(scalar)
    names: list[str] = []
    for scalar in scalars:
        scalar = getattr(scalar, "__bound__", None) or scalar
        scalar = typing.get_origin(scalar) or scalar
        if scalar is Any or isinstance(scalar, typing.TypeVar):
            return []
        if scalar in (np.str_, np.bytes_, np.object_, str, bytes, object):
            scalar = np.object_
        found = [name for dtype, name in ENGINE_TYPES.items() if np.issubdtype(dtype, scalar)]
        if not found:
            raise TypeError(f"{what} cannot have elements of {scalar}")
        names += found
    return names
