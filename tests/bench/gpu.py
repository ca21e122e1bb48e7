"""Runs models on the GPU in opweave and in PyTorch, in alternating rounds, and prints the ratios.

tests/gpu/run starts it.
"""

from __future__ import annotations

import argparse
import importlib.util
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import TYPE_CHECKING, Any

import contest
import gpu_models
import numpy as np
import onnx
from contest import Arrays, heading, ratio, row
from gpu_models import EncoderSize, Float
from numpy.typing import NDArray

if TYPE_CHECKING:
    from gpu_peer import Forward, Peer

# Of the largest output, for each type. TF32 would not pass.
TOLERANCE = {"float32": 1e-4, "float16": 1e-2}

# The median milliseconds of so many runs.
Latency = Callable[[int], float]


@dataclass
class Sizes:
    chains: tuple[int, int] = (101, 1101)
    large_chains: tuple[int, int] = (11, 111)
    # 256 MiB, which no cache holds.
    elements: int = 1 << 26
    encoder: EncoderSize = field(default_factory=EncoderSize)
    batch: int = 32
    length: int = 128
    resnet_width: int = 64
    picture_side: int = 224
    round_ms: float = 100


TINY = Sizes((1, 21), (1, 21), 1 << 12, EncoderSize(2, 64, 2, 100), 3, 8, 4, 32, 0)


@dataclass
class Model:
    ours: onnx.ModelProto
    theirs: Callable[[Peer], Forward]
    # How many nodes the plan must keep, if the figure is one for each node.
    nodes: int = 0


@dataclass
class Case:
    name: str
    inputs: Arrays
    # One, or a short and a long chain, of which the difference counts.
    models: list[Model]
    # The most that our time may be, over the peer's.
    target: float
    # From milliseconds to the unit in the name.
    convert: Callable[[float], float] = float


def cases(sizes: Sizes) -> Iterator[Case]:
    def noise(*shape: int) -> NDArray[Any]:
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def chain(count: int, size: int) -> Model:
        def theirs(peer: Peer) -> Forward:
            return peer.copies(count) if size == sizes.elements else peer.negations(count)

        return Model(contest.negations(count, size), theirs, count)

    def encoders(dtype: Float, name: str) -> Iterator[Case]:
        size, weights = sizes.encoder, gpu_models.encoder_weights(sizes.encoder, dtype)
        model = Model(
            gpu_models.Encoder(size, weights).model(), lambda it: it.encoder(size, weights)
        )
        for batch, target in ((1, 0.5), (sizes.batch, 1.0)):
            inputs = gpu_models.sentences(size, batch, sizes.length)
            yield Case(f"Encoder {batch}×{sizes.length} in {name}, ms", inputs, [model], target)

    def classifier(dtype: Float, name: str) -> Case:
        network, filters = gpu_models.resnet18(sizes.resnet_width, sizes.picture_side, dtype)
        inputs = {"input": noise(1, 3, sizes.picture_side, sizes.picture_side).astype(dtype)}
        model = Model(network, lambda it: it.resnet18(filters))
        return Case(f"ResNet-18 in {name}, ms", inputs, [model], 1.0)

    yield from encoders(np.float16, "f16")
    yield from encoders(np.float32, "f32")
    yield classifier(np.float16, "f16")
    yield classifier(np.float32, "f32")

    links, chains = sizes.chains[1] - sizes.chains[0], [chain(count, 4) for count in sizes.chains]
    yield Case("Launch, µs", {"v0": noise(4)}, chains, 0.5, lambda ms: ms * 1e3 / links)

    moved = 2 * 4 * sizes.elements * (sizes.large_chains[1] - sizes.large_chains[0])
    chains = [chain(count, sizes.elements) for count in sizes.large_chains]
    name, inputs = "Bandwidth beside a device copy, GB/s", {"v0": noise(sizes.elements)}
    yield Case(name, inputs, chains, 1 / 0.9, lambda ms: moved / ms / 1e6)


