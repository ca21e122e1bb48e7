"""`opweave serve`, called by unchanged clients from PyPI."""

import os
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

ROOT = Path(__file__).resolve().parents[2]
BUILT = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"
SEARCH = ROOT / "plugins/examples/search"
os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1"

ODD_NAME = 'a "b"\\\n{c}'
TYPES = {"bool": "?", "f16": "f2", "f32": "f4", "f64": "f8", "string": "O"} | {
    f"{sign}{8 * size}": f"{sign}{size}" for sign in "iu" for size in (1, 2, 4, 8)
}
GRAPHS = {
    "echo": "\n".join(
        f"inputs.{it} = {{ type = '{it}', shape = ['batch', 2] }}\noutputs.{it}_out = '{it}'"
        for it in TYPES
    ),
    # It takes long enough for requests to queue, and fails for an index that is out of range.
    "pick": """
        inputs.index = { type = 'i64', shape = ['batch'] }
        constants.table = { type = 'f32', value = [0.5, 1.5, 2.5, 3.5] }
        nodes.picked = { op = 'Gather', inputs = ['table', 'index'] }
        nodes.y = { op = 'probe.Sleep', inputs = ['picked'], attrs.ms = 5 }
        outputs.y = 'y'
    """,
}


@contextmanager
def serving(folder, *arguments, **settings):
    for name, graph in GRAPHS.items():
        (folder / f"{name}.toml").write_text(f"version = 1\n{graph}")
    plugins = [f"--plugin={BUILT}/libopweave_{it}.so" for it in ("probe", "search")]
    command = [BUILT / "opweave", "serve", "--listen=127.0.0.1:0", *plugins, *arguments]
    with subprocess.Popen(command, cwd=folder, env=settings, stdout=subprocess.PIPE) as server:
        try:
            server.address = server.stdout.readline().decode().split()[5].rstrip(".")
            yield server
        finally:
            server.terminate()
    assert server.returncode == 0


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    graphs = "echo.toml", "pick.toml", f"{ODD_NAME}=pick.toml"
    with serving(tmp_path_factory.mktemp("graphs"), *graphs, "--max-batch=8") as server:
        yield server.address


@pytest.fixture(params=[tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
def triton(request):
    return request.param


def tensors(triton, arrays, **how):
    made = [
        triton.InferInput(name, it.shape, np_to_triton_dtype(it.dtype))
        for name, it in arrays.items()
    ]
    return [it.set_data_from_numpy(arrays[it.name()], **how) for it in made]


def pick(triton, client, *indices, **options):
    inputs = tensors(triton, {"index": np.array(indices)})
    return client.infer("pick", inputs, **options).as_numpy("y").tolist()


def extremes(strings):
    def pair(dtype):
        if dtype.kind in "iuf":
            limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
            return [limits.min, limits.max]
        return strings if dtype.kind == "O" else [True, False]

    return {name: np.array([pair(np.dtype(it))] * 3, it) for name, it in TYPES.items()}


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_every_type_comes_back_as_binary(address, triton, compression):
    arrays = extremes([b"\0\xff", "größer".encode()])
    option = (
        "request_compression_algorithm" if "http" in triton.__name__ else "compression_algorithm"
    )
    with triton.InferenceServerClient(address) as client:
        result = client.infer("echo", tensors(triton, arrays), **{option: compression})
    for name, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(f"{name}_out"), array, strict=True)


def test_every_type_comes_back_as_json(address):
    arrays, triton = extremes(['a "b"\n', "größer"]), tritonclient.http
    outputs = [triton.InferRequestedOutput(f"{it}_out", binary_data=False) for it in arrays]
    with triton.InferenceServerClient(address) as client:
        inputs = tensors(triton, arrays, binary_data=False)
        result = client.infer("echo", inputs, outputs=outputs, request_id="mine")
    assert result.get_response()["id"] == "mine"
    for name, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(f"{name}_out"), array, strict=True)


def test_it_describes_itself(address, triton):
    is_grpc = triton is tritonclient.grpc
    how = {"as_json": True} if is_grpc else {}
    with triton.InferenceServerClient(address) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("pick", "1") and not client.is_model_ready("other")
        assert "binary_tensor_data" in client.get_server_metadata(**how)["extensions"]
        (index,) = client.get_model_metadata("pick", **how)["inputs"]
        assert (index["name"], index["datatype"], int(*index["shape"])) == ("index", "INT64", -1)
        for name, expected in ("echo", (8, 2)), ("pick", (0, -1)):
            config = client.get_model_config(name, **how)
            config = config["config"] if is_grpc else config
            assert (config.get("max_batch_size", 0), int(*config["input"][0]["dims"])) == expected
        index = client.get_model_repository_index(**how)
        assert [it["state"] for it in (index["models"] if is_grpc else index)] == ["READY"] * 3
        with pytest.raises(InferenceServerException, match='there is no model "other"'):
            client.get_model_metadata("other")


