"""Runs the zoo's models in opweave and in a peer, in alternating rounds, and prints the ratios."""

from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import cases
import contest
import numpy as np
import opweave
import ort
from cases import Case
from contest import heading, ratio, row

Run = Callable[[], object]


def onnxruntime(case: Case, threads: int) -> Run:
    return partial(ort.session(case.model, threads).run, None, case.inputs())


def openvino(case: Case, threads: int) -> Run:
    import openvino

    core, inputs = openvino.Core(), case.inputs()
    model = core.read_model(case.model)
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    # It would otherwise round to bf16 where the processor has that.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return partial(request.infer, inputs, share_inputs=True, share_outputs=True)


PEERS = {"onnxruntime": onnxruntime, "openvino": openvino}


def numbers(output: Any) -> Any:
    """An array, or a list of dictionaries, as a vector."""
    rows = [list(item.values()) for item in output] if isinstance(output, list) else output
    return np.asarray(rows, float).ravel()


def difference(case: Case) -> float:
    """The largest distance from one of ONNX Runtime's outputs, relative to that output's length."""
    inputs, session = case.inputs(), ort.session(case.model, 1, is_exact=True)
    found, distances = opweave.Predictor(case.model).run(inputs), [0.0]
    for port, output in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        ours, theirs = numbers(found[port.name]), numbers(output)
        distances.append(float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1)))
    return float(np.max(distances))


def main() -> None:
    parser = cases.parser(__doc__)
    parser.add_argument("--peer", choices=PEERS, default="onnxruntime")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    arguments = parser.parse_args()

    counts = [f"Ratio on {count}" for count in arguments.threads]
    heading("Case", "opweave, ms", f"{arguments.peer}, ms", *counts, "Difference")
    medians: list[list[float]] = [[] for _ in counts]
    for case in cases.chosen(arguments):
        results = []
        for threads, ratios in zip(arguments.threads, medians, strict=True):
            ours = partial(opweave.Predictor(case.model, math_threads=threads).run, case.inputs())
            runs = ours, PEERS[arguments.peer](case, threads)
            timers = [partial(contest.quickest, run) for run in runs]
            results.append(contest.alternate(timers, arguments.rounds, pause=0.06))
            ratios.append(median(a / b for a, b in zip(*results[-1], strict=True)))
        times = [f"{median(series):.3g}" for series in results[0]]
        row(case.name, *times, *(ratio(*pair) for pair in results), f"{difference(case):.0e}")
    row("Geometric mean", "", "", *(f"{geometric_mean(ratios):.2f}" for ratios in medians), "")


if __name__ == "__main__":
    main()
