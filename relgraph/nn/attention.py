"""Attention needs projections that are plain linear layers before it can be wired."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Attention(nn.Module):
    """This copy of an `nn.MultiheadAttention` has an `nn.Linear` for each projection."""

    in_proj_bias = None
    """None keeps torch's Transformer layers off their fused path, which skips the projections."""

    def __init__(self, fused: nn.MultiheadAttention) -> None:
        super().__init__()
        self.num_heads, self.head_dim = fused.num_heads, fused.head_dim
        self.batch_first, self.dropout = fused.batch_first, fused.dropout
        separate = fused.q_proj_weight, fused.k_proj_weight, fused.v_proj_weight
        weights = separate if fused.in_proj_weight is None else fused.in_proj_weight.chunk(3)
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
        projected = [self.q_proj(query), self.k_proj(key), self.v_proj(value)]
        if is_time_first:
            projected = [tokens.transpose(0, 1) for tokens in projected]
        q, k, v = (x.unflatten(-1, (self.num_heads, -1)).transpose(-3, -2) for x in projected)
        mask = _additive(attn_mask, q)
        if mask is not None and mask.dim() == 3:
            mask = mask.view(*q.shape[:-1], -1)
        if (padding := _additive(key_padding_mask, q)) is not None:
            mask = padding[..., None, None, :] + (0 if mask is None else mask)
        dropout = self.dropout if self.training else 0.0
        if need_weights:
            scores = q @ k.mT / math.sqrt(self.head_dim) + (0 if mask is None else mask)
            weights = F.dropout(scores.softmax(-1), dropout)
            mixed = weights @ v
            if average_attn_weights:
                weights = weights.mean(-3)
        else:
            mixed, weights = F.scaled_dot_product_attention(q, k, v, mask, dropout), None
        result = self.out_proj(mixed.transpose(-3, -2).flatten(-2))
        return result.transpose(0, 1) if is_time_first else result, weights


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    for name, values in (("weight", weight), ("bias", bias)):
        if values is not None:
            setattr(layer, name, nn.Parameter(values.detach().clone(), values.requires_grad))
    return layer


def _additive(mask: Tensor | None, like: Tensor) -> Tensor | None:
    if mask is None:
        return None
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)


def open_attention(model: nn.Module) -> None:
    """Replace each `nn.MultiheadAttention` inside the model, unless it adds keys of its own."""
    opened: dict[nn.Module, Attention] = {}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if not name or type(module) is not nn.MultiheadAttention:
            continue
        if module.bias_k is None and not module.add_zero_attn:
            model.set_submodule(name, opened.setdefault(module, Attention(module)))
    leave_fused_paths(model)


def leave_fused_paths(model: nn.Module) -> None:
    """Make torch's encoders call their layers in inference too, and not just read the weights."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
