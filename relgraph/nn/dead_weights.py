"""Follows the dead weights of wired and pruned layers to the products that use them."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod

from relgraph.nn.calls import storage_of
from relgraph.nn.wired import WiredLayer


def pruned(model: nn.Module) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each pruned parameter: itself, its mask, and their product as it was last made."""
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod):
                name = hook._tensor_name
                own, mask = (getattr(module, f"{name}_{part}") for part in ("orig", "mask"))
                yield own, mask, getattr(module, name)


class DeadWeights:
    """A mask is laid out as its weight is, so that any view of the one has a view of the other."""

    def __init__(self, model: nn.Module) -> None:
        self._masks: dict[int, tuple[Tensor, Tensor]] = {}
        self._live = {storage_of(m.live) for m in model.modules() if isinstance(m, WiredLayer)}
        self._pruned = {}
        for own, mask, weight in pruned(model):
            self._pruned[storage_of(own)] = mask
            self._mark(weight, mask)

    def live_share(self, tensor: Tensor) -> Fraction:
        mask = self._mask_of(tensor)
        return Fraction(1) if mask is None else Fraction(int(mask.sum()), max(1, mask.numel()))

    def follow(self, operator: str, args: tuple[Any, ...], result: Any) -> None:
        if operator == "index_copy" and storage_of(args[3]) in self._live:
            self._mark(result, torch.zeros_like(result).index_fill_(args[1], args[2], 1))
        elif operator == "mul":
            for factor in filter(torch.is_tensor, args):
                self._mark(result, self._pruned.get(storage_of(factor)))
        elif operator in ("to_copy", "clone"):
            self._mark(result, self._mask_of(args[0]))

    def _mark(self, weight: Tensor, mask: Tensor | None) -> None:
        if mask is not None:
            laid_out = mask.new_empty_strided(weight.shape, weight.stride(), dtype=torch.bool)
            self._masks[storage_of(weight)] = weight, laid_out.copy_(mask)

    def _mask_of(self, view: Tensor) -> Tensor | None:
        _, mask = self._masks.get(storage_of(view), (None, None))
        layout = view.shape, view.stride(), view.storage_offset()
        return None if mask is None else mask.as_strided(*layout)
