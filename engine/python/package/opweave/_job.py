"""The arguments and the result of a bulk job."""

import hashlib
import os
import pathlib
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from opweave import _opweave
from opweave._graph import Graph
from opweave._plugin import Path


@dataclass(frozen=True)
class JobReport:
    """A job's counts of records. They include what earlier runs have left in its folder."""

    written: int
    rejected: int
    resumed: int
    """How many of both were done by earlier runs."""


def paths(data: Path | Iterable[Path]) -> list[str]:
    if hasattr(data, "shape"):
        raise TypeError(f"data must name files, not be a {type(data).__name__}; save it as Parquet")
    return [os.fspath(it) for it in ([data] if isinstance(data, str | os.PathLike) else data)]


def output(path: Path) -> str:
    """`pathlib` drops the `/` that marks a folder."""
    return os.fspath(path) + ("/" if isinstance(path, pathlib.Path) and not path.suffix else "")


def columns(given: Mapping[str, str | Iterable[str]]) -> list[tuple[str, str]]:
    return [(name, it if isinstance(it, str) else ",".join(it)) for name, it in given.items()]


def check_count(name: str, count: int | None) -> int | None:
    if count is not None and not (isinstance(count, int) and 0 < count < 1 << 32):
        raise _opweave.error("invalid_input", f"{name} must be a number from 1 up, not {count!r}")
    return count


def identity(graph: str | Graph) -> str:
    """A hash of a graph that was built in code, whose file is gone once it has been planned."""
    if isinstance(graph, str):
        return ""
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory() as folder:
        graph.save(os.path.join(folder, "graph.toml"))
        for file in sorted(pathlib.Path(folder).iterdir()):
            digest.update(file.read_bytes())
    return digest.hexdigest()
