"""Runs a node or a model here and on ONNX Runtime, for the test_*.py files beside this one."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from runner import Engine, Value, Values, compare

onnxruntime.set_default_logger_severity(4)
engine = functools.cache(Engine)


def ours(model: onnx.ModelProto, inputs: Values, **settings: str) -> Values:
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder, "model.onnx"))
        return engine(**settings).run(Path(folder, "model.onnx"), inputs)


def theirs(model: onnx.ModelProto, inputs: Values) -> Values:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Without VNNI, its 8-bit sums saturate by default.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, dict(inputs)), strict=True))


def declared(value: Any) -> onnx.TypeProto:
    """The type of an array, a list or a dict."""
    if isinstance(value, list):
        return helper.make_sequence_type_proto(declared(value[0]))
    if isinstance(value, dict):
        key, item = next(iter(value.items()))
        item_type = declared(np.array(item, "f" if type(item) is float else None))
        return helper.make_map_type_proto(declared(np.array(key)).tensor_type.elem_type, item_type)
    dtype = np.dtype(object) if value.dtype.kind == "U" else value.dtype
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), None)


def model_of(
    nodes: Sequence[onnx.NodeProto],
    inputs: Values,
    outputs: Sequence[str],
    weights: Values | None = None,
    opset: int | None = None,
) -> onnx.ModelProto:
    """`opset` is that of the first node's domain."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_value_info(name, declared(value)) for name, value in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in (weights or {}).items()],
    )
    opsets = {"": 23, "ai.onnx.ml": 3, "com.microsoft": 1}
    opsets[nodes[0].domain] = opset or opsets[nodes[0].domain]
    imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=11)


def agree_on(
    model: onnx.ModelProto, inputs: Values, rtol: float = 1e-4, atol: float = 1e-5
) -> None:
    compare(ours(model, inputs), theirs(model, inputs), rtol, atol)


def agree(
    operator: str,
    *inputs: Value,
    outputs: int = 1,
    opset: int | None = None,
    rtol: float = 1e-4,
    atol: float = 1e-5,
    **attributes: Any,
) -> None:
    """Compares one node, such as `agree("com.microsoft.Gelu", x)`. `None` omits an input.

    It runs here with all inputs fed, and with all but the first as weights.
    """
    domain, _, name = operator.rpartition(".")
    names = ["" if value is None else f"input{at}" for at, value in enumerate(inputs)]
    results = [f"output{at}" for at in range(outputs)]
    node = helper.make_node(name, names, results, domain=domain, **attributes)
    given = {name: value for name, value in zip(names, inputs, strict=True) if name}
    weights = {name: x for name, x in list(given.items())[1:] if not isinstance(x, list | dict)}
    fed = {name: value for name, value in given.items() if name not in weights}
    weighted = model_of([node], fed, results, weights, opset)
    wanted = theirs(weighted, fed)
    compare(ours(weighted, fed), wanted, rtol, atol)
    compare(ours(model_of([node], given, results, {}, opset), given), wanted, rtol, atol)
