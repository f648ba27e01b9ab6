"""A decoder-only Transformer, laid out as nanoGPT's, with a head of its own."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from relgraph.models.spec import ModelSpec

INITIAL_STD = 0.02


class CausalAttention(nn.Module):
    """The projections are apart, so that a graph's nodes own the same channels in each."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_dim = width // heads
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, False) for _ in "qkvo"
        )
        self.k_norm = nn.Identity()  # `mup` scales the keys here.

    def forward(self, tokens: Tensor) -> Tensor:
        q, k, v = (
            layer(tokens).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(q, self.k_norm(k), v, is_causal=True)
        result: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return result


class Block(nn.Module):
    def __init__(self, width: int, hidden: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(width, bias=False), CausalAttention(width, heads)
        self.norm2 = nn.LayerNorm(width, bias=False)
        self.up, self.down = nn.Linear(width, hidden, False), nn.Linear(hidden, width, False)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attention(self.norm1(tokens))
        result: Tensor = tokens + self.down(F.gelu(self.up(self.norm2(tokens))))
        return result


class GPT(nn.Module):
    """Takes ids, up to the context's length, and gives each position's logits for the next."""

    def __init__(self, widths: Sequence[int], spec: ModelSpec) -> None:
        super().__init__()
        assert spec.form
        width, hidden = widths
        self.embed = nn.Embedding(max(spec.classes, spec.form.vocabulary), width)
        self.places = nn.Embedding(spec.form.tokens, width)
        self.blocks = nn.Sequential(*(Block(width, hidden, spec.heads) for _ in range(spec.layers)))
        self.norm, self.head = (
            nn.LayerNorm(width, bias=False),
            nn.Linear(width, spec.classes, False),
        )
        for name, weight in self.named_parameters():
            if weight.dim() > 1:
                ends_branch = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(weight, std=INITIAL_STD / math.sqrt(2 * spec.layers) ** ends_branch)

    def forward(self, ids: Tensor) -> Tensor:
        tokens = self.embed(ids) + self.places.weight[: ids.shape[1]]
        logits: Tensor = self.head(self.norm(self.blocks(tokens)))
        return logits
