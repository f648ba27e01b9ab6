"""The compiled CPU kernel, as a torch operator."""

import importlib
from typing import Any

import torch
from torch import Tensor

from relgraph.nn.backends.products import OUTPUTS, allocate, differentiable
from relgraph.nn.backends.threads import parallel_address
from relgraph.nn.layout import Blocks, Window

try:
    _compiled: Any = importlib.import_module("relgraph.nn._kernel")
except ImportError:
    _compiled = None

INSTRUCTION_SETS: list[tuple[str, int]] = _compiled.instruction_sets() if _compiled else []
"""The name and float32 lanes of each that runs here, the fastest first. Empty if unbuilt."""
CHOSEN = 0
"""Among them. Tests try the others."""
TASK_CHANNELS: int = _compiled.TASK_CHANNELS if _compiled else 0
POOLED = 3
"""A fourth thing that `run` can be asked for."""


def instruction_set() -> str:
    return INSTRUCTION_SETS[CHOSEN][0]


def run(wanted: int, tensors: list[Tensor], window: list[int]) -> None:
    """The tensors that it fills must be contiguous."""
    arrays = tuple(tensor.detach().contiguous().numpy() for tensor in tensors)
    _compiled.run(wanted, arrays, window, CHOSEN, torch.get_num_threads(), parallel_address())


def convolve(maps: Tensor, live: Tensor, blocks: Blocks, outputs: int, window: Window) -> Tensor:
    shape = (maps.shape[0], outputs, *window.output_size(*maps.shape[2:]))
    return _product(OUTPUTS, maps.contiguous(), live, shape, *blocks, window.numbers())


def _compute(wanted: int, a: Tensor, b: Tensor, shape: list[int], *layer: Any) -> Tensor:
    *blocks, window = layer
    three = [a, b]
    three.insert(wanted, allocate(wanted, a, b, shape))
    run(wanted, [*three, *blocks], window)
    return three[wanted]


_product = differentiable(
    "wired", "Tensor input_starts, Tensor output_starts, Tensor edges, int[] window", _compute
)
