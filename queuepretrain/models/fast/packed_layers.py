"""A BERT-family layer on a flat list of tokens, so that no matmul with a weight sees padding."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from queuepretrain.models.fast.attention import attend
from queuepretrain.models.fast.linear import linear

PACKED_FAMILIES = {"bert", "roberta", "xlm-roberta", "camembert"}


def can_pack(config: Any) -> bool:
    """`config` is a transformers text model's."""
    return config.model_type in PACKED_FAMILIES and not getattr(config, "is_decoder", False)


class Layout(Protocol):
    """How a flat list of tokens [T, width] is arranged for attention."""

    def self_attention(self, attention: Any, qkv: Tensor) -> Tensor:
        """[T, 3 * width] to [T, width]."""

    def by_item(self, tokens: Tensor) -> Tensor:
        """[B, L, width]."""

    def flat(self, tokens: Tensor) -> Tensor:
        """The inverse of `by_item`."""


class Packing(NamedTuple):
    """The layout of whole texts."""

    mask: Tensor  # [B, L], true on real tokens
    slots: Tensor  # [B * L] into T; a pad slot repeats a real token and is masked
    places: Tensor  # [T] into B * L
    readable: Tensor  # broadcasts to [B, heads, L, L]

    @classmethod
    def of(cls, mask: Tensor, places: Tensor | None, causal: bool = False) -> "Packing":
        """Without `places`, the list keeps the padding, as an exported graph must."""
        # Padding is on the right, so a causal mask alone hides it from every real token.
        readable = mask.new_ones(mask.shape[1], mask.shape[1]).tril() if causal else mask[:, None, None]
        if places is None:
            places = torch.arange(mask.numel(), device=mask.device)
            return cls(mask, places, places, readable)
        return cls(mask, mask.flatten().cumsum(0) - 1, places, readable)

    def sharing_starts(self, tokens: Tensor) -> "Packing":
        """For causal layers, in which a text that starts as the one above it does has that one's states so far."""
        is_copy = torch.zeros_like(self.mask)
        is_copy[1:] = ((tokens[1:] == tokens[:-1]) & self.mask[:-1]).cumprod(1)
        is_own = self.mask & ~is_copy
        numbers = is_own.flatten().cumsum(0).view_as(is_own) - 1
        slots = (numbers * is_own).cummax(0).values  # the nearest above that is its text's own
        return self._replace(slots=slots.flatten(), places=is_own.flatten().nonzero()[:, 0])

    def positions(self) -> Tensor:
        """[T]: each token's place in its text."""
        return self.flat(torch.arange(self.mask.shape[1], device=self.mask.device).expand_as(self.mask))

    def by_item(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self.slots).unflatten(0, self.mask.shape)

    def flat(self, tokens: Tensor) -> Tensor:
        return tokens.flatten(0, 1).index_select(0, self.places)

    def at_last(self, tokens: Tensor) -> Tensor:
        """[B, width]: each text's last token."""
        last = self.slots.view_as(self.mask).gather(1, self.mask.sum(1, keepdim=True) - 1)
        return tokens.index_select(0, last[:, 0])

    def self_attention(self, attention: Any, qkv: Tensor) -> Tensor:
        query, key, value = self.by_item(qkv).unflatten(2, (3, attention.num_attention_heads, -1)).unbind(2)
        return self.flat(attend(query, key, value, self.readable, attention.dropout.p if attention.training else 0.0))


def run_layer(layer: Any, hidden: Tensor, layout: Layout, cross_attention: Any = None, image: Any = None) -> Tensor:
    attention = layer.attention.self
    mixed = layout.self_attention(attention, linear(hidden, attention.query, attention.key, attention.value))
    hidden = layer.attention.output(mixed, hidden)
    if cross_attention is not None:
        hidden = hidden + cross_attention(hidden, layout, image)
    return layer.output(layer.intermediate(hidden), hidden)
