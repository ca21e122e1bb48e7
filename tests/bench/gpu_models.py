"""The GPU benchmark's models, with seeded weights, as ONNX."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from contest import Arrays, model_of
from onnx import TensorProto, helper, numpy_helper

POSITIONS = 512
LAYER_NORM_EPSILON = 1e-12
MASKED = -10000.0
BATCH_NORM = "weight", "bias", "mean", "variance"
RESNET_STRIDES = 1, 1, 2, 1, 2, 1, 2, 1

Float = type[np.float32] | type[np.float16]


class Weights:
    """Seeded weights, scaled so that activations stay near 1 from layer to layer."""

    def __init__(self, dtype: Float) -> None:
        self.random, self.dtype = np.random.default_rng(0), dtype
        self.arrays: Arrays = {}

    def add(self, name: str, *shape: int, mean: float = 0, deviation: float = 0.1) -> None:
        self.arrays[name] = self.random.normal(mean, deviation, shape).astype(self.dtype)

    def filters(self, name: str, count: int, *shape: int) -> None:
        self.add(f"{name}.weight", count, *shape, deviation=float(np.prod(shape)) ** -0.5)

    def linear(self, name: str, outputs: int, inputs: int) -> None:
        self.filters(name, outputs, inputs)
        self.add(f"{name}.bias", outputs)

    def norm(self, name: str, size: int) -> None:
        self.add(f"{name}.weight", size, mean=1)
        self.add(f"{name}.bias", size)


class Network:
    """Nodes and their constants. A method adds some, and returns the name of their result."""

    def __init__(self, dtype: Float) -> None:
        self.dtype, self.type = dtype, helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """An input that is not a name is a constant."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        result = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def constant(self, value: Any) -> str:
        array = np.asarray(value, self.dtype if isinstance(value, float) else None)
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return str(self.constants[-1].name)

    def finish(self, inputs: list[onnx.ValueInfoProto], *shape: int | str) -> onnx.ModelProto:
        """The model whose output, of that shape, is the last node's."""
        output = helper.make_tensor_value_info(self.nodes[-1].output[0], self.type, shape)
        return model_of(helper.make_graph(self.nodes, "bench", inputs, [output], self.constants))


