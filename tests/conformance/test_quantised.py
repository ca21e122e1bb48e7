"""Quantised operators and the QDQ spelling, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from runner import compare
from versus import agree, agree_on, model_of, ours, theirs

MS = "com.microsoft."
U8, I8 = np.uint8, np.int8
PAIRS = [(U8, U8), (U8, I8), (I8, I8)]
node = helper.make_node


@pytest.fixture(autouse=True)
def seed():
    global rng
    rng = np.random.default_rng(0)


def codes(dtype, *shape):
    info = ml_dtypes.iinfo(dtype)
    return np.asarray(rng.integers(info.min, info.max + 1, shape)).astype(dtype)


def halved(dtype, *shape):
    """Weights that leave no pair of products beyond 16 bits, where ONNX Runtime may saturate."""
    return codes(dtype, *shape) // (2 if dtype == I8 else 1)


def floats(*shape, dtype="f"):
    return np.asarray(rng.normal(size=shape), dtype)


def scales(*shape, size=0.02, dtype="f"):
    return np.asarray(rng.uniform(size, 2 * size, shape), dtype)


def quantised(dtype, *shape, size=0.02):
    return codes(dtype, *shape), scales(size=size), codes(dtype)


def agree_as_weights(nodes, inputs, weights, opset=21, rtol=1e-4, atol=1e-4):
    """For types that ONNX Runtime takes only from a file."""
    opset = None if nodes[0].domain else opset
    agree_on(model_of(nodes, inputs, ["y"], weights, opset), inputs, rtol, atol)


@pytest.mark.parametrize("dtype", [U8, I8, np.uint16, np.int16])
@pytest.mark.parametrize("real", ["f", "e"])
def test_linear(dtype, real):
    groupings = [((), {}), ((3,), {"axis": 0}), ((300,), {"axis": 1}), ((5,), {"axis": -1})]
    groupings += [((3, 10, 5), {"block_size": 32}), ((3, 300, 3), {"block_size": 2, "axis": 2})]
    for shape, attributes in groupings:
        parameters = scales(*shape, dtype=real), codes(dtype, *shape)
        agree("QuantizeLinear", floats(3, 300, 5, dtype=real), *parameters, **attributes)
        agree("DequantizeLinear", codes(dtype, 3, 300, 5), *parameters, **attributes)


@pytest.mark.parametrize(
    ("to", "saturate"),
    [*((to, 0) for to in [17, 18, 19, 20, 24]), *((to, 1) for to in range(17, 27) if to != 23)],
)
def test_narrow_casts(to, saturate):
    x = np.arange(1 << 16, dtype=np.uint16)[::8].view("e").astype("f")
    x = x[x > 0] if to == TensorProto.FLOAT8E8M0 else x
    x = x[np.isfinite(x)] if to in (21, 22, 25, 26) else x
    # Without saturation, ONNX Runtime departs from the standard just beyond these two ranges.
    x = x[~((abs(x) >= 480) & (abs(x) < 496) | (abs(x) >= 61440) & np.isfinite(x))]
    nodes = [node("Cast", ["x"], ["q"], to=to, saturate=saturate), node("Cast", ["q"], ["y"], to=1)]
    agree_as_weights(nodes, {"x": x}, {}, opset=25, rtol=0, atol=0)


def test_dynamic():
    for x in floats(7, 33), abs(floats(40)), -abs(floats(3)), np.zeros(2, "f"):
        agree("DynamicQuantizeLinear", x, outputs=3)
    for dtype in U8, I8:
        b = halved(dtype, 37, 70), scales(70), codes(dtype, 70), floats(70)
        agree(MS + "DynamicQuantizeMatMul", floats(2, 5, 37), *b)


@pytest.mark.parametrize(("left", "right"), PAIRS)
def test_products(left, right):
    shapes = [((13, 37), (37, 70), (70,)), ((2, 3, 9), (9, 5), ()), ((9,), (9, 5), (5,))]
    for a_shape, b_shape, each in [*shapes, ((3, 1, 4, 9), (2, 9, 5), (2, 1, 5))]:
        (a, a_scale, a_zero), y = quantised(left, *a_shape), (scales(size=1), codes(left))
        b, b_scale, b_zero = halved(right, *b_shape), scales(*each), codes(right, *each)
        agree("MatMulInteger", a, b, a_zero, b_zero)
        agree("QLinearMatMul", a, a_scale, a_zero, b, b_scale, b_zero, *y)
        bias = floats(b_shape[-1])
        agree(MS + "MatMulIntegerToFloat", a, b, a_scale, b_scale, a_zero, b_zero, bias)
        agree(MS + "MatMulIntegerToFloat", a, b, b_scale, a_scale)
    agree(MS + "MatMulInteger16", codes(np.int16, 3, 2) // 2, codes(np.int16, 2, 4))


@pytest.mark.parametrize(("left", "right"), PAIRS)
def test_qgemm(left, right):
    for c, flip in [((20,), 0), ((7, 1), 1), ((7, 20), 1), ((), 0)]:
        a = quantised(left, *((9, 7) if flip else (7, 9)))
        b = halved(right, *((20, 9) if flip else (9, 20))), scales(20), codes(right, 20)
        bias = codes(np.int16, *c).astype("i")
        for y in (), (scales(size=0.3), codes(left)):
            agree(MS + "QGemm", *a, *b, bias, *y, alpha=0.5, transA=flip, transB=flip)


@pytest.mark.parametrize(("left", "right"), PAIRS)
@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 3, 13, 11), (70, 3, 3, 3), {"pads": [1, 2, 0, 1]}),
        ((1, 40, 5, 7), (8, 40, 1, 1), {"strides": [2, 1]}),
        ((1, 8, 1, 1), (8, 8, 1, 1), {}),
        ((2, 4, 9, 8), (12, 2, 2, 3), {"group": 2, "dilations": [2, 2], "pads": [3, 1, 1, 3]}),
        ((2, 6, 9, 8), (6, 1, 3, 3), {"group": 6, "auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ((1, 2, 4, 5, 6), (5, 2, 2, 3, 2), {"auto_pad": "SAME_LOWER"}),
    ],
)
def test_convolutions(left, right, x, w, attributes):
    (x, *x_parameters), filters = quantised(left, *x), w[0]
    w, w_scale, w_zero = halved(right, *w), scales(filters), codes(right)
    agree("ConvInteger", x, w, x_parameters[1], w_zero, **attributes)
    y = scales(size=1), codes(left), codes(np.int16, filters).astype("i")
    rest = *x_parameters, w, w_scale, w_zero, *y
    agree("QLinearConv", x, *rest, **attributes)
    agree(MS + "QLinearConv", np.moveaxis(x, 1, -1).copy(), *rest, channels_last=1, **attributes)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("k", "block"), [(64, 32), (41, 16), (300, 128), (20, 256)])
def test_n_bits(bits, k, block):
    n, blocks = 37, -(-k // block)
    b, packed = codes(U8, n, blocks, block * bits // 8), codes(U8, n, -(-blocks * bits // 8))
    sizes = {"K": k, "N": n, "bits": bits, "block_size": block, "atol": 1e-3}
    for a in floats(1, k), floats(2, 5, k):
        operands = a, b, scales(n, blocks)
        agree(MS + "MatMulNBits", *operands, **sizes)
        agree(MS + "MatMulNBits", *operands, packed, None, floats(n), **sizes)
    if bits == 4:
        order = rng.integers(0, blocks, k, "i")
        agree(MS + "MatMulNBits", *operands, floats(n, blocks) + 8, **sizes)
        agree(MS + "MatMulNBits", *operands, None, order, **sizes)
        agree(MS + "MatMulNBits", *operands, floats(n, blocks) + 8, order, **sizes)
        halves = a.astype("e"), b, scales(n, blocks, dtype="e")
        agree(MS + "MatMulNBits", *halves, **sizes | {"rtol": 1e-2, "atol": 1e-2})


@pytest.mark.parametrize("kind", [0, 1])
def test_bnb4(kind):
    sizes = {"K": 41, "N": 19, "block_size": 32, "quant_type": kind}
    agree(MS + "MatMulBnb4", floats(2, 3, 41), codes(U8, 390), scales(25), **sizes)


def test_gather():
    indices = np.array([[4, -1], [0, 9]])
    for bits in 2, 4, 8:
        operands = codes(U8, 5, 2, 6 * bits), indices, scales(5, 2, 3)
        attributes = {"bits": bits, "block_size": 16, "quantize_axis": 2}
        for zeros in None, codes(U8, 5, 2, -(-3 * bits // 8)):
            agree(MS + "GatherBlockQuantized", *operands, zeros, **attributes)
    for dtype in ml_dtypes.int4, ml_dtypes.uint4:
        weights = {"w": codes(dtype, 5, 35, 7), "s": scales(5, 3, 7), "z": codes(dtype, 5, 3, 7)}
        for axis, inputs in enumerate(["wisz", "wis", "wisz"]):
            attributes = {"gather_axis": axis, "block_size": 16, "domain": MS[:-1]}
            gather = node("GatherBlockQuantized", list(inputs), ["y"], **attributes)
            agree_as_weights([gather], {"i": indices}, weights)


@pytest.mark.parametrize("dtype", [U8, I8])
def test_elementwise(dtype):
    x, y = quantised(dtype, 2, 3, 300), (scales(size=0.05), codes(dtype))
    for shape in (2, 3, 300), (3, 1), ():
        other = quantised(dtype, *shape)
        agree(MS + "QLinearAdd", *x, *other, *y)
        agree(MS + "QLinearMul", *other, *x, *y)
        agree(MS + "QLinearWhere", floats(2, 1, 300) > 0, *x, *other, *y)
    agree(MS + "QLinearLeakyRelu", *x, *y, alpha=0.2)
    unit = np.array(1 / 256, "f"), np.array(np.iinfo(dtype).min, dtype)
    agree(MS + "QLinearSigmoid", *x, *unit)
    agree(MS + "QLinearConcat", *y, *x, *quantised(dtype, 2, 1, 300), axis=1)
    for attributes in {"opset": 13}, {"opset": 13, "axis": 1}, {"opset": 11, "axis": 1}:
        softmax = node("QLinearSoftmax", list("xabcd"), ["y"], domain=MS[:-1], **attributes)
        scores, *parameters = quantised(dtype, 4, 3, 5)
        weights = dict(zip("abcd", [*parameters, *unit], strict=True))
        agree_as_weights([softmax], {"x": scores}, weights)


@pytest.mark.parametrize("dtype", [U8, I8])
@pytest.mark.parametrize("last", [0, 1])
def test_pools(dtype, last):
    operands = *quantised(dtype, 2, 6, 8, 7), scales(), codes(dtype)
    agree(MS + "QLinearGlobalAveragePool", *operands, channels_last=last)
    for counts, ceil in (0, 0), (0, 1), (1, 0), (1, 1):
        window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}
        agree(MS + "NhwcMaxPool", operands[0], ceil_mode=ceil, **window)
        window |= {"count_include_pad": counts, "ceil_mode": ceil}
        agree(MS + "QLinearAveragePool", *operands, channels_last=last, **window)


@pytest.mark.parametrize("dtype", [I8, U8, ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2])
def test_weight_only(dtype):
    groupings = [((), {}), ((21,), {"axis": 1}), ((40,), {"axis": 0})]
    groupings += [((2, 21), {"axis": 0, "block_size": 32}), ((40, 3), {"block_size": 7})]
    for shape, attributes in groupings:
        weights = {"w": codes(dtype, 40, 21), "s": scales(*shape), "z": codes(dtype, *shape)}
        nodes = [
            node("DequantizeLinear", ["w", "s", "z"], ["table"], **attributes),
            node("Gather", ["table", "i"], ["rows"]),
            node("Gemm", ["rows", "table"], ["scores"], transB=1),
            node("MatMul", ["scores", "table"], ["y"]),
        ]
        agree_as_weights(nodes, {"i": np.array([3, -1, 7])}, weights, opset=25, atol=1e-2)


@pytest.mark.parametrize("dtype", [U8, I8])
def test_qdq(dtype):
    """Each layer is fed the same bytes, since a rounding that differs would spread."""
    for operator, x, w, axis in [
        ("Conv", (2, 4, 7, 7), (9, 4, 3, 3), 0),
        ("Gemm", (5, 30), (30, 9), 1),
    ]:
        x, x_scale, x_zero = quantised(dtype, *x)
        weights = {"xs": x_scale, "xz": x_zero, "w": codes(I8, *w), "ws": scales(9)}
        weights |= {"b": codes(np.int16, 9).astype("i"), "bs": x_scale * weights["ws"]}
        weights |= {"ys": scales(size=0.5), "yz": codes(dtype)}
        nodes = [
            node("DequantizeLinear", ["x", "xs", "xz"], ["real_x"]),
            node("DequantizeLinear", ["w", "ws"], ["real_w"], axis=axis),
            node("DequantizeLinear", ["b", "bs"], ["real_b"], axis=0),
            node(operator, ["real_x", "real_w", "real_b"], ["sums"]),
            node("QuantizeLinear", ["sums", "ys", "yz"], ["y"]),
        ]
        model = model_of(nodes, {"x": x}, ["y"], weights)
        found, wanted = (run(model, {"x": x})["y"].astype("f") for run in (ours, theirs))
        compare(found, wanted, rtol=0, atol=1)
        assert np.mean(found != wanted) < 0.01
