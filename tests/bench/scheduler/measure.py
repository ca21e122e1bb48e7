"""Runs the contenders' programs in alternating rounds, and checks what they computed."""

import json
import os
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from peers import Contender

TIMEOUT_SECONDS = 300
# Lifts opweave's back-pressure, for work that is meant to pile up.
UNTHROTTLED = {"OPWEAVE_MAX_PENDING": "2000000"}


@dataclass(frozen=True)
class Job:
    workload: str
    operations: int
    # Spin iterations in each operation.
    grain: int = 0
    # Timed passes in one process, after a warm-up. Their median counts.
    passes: int = 5


def launch(contender: Contender, *arguments: object, unthrottled: bool) -> dict[str, Any]:
    command = [str(contender.binary), *map(str, arguments)]
    settings = os.environ | contender.settings | (UNTHROTTLED if unthrottled else {})
    try:
        output = subprocess.check_output(command, env=settings, timeout=TIMEOUT_SECONDS)
    except subprocess.SubprocessError as error:
        raise SystemExit(f"{contender.name}: {error}") from error
    return dict(json.loads(output))


@dataclass
class Bench:
    serial: Contender
    contenders: list[Contender]
    rounds: int
    checksums: dict[Job, int] = field(default_factory=dict)

    def turns(self, contenders: Sequence[Contender]) -> Iterator[Contender]:
        """Each contender once in every round, with another going first each time."""
        for first in range(self.rounds):
            for place in range(len(contenders)):
                yield contenders[(first + place) % len(contenders)]

    def compare(self, contenders: Sequence[Contender], job: Job) -> dict[str, list[float]]:
        """By contender, the nanoseconds per operation of each round."""
        times: dict[str, list[float]] = {contender.name: [] for contender in contenders}
        for contender in self.turns(contenders):
            times[contender.name].append(self.time(contender, job))
        return times

    def time(self, contender: Contender, job: Job) -> float:
        """Nanoseconds per operation. A wrong result ends the benchmark."""
        arguments = job.workload, job.operations, job.grain
        if job not in self.checksums:
            reference = launch(self.serial, *arguments, 1, unthrottled=False)
            self.checksums[job] = reference["checksums"][0]
        piles_up = job.workload.startswith(("readers-", "held-"))
        result = launch(contender, *arguments, job.passes, unthrottled=piles_up)
        if set(result["checksums"]) != {self.checksums[job]}:
            raise SystemExit(f"{contender.name}: the checksum of {job} is not the serial one")
        if contender.name.startswith("opweave") and result["ran_in_push"]:
            raise SystemExit(f"opweave: {result['ran_in_push']} bodies of {job} ran inside a push")
        return float(result["ns"])
