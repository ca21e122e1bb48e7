#!/usr/bin/env python3
"""Times opweave's scheduler beside its peers, with one pusher and two workers, as Markdown tables.

Figures are medians over the rounds. A ratio is taken within each round, and shown as its median
and range. For a quick look: run.py --stages table --peers opweave taskflow --rounds 3
"""

import argparse
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import geometric_mean, median

import peers
from measure import Bench, Job, launch

THROUGHPUT = ["chain", "independent", "fanout", "stencil", "random"]
GRAINS = [50 << step for step in range(11)]
SIZES = [10_000, 100_000, 1_000_000, 10_000_000]
READERS = [16, 100_000]
BASELINE = "Taskflow"

# By contender, one figure for each round.
Figures = dict[str, list[float]]


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n### {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |", flush=True)


def spread(values: Sequence[float], digits: int) -> str:
    middle, low, high = (f"{pick(values):,.{digits}f}" for pick in (median, min, max))
    return f"{middle} ({low} to {high})"


def ratio(values: Sequence[float], baseline: Sequence[float] | None) -> str:
    if baseline is None or not all(map(math.isfinite, [*values, *baseline])):
        return "n/a"
    return spread([value / base for value, base in zip(values, baseline, strict=True)], 2)


def table(bench: Bench) -> None:
    again = [replace(c, name=f"{c.name} again") for c in bench.contenders if c.name == BASELINE]
    contenders = [*bench.contenders, *again, bench.serial]
    names = [contender.name for contender in contenders]
    columns = {name: bench.compare(contenders, Job(name, 50_000)) for name in THROUGHPUT}
    columns["geometric mean"] = {
        name: [
            geometric_mean(columns[workload][name][turn] for workload in THROUGHPUT)
            for turn in range(bench.rounds)
        ]
        for name in names
    }
    columns["roundtrip"] = bench.compare(contenders, Job("roundtrip", 2_000))
    header = ["", *columns]
    rows = [[name, *(f"{median(c[name]):,.0f}" for c in columns.values())] for name in names]
    show("Nanoseconds per empty operation", header, rows)
    if again:
        others = [name for name in names if name not in (BASELINE, bench.serial.name)]
        rows = [[n, *(ratio(c[n], c[BASELINE]) for c in columns.values())] for n in others]
        show(f"Time per operation as a ratio to {BASELINE}", header, rows)


def half_speed_point(tasks: Sequence[float], times: Sequence[float]) -> float:
    """The task duration at which efficiency last rises through a half, on a logarithmic axis.

    It is infinite if the longest task falls short, and the shortest task if none does.
    """
    efficiency = [task / 2 / time for task, time in zip(tasks, times, strict=True)]
    last = max((at for at, value in enumerate(efficiency) if value < 0.5), default=None)
    if last is None:
        return tasks[0]
    if last == len(tasks) - 1:
        return math.inf
    share = (0.5 - efficiency[last]) / (efficiency[last + 1] - efficiency[last])
    return tasks[last] * math.pow(tasks[last + 1] / tasks[last], share)


