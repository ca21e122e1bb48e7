"""Times operators that are written in Python: a call's cost, and what isolated workers gain.

It needs the installed package, and two cores.
"""

import os
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
import opweave
from numpy.typing import NDArray

F32 = NDArray[np.float32]
X = np.arange(4, dtype=np.float32)
NODES, ROUNDS = 1000, 15


@opweave.operator("bench", pure=True)
def add_one(x: F32) -> F32:
    return x + np.float32(1)


@opweave.operator("bench")
def add_one_and_keep(x: F32) -> F32:
    return x + np.float32(1)


@opweave.operator("bench")
def spin(x: F32) -> F32:
    return x + sum(number % 3 for number in range(200_000))


def seconds(work: Callable[[], object]) -> float:
    return median(timeit.repeat(work, number=1, repeat=ROUNDS))


def cost_of_a_call(operator: Callable[[F32], F32]) -> None:
    graph = opweave.Graph()
    last = graph.input("x", "f32", [4])
    for at in range(NODES):
        last = graph.node(f"n{at}", operator, [last])
    graph.output("y", last)
    chain = opweave.Predictor(graph)
    np.testing.assert_array_equal(chain.run({"x": X})["y"], X + NODES)
    call = seconds(lambda: chain.run({"x": X})) / NODES * 1e6
    body = seconds(lambda: timeit.timeit(partial(operator, X), number=NODES)) / NODES * 1e6
    print(f"{operator.__name__}: {call:.2f} µs a node, {call - body:.2f} µs beyond its body")


def time_sixteen_spins(is_isolated: bool) -> float:
    graph = opweave.Graph()
    graph.input("x", "f32")
    for at in range(16):
        graph.output(graph.node(f"n{at}", "bench.Spin", ["x"]))
    wide = opweave.Predictor(graph, [opweave.Plugin(__file__, isolated=is_isolated)])
    warm = time.monotonic() + 2  # The second worker starts once the first is busy.
    while time.monotonic() < warm:
        wide.run({"x": X})
    return seconds(lambda: wide.run({"x": X}))


def main() -> None:
    cost_of_a_call(add_one)
    cost_of_a_call(add_one_and_keep)
    times = {}
    for label, workers in ("in this process", 0), ("in one worker", 1), ("in two workers", 2):
        settings = os.environ | {"OPWEAVE_CPU_THREADS": str(workers or 2)}
        child = [sys.executable, __file__, str(workers)]
        times[label] = taken = float(subprocess.check_output(child, env=settings))
        gain = times["in this process"] / taken
        print(f"sixteen CPU-bound calls {label}: {taken * 1e3:.0f} ms, {gain:.2f}× as fast")


if __name__ == "__main__":
    print(time_sixteen_spins(sys.argv[1] != "0")) if sys.argv[1:] else main()
