"""Times a chain of tiny plugin operators against one of C custom operators in ONNX Runtime.

Each node adds 1 to a few floats, into a new output. A node's cost is the whole run's time over the
number of nodes, so it includes a share of waking a pool's thread, or of calling ONNX Runtime from
Python. That engine's header comes from `tests/ort/headers`.
"""

import argparse
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from statistics import median

import contest
import numpy as np
import onnx
import onnxruntime
import ort
from contest import ROOT, heading, ratio, row
from onnx import TensorProto, helper

RUNS = 200
X = np.arange(4, dtype=np.float32)
PLUGINS = {
    ("Rust", "compute"): "rust.OnComputePool",
    ("Rust", "custom-op"): "rust.OnCustomOpPool",
    ("C", "compute"): "c.OnComputePool",
    ("C", "custom-op"): "c.OnCustomOpPool",
    ("C, the library for ONNX Runtime", "custom-op"): "peer.AddOne",
}

# Gives the milliseconds of a run.
Measure = Callable[[], float]


def peer_headers() -> Path:
    return Path(subprocess.check_output([ROOT / "tests/ort/headers"], text=True).strip())


def compile_c(name: str, headers: Path, folder: Path) -> str:
    source, library = ROOT / f"tests/bench/chain/{name}.c", folder / f"lib{name}.so"
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", "-I", headers, source, "-o", library], check=True
    )
    return str(library)


def write_chain(operator: str, nodes: int, folder: Path) -> str:
    """Every value's shape is stated, so that ONNX Runtime can plan its memory."""
    domain, name = operator.split(".")
    names = ["x", *(f"v{at}" for at in range(1, nodes)), "y"]
    x, *inner, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, X.shape) for n in names)
    links = [helper.make_node(name, [a], [b], domain=domain) for a, b in pairwise(names)]
    graph = helper.make_graph(links, "chain", [x], [y], value_info=inner)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(domain, 1)]
    path = folder / f"{operator}.{nodes}.onnx"
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return str(path)


def compare(nodes: int, rounds: int, folder: Path, stack: ExitStack) -> None:
    timer = contest.build_example("timer")
    in_rust = contest.build_library("-p", "opweave-tests", "--example", "chain")
    in_c = compile_c("plugin", ROOT / "plugins/abi/include", folder)
    custom_ops = compile_c("peer", peer_headers(), folder)
    plugins = f"{in_rust}:{in_c}:{custom_ops}"

    def ours(operator: str) -> Measure:
        model = write_chain(operator, nodes, folder)
        running = contest.timer([timer], model, {"x": X}, CUSTOM_OP_PATH=plugins)
        child, outputs = stack.enter_context(running)
        np.testing.assert_array_equal(outputs["y"], X + nodes)
        return lambda: child.ask(f"latency {RUNS}")

    def peer() -> Measure:
        session = ort.session(write_chain("peer.AddOne", nodes, folder), 1, custom_ops=custom_ops)
        np.testing.assert_array_equal(session.run(None, {"x": X})[0], X + nodes)
        return lambda: (
            1e3 * median(timeit.repeat(lambda: session.run(None, {"x": X}), number=1, repeat=RUNS))
        )

    runs = contest.alternate([peer(), peer(), *map(ours, PLUGINS.values())], rounds)
    base, again, *times = ([ms * 1e6 / nodes for ms in series] for series in runs)
    heading("Engine", "Language", "Pool", "Per node, ns", "Ratio to ONNX Runtime")
    peer_name = f"ONNX Runtime {onnxruntime.__version__}"
    row(peer_name, "C", "", f"{median(base):.0f}", f"{ratio(again, base)}, against itself")
    for labels, series in zip(PLUGINS, times, strict=True):
        row("opweave", *labels, f"{median(series):.0f}", ratio(series, base))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    if arguments.nodes < 1 or arguments.rounds < 1:
        parser.error("it takes at least one node and one round")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        compare(arguments.nodes, arguments.rounds, Path(folder), stack)


if __name__ == "__main__":
    main()
