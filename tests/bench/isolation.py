"""Times calls of an isolated plugin, beside the same calls in-process and through a pipe."""

import argparse
import multiprocessing
import tempfile
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import contest
import numpy as np
from contest import Arrays, Child, heading, ratio, row
from numpy.typing import NDArray

PIPELINE = """version = 1
inputs.x = {{ type = "f32", shape = ["n"] }}
nodes.y = {{ op = "rust.{}", inputs = ["x"] }}
outputs.y = "y"
"""
SMALL, LARGE = 4, 4 << 20


def echo(pipe: Connection) -> None:
    while True:
        pipe.send(pipe.recv())


def round_trip(pipe: Connection, value: object) -> None:
    pipe.send(value)
    pipe.recv()


def copy_twice(
    x: NDArray[np.float32], there: NDArray[np.float32], back: NDArray[np.float32]
) -> None:
    np.copyto(there, x)
    np.copyto(back, there)


def microseconds(call: Callable[[], object], runs: int) -> float:
    return median(timeit.repeat(call, number=1, repeat=runs)) * 1e6


@contextmanager
def both_ways(timer: str, graph: Path, inputs: Arrays, plugin: str) -> Iterator[list[Child]]:
    """Two timers, of which the second has the plugin isolated."""
    start = partial(contest.timer, [timer], str(graph), inputs, CUSTOM_OP_PATH=plugin)
    with (
        start(CUSTOM_OP_ISOLATION="none") as (here, expected),
        start(CUSTOM_OP_ISOLATION="process") as (isolated, found),
    ):
        np.testing.assert_equal(found, expected)
        yield [here, isolated]


def calls(timer: str, folder: Path, rounds: int) -> None:
    plugin = contest.build_library("-p", "opweave-tests", "--example", "chain")
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=echo, args=[theirs], daemon=True).start()
    titles = "In-process, µs", "Isolated, µs", "Added, µs", "Two copies, µs", "multiprocessing, µs"
    heading("Operator", "Bytes", *titles)
    for operator, count in [
        ("OnComputePool", SMALL),
        ("OnCustomOpPool", SMALL),
        ("OnComputePool", LARGE),
    ]:
        x, runs = np.arange(count, dtype=np.float32), 2000 if count == SMALL else 20
        copies = partial(copy_twice, x, np.ones_like(x), np.ones_like(x))
        piped = partial(round_trip, ours, x)
        graph = folder / "graph.toml"
        graph.write_text(PIPELINE.format(operator))
        with both_ways(timer, graph, {"x": x}, plugin) as children:
            contenders = [partial(child.ask, f"latency {runs}") for child in children]
            contenders += [partial(microseconds, call, runs // 4) for call in (copies, piped)]
            plain, apart, *others = contest.alternate(contenders, rounds, pause=0.02)
        added = [(one - other) * 1e3 for one, other in zip(apart, plain, strict=True)]
        times = median(plain) * 1e3, median(apart) * 1e3, median(added), *map(median, others)
        row(operator, f"{x.nbytes:,}", *(f"{time:,.1f}" for time in times))


def text(timer: str, rounds: int) -> None:
    plugin = contest.build_library("-p", "opweave-text", "--lib")
    folder = contest.ROOT / "plugins/examples/text"
    sentences = np.array((folder / "sentences.txt").read_text().splitlines())
    heading("Batch", "Clones", "In-process, records a second", "Isolated", "Ratio")
    for batch, clones in [(1, 1), (4, 2), (32, 1)]:
        inputs = {"text": np.resize(sentences, batch)}
        with both_ways(timer, folder / "pipeline.toml", inputs, plugin) as children:
            request = f"throughput {max(1, 16 // batch)} {clones}"
            asks = [partial(child.ask, request) for child in children]
            plain, apart = contest.alternate(asks, 10 * rounds, pause=0.005)
        rates = (f"{batch * 1e3 / median(times):.0f}" for times in (plain, apart))
        row(batch, clones, *rates, ratio(plain, apart))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    timer = contest.build_example("timer")
    with tempfile.TemporaryDirectory() as folder:
        calls(timer, Path(folder), rounds)
    text(timer, rounds)


if __name__ == "__main__":
    main()
