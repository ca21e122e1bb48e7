"""Drives `opweave serve` and Triton with wrk, in alternating rounds, and prints the ratios.

It needs wrk, `unshare` and `ip`. Both servers run in a network namespace that has only loopback.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import contest
import numpy as np
import onnx
from contest import ROOT, heading, ratio, row
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper

MAX_BATCH = 32
OURS = 8100
SCRIPT = """
local requests, at = {}, 0
function init()
  for body in io.lines("%s") do
    requests[#requests + 1] = wrk.format("POST", nil, nil, body)
  end
end
function request() at = at %% #requests + 1; return requests[at] end
function done(all, latency)
  local errors = all.errors
  local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print(all.requests / all.duration * 1e6, latency:percentile(50), latency:percentile(99), failed)
end
"""


@dataclass
class Case:
    name: str
    # The arguments of `opweave serve`.
    ours: list[str]
    # For Triton: the model, its tokenizer, and its input and output with their types and sizes.
    model: str
    tokenizer: str
    input: tuple[str, str, int]
    output: tuple[str, str, int]
    rows: list[list[Any]]

    def bodies(self, is_triton: bool) -> list[str]:
        name, dtype, size = self.input
        # Triton wants an axis beside the batch's.
        shape = [1] if dtype == "STRING" and not is_triton else [1, size]
        header = {"name": name, "datatype": dtype.replace("STRING", "BYTES"), "shape": shape}
        return [json.dumps({"inputs": [header | {"data": data}]}) for data in self.rows]


@dataclass
class Load:
    rate: float
    median_us: float
    slowest_percent_us: float


def cases(folder: Path, plugin: str) -> list[Case]:
    x, y = (helper.make_tensor_value_info(it, TensorProto.FLOAT, ["batch", 4]) for it in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
    onnx.save(contest.model_of(graph), relu := str(folder / "relu.onnx"))
    text, draw = ROOT / "plugins/examples/text", random.Random(0)
    words = (text / "sentences.txt").read_text().split()
    sentences = [[" ".join(draw.choices(words, k=draw.randint(4, 24)))] for _ in range(1000)]
    tokenizer = hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    numbers = ("x", "FP32", 4), ("y", "FP32", 4), [[1.5, -2.0, 3.0, -4.0]]
    texts = ("text", "STRING", 1), ("embedding", "FP32", 384), sentences
    pipeline = [f"m={text}/pipeline.toml", "--plugin", plugin]
    return [
        Case("One node", [f"m={relu}"], relu, "", *numbers),
        Case("The text example", pipeline, contest.minilm(), tokenizer, *texts),
    ]


def ask(port: int, path: str, body: str | None = None) -> Any:
    url, data = f"http://127.0.0.1:{port}/v2/models/m/{path}", body.encode() if body else None
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, data) as answer:
        return json.load(answer)


@contextmanager
def serving(command: list[str], port: int, **settings: str) -> Iterator[None]:
    log = tempfile.TemporaryFile()  # noqa: SIM115 - closed below
    with (
        log,
        subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log) as server,
    ):
        try:
            while True:
                try:
                    ask(port, "config")
                    break
                except OSError:
                    if server.poll() is not None:
                        log.seek(0)
                        sys.exit(f"{command[0]} has stopped:\n{log.read().decode()}")
                    time.sleep(0.2)
            yield
        finally:
            server.terminate()


@contextmanager
def triton(environment: Path, case: Case, instances: int, port: int) -> Iterator[None]:
    """With dynamic batching, and with the cores divided among the instances of the model."""
    (site,) = environment.glob("lib/python*/site-packages")
    server = site / "pytriton/tritonserver"
    with tempfile.TemporaryDirectory() as name:
        backend, model = Path(name, "backends/python"), Path(name, "models/m")
        shutil.copytree(server / "backends/python", backend)
        stubs = server / "python_backend_stubs" / site.parent.name.removeprefix("python")
        shutil.copy(stubs / "triton_python_backend_stub", backend)
        (model / "1").mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("triton_model.py"), model / "1/model.py")
        threads = max(1, len(os.sched_getaffinity(0)) // instances)
        given = {"model": case.model, "tokenizer": case.tokenizer, "threads": threads}
        config = [f'backend: "python" max_batch_size: {MAX_BATCH} dynamic_batching {{}}']
        config.append(f"instance_group {{ count: {instances} kind: KIND_CPU }}")
        for side, (tensor, dtype, size) in ("input", case.input), ("output", case.output):
            config.append(f'{side} {{ name: "{tensor}" data_type: TYPE_{dtype} dims: {size} }}')
        for key, value in given.items():
            config.append(f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}')
        (model / "config.pbtxt").write_text("\n".join(config))
        command = [str(server / "bin/tritonserver"), f"--model-repository={model.parent}"]
        command += [f"--backend-directory={backend.parent}", "--http-address=127.0.0.1"]
        command += [f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"]
        settings = {
            "PATH": f"{environment}/bin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{site}/nvidia_pytriton.libs:{sys.base_prefix}/lib",
            "AWS_EC2_METADATA_DISABLED": "true",
            "ORT_DISABLE_TELEMETRY": "1",
        }
        with serving(command, port, **settings):
            yield


def load(port: int, bodies: list[str], clients: int, seconds: int) -> Load:
    with tempfile.TemporaryDirectory() as folder:
        Path(lines := f"{folder}/bodies").write_text("\n".join(bodies))
        Path(script := f"{folder}/script.lua").write_text(SCRIPT % lines)
        command = ["wrk", "-t1", f"-c{clients}", f"-d{seconds}", "--timeout=10", f"-s{script}"]
        url = f"http://127.0.0.1:{port}/v2/models/m/infer"
        report = subprocess.run([*command, url], check=True, capture_output=True, text=True).stdout
    *figures, failed = map(float, report.splitlines()[-1].split())
    if failed:
        sys.exit(f"{failed:.0f} requests to port {port} failed")
    time.sleep(contest.PAUSE_SECONDS)
    return Load(*figures)


def compare(case: Case, opweave: str, arguments: argparse.Namespace) -> None:
    ports = {OURS: case.bodies(False), OURS + 1: case.bodies(True), OURS + 2: case.bodies(True)}
    with ExitStack() as stack:
        command = [opweave, "serve", *case.ours, f"--listen=127.0.0.1:{OURS}"]
        stack.enter_context(serving([*command, f"--max-batch={MAX_BATCH}"], OURS))
        for instances in 1, 2:
            stack.enter_context(triton(arguments.triton, case, instances, OURS + instances))
        found, *others = (ask(it, "infer", ports[it][0])["outputs"][0]["data"] for it in ports)
        np.testing.assert_allclose(others, [found, found], atol=1e-5)
        for clients in 1, 32:
            measure = partial(load, clients=clients, seconds=arguments.seconds)
            rounds = [[measure(*it) for it in ports.items()] for _ in range(arguments.rounds)]
            ours, *peers = zip(*rounds, strict=True)
            theirs = max(peers, key=lambda loads: median(it.rate for it in loads))
            cells = []
            for field, unit in ("rate", 1), ("median_us", 1e3), ("slowest_percent_us", 1e3):
                mine, other = ([getattr(it, field) / unit for it in all] for all in (ours, theirs))
                cells += [f"{median(mine):.5g} and {median(other):.5g}", ratio(mine, other)]
            row(case.name, str(clients), str(peers.index(theirs) + 1), *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("triton", type=Path, help="a virtual environment with nvidia-pytriton")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3)
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases named with this")
    parser.add_argument("--built", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    built = arguments.built or [
        contest.build("-p", "opweave-cli"),
        contest.build_library("-p", "opweave-text"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        chosen = [it for it in cases(Path(folder), built[1]) if arguments.only in it.name]
        if not arguments.built:
            # All is now built and downloaded.
            inside = ["unshare", "--net", "--map-root-user", sys.executable, *sys.argv]
            offline = os.environ | {"HF_HUB_OFFLINE": "1"}
            sys.exit(subprocess.call([*inside, "--built", *built], env=offline))
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        print("Each pair is opweave's figure and Triton's, and is followed by their ratio.")
        figures = "Requests a second", "", "Median, ms", "", "99th percentile, ms", ""
        heading("", "Clients", "Triton's instances", *figures)
        for case in chosen:
            compare(case, built[0], arguments)


if __name__ == "__main__":
    main()