def resnet18(width: int, side: int, dtype: Float) -> tuple[onnx.ModelProto, Arrays]:
    """The network and its weights. The real one is 64 wide, for pictures of side 224."""
    network, weights = Network(dtype), Weights(dtype)
    add, arrays = network.add, weights.arrays

    def convolve(x: str, name: str, outputs: int, inputs: int, size: int, stride: int) -> str:
        weights.filters(name, outputs, inputs, size, size)
        weights.norm(f"{name}.norm", outputs)
        weights.add(f"{name}.norm.mean", outputs)
        weights.add(f"{name}.norm.variance", outputs, mean=1)
        x = add("Conv", x, arrays[f"{name}.weight"], strides=[stride] * 2, pads=[size // 2] * 4)
        return add("BatchNormalization", x, *(arrays[f"{name}.norm.{it}"] for it in BATCH_NORM))

    x = add("Relu", convolve("input", "stem", width, 3, 7, stride=2))
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block, stride in enumerate(RESNET_STRIDES):
        inputs, width = width, width * stride
        y = add("Relu", convolve(x, f"{block}.first", width, inputs, 3, stride))
        y = convolve(y, f"{block}.second", width, width, 3, stride=1)
        if stride > 1:
            x = convolve(x, f"{block}.shortcut", width, inputs, 1, stride)
        x = add("Relu", add("Add", x, y))
    weights.linear("head", 1000, width)
    x = add("Flatten", add("GlobalAveragePool", x))
    add("Gemm", x, arrays["head.weight"], arrays["head.bias"], transB=1)
    picture = helper.make_tensor_value_info("input", network.type, ["batch", 3, side, side])
    return network.finish([picture], "batch", 1000), arrays


@dataclass
class EncoderSize:
    """MiniLM's, by default."""

    layers: int = 6
    width: int = 384
    heads: int = 12
    vocabulary: int = 30522


def encoder_weights(size: EncoderSize, dtype: Float) -> Arrays:
    weights, width = Weights(dtype), size.width
    for table, rows in (("words", size.vocabulary), ("positions", POSITIONS), ("types", 2)):
        weights.add(table, rows, width)
    weights.norm("norm", width)
    for layer in range(size.layers):
        for projection in ("query", "key", "value", "mix"):
            weights.linear(f"{layer}.{projection}", width, width)
        weights.linear(f"{layer}.up", 4 * width, width)
        weights.linear(f"{layer}.down", width, 4 * width)
        weights.norm(f"{layer}.mix.norm", width)
        weights.norm(f"{layer}.down.norm", width)
    return weights.arrays


class Encoder(Network):
    """A BERT encoder for any batch and length, in the unfused nodes that an export has."""

    def __init__(self, size: EncoderSize, weights: Arrays) -> None:
        super().__init__(weights["words"].dtype.type)
        self.size, self.weights = size, weights

    def linear(self, x: str, name: str) -> str:
        product = self.add("MatMul", x, self.weights[f"{name}.weight"].T)
        return self.add("Add", self.weights[f"{name}.bias"], product)

    def norm(self, x: str, name: str) -> str:
        scale, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return self.add("LayerNormalization", x, scale, bias, epsilon=LAYER_NORM_EPSILON)

    def length(self, x: str, axis: int) -> str:
        return self.add("Unsqueeze", self.add("Gather", self.add("Shape", x), axis), [0])

    def reshape(self, x: str, *tail: int) -> str:
        """Keeps the first two axes."""
        return self.add(
            "Reshape", x, self.add("Concat", self.length(x, 0), self.length(x, 1), tail, axis=0)
        )

    def attend(self, x: str, mask: str, layer: int) -> str:
        heads, depth = self.size.heads, self.size.width // self.size.heads

        def project(name: str, order: list[int]) -> str:
            split = self.reshape(self.linear(x, f"{layer}.{name}"), heads, depth)
            return self.add("Transpose", split, perm=order)

        scores = self.add("MatMul", project("query", [0, 2, 1, 3]), project("key", [0, 2, 3, 1]))
        scores = self.add("Add", self.add("Div", scores, depth**0.5), mask)
        chances = self.add("Softmax", scores, axis=-1)
        mixed = self.add("MatMul", chances, project("value", [0, 2, 1, 3]))
        return self.reshape(self.add("Transpose", mixed, perm=[0, 2, 1, 3]), self.size.width)

    def gelu(self, x: str) -> str:
        gate = self.add("Add", self.add("Erf", self.add("Div", x, 2**0.5)), 1.0)
        return self.add("Mul", self.add("Mul", x, gate), 0.5)

    def residual(self, x: str, branch: str, name: str) -> str:
        return self.norm(self.add("Add", self.linear(branch, name), x), f"{name}.norm")

    def model(self) -> onnx.ModelProto:
        ids, present, types = names = "input_ids", "attention_mask", "token_type_ids"
        mask = self.add("Cast", self.add("Unsqueeze", present, [1, 2]), to=self.type)
        mask = self.add("Mul", self.add("Sub", 1.0, mask), MASKED)
        places = self.add("Slice", [range(POSITIONS)], [0], self.length(ids, 1), [1])
        words, kinds, positions = (
            self.add("Gather", self.weights[table], rows)
            for table, rows in (("words", ids), ("types", types), ("positions", places))
        )
        x = self.norm(self.add("Add", self.add("Add", words, kinds), positions), "norm")
        for layer in range(self.size.layers):
            x = self.residual(x, self.attend(x, mask, layer), f"{layer}.mix")
            x = self.residual(x, self.gelu(self.linear(x, f"{layer}.up")), f"{layer}.down")
        axes = ["batch", "length"]
        inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, axes) for name in names]
        return self.finish(inputs, *axes, self.size.width)


def sentences(size: EncoderSize, batch: int, length: int) -> Arrays:
    """The first fills the length, and the others are padded."""
    random = np.random.default_rng(0)
    lengths = np.append(length, random.integers(length // 2, length, batch - 1))
    return {
        "input_ids": random.integers(0, size.vocabulary, (batch, length)),
        "attention_mask": (np.arange(length) < lengths[:, None]).astype(np.int64),
        "token_type_ids": random.integers(0, 2, (batch, length)),
    }
