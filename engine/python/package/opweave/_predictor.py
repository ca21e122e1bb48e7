"""Predictors, which can be made again in another process."""

from __future__ import annotations

import copy
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from opweave import _engine, _job, _loop, _opweave
from opweave._arrays import SupportsDLPack, numpy_type, to_output, to_value
from opweave._files import Files
from opweave._graph import Graph
from opweave._job import JobReport
from opweave._operator import Definition
from opweave._plugin import AnyPlugin, Path, Plugin, absolute, load_plugin, understand

if TYPE_CHECKING:
    from opweave._opweave import _Description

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

    graph: str | Graph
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
    _replaceable: frozenset[str] = frozenset()
    # The functions and classes among its plugins.
    _operators: Sequence[Callable[..., Any]] = ()
    _only_outputs: list[str] | None = None
    _device_outputs: Sequence[str] = ()
    _max_batch = 1
    # In a pickle: those of the files that it was made from.
    _digests: list[str] | None = None

    def __init__(
        self,
        graph: Path | Graph,
        plugins: Iterable[AnyPlugin] = (),
        *,
        outputs: Iterable[str] | None = None,
        math_threads: int | None = None,
        device: str | None = None,
        device_outputs: Iterable[str] = (),
        max_batch: int = 1,
        seed: int = 0,
    ) -> None:
        """Reads and plans a graph.

        Args:
            graph: A `Graph`, or a `.toml` or `.onnx` file, which may be `hf://OWNER/REPO/FILE`.
            plugins: What to load first. Each is a path, a path and its options, a `Plugin`, or an
                operator that is written in Python.
            outputs: Return only these, and leave out the nodes that they do not need. A name may
                also be that of a value inside the graph.
            math_threads: How many threads one operator may keep busy.
            device: `"cpu"`, `"cuda"` or `"cuda:N"`, in place of `OPWEAVE_DEVICE`.
            device_outputs: The outputs that stay on a GPU, as `GpuArray`s. A name that ends in `*`
                stands for all that start so.
            max_batch: Joins concurrent runs along their first axis, into batches of up to so many
                rows. The graph's rows must be independent.
            seed: What the seeds that operators see are derived from.
        """
        if isinstance(plugins, str | Mapping) or not isinstance(plugins, Iterable):
            raise TypeError("plugins must be a list of paths, (path, options) pairs or Plugins")
        for name, names in ("outputs", outputs), ("device_outputs", device_outputs):
            if isinstance(names, str) or not isinstance(names, Iterable | None):
                raise TypeError(f"{name} must be a list of names")
        if not isinstance(max_batch, int) or not 0 < max_batch < 1 << 32:
            why = f"max_batch must be a number of rows from 1 up, not {max_batch!r}"
            raise _opweave.error("invalid_input", why)
        self._max_batch = max_batch
        if isinstance(graph, Graph):
            graph, plugins = copy.copy(graph), [*plugins, *graph._operators]
        elif isinstance(graph, str | os.PathLike):
            graph = os.fspath(graph) if os.fspath(graph).startswith("hf://") else absolute(graph)
        else:
            raise TypeError(
                f"graph must be the path of a .onnx or .toml file, not {type(graph).__name__};"
                " save a model that is in memory to a file first"
            )
        understood = [understand(plugin) for plugin in plugins]
        libraries = [it for it in understood if isinstance(it, Plugin)]
        self._operators = _distinct([it for it in understood if isinstance(it, Definition)])
        self._only_outputs = None if outputs is None else list(outputs)
        self._device_outputs = list(device_outputs or ())
        self._replaceable = frozenset(absolute(it.path) for it in libraries if it.replaceable)
        self._isolated = {absolute(plugin.path): plugin.isolated for plugin in libraries}
        self._recipe = _Recipe(
            graph=graph,
            plugins=[(absolute(plugin.path), dict(plugin.options or {})) for plugin in libraries],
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
        native, outputs, thread = self._native(), None, threading.get_ident()
        is_main_thread = thread == _engine.main_thread
        if thread == _loop.thread:
            _loop.refuse_to_block("`run`", "`await predictor.run_async(...)`")
        if type(inputs) is dict:
            outputs = native.run(inputs, False, timeout, priority, is_main_thread)
        if outputs is None:
            outputs = native.run(_prepare(native, inputs), True, timeout, priority, is_main_thread)
        for name, value in (outputs := outputs or {}).items():
            if type(value) is not np.ndarray:
                outputs[name] = to_output(name, value)
        return outputs

    async def run_async(
        self,
        inputs: Mapping[str, _Input],
        *,
        timeout: float | None = None,
        priority: Literal["low", "normal", "high"] = "normal",
    ) -> dict[str, Any]:
        """Like `run`, for `asyncio`. It holds no thread. Cancelling the task cancels the run."""
        if _opweave.is_in_operator():  # Its run nests, so that it needs no free thread.
            return self.run(inputs, timeout=timeout, priority=priority)
        native = self._native()
        outputs = await _loop.outputs_of(native.start(_prepare(native, inputs), timeout, priority))
        return {
            name: value if type(value) is np.ndarray else to_output(name, value)
            for name, value in outputs.items()
        }

    def run_job(
        self,
        data: Path | Iterable[Path],
        output: Path,
        *,
        keep: str | Iterable[str] = (),
        rejects: Path | None = None,
        inputs: Mapping[str, _Input] | None = None,
        columns: Mapping[str, str | Iterable[str]] | None = None,
        batch: int | None = None,
        clones: int = 1,
        format: str | None = None,
        encoding: str | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        header: bool | None = None,
    ) -> JobReport:
        """Runs a clone on every record of a data set, and writes the results in their order.

        Args:
            data: One or more files or folders.
            output: A file, or a folder for Parquet parts, in which the same call goes on from where
                it has stopped. A folder ends in `/`, or is a `Path` without an extension.
            keep: The columns that are copied to the output.
            rejects: A file for bad records, as JSON Lines. Without it, the first one raises.
            inputs: What every batch gets whole. The data feeds the other inputs.
            columns: For an input's name, the columns that feed it, such as `"a..d"`.
            batch: The most records in a batch.
            clones: How many batches run at once.
            format, encoding, delimiter, decimal, header: How to read a file that is ambiguous.
        """
        if _opweave.is_in_operator():
            raise _opweave.error("misuse", "an operator cannot wait for a job")
        native = self._native()
        arguments = {
            "data": _job.paths(data),
            "output": _job.output(output),
            "keep": [keep] if isinstance(keep, str) else list(keep),
            "rejects": rejects,
            "columns": _job.columns(columns or {}),
            "batch": _job.check_count("batch", batch),
            "clones": _job.check_count("clones", clones),
            "format": format,
            "encoding": encoding,
            "delimiter": delimiter,
            "decimal": decimal,
            "header": header,
            "identity": _job.identity(self._recipe["graph"]),
        }
        return JobReport(*native.run_job(arguments, _prepare(native, inputs or {})))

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
        _engine.get()
        with _engine.planning:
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
            with self._own_operators():
                native = engine.inherit(inherited, _engine.fork_number)
        except _opweave.Error:
            self._load_plugins()  # One has failed to start here, and this raises the cause.
            with self._own_operators():
                native = engine.inherit(inherited, _engine.fork_number)
        self._planned = engine, native
        return native

    def _plan(self) -> _opweave.Predictor:
        engine, recipe = _engine.get(), self._recipe
        self._load_plugins()
        device = recipe["device"], list(self._device_outputs)
        how = (recipe["math_threads"], self._max_batch), device, recipe["seed"], self._only_outputs
        with self._own_operators():
            if isinstance(graph := recipe["graph"], Graph):
                native, paths = _plan_graph(graph, lambda path: engine.predictor(path, *how))
            else:
                native, paths = engine.predictor(graph, *how)
        files = Files([*map(absolute, paths), *(path for path, _ in recipe["plugins"])])
        if self._digests is not None:
            files.check(self._digests)
        self._planned, self._files = (engine, native), files
        return native

    def _load_plugins(self) -> None:
        plugins, secrets = [], {}
        for path, given in self._recipe["plugins"]:
            withheld = [name for name in self._secrets.get(path, ()) if name not in given]
            how = self._isolated.get(path), path in self._replaceable
            options, secrets[path] = _engine.load_plugin(path, given, withheld, *how)
            plugins.append((path, options))
        self._secrets, self._recipe["plugins"] = secrets, plugins

    @contextmanager
    def _own_operators(self) -> Iterator[None]:
        """Meanwhile, no other thread can give their names to other functions."""
        with _engine.naming if self._operators else nullcontext():
            for operator in self._operators:
                load_plugin(operator)
            yield


def _distinct(definitions: list[Definition]) -> list[Callable[..., Any]]:
    by_name: dict[str, Definition] = {}
    for it in definitions:
        if by_name.setdefault(it.full_name, it) is not it:
            why = f"two of its functions or classes are both {it.full_name}; give each a name"
            raise _opweave.error("invalid_input", why)
    return [it.target for it in by_name.values()]


def _plan_graph(
    graph: Graph, plan: Callable[[str], tuple[_opweave.Predictor, list[str]]]
) -> tuple[_opweave.Predictor, list[str]]:
    """Goes through a file, so that a graph means what it would if it were saved."""
    with tempfile.TemporaryDirectory() as folder:
        graph.save(path := os.path.join(folder, "graph.toml"))
        try:
            native, paths = plan(path)
        except _opweave.Error as error:
            error.message = error.message.replace(path, "the graph")
            error.args = (str(error).replace(path, "the graph"),)
            raise
    return native, [path for path in paths if not path.startswith(folder)]


def _prepare(native: _opweave.Predictor, inputs: Mapping[str, _Input]) -> dict[str, object]:
    if not hasattr(inputs, "items"):
        raise TypeError(f"inputs must map names to arrays, not be a {type(inputs).__name__}")
    return {name: to_value(name, given, native.input_types(name)) for name, given in inputs.items()}


def _describe(descriptions: list[_Description]) -> tuple[ValueInfo, ...]:
    def describe(name: str, types: list[str], shape: list[int | str | None] | None) -> ValueInfo:
        containers = tuple(kind for kind in types if kind in ("optional", "sequence", "map"))
        key, value = ["", "", *types[len(containers) :]][-2:]
        sizes = None if shape is None else tuple(shape)
        return ValueInfo(name, numpy_type(value), sizes, containers, numpy_type(key))

    return tuple(describe(*description) for description in descriptions)
