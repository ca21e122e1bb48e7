"""The GPU benchmark's models in PyTorch, written as leanly as eager mode allows."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from contest import Arrays
from gpu_models import BATCH_NORM, LAYER_NORM_EPSILON, MASKED, RESNET_STRIDES, EncoderSize
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

Forward = Callable[..., Tensor]


class Peer:
    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.wait = torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize
        torch.backends.cuda.matmul.fp32_precision = "ieee"
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        torch.backends.cudnn.benchmark = True

    def __str__(self) -> str:
        place = torch.cuda.get_device_name() if self.device.type == "cuda" else "the CPU"
        settings = "TF32 off, inference_mode, cudnn.benchmark on"
        return f"PyTorch {torch.__version__} on {place}, eager ({settings})"

    def place(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True, copy=True)

    def time(self, forward: Forward, inputs: Arrays, runs: int) -> tuple[float, NDArray[Any]]:
        """The median milliseconds from host inputs to a host output, and that output."""
        times = []
        with torch.inference_mode():
            for _ in range(runs):
                start = time.perf_counter()
                # Without blocking, the output goes to cached pinned memory.
                output = forward(*map(self.place, inputs.values())).to("cpu", non_blocking=True)
                self.wait()
                times.append(time.perf_counter() - start)
        return median(times) * 1e3, output.numpy()

    def negations(self, count: int) -> Forward:
        def forward(x: Tensor) -> Tensor:
            for _ in range(count):
                x.neg_()
            return x

        return forward

    def copies(self, count: int) -> Forward:
        """Copies within the device, and gives what as many negations would."""

        def forward(x: Tensor) -> Tensor:
            spare = torch.empty_like(x)
            for _ in range(count):
                x, spare = spare.copy_(x), x
            return x.mul_((-1) ** count)

        return forward

    def encoder(self, size: EncoderSize, arrays: Arrays) -> Forward:
        """With one product for the queries, keys and values."""
        weights = {name: self.place(array) for name, array in arrays.items()}

        def pair(*names: str) -> list[Tensor]:
            parts = ("weight", "bias")
            return [torch.cat([weights[f"{name}.{part}"] for name in names]) for part in parts]

        def norm(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
            return functional.layer_norm(x, (size.width,), scale, bias, LAYER_NORM_EPSILON)

        first_norm, rest = pair("norm"), ("mix", "mix.norm", "up", "down", "down.norm")
        layers = [
            [pair(f"{at}.query", f"{at}.key", f"{at}.value"), *(pair(f"{at}.{it}") for it in rest)]
            for at in range(size.layers)
        ]

        def forward(ids: Tensor, present: Tensor, types: Tensor) -> Tensor:
            batch, length = ids.shape
            mask = torch.where(present.view(batch, 1, 1, length) == 0, MASKED, 0.0)
            mask = mask.to(weights["words"].dtype)
            x = functional.embedding(ids, weights["words"])
            x += functional.embedding(types, weights["types"])
            x = norm(x.add_(weights["positions"][:length]), *first_norm)
            for project, mix, mix_norm, up, down, down_norm in layers:
                heads = functional.linear(x, *project).view(batch, length, 3, size.heads, -1)
                q, k, v = heads.permute(2, 0, 3, 1, 4).unbind()
                y = functional.scaled_dot_product_attention(q, k, v, mask)
                y = y.transpose(1, 2).reshape(batch, length, -1)
                x = norm(functional.linear(y, *mix).add_(x), *mix_norm)
                y = functional.gelu(functional.linear(x, *up))
                x = norm(functional.linear(y, *down).add_(x), *down_norm)
            return x

        return forward

    def resnet18(self, arrays: Arrays) -> Forward:
        """With each batch normalisation folded into its convolution."""
        weights = {name: self.place(array) for name, array in arrays.items()}

        def convolution(name: str, stride: int) -> Forward:
            scale, shift, mean, variance = (weights[f"{name}.norm.{it}"] for it in BATCH_NORM)
            plain = weights[f"{name}.weight"]
            filters, bias = fuse_conv_bn_weights(plain, None, mean, variance, 1e-5, scale, shift)
            pad = filters.shape[-1] // 2
            return lambda x: functional.conv2d(x, filters, bias, stride, pad)

        def block(at: int, stride: int) -> Forward:
            first, second = convolution(f"{at}.first", stride), convolution(f"{at}.second", 1)
            if stride == 1:
                return lambda x: second(first(x).relu_()).add_(x).relu_()
            shortcut = convolution(f"{at}.shortcut", stride)
            return lambda x: second(first(x).relu_()).add_(shortcut(x)).relu_()

        stem, head = convolution("stem", 2), (weights["head.weight"], weights["head.bias"])
        blocks = [block(at, stride) for at, stride in enumerate(RESNET_STRIDES)]

        def forward(x: Tensor) -> Tensor:
            x = functional.max_pool2d(stem(x).relu_(), 3, 2, 1)
            for each in blocks:
                x = each(x)
            return functional.linear(x.mean((2, 3)), *head)

        return forward
