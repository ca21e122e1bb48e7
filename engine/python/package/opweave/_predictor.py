"""Predictors, which can be made again in another process."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from opweave import _engine, _opweave
from opweave._arrays import SupportsDLPack, numpy_type, to_output, to_value
from opweave._files import Files
from opweave._plugin import Plugin

if TYPE_CHECKING:
    from opweave._opweave import _Description

_Path = str | os.PathLike[str]
_Input = ArrayLike | SupportsDLPack | Sequence[Any] | Mapping[Any, Any] | None


@dataclass(frozen=True)
class ValueInfo:
    """What is known of an input or an output before any run."""

    name: str
    dtype: np.dtype[Any] | None
    """`object` for strings, and `None` if it is unknown. In a container, that of the values."""
    shape: tuple[int | str | None, ...] | None
    """Each size is a number, a name, or `None` for any. `None` for any rank or a container."""
    containers: tuple[str, ...] = ()
    """What is around the elements, from the outside in: `"optional"`, `"sequence"` or `"map"`."""
    key_dtype: np.dtype[Any] | None = None
    """That of a map's keys, if it is known."""


class _Recipe(TypedDict):
    """The arguments of a predictor."""

    graph: str
    plugins: list[tuple[str, _engine.Options]]
    math_threads: int | None
    device: str | None
    seed: int


