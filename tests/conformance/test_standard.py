"""Old opsets, withdrawn operators and attributes that the node tests leave out."""

import numpy as np
import pytest
from onnx import helper
from versus import agree, model_of, ours

random = np.random.default_rng(1)


def normal(*shape):
    return random.standard_normal(shape).astype("f")


def case(operator, *inputs, **attributes):
    return pytest.param(operator, inputs, attributes, id=operator)


IMAGE = normal(2, 4, 6, 8)
LARGE = normal(3, 6, 61, 67)  # split among threads
FEW = random.integers(0, 2, (5, 6, 2))
BITS = random.integers(-128, 128, (2, 40))
PLAIN = "Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Softsign Tan"
SCALED = {"alpha": 1.5, "beta": 0.7, "opset": 9}
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1]}

CASES = [
    *(case(name, IMAGE, opset=9) for name in PLAIN.split()),
    *(case(name, IMAGE, **SCALED) for name in ["Affine", "ParametricSoftplus", "ScaledTanh"]),
    *(case(name, IMAGE, -IMAGE, opset=7) for name in ["Max", "Min", "Mean", "Sum"]),
    case("Celu", IMAGE, alpha=-2.0),
    case("Mish", IMAGE * 20),
    case("Scale", IMAGE, scale=3.0, opset=9),
    case("Shrink", BITS.astype("i2"), bias=1.5, lambd=20.0),
    case("ThresholdedRelu", IMAGE, alpha=0.3, opset=7),
    case("ImageScaler", IMAGE, scale=0.5, bias=[1.0, 2.0, 3.0, 4.0], opset=9),
    *(
        case(name, *BITS.astype(dtype))
        for name in ["BitwiseAnd", "BitwiseOr", "BitwiseXor"]
        for dtype in ["i1", "u8"]
    ),
    *(
        case("BitShift", BITS[0].astype(dtype), np.arange(40, dtype=dtype) * 2, direction=direction)
        for direction in ["LEFT", "RIGHT"]
        for dtype in ["u1", "u4", "u8"]
    ),
    case("BatchNormalization", IMAGE, *abs(normal(4, 4)), opset=7),
    case("BatchNormalization", IMAGE, *abs(normal(4, 4, 6, 8)), spatial=0, opset=7),
    case("BatchNormalization", IMAGE, *abs(normal(4, 4)), outputs=5, opset=9),
    case("GroupNormalization", IMAGE, *normal(2, 2), num_groups=2, opset=18),
    case("GroupNormalization", IMAGE, *normal(2, 4), num_groups=2, opset=21),
    *(case("LpNormalization", IMAGE, axis=axis, p=p) for axis in [0, 1, -1] for p in [1, 2]),
    *(case("MeanVarianceNormalization", IMAGE, axes=axes) for axes in [[1], [-1, 1], [0, 2, 3]]),
    case("MeanVarianceNormalization", IMAGE[0]),
    case("MeanVarianceNormalization", IMAGE, opset=7),
    case("MeanVarianceNormalization", IMAGE, across_channels=1, normalize_variance=0, opset=7),
    *(case("Hardmax", IMAGE.round(), axis=1, opset=opset) for opset in [7, 11, 13]),
    case("CumProd", IMAGE, np.array(2), exclusive=1, reverse=1, opset=26),
    case("MaxPool", IMAGE, **WINDOW, opset=7),
    case("LpPool", IMAGE, **WINDOW, p=3, opset=7),
    case("LpPool", IMAGE, **WINDOW, ceil_mode=1, dilations=[2, 1]),
    case("LpPool", IMAGE, kernel_shape=[2, 3], auto_pad="SAME_LOWER", p=1),
    case("GlobalLpPool", IMAGE, p=3, opset=21),
    case("MaxUnpool", IMAGE, random.permutation(IMAGE.size).reshape(IMAGE.shape) * 3, **WINDOW),
    case("Col2Im", normal(2, 12, 9), np.int64([7, 8]), np.int64([3, 2]), strides=[2, 3]),
    case("ConvTranspose", IMAGE, normal(4, 1, 3, 3), strides=[2, 2], output_shape=[2, 1, 12, 16]),
    case("LayerNormalization", IMAGE, normal(8), normal(8), opset=12),
    case("Resize", IMAGE, None, np.float32([1, 1, 1.1, 1.1]), mode="linear"),
    case("Upsample", IMAGE, scales=[1.0, 1.0, 1.5, 2.25], opset=7),
    case("Upsample", IMAGE, np.float32([1, 1, 2.5, 3]), mode="linear", opset=9),
    *(case("DepthToSpace", normal(2, 18, 2, 3), blocksize=3, mode=mode) for mode in ["DCR", "CRD"]),
    case("SpaceToDepth", IMAGE, blocksize=2, opset=7),
    case("SpaceToDepth", IMAGE, blocksize=2, mode="CRD", opset=28),
    case("Scatter", IMAGE[0], FEW[:3], normal(3, 6, 2), axis=2, opset=9),
    *(
        case("ScatterElements", IMAGE[0], -FEW, normal(5, 6, 2), reduction=reduction)
        for reduction in ["none", "add", "mul", "max", "min"]
    ),
    *(case("OneHot", FEW * 5 - 2, np.array(3), np.float32([2, 7]), axis=axis) for axis in [0, -2]),
    case("Compress", IMAGE, IMAGE[0, 0, 0] > 0, axis=2),
    *(
        case("Unique", FEW[:, :, :width], outputs=4, sorted=order, **axis)
        for width, axis in [(2, {}), (1, {"axis": 0}), (1, {"axis": 1}), (2, {"axis": -1})]
        for order in [0, 1]
    ),
    case("ReverseSequence", IMAGE, np.int64([4, 3]), batch_axis=0, time_axis=1),
    case("CenterCropPad", IMAGE, np.int64([9, 3]), axes=[2, 3]),
    case("Crop", IMAGE, border=[1, 2, 3, 1], opset=9),
    case("Crop", IMAGE, border=[1, 2, 0, 0], scale=[3, 4], opset=9),
    case("DynamicSlice", IMAGE, np.int64([1, -5]), np.int64([9, -1]), np.int64([1, 3]), opset=9),
    case("EyeLike", IMAGE[0, 0], k=-2, dtype=7),
    case("Det", normal(3, 7, 7)),
    case("Det", normal(301, 5, 5), atol=1e-4),
    case("GroupNormalization", LARGE, *normal(2, 6), num_groups=3),
    *(case(name, LARGE, axis=2) for name in ["Hardmax", "LpNormalization"]),
    case("Col2Im", LARGE.reshape(3, 6, -1), np.int64([61, 68]), np.int64([1, 2])),
    case("NegativeLogLikelihoodLoss", normal(5, 2, 6, 2), FEW, abs(normal(2))),
    case("SoftmaxCrossEntropyLoss", normal(5, 3, 6, 2), FEW, ignore_index=0, outputs=2),
    case("com.microsoft.ExpandDims", IMAGE, np.array(-2, "i")),
    case("com.microsoft.GatherND", IMAGE, FEW.astype("i")),
    case("com.microsoft.Inverse", normal(3, 7, 7), atol=1e-3),
    case("com.microsoft.Pad", IMAGE[0, 0], np.int64([1, 2, 3, 0]), mode="reflect"),
    case("com.microsoft.Range", np.array(2.0), np.array(7.5)),
    case("com.microsoft.Trilu", IMAGE, np.array(-1), upper=0),
    case("com.microsoft.UnfoldTensor", IMAGE, dim=2, size=3, step=2),
    case("com.microsoft.Unique", IMAGE.round().ravel(), outputs=3),
]


