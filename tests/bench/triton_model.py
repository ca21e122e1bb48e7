"""The model that server.py gives to Triton's Python backend: ONNX Runtime, on a whole batch."""

import json
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as backend
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer, Truncation


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        given = {name: it["string_value"] for name, it in config["parameters"].items()}
        self.input, self.output = config["input"][0]["name"], config["output"][0]["name"]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(given["threads"])
        self.session = onnxruntime.InferenceSession(given["model"], options)
        path = given["tokenizer"]
        self.tokenizer = Tokenizer.from_file(path).compile() if path else None

    def compute(self, rows: NDArray[Any]) -> NDArray[Any]:
        if not self.tokenizer:
            return np.asarray(self.session.run(None, {self.input: rows})[0])
        texts = [text.decode() for text in rows.ravel()]
        encoded = self.tokenizer.encode_batch(texts, padding=Padding(), truncation=Truncation(256))
        ids = np.array([it.ids for it in encoded], np.int64)
        mask = np.array([it.attention_mask for it in encoded], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = (mask[:, None].astype(np.float32) @ self.session.run(None, inputs)[0])[:, 0]
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))

    def execute(self, requests: list[Any]) -> list[Any]:
        parts = [backend.get_input_tensor_by_name(it, self.input).as_numpy() for it in requests]
        ends = np.cumsum([len(part) for part in parts])
        results = np.split(self.compute(np.concatenate(parts)), ends[:-1])
        return [backend.InferenceResponse([backend.Tensor(self.output, it)]) for it in results]
