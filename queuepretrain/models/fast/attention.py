"""Multi-head attention, by the fastest route for the device."""

import torch
from torch import Tensor
from torch.nn import functional

MAX_UNFUSED_KEYS = 1024  # past this, the [L, L] scores cost too much memory


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, dropout: float = 0.0) -> Tensor:
    """Inputs are [B, L, heads, head width], and `mask` is true where a key may be read. Returns [B, L, width]."""
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if query.device.type == "cpu" and value.dtype == torch.bfloat16 and key.shape[2] <= MAX_UNFUSED_KEYS:
        # The fused CPU kernel's bf16 backward pass takes three to six times as long as these two matmuls.
        scores = (query.contiguous() @ key.contiguous().mT).mul_(query.shape[3] ** -0.5)
        weights = (scores if mask is None else scores.masked_fill_(~mask, -torch.inf)).softmax(3)
        mixed = (functional.dropout(weights, dropout) if dropout else weights) @ value
    else:
        mixed = functional.scaled_dot_product_attention(query, key, value, mask, dropout)
    return mixed.transpose(1, 2).flatten(2)
