"""Running one node of a library here and in ONNX Runtime."""

import ctypes
import os
import subprocess
import tempfile
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import opweave
from numpy.typing import NDArray
from onnx import helper

ROOT = Path(__file__).resolve().parents[2]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
Array = NDArray[Any]


def installed(package: str, pattern: str) -> Path:
    """A library in a package, which is not imported."""
    return next(Path(str(distribution(package).locate_file(""))).glob(pattern))


def save(operator: str, inputs: list[Array], outputs: list[Any], **attrs: Any) -> str:
    """A model of one node, with inputs `x0`, `x1` and so on, and outputs of the given types."""

    def value(name: str, dtype: Any, rank: int | None = None) -> onnx.ValueInfoProto:
        shape = None if rank is None else [f"{name}_{axis}" for axis in range(rank)]
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, code, shape)

    domain, name = operator.rsplit(".", 1)
    xs = [value(f"x{at}", x.dtype, x.ndim) for at, x in enumerate(inputs)]
    ys = [value(f"y{at}", dtype) for at, dtype in enumerate(outputs)]
    node = helper.make_node(name, [x.name for x in xs], [y.name for y in ys], "it", None, domain)
    node.attribute.extend(helper.make_attribute(*attr) for attr in attrs.items())
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(domain, 1)]
    graph = helper.make_graph([node], "one node", xs, ys)
    with tempfile.NamedTemporaryFile(suffix=".onnx", dir=".", delete=False) as file:
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), file)
    return file.name


def feed(inputs: list[Array]) -> dict[str, Array]:
    return {f"x{at}": x for at, x in enumerate(inputs)}


def in_onnxruntime(library: Path, model: str, inputs: list[Array]) -> list[Array]:
    ctypes.CDLL(str(library))  # ONNX Runtime would unload it under its own OpenMP threads.
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library))
    return list(onnxruntime.InferenceSession(model, options).run(None, feed(inputs)))


def agree(
    library: Path, operator: str, inputs: list[Array], outputs: list[Any], **attrs: Any
) -> list[Array]:
    """Both engines, in this one process, must give exactly the same."""
    model = save(operator, inputs, outputs, **attrs)
    ours = opweave.Predictor(model, [library])
    expected = in_onnxruntime(library, model, inputs)
    for found, wanted in zip(ours.run(feed(inputs)).values(), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
    return expected


def command(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    line = [TARGET / "debug/opweave", *arguments]
    return subprocess.run(line, capture_output=True, text=True, timeout=120)


def texts(*items: Any) -> Array:
    return np.array(items, object)
