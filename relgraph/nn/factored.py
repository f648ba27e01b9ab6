"""Layers that reach their outputs through several smaller products."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from relgraph.nn.block_diagonal import BlockConv, BlockLinear, Shuffle

DenseLayer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
SAMPLES, MAX_ROUNDS, CLOSE = 1024, 50, 0.01


class Factored(nn.Module):
    """Any module in the place of a dense layer's weight. The bias stays the layer's."""

    def __init__(self, dense: DenseLayer, factors: nn.Module) -> None:
        super().__init__()
        self.factors, self.bias = factors, dense.bias
        self.outputs, self.inputs, *self.kernel = dense.weight.shape
        self.reach = [
            (size - 1) * step + 1
            for size, step in zip(self.kernel, getattr(dense, "dilation", ()), strict=True)
        ]

    def forward(self, features: Tensor) -> Tensor:
        result: Tensor = self.factors(features)
        if self.bias is None:
            return result
        return result + self.bias.to(result.dtype).view(-1, *[1] * len(self.kernel))

    def matrices(self) -> list[Tensor]:
        return [parameter for parameter in self.factors.parameters() if parameter.dim() > 1]

    @torch.no_grad()
    def set_gain(self, wanted: float) -> None:
        """Scale all matrices alike, until unit noise gives outputs of this size."""
        matrices = self.matrices()
        for _ in range(MAX_ROUNDS):
            if not (matrices and (gain := self.gain())) or abs(wanted / gain - 1) < CLOSE:
                break
            # Rounded, so that the number of threads changes no bit.
            torch._foreach_mul_(matrices, float(f"{(wanted / gain) ** (1 / len(matrices)):.3g}"))

    def gain(self) -> float:
        """At the middle of a map, where no padding counts."""
        like, generator = self.matrices()[0], torch.Generator().manual_seed(0)
        shape = SAMPLES, self.inputs, *(2 * size - 1 for size in self.reach)
        noise = torch.randn(shape, generator=generator).to(like)
        buffers = {name: buffer.clone() for name, buffer in self.factors.named_buffers()}
        with torch.random.fork_rng(devices=[]):
            result = torch.func.functional_call(self.factors, buffers, noise)
        return rms(result[(..., *(size // 2 for size in result.shape[2:]))])


class Chained(Factored):
    """A layer with all the taps, a shuffle of its groups, and a pointwise layer."""

    def __init__(self, dense: DenseLayer, inner: int, groups: int, seed: int, backend: str) -> None:
        outputs, inputs = dense.weight.shape[:2]
        with torch.device("meta"):
            if isinstance(dense, nn.Linear):
                first: nn.Module = BlockLinear(inputs, inner, groups)
                second: nn.Module = BlockLinear(inner, outputs, groups)
            else:
                window = dense.kernel_size, dense.stride, dense.padding, dense.dilation
                conv = BlockConv if isinstance(dense, nn.Conv2d) else cast(type, type(dense))
                first = conv(inputs, inner, *window, groups, False, dense.padding_mode)
                second = conv(inner, outputs, 1, groups=groups, bias=False)
        for factor in (first, second):
            vars(factor)["backend"] = backend
        shuffle = Shuffle(groups, dim=1 - dense.weight.dim())
        super().__init__(dense, nn.Sequential(first, shuffle, second).to_empty(device="cpu"))
        self.groups, generator = groups, torch.Generator().manual_seed(seed)
        for matrix in self.matrices():
            nn.init.normal_(matrix, std=matrix[0].numel() ** -0.5, generator=generator)

    def gain(self) -> float:
        return math.prod(map(gain_of, self.matrices()))

    @property
    def weight(self) -> Tensor:
        """The product of the factors, as a dense layer would hold it."""
        first, *others = cast(nn.Sequential, self.factors)
        blocks = cast(Tensor, first.weight).flatten(1).chunk(self.groups)
        columns: Tensor = (
            torch.block_diag(*blocks).view(-1, self.inputs, *self.kernel).transpose(0, 1)
        )
        for factor in others:
            columns = factor(columns)
        return columns.transpose(0, 1)


def rms(values: Tensor) -> float:
    """By NumPy, whose sum is the same on any number of threads."""
    return math.sqrt((values.detach().cpu().double().numpy() ** 2).mean())


def gain_of(weight: Tensor) -> float:
    """The size of a layer's outputs for unit noise."""
    return rms(weight) * math.sqrt(weight[0].numel())
