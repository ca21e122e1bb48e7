"""Graphs, plugins and child programs for the tests."""

import os
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import opweave
import pytest
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[3]
LIBRARIES = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"
PROBE, SEARCH, TEXT, WITNESS = (
    LIBRARIES / f"libopweave_{name}.so" for name in ("probe", "search", "text", "witness")
)
# Seconds after which a test gives up on what would otherwise hang.
PATIENCE = 120

Array = NDArray[Any]

HOLD = """
inputs = { socket = { type = "i64" }, x = { type = "f32" } }
nodes.y = { op = "witness.Hold", inputs = ["socket", "x"] }
"""


def pipeline(body: str) -> str:
    """Writes a pipeline whose output is its node `y`, unless it names others."""
    outputs = "" if "outputs" in body else 'outputs.y = "y"\n'
    with tempfile.NamedTemporaryFile("w", suffix=".toml", delete=False) as file:
        file.write(f"version = 1\n{outputs}{body}")
    return file.name


def unary(op: str, dtype: str = "f32", attrs: str = "") -> str:
    """The body of a pipeline that applies one operator to `x`."""
    node = f'{{ op = "{op}", inputs = ["x"], attrs = {{ {attrs} }} }}'
    return f'inputs.x.type = "{dtype}"\nnodes.y = {node}'


def nullary(op: str, attrs: str = "") -> str:
    return f'nodes.y = {{ op = "{op}", attrs = {{ {attrs} }} }}'


def predictor(body: str, **options: Any) -> opweave.Predictor:
    return opweave.Predictor(pipeline(body), plugins=[PROBE, WITNESS], **options)


def around(operator: Any, **attrs: Any) -> opweave.Predictor:
    """A predictor that applies one operator to `x`."""
    graph = opweave.Graph()
    graph.output(graph.node("y", operator, [graph.input("x", "f32")], attrs))
    return opweave.Predictor(graph)


def fan(operator: Any, count: int) -> opweave.Predictor:
    """A predictor that sums the results of independent nodes."""
    graph = opweave.Graph()
    graph.input("x", "f32")
    graph.output(
        graph.node("y", "Sum", [graph.node(f"n{at}", operator, ["x"]) for at in range(count)])
    )
    return opweave.Predictor(graph)


class Line:
    """The test's end of a socket, on which `witness.Hold` and `witness.Spin` report."""

    def __init__(self) -> None:
        self._ours, self._theirs = socket.socketpair()
        self._ours.settimeout(PATIENCE)
        self.descriptor = self._theirs.fileno()

    def expect(self, word: str) -> None:
        assert self._ours.recv(4).decode() == word

    def let_go(self) -> None:
        self._ours.send(b".")

    def close(self) -> None:
        self._ours.close()
        self._theirs.close()


@contextmanager
def fails(kind: str, message: str) -> Iterator[None]:
    with pytest.raises(opweave.Error) as caught:
        yield
    assert caught.value.kind == kind, caught.value
    assert message in str(caught.value)


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


def program(code: str, **environment: str) -> subprocess.CompletedProcess[str]:
    """Runs code that can use this module in a new interpreter, which must succeed."""
    done = subprocess.run(
        [sys.executable, "-c", "from support import *\n" + textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parent), **environment},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    return done