@pytest.mark.parametrize(("operator", "inputs", "attributes"), CASES)
def test_agrees(operator, inputs, attributes):
    agree(operator, *inputs, **attributes)


def test_concat_ignores_the_shape_of_an_input_that_adds_nothing():
    x = np.arange(6, dtype="f").reshape(2, 3)
    agree("Concat", x, np.zeros((5, 0), "f"), x, axis=1)


@pytest.mark.parametrize("order", [["empty", "x"], ["x", "empty", "x"]])
def test_concat_ignores_an_empty_vector(order):
    """ONNX Runtime refuses another rank, but PyTorch exports it."""
    inputs = {"empty": np.zeros(0, "f"), "x": np.arange(6, dtype="f").reshape(2, 3)}
    found = ours(
        model_of([helper.make_node("Concat", order, ["y"], axis=1)], inputs, ["y"]), inputs
    )
    np.testing.assert_array_equal(found["y"], np.tile(inputs["x"], order.count("x")))


@pytest.mark.parametrize("dtype", ["u1", "i1", "i4"])
def test_a_linear_resize_truncates_integers(dtype):
    x = np.array([[[[-7, 10, 23], [50, 1, -20]]]]).astype(dtype)
    agree("Resize", x, None, np.array([1, 1, 2, 4], "f"), mode="linear")
