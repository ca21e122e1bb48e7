"""Times graphs of tiny nodes from Python, so that only the engines' own overhead counts."""

import argparse
import os
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from statistics import median

import contest
import numpy as np
import onnx
import opweave
import ort
from contest import heading, ratio, row


def microseconds(run: Callable[[], object]) -> float:
    return min(timeit.repeat(run, number=200, repeat=10)) * 1e6 / 200


def compare(title: str, model: str, rounds: int, timeout: float | None = None) -> None:
    inputs = {"v0": np.arange(4, dtype=np.float32)}
    predictor, session = opweave.Predictor(model), ort.session(model, 1, optimises=False)
    np.testing.assert_array_equal(list(predictor.run(inputs).values()), session.run(None, inputs))
    runs = partial(predictor.run, inputs, timeout=timeout), partial(session.run, None, inputs)
    ours, theirs = contest.alternate([partial(microseconds, run) for run in runs], rounds, pause=0)
    row(title, f"{median(ours):.3g}", f"{median(theirs):.3g}", ratio(ours, theirs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    os.environ["OPWEAVE_SKIP_PASSES"] = "all"
    heading("Graph", "opweave, µs", "ONNX Runtime, µs", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        for nodes in (1, 1000):
            onnx.save(contest.negations(nodes, 4), f"{folder}/{nodes}.onnx")
        compare("One node", f"{folder}/1.onnx", rounds)
        compare("One node, with a time-out in opweave", f"{folder}/1.onnx", rounds, timeout=1)
        compare("1,000 nodes", f"{folder}/1000.onnx", rounds)


if __name__ == "__main__":
    main()
