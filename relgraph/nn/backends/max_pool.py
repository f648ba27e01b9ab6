"""Max pooling that is several times faster on a CPU, with the same results."""

from typing import Any

import torch
from torch import Tensor, nn

from relgraph.nn.backends import cpu
from relgraph.nn.layout import Window
from relgraph.nn.modes import is_traced

MAX_SIDE = 2**15


class FastMaxPool2d(nn.MaxPool2d):
    def __init__(self, side: int, stride: int, padding: int) -> None:
        super().__init__(side, stride, padding)
        self.window = Window((side, side), (stride, stride), (padding, padding))

    def forward(self, input: Tensor) -> Tensor:
        use_kernel = not (is_traced(input) or torch.compiler.is_compiling()) and self._suits(input)
        pooled: Tensor = _Pool.apply(input, self.window) if use_kernel else super().forward(input)
        return pooled

    def _suits(self, maps: Tensor) -> bool:
        """torch is fast already on channels-last maps, and words the errors for all else."""
        return bool(
            cpu.INSTRUCTION_SETS
            and maps.is_cpu
            and maps.dtype in (torch.float32, torch.float64)
            and maps.dim() == 4
            and maps.numel()
            and maps.is_contiguous()
            and max(maps.shape[2:]) <= MAX_SIDE
            and min(self.window.output_size(*maps.shape[2:])) > 0
        )


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, window: Window) -> Tensor:
        pooled = maps.new_empty(*maps.shape[:2], *window.output_size(*maps.shape[2:]))
        places = torch.empty_like(pooled, dtype=torch.int64)
        cpu.run(cpu.POOLED, [pooled, maps, places], window.numbers())
        ctx.window = window
        ctx.save_for_backward(maps, places)
        return pooled

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Tensor, None]:
        maps, places = ctx.saved_tensors
        backward = torch.ops.aten.max_pool2d_with_indices_backward
        return backward(given[0], maps, *ctx.window, False, places), None
