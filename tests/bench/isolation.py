"""Times calls of a plugin in a worker process, beside the same calls in-process and through a pipe."""

import argparse
import json
import multiprocessing
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import contest
import numpy as np
from contest import heading, ratio, row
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


def copy_twice(x: NDArray[np.float32], there: NDArray[np.float32], back: NDArray[np.float32]) -> None:
    np.copyto(there, x)
    np.copyto(back, there)


def microseconds(call: Callable[[], object], runs: int) -> float:
    return median(timeit.repeat(call, number=1, repeat=runs)) * 1e6


def calls(timer: str, rounds: int) -> None:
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
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            graph = Path(folder, "graph.toml")
            graph.write_text(PIPELINE.format(operator))
            (here, expected), (isolated, found) = (
                stack.enter_context(
                    contest.timer(
                        [timer], str(graph), {"x": x}, CUSTOM_OP_PATH=plugin, CUSTOM_OP_ISOLATION=how
                    )
                )
                for how in ("none", "process")
            )
            np.testing.assert_array_equal(found["y"], expected["y"])
            contenders = [partial(child.ask, f"latency {runs}") for child in (here, isolated)]
            piped = partial(lambda x: (ours.send(x), ours.recv()), x)
            contenders += [partial(microseconds, call, runs) for call in (copies, piped)]
            plain, apart, *others = contest.alternate(contenders, rounds, pause=0.02)
        added = [(one - other) * 1e3 for one, other in zip(apart, plain, strict=True)]
        times = median(plain) * 1e3, median(apart) * 1e3, median(added), *map(median, others)
        row(operator, f"{x.nbytes:,}", *(f"{time:,.1f}" for time in times))


def text(rounds: int) -> None:
    command, plugin = contest.build("-p", "opweave-cli"), contest.build_library("-p", "opweave-text", "--lib")
    folder = contest.ROOT / "plugins/examples/text"
    heading("Batch", "Clones", "In-process, records a second", "Isolated", "Ratio")
    for batch, clones in [(1, 1), (4, 2)]:
        line = [command, "bench", str(folder / "pipeline.toml"), "--json", "--duration=1"]
        line += [f"--data={folder}/sentences.txt", f"--batch={batch}", f"--clones={clones}"]
        rates = [partial(rate, [*line, "--plugin", plugin, *flag]) for flag in ([], ["--isolate"])]
        plain, apart = contest.alternate(rates, rounds, pause=0)
        row(batch, clones, f"{median(plain):.0f}", f"{median(apart):.0f}", ratio(apart, plain))


def rate(command: list[str]) -> float:
    report = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return float(json.loads(report)["records_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    calls(contest.build_example("timer"), rounds)
    text(rounds)


if __name__ == "__main__":
    main()
