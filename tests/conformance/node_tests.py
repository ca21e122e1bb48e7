"""Run the node tests of the installed `onnx` package: node_tests.py [PART_OF_A_NAME]

A case must pass if node-cases.txt lists it, or if the engine has all of its operators and types.
Any other may instead be refused, with an error that names something of it that the engine lacks.
Each case runs as it is, and again with all inputs but the first turned into weights.
"""

import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from runner import Engine, EngineError, Values, compare

CASES = Path(onnx.__file__).parent / "backend/test/data/node"
LISTED = set(Path(__file__).with_name("node-cases.txt").read_text().split())
# Here PyTorch and ONNX Runtime differ from the standard, and models come from them, so these are
# held to ONNX Runtime's answer.
AS_ONNX_RUNTIME = {
    # It takes its indices as offsets in the least output, and not in the one that it asks for.
    "test_maxunpool_export_with_output_shape",
    # These align corners with the output's size before it is rounded.
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
}


def lacking(engine: Engine, model: onnx.ModelProto) -> Iterator[str]:
    """The names of the operators that the engine lacks."""
    for node in model.graph.node:
        name = f"{node.domain}.{node.op_type}".removeprefix(".")
        if name not in engine.operators and name != "Constant":
            yield node.op_type


def read(case: Path, side: str, values: Sequence[onnx.ValueInfoProto]) -> Values:
    def value(index: int, kind: str | None) -> Any:
        content = (case / f"test_data_set_0/{side}_{index}.pb").read_bytes()
        if kind == "sequence_type":
            return numpy_helper.to_list(onnx.SequenceProto.FromString(content))
        if kind == "optional_type":
            return numpy_helper.to_optional(onnx.OptionalProto.FromString(content))
        return numpy_helper.to_array(onnx.TensorProto.FromString(content))

    return {it.name: value(at, it.type.WhichOneof("value")) for at, it in enumerate(values)}


def check(engine: Engine, case: Path, scratch: Path) -> str:
    """Says whether a case passed or was refused, or raises an error."""
    model = onnx.load(case / "model.onnx")
    names = [] if case.name in LISTED else list(lacking(engine, model))
    if names:
        try:
            engine.run(case / "model.onnx", {})
        except EngineError as error:
            if error.kind == "Unsupported" and all(name in str(error) for name in names):
                return "refused by name"
            raise

    inputs = read(case, "input", model.graph.input)
    expected = read(case, "output", model.graph.output)
    if case.name in AS_ONNX_RUNTIME:
        answers = onnxruntime.InferenceSession(case / "model.onnx").run(None, inputs)
        expected = dict(zip(expected, answers, strict=True))
    compare(engine.run(case / "model.onnx", inputs), expected)

    weights = {name: x for name, x in list(inputs.items())[1:] if isinstance(x, np.ndarray)}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    for at in reversed(range(len(inputs))):
        if model.graph.input[at].name in weights:
            del model.graph.input[at]
    onnx.save(model, scratch / "model.onnx")
    fed = {name: value for name, value in inputs.items() if name not in weights}
    compare(engine.run(scratch / "model.onnx", fed), expected)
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
