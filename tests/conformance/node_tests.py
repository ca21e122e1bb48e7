"""Run the node tests of the installed `onnx` package: node_tests.py [PART_OF_A_NAME]

A case must pass if node-cases.txt lists it, or if the engine has all of its operators and types.
Any other may instead be refused, with an error that names something of it that the engine lacks.
Each case runs as it is, and again with all inputs but the first turned into weights.
"""

import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, numpy_helper
from runner import PLAIN_TYPES, Engine, EngineError, Tensors

CASES = Path(onnx.__file__).parent / "backend/test/data/node"
LISTED = set(Path(__file__).with_name("node-cases.txt").read_text().split())
# These align corners with the output's size before it is rounded. PyTorch and ONNX Runtime do not,
# and models come from them, so these are held to ONNX Runtime's answer.
AS_ONNX_RUNTIME = {
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
}


def lacking(engine: Engine, model: onnx.ModelProto) -> Iterator[str]:
    """The names of the operators, types, kinds of values and subgraphs that the engine lacks."""
    graph = model.graph
    types = [tensor.data_type for tensor in graph.initializer]
    for value in (*graph.input, *graph.output):
        if value.type.HasField("tensor_type"):
            types.append(value.type.tensor_type.elem_type)
        else:
            yield str(value.type.WhichOneof("value")).removesuffix("_type")
    for node in graph.node:
        if node.op_type not in engine.operators and node.op_type != "Constant":
            yield node.op_type
        for attribute in node.attribute:
            if attribute.HasField("t"):
                types.append(attribute.t.data_type)
            elif attribute.HasField("g"):
                yield attribute.name
            elif (node.op_type, attribute.name) == ("Cast", "to"):
                types.append(attribute.i)
    yield from (TensorProto.DataType.Name(type_) for type_ in types if type_ not in PLAIN_TYPES)


def read(case: Path, side: str, names: list[str]) -> Tensors:
    files = (case / f"test_data_set_0/{side}_{index}.pb" for index in range(len(names)))
    arrays = (numpy_helper.to_array(onnx.load_tensor(file)) for file in files)
    return dict(zip(names, arrays, strict=True))


def compare(found: Tensors, expected: Tensors) -> None:
    """Floats get the tolerances of the standard's own runner; all else must be equal."""
    for name, wanted in expected.items():
        got = found[name]
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (
            f"`{name}` is {got.dtype} {got.shape}, not {wanted.dtype} {wanted.shape}"
        )
        if "float" in wanted.dtype.name:
            rtol = 2**-6 if wanted.dtype.name == "bfloat16" else 1e-3
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, atol=1e-7)
        else:
            np.testing.assert_array_equal(got, wanted)


def check(engine: Engine, case: Path, scratch: Path) -> str:
    """Says whether a case passed or was refused, or raises an error."""
    model = onnx.load(case / "model.onnx")
    names = [] if case.name in LISTED else list(lacking(engine, model))
    if names:
        try:
            engine.run(case / "model.onnx", {})
        except EngineError as error:
            is_named = any(re.search(rf"\b{name}s?\b", str(error), re.I) for name in names)
            if error.kind == "Unsupported" and is_named:
                return "refused by name"
            if error.kind != "InvalidInput" or "is missing" not in str(error):
                raise

    inputs = read(case, "input", [value.name for value in model.graph.input])
    expected = read(case, "output", [value.name for value in model.graph.output])
    if case.name in AS_ONNX_RUNTIME:
        answers = onnxruntime.InferenceSession(case / "model.onnx").run(None, inputs)
        expected = dict(zip(expected, answers, strict=True))
    compare(engine.run(case / "model.onnx", inputs), expected)

    weights = list(inputs.items())[1:]
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights)
    del model.graph.input[1:]
    onnx.save(model, scratch / "model.onnx")
    compare(engine.run(scratch / "model.onnx", dict(list(inputs.items())[:1])), expected)
    return "agree with ONNX Runtime" if case.name in AS_ONNX_RUNTIME else "passed"


def main(part: str = "") -> bool:
    engine, outcomes = Engine(), Counter[tuple[bool, str]]()
    names = sorted(LISTED | {case.name for case in CASES.iterdir()})
    with tempfile.TemporaryDirectory() as scratch:
        for name in (name for name in names if part in name):
            try:
                outcome = check(engine, CASES / name, Path(scratch))
            except (AssertionError, EngineError) as error:
                outcome = "FAILED"
                print(f"{name}: {' '.join(str(error).split())[:300]}")
            outcomes[name in LISTED, outcome] += 1
    for (is_listed, outcome), count in sorted(outcomes.items(), reverse=True):
        print(f"{count:5} {'listed' if is_listed else 'other'} cases {outcome}")
    return bool(outcomes) and all(outcome != "FAILED" for _, outcome in outcomes)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
