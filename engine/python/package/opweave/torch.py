"""A plugin's operators in PyTorch, so that one binary serves for training and for running."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import opweave
from opweave import _engine
from opweave._plugin import AnyPlugin

__all__ = ["operator"]

_Attrs = dict[str, Any]
_SCHEMA_TYPES = {"int": "int", "float": "float", "bool": "bool", "string": "str"}


def operator(
    plugin: AnyPlugin, name: str, *, fake: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """A function of CPU tensors, and of attributes by keyword, that runs an operator.

    It has gradients if the operator names a backward operator, and `torch.onnx.export` writes it as
    a node of that operator.

    Args:
        plugin: What to load, as for `load_plugin`.
        name: The operator's full name, such as `"audio.Snake"`.
        fake: For an operator without shape inference: takes the same arguments, and returns empty
            tensors like its outputs. Only exporting and compiling need it.
    """
    opweave.load_plugin(plugin)
    registered = _Registered(name, fake)

    def function(*inputs: Any, **attrs: Any) -> Any:
        if torch.onnx.is_in_onnx_export():
            return registered.export(inputs, attrs)
        return registered.op(*inputs, **attrs)

    return function


class _Registered:
    """An operator of `torch.library`."""

    def __init__(self, name: str, fake: Callable[..., Any] | None) -> None:
        self.name, self.info, self.given_fake = name, _engine.get().describe(name), fake
        self.op = torch.library.custom_op(
            "opweave::" + re.sub(r"\W", "_", name),
            self._run,
            mutates_args=(),
            device_types="cpu",
            schema=self._schema(),
        )
        self.op.register_fake(self._fake)
        if self.info["backward"]:
            self._add_backward(f"{name.rpartition('.')[0]}.{self.info['backward']}")

    def export(self, inputs: Sequence[Any], attrs: _Attrs) -> Any:
        like = _all(self._fake(*inputs, **attrs))
        nodes = torch.onnx.ops.symbolic_multi_out(
            "::".join(self.name.rsplit(".", 1)),
            inputs,
            _present(attrs),
            dtypes=[tensor.dtype for tensor in like],
            shapes=[tensor.shape for tensor in like],
            version=self.info["opset"],
        )
        return _one_or_all(nodes)

    def _schema(self) -> str:
        inputs, outputs = self.info["inputs"], self.info["outputs"]
        if any(variadic or types == ["string"] for _, types, _, variadic in inputs + outputs):
            raise TypeError(f"{self.name} has a variadic port or one of strings, unlike PyTorch's")
        last_required = max((at for at, port in enumerate(inputs) if not port[2]), default=-1)
        arguments = [
            f"Tensor{'?' * optional} input{at}{'=None' * (at > last_required)}"
            for at, (_, _, optional, _) in enumerate(inputs)
        ]
        attrs = [
            f"{_SCHEMA_TYPES[kind]}{'[]' * is_list}? {name}=None"
            for name, kind, is_list, _ in self.info["attrs"]
            if kind in _SCHEMA_TYPES
        ]
        results = "Tensor" if len(outputs) == 1 else f"({', '.join(['Tensor'] * len(outputs))})"
        return f"({', '.join(arguments + (['*', *attrs] if attrs else []))}) -> {results}"

    def _run(self, *inputs: Any, **attrs: Any) -> Any:
        arrays = [None if it is None else it.numpy(force=True) for it in inputs]
        results = opweave.call(self.name, *arrays, outputs=len(self.info["outputs"]), **attrs)
        return _one_or_all([torch.from_numpy(np.require(it, None, "W")) for it in _all(results)])

    def _fake(self, *inputs: Any, **attrs: Any) -> Any:
        if self.given_fake:
            return self.given_fake(*inputs, **_present(attrs))
        graph, sources = opweave.Graph(), []
        symbols: dict[str, Any] = {}
        for at, it in enumerate(inputs):
            if it is None:
                sources.append("")
                continue
            symbols |= {str(size): size for size in it.shape}
            shape = [size if type(size) is int else str(size) for size in it.shape]
            sources.append(graph.input(f"x{at}", str(it.dtype).removeprefix("torch."), shape))
        graph.node("it", self.name, sources, _present(attrs), outputs=len(self.info["outputs"]))
        for at in range(len(self.info["outputs"])):
            graph.output(f"y{at}", f"it.{at}")
        like = []
        for it in opweave.Predictor(graph).outputs:
            sizes = [symbols.get(size) if type(size) is str else size for size in it.shape or ()]
            if it.dtype is None or it.shape is None or any(size is None for size in sizes):
                raise TypeError(
                    f"{self.name} does not infer the types and shapes of its outputs; give it"
                    " inference, or pass `fake=` to opweave.torch.operator"
                )
            like.append(torch.empty(sizes, dtype=getattr(torch, it.dtype.name)))
        return _one_or_all(like)

    def _add_backward(self, name: str) -> None:
        def like_inputs(*inputs: Any, **_: Any) -> Any:
            first = inputs[: len(backward.info["outputs"])]
            return _one_or_all([it.new_empty(it.shape) for it in first])

        backward, count = _Registered(name, like_inputs), len(self.info["inputs"])
        its_attrs = {attr[0] for attr in backward.info["attrs"]}

        def remember(ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
            ctx.save_for_backward(*inputs, *_all(output))
            ctx.attrs = {k: v for k, v in (keyword_only_inputs or {}).items() if k in its_attrs}

        def differentiate(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
            found = _all(backward.op(*ctx.saved_tensors, *gradients, **ctx.attrs))
            needs = ctx.needs_input_grad[:count]
            if any(needs[len(found) :]):
                raise RuntimeError(f"{name} gives gradients only for the first {len(found)} inputs")
            return tuple(found[at] if is_needed else None for at, is_needed in enumerate(needs))

        self.op.register_autograd(differentiate, setup_context=remember)


def _present(attrs: _Attrs) -> _Attrs:
    return {name: value for name, value in attrs.items() if value is not None}


def _all(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple | list) else [results]


def _one_or_all(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
