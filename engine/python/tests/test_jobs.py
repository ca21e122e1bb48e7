"""`Predictor.run_job`. tests/parquet has the formats."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import opweave
import pyarrow.parquet
import pytest
from numpy.typing import NDArray
from support import fails, pipeline, unary

F32 = NDArray[np.float32]


@opweave.operator("jobs", pure=True)
def root(x: F32) -> F32:
    if (x < 0).any():
        raise ValueError("it is negative")
    if (x == 1234.5).any() and not os.path.exists("interrupted"):
        Path("interrupted").touch()
        os.kill(os.getpid(), signal.SIGINT)
        while not os.path.exists("handled"):
            os.sched_yield()
    return np.sqrt(x)


def roots(scale: float = 1) -> opweave.Predictor:
    graph = opweave.Graph()
    found = graph.node("root", root, [graph.input("x", "f32", ["batch"])])
    factors = [graph.input("by", "f32", []), graph.constant("scale", np.full(9999, scale, "f4"))]
    total = graph.node("most", "ReduceMax", [factors[1]])
    graph.output(graph.node("y", "Mul", [found, graph.node("both", "Mul", [factors[0], total])]))
    return opweave.Predictor(graph)


def test_a_job_keeps_ids_sets_bad_rows_aside_and_knows_its_folder() -> None:
    Path("a.csv").write_text("id;x\n007;4\n008;-1\n009;\n")
    Path("b.csv").write_text("x,id\n9,010\n")
    options = {"keep": "id", "rejects": Path("bad.jsonl"), "inputs": {"by": 2}}
    assert roots().run_job(["a.csv", "b.csv"], "out/", **options) == opweave.JobReport(2, 2, 0)
    assert pyarrow.parquet.read_table("out").to_pydict() == {"id": ["007", "010"], "y": [4, 6]}
    bad = [json.loads(line) for line in Path("bad.jsonl").read_text().splitlines()]
    assert [(it["line"], it["kept"]["id"]) for it in bad] == [(3, "008"), (4, "009")]
    assert roots().run_job(["a.csv", "b.csv"], Path("out"), **options).resumed == 4
    with fails("invalid_input", "another graph"):
        roots(scale=2).run_job(["a.csv", "b.csv"], "out/", **options)
    with fails("invalid_input", "a.csv: line 3: node `root`"):
        roots().run_job("a.csv", "out.npz", inputs={"by": 2})
    with fails("invalid_input", "batch must be"):
        roots().run_job("a.csv", "out.npz", batch=0)


def test_ctrl_c_saves_the_rows_so_far_and_the_same_call_goes_on() -> None:
    def interrupt(*_: object) -> None:
        Path("handled").touch()
        raise KeyboardInterrupt

    numbers = np.arange(60_000, dtype="f4") / 2
    np.save("x.npy", numbers)
    before = signal.signal(signal.SIGINT, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            roots().run_job("x.npy", "out/", inputs={"by": 1})
    finally:
        signal.signal(signal.SIGINT, before)
    assert 2400 < roots().run_job("x.npy", "out/", inputs={"by": 1}).resumed < 60_000
    np.testing.assert_array_equal(pyarrow.parquet.read_table("out")["y"], np.sqrt(numbers))


def test_the_graph_is_neither_overwritten_nor_mistaken_for_a_later_one() -> None:
    Path("x.csv").write_text("x\n1\n")
    negate = opweave.Predictor(file := pipeline(unary("Neg")))
    with fails("invalid_input", "is read by this job"):
        negate.run_job("x.csv", Path("out"), rejects=file)
    Path(file).write_text(Path(file).read_text().replace("Neg", "Sqrt"))
    with fails("invalid_input", "has changed since the graph was loaded"):
        negate.run_job("x.csv", Path("out"))
