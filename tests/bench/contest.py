"""What the model benchmarks share: the contenders, alternating rounds, and ratios."""

import json
import os
import statistics
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

ROOT = Path(__file__).resolve().parents[2]
# Long enough for the contender before to stop spinning.
PAUSE_SECONDS = 0.3

Arrays = dict[str, NDArray[Any]]


def build(*target: str) -> str:
    """Builds one executable with optimisation, and returns its path."""
    return str(next(filter(None, (message.get("executable") for message in cargo(target)))))


def build_library(*target: str) -> str:
    """The same for a plugin."""
    files = [file for message in cargo(target) for file in message.get("filenames", [])]
    return str([file for file in files if file.endswith(".so")][-1])


def cargo(target: Sequence[str]) -> list[Any]:
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics", *target]
    lines = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    return [json.loads(line) for line in lines.splitlines()]


def build_example(name: str) -> str:
    return build("-p", "opweave-tests", "--example", name)


def minilm() -> str:
    from huggingface_hub import hf_hub_download

    return str(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def tokens(shape: tuple[int, ...]) -> Arrays:
    ids = np.random.default_rng(0).integers(1000, 30000, shape, dtype=np.int64)
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def model_of(graph: onnx.GraphProto) -> onnx.ModelProto:
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def negations(count: int, size: int) -> onnx.ModelProto:
    """A chain of nodes, from the input `v0` of `size` elements."""
    nodes = [helper.make_node("Neg", [f"v{at}"], [f"v{at + 1}"]) for at in range(count)]
    x, y = (helper.make_tensor_value_info(f"v{at}", TensorProto.FLOAT, [size]) for at in (0, count))
    return model_of(helper.make_graph(nodes, "chain", [x], [y]))


class Child:
    """A program that answers each line with a line."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process

    def read(self) -> str:
        line = self.process.stdout.readline() if self.process.stdout else ""
        if not line:
            raise SystemExit(f"{self.process.args!r} has stopped")
        return line

    def ask(self, request: str) -> float:
        print(request, file=self.process.stdin, flush=True)
        return float(self.read())

    def memory(self, field: str) -> int:
        return memory(self.process.pid, field)


def memory(process: int, field: str) -> int:
    """A field of a process's status, such as VmRSS, in bytes."""
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024


@contextmanager
def child(command: list[str], **settings: str) -> Iterator[Child]:
    pipe, environment = subprocess.PIPE, os.environ | settings
    with subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True) as process:
        yield Child(process)


@contextmanager
def timer(
    program: list[str], model: str, inputs: Arrays, **settings: str
) -> Iterator[tuple[Child, Arrays]]:
    """Starts a program that speaks as timer.rs does, and gives it with the outputs of one run."""
    with tempfile.TemporaryDirectory() as folder:
        given, result = f"{folder}/inputs.npz", f"{folder}/outputs.npz"
        np.savez(given, allow_pickle=False, **inputs)
        with child([*program, model, given, result], **settings) as running:
            running.read()
            yield running, dict(np.load(result))


def alternate(
    contenders: Sequence[Callable[[], float]], rounds: int, pause: float = PAUSE_SECONDS
) -> list[list[float]]:
    """Each contender's result in each round."""
    results: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for measure, series in zip(contenders, results, strict=True):
            time.sleep(pause)
            series.append(measure())
    return results


def quickest(run: Callable[[], object], seconds: float = 0.1) -> float:
    """The least milliseconds of the runs that fill some time, which are at least two."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        times.append(timeit.timeit(run, number=1))
    return min(times) * 1e3


def ratio(times: list[float], base: list[float]) -> str:
    ratios = [one / other for one, other in zip(times, base, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")
