"""Fourier transforms, windows and filters, against ONNX Runtime and NumPy."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper
from versus import agree, model_of, ours

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("length", [*range(1, 20), 34, 64, 400, 1001, 1009, 1024, 2 * 3 * 5 * 49])
def test_every_kind_of_length(length):
    x = RNG.normal(size=(2, length, 2))
    nodes = [helper.make_node("DFT", ["x"], [f"y{back}"], inverse=back) for back in (0, 1)]
    found = ours(model_of(nodes, {"x": x}, ["y0", "y1"]), {"x": x})
    for name, transform in ("y0", np.fft.fft), ("y1", np.fft.ifft):
        np.testing.assert_allclose(found[name] @ [1, 1j], transform(x @ [1, 1j]), 0, 1e-11)


@pytest.mark.parametrize("length", [None, np.array(3), np.array(8, "i"), np.array(11)])
def test_dft(length):
    for inverse, onesided in (0, 0), (0, 1), (1, 0), *[(1, 1)] * (length is None):
        x = RNG.normal(size=(4, 5, 6, 1 if onesided > inverse else 2)).astype("f")
        modes = {"inverse": inverse, "onesided": onesided, "atol": 1e-4}
        agree("DFT", x, length, opset=17, **modes)
        agree("DFT", x, length, opset=20, **modes)
        agree("DFT", x, length, np.array(-4), opset=20, **modes)


@pytest.mark.parametrize("length", [1, 3, 8, 9, 14])
def test_a_half_spectrum_is_cut_or_padded_as_in_numpy(length):
    inputs = {"x": RNG.normal(size=(2, 5, 2)), "length": np.array(length)}
    node = helper.make_node("DFT", inputs, ["y"], inverse=1, onesided=1)
    found = ours(model_of([node], inputs, ["y"]), inputs)["y"]
    np.testing.assert_allclose(found[..., 0], np.fft.irfft(inputs["x"] @ [1, 1j], length), 0, 1e-12)


@pytest.mark.parametrize("onesided", [0, 1])
def test_stft(onesided):
    x, window = RNG.normal(size=(2, 103, 1)).astype("f"), RNG.random(20).astype("f")
    agree("STFT", x, np.array(5), window, np.array(20), onesided=onesided, atol=1e-4)
    agree("STFT", x[..., 0], np.array(7), window[:16], onesided=onesided, atol=1e-4)
    pairs = RNG.normal(size=(2, 40, 2))
    agree("STFT", pairs, np.array(3, "i"), None, np.array(17, "i"), onesided=onesided)


@pytest.mark.parametrize("name", ["Blackman", "Hamming", "Hann"])
def test_windows(name):
    for size, periodic in itertools.product([0, 1, 2, 9], [0, 1]):
        agree(name + "Window", np.array(size), periodic=periodic)
    agree(name + "Window", np.array(16, "i"), output_datatype=TensorProto.DOUBLE)


def test_mel_filters():
    for sizes, edges in [
        ((80, 400, 16000), (0, 8000)),
        ((128, 1024, 22050), (20, 7600)),
        ((40, 31, 32000), (1000, 15000)),
    ]:
        agree("MelWeightMatrix", *map(np.array, sizes), *(np.array(hertz, "f") for hertz in edges))