def metg(bench: Bench) -> None:
    jobs = [Job("stencil", 48_000_000 // (grain + 2400), grain, passes=3) for grain in GRAINS]
    sweep = [bench.compare([bench.serial, *bench.contenders], job) for job in jobs]
    tasks = [median(step[bench.serial.name]) for step in sweep]
    points: Figures = {
        contender.name: [
            half_speed_point(tasks, [step[contender.name][turn] for step in sweep]) / 1000
            for turn in range(bench.rounds)
        ]
        for contender in bench.contenders
    }
    rows = [[name, spread(us, 2), ratio(us, points.get(BASELINE))] for name, us in points.items()]
    title = "METG: the shortest task at which the stencil reaches half of the ideal two-core speed"
    header = ["", f"µs, for tasks of {tasks[0] / 1000:.2f} to {tasks[-1] / 1000:.0f}"]
    show(title, [*header, f"ratio to {BASELINE}"], rows)


def wide(bench: Bench) -> None:
    try:
        contenders = peers.wide_graphs()
    except peers.Unavailable as reason:
        print(f"\nSkipped the wide graph: {reason}.")
        return
    rows = []
    for grain in (0, 500, 5000):
        job = Job("independent", 1024 * (50 if grain < 5000 else 10), grain)
        times = bench.compare([bench.serial, *contenders], job)
        medians = [f"{median(series):,.0f}" for series in times.values()]
        rows.append([*medians, ratio(times["opweave"], times[BASELINE])])
    header = ["The work alone", *(contender.name for contender in contenders), "Ratio"]
    show("Nanoseconds per node, in runs of a graph of 1,024 independent nodes", header, rows)


def memory(bench: Bench) -> None:
    count, rows = 1_000_000, []
    for contender in bench.contenders:
        result = launch(contender, "memory", count, unthrottled=True)
        throttled = f"holds the pusher back after {result['held']:,} operations"
        figure = f"{result['bytes']:,.0f}" if result["held"] == count else throttled
        rows.append([contender.name, figure])
    show("Memory, with a million operations pending", ["", "bytes per operation"], rows)


def growth(bench: Bench, title: str, header: list[str], jobs: dict[str, list[Job]]) -> None:
    """Shows opweave's cost for each row of jobs, and the ratio of the last job to the first."""
    opweave = next((c for c in bench.contenders if c.name == "opweave"), None)
    if opweave is None:
        print(f"\nSkipped without opweave: {title}.")
        return
    rows = []
    for name, row in jobs.items():
        rounds = [[bench.time(opweave, job) for job in row] for _ in range(bench.rounds)]
        times = list(zip(*rounds, strict=True))
        rows.append([name, *(spread(ns, 0) for ns in times), ratio(times[-1], times[0])])
    show(title, ["", *header, "last to first"], rows)


def scale(bench: Bench) -> None:
    jobs = {
        workload: [Job(workload, size, passes=5 if size < 1_000_000 else 1) for size in SIZES]
        for workload in ("chain", "stencil", "random")
    }
    title = "opweave's nanoseconds per operation, by the number of operations"
    growth(bench, title, [f"{size:,}" for size in SIZES], jobs)


def readers(bench: Bench) -> None:
    kinds = {"run as they are pushed": "readers", "all pending at once": "held"}
    jobs = {
        name: [Job(f"{kind}-{count}", 300_003, passes=3) for count in READERS]
        for name, kind in kinds.items()
    }
    title = "opweave's nanoseconds per operation, by the readers between two writes of a variable"
    growth(bench, title, [f"{count:,}" for count in READERS], jobs)


STAGES: dict[str, Callable[[Bench], None]] = {
    stage.__name__: stage for stage in (table, metg, wide, memory, scale, readers)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--peers", nargs="+", choices=peers.BUILDERS, default=list(peers.BUILDERS))
    parser.add_argument("--rounds", type=int, default=5, help="five or more for figures to quote")
    parser.add_argument("--fetch-only", action="store_true", help="download the peers and stop")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    contenders = []
    for name in dict.fromkeys(options.peers):
        try:
            if not options.fetch_only:
                contenders.append(peers.BUILDERS[name]())
            elif name in peers.FETCHERS:
                print(f"{name}: {peers.FETCHERS[name]()}")
        except peers.Unavailable as reason:
            if name == "opweave":
                raise SystemExit(f"cannot build opweave: {reason}") from reason
            print(f"Skipped {name}: {reason}.", flush=True)
    if options.fetch_only:
        return
    if not contenders:
        raise SystemExit("none of the chosen peers can be had")
    bench = Bench(peers.serial(), contenders, options.rounds)
    for stage in options.stages:
        STAGES[stage](bench)


if __name__ == "__main__":
    main()
