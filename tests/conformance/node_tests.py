"""Run the node tests of the installed `onnx` package: node_tests.py [PART_OF_A_NAME]

A case must pass, unless it uses an operator that is LEFT_OUT: then it must be refused by that name.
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
from numpy.typing import NDArray
from onnx import numpy_helper
from runner import Engine, EngineError, Values, compare

CASES = Path(onnx.__file__).parent / "backend/test/data/node"
LEFT_OUT = {"Adagrad", "Adam", "FlexAttention", "ImageDecoder", "Momentum"}
# Where the answer is 0, these expect NumPy's rounding error, which exceeds the usual tolerance.
NOISY = {"test_dft_inverse", "test_dft_inverse_opset19"}
# Here PyTorch and ONNX Runtime differ from the standard, and models come from them, so these are
# held to ONNX Runtime's answer.
AS_ONNX_RUNTIME = {
    # It takes its indices as offsets in the least output, and not in the one that it asks for.
    "test_maxunpool_export_with_output_shape",
    # These align corners with the output's size before it is rounded.
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
}


def arrays(values: Values) -> Iterator[tuple[str, NDArray[Any]]]:
    return ((name, np.asarray(value)) for name, value in values.items())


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
    names = LEFT_OUT & {node.op_type for node in model.graph.node}
    if names:
        try:
            engine.run(case / "model.onnx", {})
        except EngineError as error:
            if error.kind == "Unsupported" and all(name in str(error) for name in names):
                return "refused by name"
            raise
        raise AssertionError("it was not refused")

    inputs = read(case, "input", model.graph.input)
    expected = read(case, "output", model.graph.output)
    if case.name in AS_ONNX_RUNTIME:
        answers = onnxruntime.InferenceSession(case / "model.onnx").run(None, inputs)
        expected = dict(zip(expected, answers, strict=True))
    found, atol = engine.run(case / "model.onnx", inputs), 1e-6 if case.name in NOISY else 1e-7
    if case.name.startswith("test_bernoulli"):  # these hold the draws of NumPy's generator
        compare(found, {name: np.clip(np.round(x), 0, 1) for name, x in arrays(found)})
        compare(
            {name: x * 0 for name, x in arrays(found)},
            {name: x * 0 for name, x in arrays(expected)},
        )
        return "draw other random numbers"
    compare(found, expected, atol=atol)

    weights = {name: x for name, x in list(inputs.items())[1:] if isinstance(x, np.ndarray)}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    for at in reversed(range(len(inputs))):
        if model.graph.input[at].name in weights:
            del model.graph.input[at]
    onnx.save(model, scratch / "model.onnx")
    fed = {name: value for name, value in inputs.items() if name not in weights}
    compare(engine.run(scratch / "model.onnx", fed), expected, atol=atol)
    if case.name in NOISY:
        return "passed within 1e-6"
    return "agree with ONNX Runtime" if case.name in AS_ONNX_RUNTIME else "passed"


def main(part: str = "") -> bool:
    engine, outcomes = Engine(), Counter[str]()
    names = sorted(case.name for case in CASES.iterdir())
    with tempfile.TemporaryDirectory() as scratch:
        for name in (name for name in names if part in name):
            try:
                outcome = check(engine, CASES / name, Path(scratch))
            except (AssertionError, EngineError) as error:
                outcome = "FAILED"
                print(f"{name}: {' '.join(str(error).split())[:300]}")
            outcomes[outcome] += 1
    for outcome, count in outcomes.most_common():
        print(f"{count:5} {outcome}")
    return bool(outcomes) and "FAILED" not in outcomes


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
