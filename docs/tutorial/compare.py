"""Compares opweave's output with PyTorch's."""

import numpy as np

actual, expected = np.load("outputs.npz")["y"], np.load("expected.npy")
np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)
print(f"They agree. The largest difference is {np.abs(actual - expected).max():.0e}.")
