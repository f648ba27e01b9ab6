"""These layers replace a dense weight by smaller factors: low-rank, Monarch or a user's."""

import math
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relgraph.nn.backends import BACKENDS, cpu
from relgraph.nn.backends.base import product_type
from relgraph.nn.layout import Blocks, Window
from relgraph.nn.modes import is_traced

DenseLayer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
KERNEL_MIN_BATCH, KERNEL_MAX_CHANNELS = 16, 64
"""Our CPU kernel beats oneDNN on groups this narrow, which oneDNN pads to whole vectors."""
GAIN_SAMPLES, GAIN_ROUNDS, GAIN_TOLERANCE = 1024, 50, 0.01


class BlockConv(nn.Conv2d):
    """This grouped convolution can use the CPU kernel, as a graph that has only self-loops."""

    backend = "auto"

    def forward(self, maps: Tensor) -> Tensor:
        if not self._suits_the_kernel(maps):
            return super().forward(maps)
        nodes = torch.arange(self.groups + 1)
        inputs, outputs = self.in_channels // self.groups, self.out_channels // self.groups
        blocks = Blocks(nodes * inputs, nodes * outputs, edges=nodes[:-1, None].repeat(1, 2))
        pairs: Any = self.kernel_size, self.stride, self.padding, self.dilation
        live = self.weight.flatten(0, 1)
        return cpu.convolve(maps, live, self.out_channels, blocks, Window(*pairs))

    def _suits_the_kernel(self, maps: Tensor) -> bool:
        return (
            self.backend in ("auto", "kernel")
            and not is_traced(maps)
            and not BACKENDS["kernel"].obstacle(maps.device.type)
            and product_type(maps) == torch.float32
            and maps.dim() == 4
            and len(maps) >= KERNEL_MIN_BATCH
            and maps.shape[1] == self.in_channels
            and min(self.in_channels, self.out_channels) <= KERNEL_MAX_CHANNELS * self.groups
            and self.padding_mode == "zeros"
            and not isinstance(self.padding, str)
        )


class BlockLinear(nn.Module):
    """This linear layer is block-diagonal, and stores its weight as a grouped convolution does."""

    def __init__(self, inputs: int, outputs: int, blocks: int) -> None:
        super().__init__()
        self.weight, self.blocks = nn.Parameter(torch.empty(outputs, inputs // blocks)), blocks

    def forward(self, features: Tensor) -> Tensor:
        if self.blocks == 1:
            return F.linear(features, self.weight)
        outputs, inputs = self.weight.shape
        rows = features.reshape(-1, self.blocks, inputs).transpose(0, 1)
        result = torch.bmm(rows, self.weight.view(self.blocks, -1, inputs).transpose(1, 2))
        return result.transpose(0, 1).reshape(*features.shape[:-1], outputs)

    def extra_repr(self) -> str:
        outputs, inputs = self.weight.shape
        return f"{inputs * self.blocks}, {outputs}, blocks={self.blocks}"


class Shuffle(nn.Module):
    """A channel shuffle deals each group's channels out to all groups."""

    def __init__(self, groups: int, dim: int) -> None:
        super().__init__()
        self.groups, self.dim = groups, dim

    def forward(self, features: Tensor) -> Tensor:
        if self.groups == 1:
            return features
        dim = self.dim % features.dim()
        grouped: Tensor = features.unflatten(dim, (self.groups, -1))
        return grouped.transpose(dim, dim + 1).flatten(dim, dim + 1)


class Factored(nn.Module):
    """The module `factors` takes the place of a dense layer's weight. The layer keeps its bias."""

    def __init__(self, dense: DenseLayer, factors: nn.Module) -> None:
        super().__init__()
        self.factors, self.bias = factors, dense.bias
        self.outputs, self.inputs, *self.kernel = dense.weight.shape
        axes = zip(self.kernel, getattr(dense, "dilation", ()), strict=True)
        self.receptive_field = [(size - 1) * dilation + 1 for size, dilation in axes]

    def forward(self, features: Tensor) -> Tensor:
        result: Tensor = self.factors(features)
        if self.bias is None:
            return result
        return result + self.bias.to(result.dtype).view(-1, *[1] * len(self.kernel))

    def matrices(self) -> list[Tensor]:
        return [parameter for parameter in self.factors.parameters() if parameter.dim() > 1]

    @torch.no_grad()
    def set_gain(self, wanted: float) -> None:
        """Scale all matrices alike, until unit noise gives outputs with the wanted RMS."""
        matrices = self.matrices()
        for _ in range(GAIN_ROUNDS):
            gain = self.gain() if matrices else 0
            if not gain or abs(wanted / gain - 1) < GAIN_TOLERANCE:
                break
            # Rounded, so that the number of threads changes no bit.
            torch._foreach_mul_(matrices, float(f"{(wanted / gain) ** (1 / len(matrices)):.3g}"))

    def gain(self) -> float:
        """Return the outputs' RMS for unit noise, at the middle of a map, away from padding."""
        like, generator = self.matrices()[0], torch.Generator().manual_seed(0)
        shape = GAIN_SAMPLES, self.inputs, *(2 * size - 1 for size in self.receptive_field)
        noise = torch.randn(shape, generator=generator).to(like)
        buffers = {name: buffer.clone() for name, buffer in self.factors.named_buffers()}
        with torch.random.fork_rng(devices=[]):
            result = torch.func.functional_call(self.factors, buffers, noise)
        return rms(result[(..., *(size // 2 for size in result.shape[2:]))])


class TwoFactorLayer(Factored):
    """The factors are a layer with the whole kernel, a channel shuffle, and a pointwise layer."""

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
        if isinstance(first, BlockConv) and isinstance(second, BlockConv):
            first.backend = second.backend = backend
        shuffle = Shuffle(groups, dim=1 - dense.weight.dim())
        super().__init__(dense, nn.Sequential(first, shuffle, second).to_empty(device="cpu"))
        self.groups = groups
        generator = torch.Generator().manual_seed(seed)
        for matrix in self.matrices():
            nn.init.normal_(matrix, std=matrix[0].numel() ** -0.5, generator=generator)

    def gain(self) -> float:
        return math.prod(map(gain_of, self.matrices()))

    @property
    def weight(self) -> Tensor:
        """Return the product of the factors, as a dense layer would hold it."""
        first, *others = cast(nn.Sequential, self.factors)
        blocks = cast(Tensor, first.weight).flatten(1).chunk(self.groups)
        matrix: Tensor = torch.block_diag(*blocks)
        columns = matrix.view(-1, self.inputs, *self.kernel).transpose(0, 1)
        for factor in others:
            columns = factor(columns)
        return columns.transpose(0, 1)


def rms(values: Tensor) -> float:
    """Return the root mean square, by NumPy, whose sum is the same on any number of threads."""
    return math.sqrt((values.detach().cpu().double().numpy() ** 2).mean())


def gain_of(weight: Tensor) -> float:
    """Return the RMS of the outputs that a layer with this weight gives for unit noise."""
    return rms(weight) * math.sqrt(weight[0].numel())
