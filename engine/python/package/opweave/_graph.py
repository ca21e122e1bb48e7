"""Building a pipeline in code."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from opweave._arrays import ENGINE_TYPES, natural
from opweave._operator import definition_of

# A constant with more elements goes into a file of its own.
_MOST_INLINE = 64


@dataclass(frozen=True)
class _Model:
    path: Path


class Graph:
    """A pipeline. Give it to `Predictor`, or `save` it for the command and the other languages.

    Each method that adds a value returns its name, for later nodes to read.
    """

    def __init__(self) -> None:
        self._outputs: dict[str, str] = {}
        self._tables: dict[str, dict[str, Any]] = {"inputs": {}, "constants": {}, "nodes": {}}
        self._operators: list[Any] = []

    def input(
        self, name: str, dtype: DTypeLike, shape: Iterable[int | str | None] | None = None
    ) -> str:
        """Adds an input of a NumPy type, or of one as a pipeline file spells it, such as `"f32"`.

        Each size is a number, a name, or `None` for any. Without a shape it may have any rank.
        """
        sizes = None if shape is None else ["?" if size is None else size for size in shape]
        return self._add("inputs", name, {"type": _type_name(dtype), "shape": sizes})

    def constant(self, name: str, value: Any) -> str:
        """Adds a copy of an array. Python's own floats become `f32`, and its integers `i64`."""
        return self._add("constants", name, natural(value).copy())

    def node(
        self,
        name: str,
        operator: Any,
        inputs: Sequence[str | None] | Mapping[str, str] = (),
        attrs: Mapping[str, Any] | None = None,
        *,
        outputs: int | None = None,
        opset: int | None = None,
        device: str | None = None,
    ) -> str:
        """Adds a node. Its outputs after the first are `NAME.1` and so on, or `NAME.PORT`.

        Args:
            name: The node's name.
            operator: Its name, such as `"MatMul"`, or an operator that is written in Python.
            inputs: The values that it reads, in the order of its ports or by their names.
            attrs: Its attributes. A `Path` stands for that file's content.
            outputs: How many it has, if some are optional or variadic.
            opset: The version of the operator's domain, in place of the newest.
            device: Where it runs, in place of the predictor's device.
        """
        definition = definition_of(operator)
        if not (definition or isinstance(operator, str)):
            raise TypeError(f"{operator!r} is neither an operator nor the name of one")
        node = {
            "op": definition.full_name if definition else operator,
            "inputs": _sources(inputs),
            "attrs": {key: _kept(value) for key, value in attrs.items()} if attrs else None,
        }
        self._add("nodes", name, node | {"outputs": outputs, "opset": opset, "device": device})
        if definition and operator not in self._operators:
            self._operators.append(operator)
        return name

    def model(
        self,
        name: str,
        path: str | os.PathLike[str],
        inputs: Sequence[str | None] | Mapping[str, str] = (),
        *,
        device: str | None = None,
    ) -> str:
        """Adds an ONNX model or a pipeline file as a node, whose ports are its own."""
        model = path if str(path).startswith("hf://") else _Model(Path(path).absolute())
        node = {"model": model, "inputs": _sources(inputs), "device": device}
        return self._add("nodes", name, node)

    def output(self, name: str, source: str | None = None) -> None:
        """Returns a value from each run, under its own name or, with `source`, under another."""
        if name in self._outputs:
            raise ValueError(f"the graph already has an output `{name}`")
        self._outputs[name] = source or name

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.toml` file. Large constants and `bytes` go beside it, as `NAME.toml.1.npy`."""
        if Path(path).suffix != ".toml":
            raise ValueError(f"the name of a pipeline must end in .toml, unlike {os.fspath(path)}")
        writer = _Writer(Path(path))
        lines = ["version = 1", f"outputs = {writer.value(self._outputs)}"]
        for title, write in ("inputs", writer.value), ("constants", writer.constant):
            lines += ["", f"[{title}]"] if self._tables[title] else []
            lines += [f"{_key(key)} = {write(it)}" for key, it in self._tables[title].items()]
        for name, node in self._tables["nodes"].items():
            lines += ["", f"[nodes.{_key(name)}]", *writer.entries(node)]
        Path(path).write_text("\n".join(lines) + "\n", encoding="utf-8")

    def __copy__(self) -> Graph:
        other = Graph()
        other._outputs, other._operators = dict(self._outputs), list(self._operators)
        other._tables = {title: dict(table) for title, table in self._tables.items()}
        return other

    def _add(self, title: str, name: str, entry: object) -> str:
        if not isinstance(name, str):
            raise TypeError(f"the first argument must be a name, not {name!r}")
        if any(name in table for table in self._tables.values()):
            raise ValueError(f"the graph already has a value `{name}`")
        self._tables[title][name] = entry
        return name


class _Writer:
    """Spells values in TOML, and writes the files that they need."""

    def __init__(self, path: Path) -> None:
        self._path, self._files = path, 0

    def entries(self, table: Mapping[str, Any]) -> list[str]:
        return [f"{_key(key)} = {self.value(it)}" for key, it in table.items() if it is not None]

    def constant(self, array: np.ndarray[Any, Any]) -> str:
        if array.dtype == object or (array.size <= _MOST_INLINE and array.dtype != np.uint64):
            return self.value(array)
        np.save(path := self._new_file("npy"), array)
        return self.value(path)

    def value(self, value: Any) -> str:
        match value.item() if isinstance(value, np.generic) else value:
            case float(number):
                return repr(number)
            case bool() | int() | str() as plain:
                return json.dumps(plain, ensure_ascii=False).replace("\x7f", "\\u007f")
            case list() | tuple() | range():
                return f"[{', '.join(map(self.value, value))}]"
            case dict():
                return f"{{ {', '.join(self.entries(value))} }}"
            case np.ndarray():
                items = [it.decode() if isinstance(it, bytes) else it for it in value.flat]
                dtype = _type_name(value.dtype)
                return self.value({"type": dtype, "shape": value.shape, "value": items})
            case bytes():
                (path := self._new_file("bin")).write_bytes(value)
                return self.value(path)
            case Path():
                return self.value({"file": self._relative(value)})
            case _Model(path):
                return self.value(self._relative(path))
        raise TypeError(f"a pipeline cannot hold a {type(value).__name__}")

    def _new_file(self, extension: str) -> Path:
        self._files += 1
        return self._path.absolute().with_name(f"{self._path.name}.{self._files}.{extension}")

    def _relative(self, path: Path) -> str:
        """A file in the pipeline's folder moves with it."""
        folder = self._path.absolute().parent
        return str(path.relative_to(folder) if path.is_relative_to(folder) else path)


def _key(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else _Writer(Path()).value(name)


def _kept(value: Any) -> Any:
    """An attribute that later changes to the value, or to the current folder, do not reach."""
    if isinstance(value, list | tuple):
        return [_kept(item) for item in value]
    return Path(value).absolute() if isinstance(value, os.PathLike) else copy.copy(value)


def _sources(inputs: Sequence[str | None] | Mapping[str, str]) -> list[str] | dict[str, str]:
    if isinstance(inputs, Mapping):
        return dict(inputs)
    return [inputs] if isinstance(inputs, str) else ["" if it is None else it for it in inputs]


def _type_name(dtype: Any) -> str:
    if isinstance(dtype, str) and not dtype.startswith(("float", "int", "uint")):
        return dtype
    if (found := np.dtype(dtype)).kind in "OSTU":
        return "string"
    if name := ENGINE_TYPES.get(found.newbyteorder("=")):
        return name
    raise TypeError(f"a tensor cannot have elements of {found}")
