"""Random small graphs, to compare passes on with passes off, and both with ONNX Runtime.

    random_graphs.py [COUNT] [FIRST_SEED]

A graph passes matrices of one shape through layers as exporters write them, quantised patterns,
sequences and subgraphs. Each layer keeps its values near 1, so one tolerance suits them all.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from runner import EngineError, Values, compare
from versus import ours, theirs

ROWS, WIDTH, DEEPEST = 4, 32, 2


class Builder:
    """Builds one graph or subgraph. A subgraph may use the matrices of the graphs around it."""

    def __init__(self, rng: np.random.Generator, outer: "Builder | None" = None) -> None:
        self.rng = rng
        self.root: Builder = outer.root if outer else self
        self.depth: int = outer.depth + 1 if outer else 0
        self.matrices: list[str] = list(outer.matrices) if outer else []
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.names = 0
        self.rounds = False

    def name(self) -> str:
        self.root.names += 1
        return f"v{self.root.names}"

    def pick(self, *options: Any) -> Any:
        return options[self.rng.integers(len(options))]

    def nodes_of(self, operator: str, inputs: Sequence[str], count: int, **attrs: Any) -> list[str]:
        domain, _, name = operator.rpartition(".")
        outputs = [self.name() for _ in range(count)]
        self.nodes.append(helper.make_node(name, inputs, outputs, domain=domain, **attrs))
        return outputs

    def node(self, operator: str, *inputs: str, **attrs: Any) -> str:
        return self.nodes_of(operator, inputs, 1, **attrs)[0]

    def constant(self, value: Any, dtype: Any = None) -> str:
        """In this graph, or in the outermost."""
        tensor = numpy_helper.from_array(np.asarray(value, dtype), self.name())
        self.pick(self, self.root).weights.append(tensor)
        return tensor.name

    def normal(self, *shape: int, scale: float = 1) -> str:
        return self.constant(self.rng.standard_normal(shape) * scale, "f")

    def other(self) -> str:
        return str(self.pick(*self.matrices))

    def layers(self, x: str, most: int) -> str:
        kinds = PLAIN + QUANTISED + (CONTROL if self.depth < DEEPEST else [])
        for _ in range(self.rng.integers(1, most + 1)):
            self.matrices.append(x)
            x = self.pick(*kinds)(self, x)
        return x

    def graph(self, inputs: Sequence[onnx.ValueInfoProto], outputs: list[str]) -> onnx.GraphProto:
        copies = [self.node("Identity", name) for name in outputs]
        results = [helper.make_empty_tensor_value_info(name) for name in copies]
        return helper.make_graph(self.nodes, self.name(), inputs, results, self.weights)


def elementwise(g: Builder, x: str) -> str:
    return g.node("Tanh", g.node(g.pick("Add", "Sub", "Mul", "Max"), x, g.other()))


def dense(g: Builder, x: str) -> str:
    weights = g.normal(WIDTH, WIDTH, scale=WIDTH**-0.5)
    y = g.node("MatMul", x, g.pick(weights, g.node("Transpose", weights)))
    for term in (g.normal(WIDTH), g.other()):
        y = g.pick(y, g.node("Add", y, term))
    return g.node(g.pick("Relu", "Tanh", "Sigmoid", "Gelu", "HardSwish"), y)


def layer_norm(g: Builder, x: str) -> str:
    last = g.constant([-1])
    centred = g.node("Sub", x, g.node("ReduceMean", x, last))
    variance = g.node("ReduceMean", g.node("Pow", centred, g.constant(2, "f")), last)
    y = g.node("Div", centred, g.node("Sqrt", g.node("Add", variance, g.constant(0.1, "f"))))
    return g.node("Add", g.node("Mul", y, g.normal(WIDTH, scale=0.5)), g.normal(WIDTH, scale=0.5))


def gelu(g: Builder, x: str) -> str:
    erf = g.node("Erf", g.node("Div", x, g.constant(2**0.5, "f")))
    y = g.node("Mul", x, g.node("Add", erf, g.constant(1, "f")))
    return g.node("Mul", y, g.constant(0.5, "f"))


def reshaped(g: Builder, x: str, *shape: int | None) -> str:
    """`None` is the number of rows, which is taken from a shape as exporters do."""
    rows = g.node("Gather", g.node("Shape", g.other()), g.constant([0]))
    sizes = [rows if size is None else g.constant([size]) for size in shape]
    return g.node("Reshape", x, g.node("Concat", *sizes, axis=0))


def attention(g: Builder, x: str) -> str:
    def heads(matrix: str, *order: int) -> str:
        return g.node("Transpose", reshaped(g, matrix, 1, None, 2, WIDTH // 2), perm=order)

    scores = g.node("MatMul", heads(x, 0, 2, 1, 3), heads(g.other(), 0, 2, 3, 1))
    weights = g.node("Softmax", g.node("Mul", scores, g.constant(0.1, "f")))
    y = g.node("Transpose", g.node("MatMul", weights, heads(x, 0, 2, 1, 3)), perm=[0, 2, 1, 3])
    return reshaped(g, y, None, WIDTH)


def convolution(g: Builder, x: str) -> str:
    image, weights = reshaped(g, x, 1, 16, None, WIDTH // 16), g.normal(16, 16, 3, 3, scale=0.1)
    y = g.node("Conv", image, weights, pads=[1] * 4)
    statistics = [g.normal(16, scale=0.5) for _ in range(3)] + [g.constant(np.ones(16, "f"))]
    y = g.pick(y, g.node("BatchNormalization", y, *statistics))
    return reshaped(g, g.node("Relu", y), None, WIDTH)


def sequence(g: Builder, x: str) -> str:
    items = g.node("SplitToSequence", x, g.constant(WIDTH // 4), axis=1)
    first = g.node("SequenceAt", items, g.constant(0))
    items = g.node("SequenceInsert", g.node("SequenceErase", items, g.constant(0)), first)
    return g.node("ConcatFromSequence", items, axis=1)


def requantised(g: Builder, x: str) -> str:
    g.root.rounds = True
    zero = g.pick(np.int8(0), np.int8(-5), np.uint8(128), np.uint8(100))
    parameters = g.constant(1 / 32, "f"), g.constant(zero)
    return g.node("DequantizeLinear", g.node("QuantizeLinear", x, *parameters), *parameters)


def dequantised(g: Builder, shape: Sequence[int], axis: int) -> str:
    """8-bit weights, with one scale or one for each channel."""
    each = g.pick((), (shape[axis],))
    scale = g.rng.uniform(0.5, 1, each) / 64 * (np.prod(shape) / shape[axis]) ** -0.5
    weights, zero = (
        g.constant(g.rng.integers(-127, 128, shape), "i1"),
        g.constant(np.zeros(each, "i1")),
    )
    return g.node("DequantizeLinear", weights, g.constant(scale, "f"), zero, axis=axis)


def quantised_dense(g: Builder, x: str) -> str:
    x = requantised(g, x) if g.pick(0, 1) else x
    if g.pick(0, 1):
        y = g.node("MatMul", x, dequantised(g, (WIDTH, WIDTH), 1))
    else:
        y = g.node("Gemm", x, dequantised(g, (WIDTH, WIDTH), 0), g.normal(WIDTH), transB=1)
    return requantised(g, y) if g.pick(0, 1) else y


def quantised_convolution(g: Builder, x: str) -> str:
    image, group = requantised(g, reshaped(g, x, 1, 16, None, WIDTH // 16)), g.pick(1, 2, 16)
    y = g.node("Conv", image, dequantised(g, (16, 16 // group, 3, 3), 0), pads=[1] * 4, group=group)
    y = g.pick(y, g.node("Relu", y))
    return reshaped(g, requantised(g, y) if g.pick(0, 1) else y, None, WIDTH)


def blocked_dense(g: Builder, x: str) -> str:
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.INT4)
    weights = g.constant(g.rng.integers(-8, 8, (WIDTH, WIDTH)).astype(dtype))
    scales = g.constant(g.rng.uniform(0.02, 0.04, (WIDTH // 16, WIDTH)), "f")
    return g.node("MatMul", x, g.node("DequantizeLinear", weights, scales, axis=0, block_size=16))


def dynamic_dense(g: Builder, x: str) -> str:
    g.root.rounds = True
    small, scale, zero = g.nodes_of("DynamicQuantizeLinear", [x], 3)
    # Of 7 bits, or ONNX Runtime's sums saturate on processors without VNNI.
    weights = g.constant(g.rng.integers(-63, 64, (WIDTH, WIDTH)), "i1")
    sums = g.node("Cast", g.node("MatMulInteger", small, weights, zero), to=TensorProto.FLOAT)
    return g.node("Mul", sums, g.node("Mul", scale, g.constant(1 / 256, "f")))


def branches(g: Builder, x: str) -> str:
    def branch() -> onnx.GraphProto:
        inner = Builder(g.rng, g)
        return inner.graph([], [inner.layers(x, 2)])

    size = g.node("Gather", g.node("Shape", x), g.constant(g.pick(0, 1)))
    by_shape = g.node("Greater", size, g.constant(g.pick(2, 100)))
    condition = g.pick("flag", by_shape, g.constant(g.pick(False, True)))
    return g.node("If", condition, then_branch=branch(), else_branch=branch())


def port(g: Builder, kind: int, shape: Sequence[int] | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(g.name(), kind, shape)


def loop(g: Builder, x: str) -> str:
    inner = Builder(g.rng, g)
    ports = [
        port(g, TensorProto.INT64, []),
        port(g, TensorProto.BOOL, []),
        port(g, TensorProto.FLOAT),
    ]
    y = inner.node("Tanh", inner.layers(ports[2].name, 2))
    more = inner.node("Less", ports[0].name, inner.constant(g.pick(0, 1, 5)))
    body = inner.graph(ports, [more, y, y])
    last, each = g.nodes_of("Loop", [g.constant(g.pick(1, 3)), "", x], 2, body=body)
    return str(g.pick(last, g.node("ReduceMean", each, g.constant([0]), keepdims=0)))


def scan(g: Builder, x: str) -> str:
    inner, ports = Builder(g.rng, g), [port(g, TensorProto.FLOAT) for _ in range(2)]
    y = inner.node("Tanh", inner.layers(inner.node("Add", ports[0].name, ports[1].name), 2))
    body = inner.graph(ports, [y, inner.node("ReduceMean", y, inner.constant([0]), keepdims=0)])
    shapes: list[list[int | None]] = [[None, WIDTH], [WIDTH]]
    for output, shape in zip(body.output, shapes, strict=True):
        output.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, shape))
    ways = {f"scan_{side}_directions": [g.pick(0, 1)] for side in ("input", "output")}
    return str(g.pick(*g.nodes_of("Scan", [g.other(), x], 2, body=body, num_scan_inputs=1, **ways)))


Layer = Callable[[Builder, str], str]
PLAIN: list[Layer] = [elementwise, dense, layer_norm, gelu, attention, convolution, sequence]
QUANTISED: list[Layer] = [quantised_dense, quantised_convolution, blocked_dense, dynamic_dense]
CONTROL: list[Layer] = [branches, branches, loop, scan]


def similar(found: Values, wanted: Values, rounds: bool) -> None:
    """Where values are rounded, one that lies near a tie may go a step either way, and spread."""
    if not rounds:
        return compare(found, wanted, 1e-3, 1e-4)
    compare(found, wanted, 0.1, 0.15)
    for name, value in wanted.items():
        difference: NDArray[Any] = np.abs(np.asarray(found[name]) - np.asarray(value))
        assert difference.mean() < 0.015, f"the mean difference is {difference.mean()}"


def check(seed: int, with_peer: bool) -> None:
    g = Builder(np.random.default_rng(seed))
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [g.pick(ROWS, "rows"), WIDTH])
    flag = helper.make_tensor_value_info("flag", TensorProto.BOOL, [])
    graph = g.graph([x, flag], [g.layers("x", 5), g.other()])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    inputs = {"x": g.rng.standard_normal((ROWS, WIDTH), "f"), "flag": np.array(g.pick(False, True))}
    plain = ours(model, inputs, OPWEAVE_SKIP_PASSES="all", OPWEAVE_ENGINE_TYPE="naive")
    optimised = ours(model, inputs)
    similar(optimised, plain, g.rounds)
    if with_peer:
        similar(optimised, theirs(model, inputs), g.rounds)


def main(count: int = 1000, first: int = 0) -> bool:
    failures = 0
    for seed in range(first, first + count):
        try:
            check(seed, with_peer=True)
        except (AssertionError, EngineError) as error:
            failures += 1
            print(f"seed {seed}: {' '.join(str(error).split())[:300]}")
    print(f"{count - failures} of {count} graphs agree")
    return failures == 0


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
