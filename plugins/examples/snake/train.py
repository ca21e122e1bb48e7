"""Trains a network through the plugin's operator, exports it, and runs it without PyTorch.

cargo build --release -p opweave-snake
python plugins/examples/snake/train.py target/release/libopweave_snake.so wave.onnx
"""

import sys
from typing import Any

import numpy as np
import opweave
import opweave.torch
import torch

plugin, model_file = sys.argv[1:]
snake = opweave.torch.operator(plugin, "snake.Snake")


class Wave(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.encode = torch.nn.Linear(1, width)
        self.alpha = torch.nn.Parameter(torch.rand(width) + 1)
        self.decode = torch.nn.Linear(width, 1)

    def forward(self, x: torch.Tensor) -> Any:
        return self.decode(snake(self.encode(x), self.alpha))


torch.manual_seed(0)
x, alpha = torch.randn(4, 3).double(), torch.rand(3).double() + 0.5
torch.autograd.gradcheck(snake, (x.requires_grad_(), alpha.requires_grad_()))
print("the gradients agree with finite differences")

model, x = Wave(), torch.linspace(-4, 4, 256)[:, None]
optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
for step in range(501):
    loss = torch.nn.functional.mse_loss(model(x), torch.sin(2 * x))
    optimiser.zero_grad()
    loss.backward()  # type: ignore[no-untyped-call, unused-ignore]
    optimiser.step()
    if step % 250 == 0:
        print(f"step {step}: loss {loss.item():.5f}")

torch.onnx.export(
    model.eval(),
    (x,),
    model_file,
    output_names=["y"],
    dynamic_shapes={"x": {0: "batch"}},
    external_data=False,
    verbose=False,
)
unseen = torch.randn(7, 1)
outputs = opweave.Predictor(model_file, [plugin]).run({"x": unseen.numpy()})
np.testing.assert_allclose(outputs["y"], model(unseen).detach().numpy(), atol=1e-5)
print(f"{model_file} gives the same outputs in opweave")
