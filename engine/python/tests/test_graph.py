"""Graphs that are built in code, single calls, and a choice of outputs."""

import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import opweave
import pytest
from support import LIBRARIES, PROBE, around, fails, pipeline, program, unary

AWKWARD = 'a "b"\\\n\x7f\x00é🧵'


def test_a_saved_graph_is_the_same_graph_wherever_it_is_moved():
    weights = np.arange(200, dtype=np.float32).reshape(2, 100)
    constants = {
        "text": np.array([[AWKWARD], [""]], object),
        "floats": np.array([np.nan, -np.inf, 1e-45, 0.1], np.float32),
        "huge": np.array(2**64 - 1, np.uint64),
        "empty": np.zeros((0, 3), np.int8),
        AWKWARD: np.array([True]),
    }
    Path("first").mkdir()
    shutil.copy(pipeline(unary("Neg")), "first/inner.toml")
    graph = opweave.Graph()
    x = graph.input("x", np.float32, ["batch", None])
    product = graph.node("product", "MatMul", [x, graph.constant("weights", weights)])
    graph.node("leak", "LeakyRelu", {"X": product}, {"alpha": 0.5})
    graph.output("y", graph.model("inner", "first/inner.toml", ["leak"]))
    for name, value in constants.items():
        graph.output(graph.constant(name, value))
    graph.save("first/graph.toml")
    models = [opweave.Predictor(graph)]
    graph.output("later", x)
    models.append(pickle.loads(pickle.dumps(models[0])))
    models.append(opweave.Predictor(shutil.copytree("first", "second") + "/graph.toml"))
    for model in models:
        outputs = model.run({"x": [[-1, 0]]})
        np.testing.assert_array_equal(outputs.pop("y"), weights[:1] / 2, strict=True)
        assert list(outputs) == list(constants)
        for name, value in constants.items():
            np.testing.assert_array_equal(outputs[name], value, strict=True)
    shutil.rmtree("first")
    subprocess.run([LIBRARIES / "opweave", "show", "second/graph.toml"], check=True)


def test_mistakes_in_a_graph_are_named():
    graph = opweave.Graph()
    graph.output(graph.node("y", "Neg", ["absent"]))
    with pytest.raises(ValueError, match="already has a value `y`"):
        graph.input("y", "f32")
    with fails("invalid_input", "`absent`"):
        opweave.Predictor(graph)
    graph.input("absent", "f33")
    with pytest.raises(opweave.Error, match="^the graph.*f33"):
        opweave.Predictor(graph)


def test_only_the_chosen_outputs_are_computed():
    calls = []

    @opweave.operator("test", pure=True)
    def counted(x):
        calls.append(x)
        return x

    graph = opweave.Graph()
    graph.node("inside", "Neg", [graph.input("x", "f32")])
    graph.output(graph.node("costly", counted, ["inside"]))
    graph.output(graph.node("y", "Abs", ["inside"]))
    outputs = opweave.Predictor(graph, outputs=["y", "inside"]).run({"x": 2})
    assert list(outputs.items()) == [("y", 2), ("inside", -2)] and not calls
    with fails("invalid_input", "`absent`"):
        opweave.Predictor(graph, outputs=["absent"])


@pytest.mark.parametrize("is_nested", [False, True])
def test_any_operator_can_be_called(is_nested):
    def calls(x):
        assert opweave.call("Add", [1.5], 1.0).dtype == np.float32
        assert opweave.call("Clip", [1, 9], None, 5).tolist() == [1, 5]
        values, places = opweave.call("TopK", [3.0, 7.0, 5.0], [2])
        assert (values.tolist(), places.tolist()) == ([7, 5], [1, 2])
        assert opweave.call("Dropout", [1.0]).tolist() == [1]
        assert len(opweave.call("Split", [1, 2, 3], outputs=3, num_outputs=3)) == 3
        assert opweave.call("Squeeze", [[1]], opset=11, axes=[0]).shape == (1,)
        assert opweave.call("StringConcat", "é", ["a"]).tolist() == ["éa"]
        with fails("unsupported", "Ad"):
            opweave.call("Ad", x, x)
        with fails("invalid_input", "input 0: it must be an array, not a dict"):
            opweave.call("Neg", {})
        return x

    around(opweave.operator("test")(calls)).run({"x": 0}) if is_nested else calls(0)


def test_a_library_is_replaced_through_its_path():
    program(f"""
        import shutil
        plugin = opweave.Plugin(shutil.copy({str(PROBE)!r}, "mine.so"), replaceable=True)
        old = opweave.Predictor(pipeline(unary("probe.Crash")), [plugin])
        shutil.copy(WITNESS, "mine.so")
        opweave.load_plugin(opweave.Plugin("mine.so", dict(greeting="hej"), replaceable=True))
        assert opweave.call("witness.Greet") == "hej" and old.run(dict(x=1))["y"] == 1
        with fails("unsupported", "probe.Crash"):
            opweave.call("probe.Crash", 1.0)
    """)