class Predictor:
    """A planned graph. Many threads may run it at once."""

    _recipe: _Recipe
    # With the engine that it is for. An unpickled predictor has neither until it is used.
    _planned: tuple[_opweave.Engine, _opweave.Predictor] | None = None
    _files: Files | None = None
    # For each plugin's path: the options that a pickle leaves out.
    _secrets: Mapping[str, list[str]] = {}
    # For each plugin's path: whether it was asked to be isolated.
    _isolated: Mapping[str, bool | None] = {}
    # In a pickle: those of the files that it was made from.
    _digests: list[str] | None = None

    def __init__(
        self,
        graph: _Path,
        plugins: Iterable[_Path | Plugin | tuple[_Path, Mapping[str, str]]] = (),
        *,
        math_threads: int | None = None,
        device: str | None = None,
        seed: int = 0,
    ) -> None:
        """Reads and plans a graph.

        Args:
            graph: A `.toml` pipeline or an `.onnx` model, which may be `hf://OWNER/REPO/FILE`.
            plugins: Libraries to load first. Each is a path, a path and its options, or a `Plugin`.
            math_threads: How many threads one operator may keep busy.
            device: `"cpu"`, `"cuda"` or `"cuda:N"`, in place of `OPWEAVE_DEVICE`.
            seed: What the seeds that operators see are derived from.
        """
        if isinstance(plugins, str | os.PathLike | Mapping | Plugin):
            raise TypeError("plugins must be a list of paths, (path, options) pairs or Plugins")
        if not isinstance(graph, str | os.PathLike):
            raise TypeError(
                f"graph must be the path of a .onnx or .toml file, not {type(graph).__name__};"
                " save a model that is in memory to a file first"
            )
        graph = os.fspath(graph)
        libraries = [_to_plugin(plugin) for plugin in plugins]
        self._isolated = {_absolute(plugin.path): plugin.isolated for plugin in libraries}
        self._recipe = _Recipe(
            graph=graph if graph.startswith("hf://") else _absolute(graph),
            plugins=[(_absolute(plugin.path), dict(plugin.options or {})) for plugin in libraries],
            math_threads=math_threads,
            device=device,
            seed=seed,
        )
        self._plan()

    @property
    def inputs(self) -> tuple[ValueInfo, ...]:
        """The inputs that a run must be given, and those of an optional type."""
        return _describe(self._native().inputs())

    @property
    def outputs(self) -> tuple[ValueInfo, ...]:
        """The outputs that a run returns, as far as they can be inferred."""
        return _describe(self._native().outputs())

    def run(
        self,
        inputs: Mapping[str, _Input],
        *,
        timeout: float | None = None,
        priority: Literal["low", "normal", "high"] = "normal",
    ) -> dict[str, Any]:
        """Runs the graph without the GIL, and returns its outputs.

        A tensor is an array, a sequence a list, a map a dict, and an empty optional `None`.

        Args:
            inputs: A value for each name. Arrays must not change during the run.
            timeout: After how many seconds the run is cancelled and fails.
            priority: Its priority among the engine's ready work.

        Raises:
            Error: If an input is wrong, an operator fails or the time runs out.
        """
        native, outputs = self._native(), None
        is_main_thread = threading.get_ident() == _engine.main_thread
        if type(inputs) is dict:
            outputs = native.run(inputs, False, timeout, priority, is_main_thread)
        if outputs is None:
            outputs = native.run(_prepare(native, inputs), True, timeout, priority, is_main_thread)
        for name, value in (outputs := outputs or {}).items():
            if type(value) is not np.ndarray:
                outputs[name] = to_output(name, value)
        return outputs

    def clone(self) -> Predictor:
        """One that shares the plan and the weights, and whose ordered state starts anew."""
        native = self._native().clone()
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), _planned=(_engine.current, native))
        return clone

    def __copy__(self) -> Predictor:
        return self.clone()

    def __deepcopy__(self, memo: object) -> Predictor:
        return self.clone()

    def __getstate__(self) -> dict[str, object]:
        # Unpickling reads no file: a `multiprocessing` pool would hang if that failed.
        plugins = [
            (path, {k: v for k, v in options.items() if k not in self._secrets.get(path, ())})
            for path, options in self._recipe["plugins"]
        ]
        return vars(self) | {
            "_recipe": self._recipe | {"plugins": plugins},
            "_planned": None,
            "_files": None,
            "_digests": self._files.digests if self._files else self._digests,
        }

    def __repr__(self) -> str:
        return f"<opweave.Predictor of {self._recipe['graph']}>"

    def _native(self) -> _opweave.Predictor:
        if (planned := self._planned) and planned[0] is _engine.current:
            return planned[1]
        with _engine.lock:
            return self._planned_here() or self._inherit() or self._plan()

    def _planned_here(self) -> _opweave.Predictor | None:
        planned = self._planned
        return planned[1] if planned and planned[0] is _engine.current else None

    def _inherit(self) -> _opweave.Predictor | None:
        """In a forked child: the parent's predictor, whatever has become of its files."""
        if self._planned is None:
            return None
        engine, inherited = _engine.get(), self._planned[1]
        try:
            native = engine.inherit(inherited, _engine.fork_number)
        except _opweave.Error:
            self._load_plugins()  # One has failed to start here, and this raises the cause.
            native = engine.inherit(inherited, _engine.fork_number)
        self._planned = engine, native
        return native

    def _plan(self) -> _opweave.Predictor:
        engine, recipe = _engine.get(), self._recipe
        self._load_plugins()
        native, paths = engine.predictor(
            recipe["graph"], recipe["math_threads"], recipe["device"], recipe["seed"]
        )
        files = Files([*map(_absolute, paths), *(path for path, _ in recipe["plugins"])])
        if self._digests is not None:
            files.check(self._digests)
        self._planned, self._files = (engine, native), files
        return native

    def _load_plugins(self) -> None:
        plugins, secrets = [], {}
        for path, given in self._recipe["plugins"]:
            withheld = [name for name in self._secrets.get(path, ()) if name not in given]
            isolated = self._isolated.get(path)
            options, secrets[path] = _engine.load_plugin(path, given, withheld, isolated)
            plugins.append((path, options))
        self._secrets, self._recipe["plugins"] = secrets, plugins


def _to_plugin(given: _Path | Plugin | tuple[_Path, Mapping[str, str]]) -> Plugin:
    if isinstance(given, Plugin):
        return given
    return Plugin(*given) if isinstance(given, tuple) else Plugin(given)


def _prepare(native: _opweave.Predictor, inputs: Mapping[str, _Input]) -> dict[str, object]:
    if not hasattr(inputs, "items"):
        raise TypeError(f"inputs must map names to arrays, not be a {type(inputs).__name__}")
    return {name: to_value(name, given, native.input_types(name)) for name, given in inputs.items()}


def _absolute(path: _Path) -> str:
    """Unlike `os.path.abspath`, this keeps the meaning of `..` after a link."""
    return os.fspath(path) if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _describe(descriptions: list[_Description]) -> tuple[ValueInfo, ...]:
    def describe(name: str, types: list[str], shape: list[int | str | None] | None) -> ValueInfo:
        containers = tuple(kind for kind in types if kind in ("optional", "sequence", "map"))
        key, value = ["", "", *types[len(containers) :]][-2:]
        sizes = None if shape is None else tuple(shape)
        return ValueInfo(name, numpy_type(value), sizes, containers, numpy_type(key))

    return tuple(describe(*description) for description in descriptions)