@dataclass
class Bench:
    timer: str
    sizes: Sizes
    # Without one, opweave on the CPU takes its place.
    peer: Peer | None
    rounds: int

    def start(self, stack: ExitStack, model: Model, inputs: Arrays) -> tuple[list[Latency], str]:
        """Readies both contenders, checks that they agree, and tells where our nodes run."""
        path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/model.onnx"
        onnx.save(model.ours, path)

        def opweave(device: str) -> tuple[contest.Child, Latency, NDArray[Any]]:
            running = contest.timer([self.timer], path, inputs, OPWEAVE_DEVICE=device)
            timer, outputs = stack.enter_context(running)
            return timer, lambda runs: timer.ask(f"latency {runs}"), outputs.popitem()[1]

        def pytorch(peer: Peer) -> tuple[Latency, NDArray[Any]]:
            time = partial(peer.time, model.theirs(peer), inputs)
            return lambda runs: time(runs)[0], time(1)[1]

        timer, ours, found = opweave("cuda")
        theirs, expected = pytorch(self.peer) if self.peer else opweave("cpu")[1:]
        allowed = TOLERANCE[expected.dtype.name] * float(np.abs(expected).max())
        np.testing.assert_allclose(found, expected, 0, allowed, equal_nan=False, strict=True)
        on_cpu, nodes = int(timer.ask("on-cpu")), int(timer.ask("nodes"))
        if model.nodes and nodes - on_cpu != model.nodes:
            raise RuntimeError(f"the GPU runs {nodes - on_cpu} nodes of a chain of {model.nodes}")
        return [ours, theirs], f"{on_cpu} of {nodes}"

    def measurement(self, latencies: list[Latency]) -> Callable[[], float]:
        """What one contender does in a round, after a warm-up that tells how many runs fit."""
        once = sum(latency(9) for latency in latencies)
        runs = max(3, round(self.sizes.round_ms / once))
        *shorter, longest = latencies
        return lambda: longest(runs) - sum(latency(runs) for latency in shorter)

    def compare(self, case: Case) -> None:
        with ExitStack() as stack:
            started = [self.start(stack, model, case.inputs) for model in case.models]
            sides = [self.measurement([pair[side] for pair, _ in started]) for side in (0, 1, 1)]
            ours, theirs, again = contest.alternate(sides, self.rounds, pause=0)
        figures = [spread(list(map(case.convert, times))) for times in (ours, theirs)]
        figures += [ratio(ours, theirs), ratio(again, theirs)]
        is_met = median(a / b for a, b in zip(ours, theirs, strict=True)) <= case.target
        verdict = "met" if is_met else "missed"
        if self.sizes is TINY:
            figures, verdict = [re.sub(r"-?\d[\d.e+-]*", "#", it) for it in figures], "not judged"
        elif min(ours + theirs) <= 0:
            verdict = "lost in the noise"
        row(case.name, *figures, f"{case.target:.2f}: {verdict}", started[-1][1])


def spread(values: list[float]) -> str:
    return f"{median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def find_peer(is_rehearsal: bool) -> Peer | None:
    if is_rehearsal and not importlib.util.find_spec("torch"):
        return None
    from gpu_peer import Peer

    return Peer("cpu" if is_rehearsal else "cuda")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timer", help="timer.rs, built")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes; the peer on the CPU")
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases named with this")
    arguments = parser.parse_args()

    sizes = TINY if arguments.rehearse else Sizes()
    bench = Bench(arguments.timer, sizes, find_peer(arguments.rehearse), rounds=7)
    chosen = [case for case in cases(sizes) if arguments.only in case.name]
    if not chosen:
        sys.exit(f"no case has `{arguments.only}` in its name")
    if arguments.rehearse:
        print("A rehearsal at tiny sizes, without a GPU: # stands for each figure.")
    print(f"The peer is {bench.peer or 'left out: opweave on the CPU stands in for PyTorch'}.")
    print(f"From host input to host output; the median and range of {bench.rounds} rounds.")
    columns = "Our time over the peer's", "The peer against itself", "Target", "Nodes on the CPU"
    heading("", "opweave", "Peer", *columns)
    failures = []
    for case in chosen:
        # The other cases still give their figures.
        try:
            bench.compare(case)
        except (AssertionError, RuntimeError, SystemExit) as error:
            failures.append(f"{case.name} failed: {error}")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
