"""Operators in PyTorch. They are skipped without torch and onnxscript, as in CI."""

import subprocess
import sys

import numpy as np
import opweave
import pytest
from numpy.typing import NDArray
from support import LIBRARIES, ROOT, program

SNAKE = LIBRARIES / "libopweave_snake.so"


@pytest.fixture
def torch():
    pytest.importorskip("onnxscript")
    pytest.importorskip("opweave.torch")
    return sys.modules["torch"]


def test_the_package_does_not_import_pytorch():
    program("assert 'torch' not in sys.modules")


def test_the_example_trains_and_exports(torch):
    script = ROOT / "plugins/examples/snake/train.py"
    lines = subprocess.check_output([sys.executable, script, SNAKE, "wave.onnx"], text=True)
    first, *_, last = [float(it.split()[-1]) for it in lines.splitlines() if "loss" in it]
    assert last < first / 100 and "the same outputs" in lines


def test_an_operator_passes_pytorchs_own_checks_and_compiles(torch):
    snake = opweave.torch.operator(SNAKE, "snake.Snake")
    x, alpha = torch.randn(3, 5).T.requires_grad_(), torch.rand(3).add(1).requires_grad_()
    torch.library.opcheck(torch.ops.opweave.snake_Snake, (x, alpha))
    compiled = torch.compile(snake, backend="aot_eager", fullgraph=True)
    gradients = torch.autograd.grad(compiled(x, alpha).sum(), (x, alpha))
    expected = torch.autograd.grad((x + torch.sin(alpha * x) ** 2 / alpha).sum(), (x, alpha))
    torch.testing.assert_close(gradients, expected)


def test_attributes_and_several_outputs(torch):
    Array = NDArray[np.floating]

    @opweave.operator("test")
    def affine_grad(x, bias, y, count, y_grad, count_grad, *, factor: float = 1.0) -> Array:
        return y_grad * factor

    @opweave.operator("test", backward=affine_grad)
    def affine(
        x: Array, bias: Array, *, factor: float = 1.0, note: str = ""
    ) -> tuple[Array, NDArray[np.int64]]:
        return x * factor + bias, len(note)

    class Model(torch.nn.Module):
        def forward(self, x):
            return function(x, torch.ones(2), factor=3.0, note="ab")

    function = opweave.torch.operator(affine, "test.Affine")
    x = torch.ones(2, requires_grad=True)
    y, count = Model()(x)
    assert (y.tolist(), count, torch.autograd.grad(y.sum(), x)[0].tolist()) == ([4, 4], 2, [3, 3])
    with pytest.raises(RuntimeError, match="only for the first 1 inputs"):
        function(x, x)[0].sum().backward()
    with pytest.raises(Exception, match="pass `fake=`"):
        torch.onnx.export(Model(), (x,), "affine.onnx")

    def fake(x, bias, **attrs):
        return torch.empty_like(x), torch.empty((), dtype=torch.int64)

    function = opweave.torch.operator(affine, "test.Affine", fake=fake)
    torch.onnx.export(Model(), (x,), "affine.onnx")
    outputs = opweave.Predictor("affine.onnx").run({"x": [0, 1]})
    assert [it.tolist() for it in outputs.values()] == [[1, 4], 2]
