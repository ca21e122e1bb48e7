"""Libraries that are built here, against ONNX Runtime's own headers."""

import re
import subprocess
from pathlib import Path

import numpy as np
import opweave
import pytest
from libraries import ROOT, agree, command, save, texts

X = np.arange(6, dtype=np.float32).reshape(2, 3)
HEADERS = subprocess.check_output([ROOT / "tests/ort/headers"], text=True).strip()


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(compiler, source, library, *flags):
    source = ROOT / "tests/ort" / source
    line = [compiler, "-shared", "-fPIC", "-I", HEADERS, source, "-o", library, *flags]
    subprocess.run(line, check=True)
    return library


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return build("cc", "plain.c", tmp_path_factory.mktemp("c") / "libplain.so")


@pytest.fixture(scope="module")
def lite(tmp_path_factory):
    return build("c++", "lite.cpp", tmp_path_factory.mktemp("cpp") / "liblite.so", "-std=c++17")


def test_the_entries_are_those_of_the_header_in_its_order():
    source = subprocess.check_output(
        ["cc", "-E", "-P", f"{HEADERS}/onnxruntime_c_api.h"], text=True
    )
    table = re.search(r"struct OrtApi \{(.*?)\n\};", source, re.DOTALL)[1]
    names = [re.search(r"\(\s*\*\s*(\w+)\s*\)", entry)[1] for entry in table.split(";")[:-1]]
    assert (ROOT / "plugins/ort/src/entries.txt").read_text().split() == names


def test_the_plain_struct(plain):
    for x in X, X[:0], X[0, 0, ...]:
        assert (agree(plain, "plain.AddTerm", [x], ["f4"], term=2.5)[0] == x + 2.5).all()
    assert opweave.call("plain.AddTerm", 1.0) == 2
    assert "plain.AddTerm" in command("ops", "--plugin", plain).stdout


def test_sixteen_that_sleep_overlap(plain):
    graph = opweave.Graph()
    graph.input("x", "f32")
    nodes = [graph.node(f"n{at}", "plain.Meet", ["x"]) for at in range(16)]
    graph.output(graph.node("y", "Sum", nodes))
    assert opweave.Predictor(graph, [plain]).run({"x": 0}, timeout=120)["y"] == 16


def test_the_lite_header(lite):
    for dtype in "f4", "i4":
        assert (agree(lite, "lite.Twice", [X.astype(dtype)], [dtype])[0] == 2 * X).all()
    agree(lite, "lite.Shift", [X], ["f4"])
    agree(lite, "lite.Shift", [X, X[1, :1]], ["f4"])
    assert agree(lite, "lite.Count", [X, X, X], ["i8"]) == [3]
    lines = agree(lite, "lite.Greet", [texts("é", "")], [object], greeting="hi ", marks=[1, 2])
    assert lines[0].tolist() == ["hi é!!!", "hi !!!"]
    agree(lite, "lite.Widen", [X[0]], ["f4"])
    assert opweave.Predictor(save("lite.Widen", [X[0]], ["f4"])).outputs[0].shape[1] == 3


@pytest.mark.parametrize(
    "operator, x, message",
    [
        ("Fail", [1], "it threw `std::out_of_range`: past the end"),
        ("Fail", [2], "it threw `int`"),
        ("Fail", [3], "CreateEnv"),
        ("Fail", [4], "GetExecutionProviderApi"),
        ("Sizes", X, "at least 2 inputs"),
        ("Widen", X[0, :0], "there are no rows"),
        ("Twice", X.astype(float), "f64"),
        ("Greet", ["a"], "greeting"),
    ],
)
def test_a_failure_is_an_error_that_names_it(lite, operator, x, message):
    opweave.load_plugin(lite)
    for _ in range(3):
        with pytest.raises(opweave.Error, match=message):
            opweave.call(f"lite.{operator}", x)
        assert opweave.call("lite.Fail", [0]) == 0, "an exception still counts as in flight"


def test_open_types_come_from_inference_and_are_never_guessed(lite):
    opweave.load_plugin(lite)
    small = X.astype("u1")
    np.testing.assert_array_equal(
        opweave.call("lite.Sizes", small, small[0]), np.float32([6, 3]), strict=True
    )
    with pytest.raises(opweave.Error, match=r"no kernel for inputs of the types \(f32, u8\)"):
        opweave.call("lite.Sizes", X, small)
    graph = opweave.Graph()
    graph.output(graph.node("y", "lite.Sizes", [graph.input("x", "u8")] * 2))
    with pytest.raises(opweave.Error, match="output_types"):  # Inference needs the ranks.
        opweave.Predictor(graph).run({"x": small})


@pytest.mark.parametrize("flags", [[], ["--isolate"]])
def test_one_that_is_linked_to_onnx_runtime_needs_only_its_own_helpers(flags, linked):
    np.save("x.npy", X)
    model = save("lite.Twice", [X], ["f4"])
    done = command("run", model, "--plugin", linked, "--input=x0=x.npy", "--output=y.npz", *flags)
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(np.load("y.npz")["y0"], 5 * X)


@pytest.fixture(scope="module")
def linked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("linked")
    (helper := folder / "helper.c").write_text("int helper(void) { return 5; }")
    build("cc", helper, folder / "libhelper.so")
    installed = next(it for it in Path(HEADERS).parents if it.name == "include").parent / "lib"
    links = [f"-L{installed}", f"-L{folder}", "-lonnxruntime", "-lhelper", "-Wl,-rpath,$ORIGIN"]
    return build("c++", "lite.cpp", folder / "liblinked.so", "-std=c++17", "-DLINKED", *links)
