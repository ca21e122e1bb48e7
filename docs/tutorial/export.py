"""Exports a model with a custom operator, and saves an input and PyTorch's output for it."""

import numpy as np
import torch


def snake_in_pytorch(x: torch.Tensor, alpha: float) -> torch.Tensor:
    return x + torch.sin(alpha * x) ** 2 / alpha


snake = torch.library.custom_op("audio::snake", snake_in_pytorch, mutates_args=())


class Model(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()
        self.encode = torch.nn.Linear(80, 256)
        self.decode = torch.nn.Linear(256, 4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.encode(x)
        if torch.onnx.is_in_onnx_export():
            x = torch.onnx.ops.symbolic(
                "audio::Snake", [x], {"alpha": 2.0}, dtype=x.dtype, shape=x.shape, version=1
            )
        else:
            x = snake(x, 2.0)
        return self.decode(x)


torch.manual_seed(0)
model, x = Model().eval(), torch.randn(3, 80)
torch.onnx.export(
    model,
    (x,),
    "model.onnx",
    output_names=["y"],
    dynamic_shapes={"x": {0: "batch"}},
    external_data=False,
    verbose=False,
)
np.save("x.npy", x.numpy())
np.save("expected.npy", model(x).detach().numpy())
