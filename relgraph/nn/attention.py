"""Attention whose projections are plain linear layers, so that a structure can replace them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Attention(nn.Module):
    """Takes the arguments of `nn.MultiheadAttention`, and gives its results."""

    in_proj_bias = None
    """torch's Transformer layers then leave their fused path, which would skip the projections."""

    def __init__(self, fused: nn.MultiheadAttention) -> None:
        super().__init__()
        self.num_heads, self.head_dim = fused.num_heads, fused.head_dim
        self.batch_first, self.dropout = fused.batch_first, fused.dropout
        apart = fused.q_proj_weight, fused.k_proj_weight, fused.v_proj_weight
        weights = apart if fused.in_proj_weight is None else fused.in_proj_weight.chunk(3)
        biases = [None] * 3 if fused.in_proj_bias is None else fused.in_proj_bias.chunk(3)
        self.q_proj, self.k_proj, self.v_proj = map(_linear, weights, biases)
        self.out_proj = _linear(fused.out_proj.weight, fused.out_proj.bias)
        self.train(fused.training)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        is_time_first = query.dim() == 3 and not self.batch_first
        q, k, v = (
            (tokens.transpose(0, 1) if is_time_first else tokens)
            .unflatten(-1, (self.num_heads, -1))
            .transpose(-3, -2)
            for tokens in (self.q_proj(query), self.k_proj(key), self.v_proj(value))
        )
        mask = _additive(attn_mask, q)
        if mask is not None and mask.dim() == 3:
            mask = mask.view(*q.shape[:-1], -1)
        if (padding := _additive(key_padding_mask, q)) is not None:
            mask = padding[..., None, None, :] + (0 if mask is None else mask)
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = q @ k.mT / math.sqrt(self.head_dim) + (0 if mask is None else mask)
            weights = F.dropout(scores.softmax(-1), dropout)
            mixed, weights = weights @ v, weights.mean(-3) if average_attn_weights else weights
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        result = self.out_proj(mixed.transpose(-3, -2).flatten(-2))
        return result.transpose(0, 1) if is_time_first else result, weights


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    for name, values in (("weight", weight), ("bias", bias)):
        if values is not None:
            setattr(layer, name, nn.Parameter(values.detach().clone(), values.requires_grad))
    return layer


def _additive(mask: Tensor | None, like: Tensor) -> Tensor | None:
    if mask is None or mask.is_floating_point():
        return mask if mask is None else mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)


def open_attention(model: nn.Module) -> None:
    """Replace torch's own attention, unless it adds keys of its own."""
    opened: dict[nn.Module, Attention] = {}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        is_plain = type(module) is nn.MultiheadAttention and name
        if is_plain and module.bias_k is None and not module.add_zero_attn:
            assert isinstance(module, nn.MultiheadAttention)
            model.set_submodule(name, opened.setdefault(module, Attention(module)))
    leave_fused_paths(model)


def leave_fused_paths(model: nn.Module) -> None:
    """In inference, torch's encoders read their layers' weights and never call those layers."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