def test_batched_answers_reach_their_callers_and_a_bad_request_fails_alone(address, triton):
    def call(number):
        with triton.InferenceServerClient(address) as client:
            for turn in range(number, number + 10):
                if turn % 7:
                    indices = [turn % 4, turn // 4 % 4][: 1 + turn % 2]
                    assert pick(triton, client, *indices) == [it + 0.5 for it in indices]
                    continue
                with pytest.raises(InferenceServerException, match=f"index {100 + turn} "):
                    pick(triton, client, 100 + turn)

    def totals():
        with tritonclient.grpc.InferenceServerClient(address) as client:
            (stats,) = client.get_inference_statistics("pick").model_stats
        return np.array([stats.execution_count, stats.inference_stats.success.count])

    before = totals()
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(call, range(0, 120, 10)))
    batches, successes = totals() - before
    assert batches < successes == 102


def test_grpc_gets_the_codes_of_its_own(tmp_path):
    triton = tritonclient.grpc
    with (
        serving(tmp_path, "pick.toml", "--max-body=4KiB", OPWEAVE_TOKEN="s3cret") as server,
        triton.InferenceServerClient(server.address) as client,
    ):
        headers = {"authorization": "Bearer s3cret"}
        assert client.is_server_ready() and pick(triton, client, 1, headers=headers) == [1.5]
        for code, indices, options in [
            ("UNAUTHENTICATED", [1], {"headers": {}}),
            ("INVALID_ARGUMENT", [9], {}),
            ("INVALID_ARGUMENT", [1], {"sequence_id": 7}),
            ("RESOURCE_EXHAUSTED", [1] * 1000, {}),
            ("DEADLINE_EXCEEDED", [1], {"timeout": 1000}),
        ]:
            with pytest.raises(InferenceServerException) as caught:
                pick(triton, client, *indices, **{"headers": headers} | options)
            assert caught.value.status() == str(grpc.StatusCode[code])
        with pytest.raises(InferenceServerException, match="UNIMPLEMENTED"):
            client.load_model("pick", headers=headers)


def test_sigterm_loses_no_grpc_call_that_it_has_taken(tmp_path):
    triton = tritonclient.grpc
    with (
        serving(tmp_path, "pick.toml", "--concurrency=1") as server,
        triton.InferenceServerClient(server.address) as client,
    ):
        results, inputs = [], tensors(triton, {"index": np.array([2])})
        for _ in range(40):
            client.async_infer(
                "pick", inputs, lambda result, error: results.append(error or result)
            )
        # Its answer comes after the server has read the calls before it.
        assert client.is_server_ready()
        server.send_signal(signal.SIGTERM)
        server.wait()
        while len(results) < 40:
            os.sched_yield()
    assert [it.as_numpy("y").tolist() for it in results] == [[2.5]] * 40


def test_kserves_client_runs_a_pipeline_of_strings(tmp_path):
    # Its protobuf messages have the names of tritonclient's, so one process cannot import both.
    with serving(tmp_path, f"search={SEARCH}/pipeline.toml") as server:
        script = Path(__file__).with_name("with_kserve.py")
        subprocess.run([sys.executable, script, server.address, SEARCH], check=True)


def test_prometheus_reads_the_metrics(address):
    with tritonclient.grpc.InferenceServerClient(address) as client:
        client.infer(ODD_NAME, tensors(tritonclient.grpc, {"index": np.array([0, 1])}))
    with urllib.request.urlopen(f"http://{address}/metrics") as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    assert {it.type for it in families} == {"counter", "gauge", "histogram"}
    samples = [sample for family in families for sample in family.samples]
    found = {it.name: it.value for it in samples if it.labels.get("model", ODD_NAME) == ODD_NAME}
    assert found["opweave_requests_total"] == found["opweave_request_seconds_bucket"] == 1
    assert found["opweave_batch_rows_total"] == 2
    assert found["opweave_custom_op_threads_cap"] == 16
