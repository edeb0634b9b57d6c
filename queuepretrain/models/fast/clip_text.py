"""The text layers of CLIP and SigLIP on a flat list of tokens [T, width]."""

from typing import Any

from torch import Tensor

from queuepretrain.models.fast.attention import attend
from queuepretrain.models.fast.packed_layers import Packing


def block(layer: Any, hidden: Tensor, packing: Packing) -> Tensor:
    """[T, width] in and out."""
    normed = layer.layer_norm1(hidden)
    query = packing.by_item(layer.self_attn.q_proj(normed))
    mixed = _attention(layer.self_attn, query, normed, packing, packing.readable)
    return _after_attention(layer, hidden, packing.flat(mixed))


def block_at_last(layer: Any, hidden: Tensor, packing: Packing) -> Tensor:
    """[B, width]: the block's output for each text's last token, which may read the whole text."""
    normed = layer.layer_norm1(hidden)
    query = layer.self_attn.q_proj(packing.at_last(normed))[:, None]
    mixed = _attention(layer.self_attn, query, normed, packing, packing.mask[:, None, None])
    return _after_attention(layer, packing.at_last(hidden), mixed[:, 0])


def _attention(attention: Any, query: Tensor, normed: Tensor, packing: Packing, readable: Tensor) -> Tensor:
    key, value = packing.by_item(attention.k_proj(normed)), packing.by_item(attention.v_proj(normed))
    query, key, value = (part.unflatten(2, (attention.num_heads, -1)) for part in (query, key, value))
    return attend(query, key, value, readable, attention.dropout if attention.training else 0.0)


def _after_attention(layer: Any, hidden: Tensor, mixed: Tensor) -> Tensor:
    hidden = hidden + layer.self_attn.out_proj(mixed)
    return hidden + layer.mlp(layer.layer_norm2(hidden))
