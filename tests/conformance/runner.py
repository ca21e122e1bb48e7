"""The other end of runner.rs: runs ONNX models in a process that is restarted if it dies."""

import json
import math
import os
import subprocess
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype

Value = NDArray[Any] | list[Any] | dict[Any, Any] | None
Values = Mapping[str, Value]

SECONDS_PER_MODEL = 60
TYPES = {
    TensorProto.FLOAT16: "f16",
    TensorProto.BFLOAT16: "bf16",
    TensorProto.FLOAT: "f32",
    TensorProto.DOUBLE: "f64",
    TensorProto.INT8: "i8",
    TensorProto.INT16: "i16",
    TensorProto.INT32: "i32",
    TensorProto.INT64: "i64",
    TensorProto.UINT8: "u8",
    TensorProto.UINT16: "u16",
    TensorProto.UINT32: "u32",
    TensorProto.UINT64: "u64",
    TensorProto.BOOL: "bool",
    TensorProto.STRING: "string",
    TensorProto.INT4: "i4",
    TensorProto.UINT4: "u4",
    TensorProto.INT2: "i2",
    TensorProto.UINT2: "u2",
    TensorProto.FLOAT8E4M3FN: "f8e4m3fn",
    TensorProto.FLOAT8E4M3FNUZ: "f8e4m3fnuz",
    TensorProto.FLOAT8E5M2: "f8e5m2",
    TensorProto.FLOAT8E5M2FNUZ: "f8e5m2fnuz",
    TensorProto.FLOAT8E8M0: "f8e8m0",
    TensorProto.FLOAT4E2M1: "f4e2m1",
}
DTYPES = {name: tensor_dtype_to_np_dtype(number) for number, name in TYPES.items()}
NAMES = {dtype: name for name, dtype in DTYPES.items()}


class EngineError(Exception):
    """The engine's error, or with the kind `Crash` the end of its process."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Engine:
    """A debug build of the runner, with these settings in its environment."""

    def __init__(self, **settings: str) -> None:
        self._environment = os.environ | settings
        command = ["cargo", "build", "--quiet", "--example", "conformance"]
        command += ["--message-format=json-render-diagnostics"]
        log = subprocess.check_output(command, cwd=Path(__file__).parents[1])
        built = (json.loads(line).get("executable") for line in log.splitlines())
        self._program = next(path for path in built if path)
        self._start()

    def _start(self) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            [self._program], stdin=pipe, stdout=pipe, env=self._environment
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    def run(self, model: Path, inputs: Values) -> Values:
        """Loads a model and runs it once."""
        content: list[bytes] = []
        listed = [{"name": name} | _listing(value, content) for name, value in inputs.items()]
        self._requests.write(json.dumps({"model": str(model), "tensors": listed}).encode() + b"\n")
        self._requests.writelines(content)
        self._requests.flush()

        watchdog = threading.Timer(SECONDS_PER_MODEL, self._process.kill)
        watchdog.start()
        line = self._replies.readline()
        watchdog.cancel()
        if not line:
            status = self._process.wait()
            self._start()
            raise EngineError("Crash", f"it hung or crashed, with status {status}")
        reply = json.loads(line)
        if "error" in reply:
            raise EngineError(reply["kind"], reply["error"])
        return dict(zip(reply["names"], map(self._receive, reply["tensors"]), strict=True))

    def _receive(self, listed: Mapping[str, Any]) -> Value:
        parts: list[Any] = [self._receive(part) for part in listed["parts"]]
        match listed["type"]:
            case "sequence":
                return parts
            case "map":
                return dict(zip(parts[0].tolist(), parts[1].tolist(), strict=True))
            case "none":
                return None
        dtype, shape = DTYPES[listed["type"]], tuple(listed["shape"])
        if listed["type"] == "string":
            return np.array(listed["strings"], dtype).reshape(shape)
        content = self._replies.read(math.prod(shape) * dtype.itemsize)
        return np.frombuffer(content, dtype).reshape(shape)


def _listing(value: Value, content: list[bytes]) -> dict[str, Any]:
    """Describes a value, and adds its bytes to `content`. A dict's Python floats are f32."""
    if value is None:
        return {"type": "none", "shape": [0]}
    if isinstance(value, list):
        return {"type": "sequence", "shape": [], "parts": [_listing(x, content) for x in value]}
    if isinstance(value, dict):
        parts = [np.array(list(part)) for part in (value, value.values())]
        if all(type(item) is float for item in value.values()):
            parts[1] = parts[1].astype("f")
        return {"type": "map", "shape": [], "parts": [_listing(x, content) for x in parts]}
    if value.dtype.kind in "OU":
        return {"type": "string", "shape": value.shape, "strings": value.ravel().tolist()}
    content.append(value.tobytes())
    return {"type": NAMES[value.dtype], "shape": value.shape}


def compare(found: Any, wanted: Any, rtol: float = 1e-3, atol: float = 1e-7) -> None:
    """Floats get the tolerances of the standard's own runner. All else must be equal."""
    if isinstance(wanted, Mapping):
        assert isinstance(found, Mapping) and found.keys() == wanted.keys(), f"{found} != {wanted}"
        for key, value in wanted.items():
            compare(found[key], value, rtol, atol)
    elif isinstance(wanted, list):
        assert isinstance(found, list) and len(found) == len(wanted), f"{found} != {wanted}"
        for pair in zip(found, wanted, strict=True):
            compare(pair[0], pair[1], rtol, atol)
    elif wanted is None:
        assert found is None, f"{found} is not None"
    else:
        got, wanted = np.asarray(found), np.asarray(wanted)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (
            f"it is {got.dtype} {got.shape}, not {wanted.dtype} {wanted.shape}"
        )
        if "float" in wanted.dtype.name:
            rtol = max(rtol, 2**-6) if wanted.dtype.name == "bfloat16" else rtol
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, atol)
        else:
            np.testing.assert_array_equal(got, wanted)
