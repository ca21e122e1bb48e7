"""The operators of object detectors, compared with ONNX Runtime."""

import itertools

import numpy as np
import pytest
from versus import agree


@pytest.fixture
def random():
    return np.random.default_rng(1)


def normal(random, *shape, dtype="f"):
    return random.standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("limit", [-1, 3, 2**63 - 1])
def test_non_max_suppression(random, centred, limit):
    # Whole numbers give equal scores, boxes without area, and overlaps right at the threshold.
    boxes = random.integers(-1, 7, (2, 300, 4)).astype("f")
    scores = random.integers(0, 20, (2, 3, 300)).astype("f")
    for overlap, least in [(None, None), (np.float32([0.5]), np.float32([9]))]:
        inputs = boxes, scores, np.int64([limit]), overlap, least
        agree("NonMaxSuppression", *inputs, center_point_box=centred)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize(("opset", "dtype"), [(10, "f"), (16, "f"), (16, "d")])
def test_roi_align(random, mode, samples, opset, dtype):
    corners = random.uniform(-6, 24, (30, 2))
    rois = np.hstack([corners, corners + random.uniform(0, 20, (30, 2))])
    rois[:10] = rois[:10].round()
    inputs = normal(random, 2, 3, 9, 11, dtype=dtype), rois.astype(dtype), random.integers(0, 2, 30)
    bins = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5}
    agree("RoiAlign", *inputs, opset=opset, mode=mode, sampling_ratio=samples, **bins)


@pytest.mark.parametrize("channels", [8, 21, 70])
@pytest.mark.parametrize("samples", [0, 2])
def test_roi_align_of_many_channels(random, channels, samples):
    rois = np.sort(random.uniform(-2, 13, (30, 4))).astype("f")
    inputs = normal(random, 2, channels, 9, 11), rois, random.integers(0, 2, 30)
    agree("RoiAlign", *inputs, opset=16, sampling_ratio=samples, output_height=3, output_width=5)


def test_max_roi_pool(random):
    rois = np.hstack([random.integers(0, 2, (40, 1)), random.integers(-6, 26, (40, 4))]).astype("f")
    x = normal(random, 2, 3, 9, 11)
    agree("MaxRoiPool", x, rois, opset=21, pooled_shape=[3, 7], spatial_scale=0.5)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("size", [[1, 4], [5, 3]])
def test_crop_and_resize(random, mode, size):
    rois = (random.integers(-2, 13, (30, 4)) / 10).astype("f")
    inputs = normal(random, 2, 3, 9, 11), rois, random.integers(0, 2, 30, "i"), np.int32(size)
    agree("com.microsoft.CropAndResize", *inputs, mode=mode, extrapolation_value=7.0)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [0, 1])
def test_grid_sample(random, padding, aligned):
    attributes = {"padding_mode": padding, "align_corners": aligned}
    for mode, sizes in itertools.product(["nearest", "linear", "cubic"], [(4, 5), (3, 4, 2)]):
        x = normal(random, 2, 3, *sizes)
        points = (2, 13, *[1] * (len(sizes) - 2), 11, len(sizes))
        grid = (random.integers(-80, 80, points) / 20).astype("f")  # many are ties
        if (mode, len(sizes)) != ("cubic", 3):
            agree("GridSample", x, grid, mode=mode, **attributes)
    x, grid = normal(random, 1, 2, 4, 5), normal(random, 1, 3, 3, 2)
    agree("GridSample", x, grid, opset=16, mode="bicubic", **attributes)
    agree("com.microsoft.GridSample", x, grid, **attributes)


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("sizes", [[3, 4], [1, 2], [2, 3, 4]])
def test_affine_grid(random, aligned, sizes):
    theta = normal(random, 2, len(sizes), len(sizes) + 1)
    agree("AffineGrid", theta, np.int64([2, 1, *sizes]), align_corners=aligned)


@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (2, 3), (3, 1)])
def test_deform_conv(random, groups, offset_groups):
    x, w = normal(random, 2, 6, 7, 8), normal(random, 6, 6 // groups, 3, 2)
    offset, mask = (normal(random, 2, offset_groups * each, 4, 7) * 2 for each in (12, 6))
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    for rest in [(), (normal(random, 6), mask)]:
        agree("DeformConv", x, w, offset, *rest, group=groups, offset_group=offset_groups, **window)


def test_sizes_that_are_split_among_threads(random):
    x = normal(random, 3, 7, 9, 11)
    agree("GridSample", x, normal(random, 3, 23, 19, 2))
    rois = np.sort(random.uniform(0, 11, (9, 4))).astype("f")
    agree("RoiAlign", x, rois, random.integers(0, 3, 9), opset=16, output_height=7, output_width=5)
