"""Making, describing and cloning predictors, and their errors."""

import copy
import pickle
import tomllib
from importlib.metadata import version
from pathlib import Path

import numpy as np
import opweave
import pytest
from opweave import ValueInfo
from support import PROBE, ROOT, fails, nullary, pipeline, predictor, program, unary


def test_the_version_is_the_engines() -> None:
    workspace = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]
    assert opweave.__version__ == version("opweave") == workspace["package"]["version"]


def test_inputs_and_outputs_are_described() -> None:
    model = predictor("""
        inputs.x = { type = "f32", shape = ["batch", 3, "?"] }
        inputs.words.type = "string"
        nodes.y = { op = "Relu", inputs = ["x"] }
    """)
    shape = ("batch", 3, None)
    assert model.inputs == (
        ValueInfo("x", np.dtype("f4"), shape),
        ValueInfo("words", np.dtype(object), None),
    )
    assert model.outputs == (ValueInfo("y", np.dtype("f4"), shape),)


def test_operators_see_the_budget_and_the_seed() -> None:
    def look(**options: int) -> list[int]:
        return list(predictor(nullary("witness.Look"), **options).run({})["y"][1:])

    (budget, seed), (_, same), (_, other) = look(math_threads=1, seed=5), look(seed=5), look()
    assert budget == 1 and seed == same != other


def test_devices_go_by_name() -> None:
    assert predictor(unary("Neg"), device="cpu").run({"x": 1})["y"] == -1
    opweave.check_device()
    opweave.check_device("cpu")
    for use in opweave.check_device, lambda device: predictor(unary("Neg"), device=device):
        with fails("invalid_input", 'cpu, cuda or cuda:N, not "gpu"'):
            use("gpu")
        with pytest.raises(opweave.Error, match="(?i)cuda"):
            use("cuda:999")


def test_a_copy_has_its_own_ordered_state() -> None:
    counter = predictor(nullary("witness.Count"))
    assert [counter.run({})["y"] for _ in range(2)] == [1, 2]
    copies = counter.clone(), copy.copy(counter), copy.deepcopy(counter)
    assert [each.run({})["y"] for each in (*copies, counter)] == [1, 1, 1, 3]


def test_a_clone_reads_no_file(tmp_path: Path) -> None:
    negate = predictor(unary("Neg"))
    [file] = tmp_path.glob("*.toml")
    file.unlink()
    assert negate.clone().run({"x": 1})["y"] == -1


def test_the_engine_follows_the_environment_at_first_use() -> None:
    program("""
        graph = pipeline(nullary("witness.Look"))
        os.environ["OPWEAVE_CPU_THREADS"] = "many"
        with fails("invalid_input", 'OPWEAVE_CPU_THREADS is "many"'):
            opweave.Predictor(graph)
        os.environ.update(OPWEAVE_CPU_THREADS="3", CUSTOM_OP_PATH=str(WITNESS))
        assert opweave.Predictor(graph).run({})["y"][1] == 3
        os.environ["OPWEAVE_CPU_THREADS"] = "5"
        assert opweave.Predictor(graph).run({})["y"][1] == 3
    """)


def test_a_plugin_is_loaded_once_with_its_options() -> None:
    program("""
        graph = pipeline(nullary("witness.Greet"))
        for plugin in (WITNESS, {"greeting": "hej"}), WITNESS:
            assert opweave.Predictor(graph, plugins=[plugin]).run({})["y"] == "hej"
        with fails("invalid_input", "already loaded with other options"):
            opweave.Predictor(graph, plugins=[(WITNESS, {"greeting": "hi"})])
    """)


@pytest.mark.parametrize(("op", "kind"), [("probe.Fail", "unavailable"), ("probe.Panic", "panic")])
def test_an_error_has_its_root_cause_also_when_pickled(op: str, kind: str) -> None:
    with pytest.raises(opweave.Error) as caught:
        predictor(unary(op, attrs='message = "no café"')).run({"x": 1})
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert type(error) is opweave.Error and "no café" in error.message
        assert (error.kind, error.node, error.operator, error.plugin) == (kind, "y", op, "probe")
        assert str(error) == f"node `y` ({op}, from plugin `probe`): {error.message}"


def test_a_wrong_graph_or_plugin_is_named() -> None:
    graph = pipeline(unary("Neg"))
    with fails("invalid_input", "absent.onnx"):
        opweave.Predictor("absent.onnx")
    with fails("invalid_input", f"cannot load plugin {graph}"):
        opweave.Predictor(graph, plugins=[graph])
    with fails("unsupported", "`other.Thing`"):
        predictor(unary("other.Thing"))
    with fails("invalid_input", "math_threads"):
        opweave.Predictor(graph, math_threads=0)
    with pytest.raises(TypeError, match="a list of paths"):
        opweave.Predictor(graph, plugins=str(PROBE))


def test_a_wrong_call_is_named_and_does_no_harm() -> None:
    negate = predictor(unary("Neg"))
    with fails("invalid_input", "the graph has no input `z`; it has `x`"):
        negate.run({"z": 1})
    with fails("invalid_input", "input `x` (f32 of any shape) is missing"):
        negate.run({})
    with pytest.raises(TypeError, match="must map names to arrays"):
        negate.run(np.ones(1, "f4"))  # type: ignore[arg-type]
    with fails("invalid_input", "not nan"):
        negate.run({"x": 1}, timeout=float("nan"))
    with fails("deadline", "deadline passed"):
        negate.run({"x": 1}, timeout=-1)
    for timeout in 1e3, 1e19, float("inf"):
        assert negate.run({"x": 1}, timeout=timeout)["y"] == -1


def test_a_model_in_memory_is_refused_clearly() -> None:
    with pytest.raises(TypeError, match="must be the path of a .onnx or .toml file, not bytes"):
        opweave.Predictor(b"\x08\x07")  # type: ignore[arg-type]
