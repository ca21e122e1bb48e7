"""Times operators that are written in Python: a call's cost, and what isolated workers gain.

It needs the installed package, and two cores.
"""

import multiprocessing
import os
import subprocess
import sys
import time
import timeit
from collections.abc import Callable

import numpy as np
import opweave
from contest import alternate, heading, ratio, row
from numpy.typing import NDArray

F32 = NDArray[np.float32]
X = np.arange(4, dtype=np.float32)
NODES, ROUNDS = 1000, 25


@opweave.operator("bench")
def add_one(x: F32) -> F32:
    return x + np.float32(1)


@opweave.operator("bench")
def spin(x: F32) -> F32:
    return x + sum(number % 3 for number in range(200_000))


def seconds(work: Callable[[], object], times: int = 1) -> float:
    return timeit.timeit(work, number=times)


def cost_of_a_call() -> None:
    graph = opweave.Graph()
    last = graph.input("x", "f32", [4])
    for at in range(NODES):
        last = graph.node(f"n{at}", add_one, [last])
    graph.output("y", last)
    chain = opweave.Predictor(graph)
    np.testing.assert_array_equal(chain.run({"x": X})["y"], X + NODES)
    measures = [
        lambda: seconds(lambda: chain.run({"x": X})),
        lambda: seconds(lambda: add_one(X), NODES),
    ]
    calls, bodies = np.array(alternate(measures, 10 * ROUNDS)) / NODES * 1e6
    heading("A node, µs", "Its body, µs", "Added, µs")
    row(*(f"{np.median(series):.2f}" for series in (calls, bodies, calls - bodies)))


def serve_spins(is_isolated: bool) -> None:
    """Times sixteen independent calls for each line of input."""
    graph = opweave.Graph()
    graph.input("x", "f32")
    for at in range(16):
        graph.output(graph.node(f"n{at}", "bench.Spin", ["x"]))
    wide = opweave.Predictor(graph, [opweave.Plugin(__file__, isolated=is_isolated)])
    warm = time.monotonic() + 3  # The second worker starts once the first is busy.
    while time.monotonic() < warm:
        wide.run({"x": X})
    for _ in sys.stdin:
        print(seconds(lambda: wide.run({"x": X})), flush=True)


def spinner(workers: int) -> Callable[[], float]:
    settings = os.environ | {"OPWEAVE_CPU_THREADS": str(workers or 2)}
    line = [sys.executable, __file__, str(workers)]
    child = subprocess.Popen(line, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=settings)

    def measure() -> float:
        assert child.stdin and child.stdout
        child.stdin.write(b"\n")
        return float(child.stdout.readline())

    measure()
    return measure


def main() -> None:
    cost_of_a_call()
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        measures = [*map(spinner, range(3)), lambda: seconds(lambda: pool.map(spin, [X] * 16))]
        times = alternate(measures, ROUNDS)
    heading("Sixteen CPU-bound calls", "Milliseconds", "Gain")
    labels = ["In-process", "One worker", "Two workers", "`multiprocessing.Pool(2)`"]
    for label, series in zip(labels, times, strict=True):
        row(label, f"{np.median(series) * 1e3:.0f}", ratio(times[0], series))


if __name__ == "__main__":
    serve_spins(sys.argv[1] != "0") if sys.argv[1:] else main()
