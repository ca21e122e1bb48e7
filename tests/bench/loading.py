"""Loads each of the zoo's models and runs it once, in a new process for each engine and round."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean, median

import cases
import contest
import numpy as np
import opweave
import ort
from cases import Case
from contest import heading, row


def load(case: Case, touched: int, is_ours: bool) -> tuple[float, float]:
    """The milliseconds of loading, and the MiB by which the peak exceeds the memory before it."""
    inputs, threads = case.inputs(), len(os.sched_getaffinity(0))
    np.ones(touched << 20, np.uint8)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start = contest.memory(os.getpid(), "VmRSS"), time.perf_counter()
    if is_ours:
        run = opweave.Predictor(case.model).run
    else:
        run = partial(ort.session(case.model, threads).run, None)
    seconds = time.perf_counter() - start
    run(inputs)
    return seconds * 1e3, (contest.memory(os.getpid(), "VmHWM") - before) / 2**20


def main() -> None:
    parser = cases.parser(__doc__)
    purpose = "use and free this much first, for a virtual machine whose host takes back free pages"
    parser.add_argument("--touch", type=int, default=0, metavar="MIB", help=purpose)
    arguments = parser.parse_args()
    columns = ["opweave", "ONNX Runtime", "Ratio"]
    heading("Case", *(f"{what}: {name}" for what in ("Load, ms", "Peak, MiB") for name in columns))
    ratios: list[list[float]] = [[], []]
    for case in cases.chosen(arguments):
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            turns = [True, False] * arguments.rounds
            results = list(pool.map(partial(load, case, arguments.touch), turns))
        cells = []
        for measured, series in zip(zip(*results, strict=True), ratios, strict=True):
            ours, theirs = measured[::2], measured[1::2]
            series.append(median(a / b for a, b in zip(ours, theirs, strict=True)))
            cells += [f"{median(ours):.0f}", f"{median(theirs):.0f}", f"{series[-1]:.2f}"]
        row(case.name, *cells)
    means = [f"{geometric_mean(series):.2f}" for series in ratios]
    row("Geometric mean", "", "", means[0], "", "", means[1])


if __name__ == "__main__":
    main()
