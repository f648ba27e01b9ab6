"""Moves the weights of `set` (Mocanu et al., 2018) and `rigl` (Evci et al., 2020) layers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from relgraph.common.arguments import public
from relgraph.common.seeding import keyed_generator
from relgraph.models.structures import moving_share
from relgraph.nn.wired import WiredLayer


def moving_layers(model: nn.Module) -> list[WiredLayer]:
    return [m for m in model.modules() if isinstance(m, WiredLayer) and m.growth]


@public
def regrowing(
    model: nn.Module, optimizer: torch.optim.Optimizer, step: int, steps: int
) -> AbstractContextManager[None]:
    """Encloses one training step of your own loop, so that `set` and `rigl` weights move.

    `step` counts from 1 to `steps`. Ranks must all call it.
    """
    ranks = torch.distributed.is_available() and torch.distributed.is_initialized()

    def total(gradient: Tensor) -> Tensor:
        if ranks:
            torch.distributed.all_reduce(gradient)
        return gradient

    share = moving_share(step, steps)
    return moving(moving_layers(model), optimizer.state, step, share, 0, total)


@contextmanager
def moving(
    layers: list[WiredLayer],
    optimizer_state: Mapping[Tensor, dict[str, Tensor]],
    step: int,
    share: float,
    seed: int,
    total: Callable[[Tensor], Tensor],
    copies: Sequence[nn.Module] = (),
) -> Iterator[None]:
    """`total` sums over the ranks. The layers of the `copies` move as the model's do."""
    layers = layers if share else []
    for layer in layers:
        if layer.growth == "gradient":
            layer.probe = layer.live.new_zeros(layer.dense_size, requires_grad=True)
    try:
        yield
        for number, layer in enumerate(layers):
            if not layer.live.requires_grad:
                continue
            if layer.probe is None:
                draws = keyed_generator(seed, "growth", step, number).random(layer.dense_size)
                scores = torch.from_numpy(draws).to(layer.live.device, torch.float32)
            elif layer.probe.grad is None:  # The layer took no part.
                continue
            else:
                scores = total(layer.probe.grad).abs().nan_to_num(0)
            twins = [moving_layers(copy)[number] for copy in copies]
            _move([layer, *twins], optimizer_state.get(layer.live, {}), scores, share)
    finally:
        for layer in layers:
            layer.probe = None


@torch.no_grad()
def _move(layers: list[WiredLayer], state: dict[str, Tensor], scores: Tensor, share: float) -> None:
    """The smallest weights go to the free places of the highest scores, and start from zero.

    All is done in place, as a CUDA graph needs. Stable sorts break ties alike on all ranks.
    """
    live, connections = layers[0].live, layers[0].connections
    assert connections is not None
    count = min(round(share * len(live)), len(scores) - len(live))
    leaving = live.abs().argsort(stable=True)[:count]
    arriving = scores.index_fill(0, connections, -1).argsort(descending=True, stable=True)[:count]
    places, order = connections.index_copy(0, leaving, arriving).sort()
    moments = [v for v in state.values() if isinstance(v, Tensor) and v.shape == live.shape]
    for values in (*(layer.live for layer in layers), *moments):
        values.copy_(values.index_fill(0, leaving, 0)[order])
    for layer in layers:
        layer.get_buffer("connections").copy_(places)
