"""CoCa's causal text model, split in two: a lower half that embeds text, and an upper half that reads the image."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from queuepretrain.errors import UserError
from queuepretrain.models.description import TextDescription
from queuepretrain.models.fast.attention import attend
from queuepretrain.models.fast.packed_layers import PACKED_FAMILIES, Layout, Packing, run_layer
from queuepretrain.models.folder import SkipRandomFills
from queuepretrain.models.towers.text import TextTower, create_text_backbone

ImageKeys = tuple[Tensor, Tensor]  # one layer's keys and values, [B, tokens, heads, head width]


class CausalTextTower(TextTower):
    """The designated token follows the last word, in the place of the end token: no caption continues from there."""

    def __init__(self, backbone: Any, description: TextDescription, dim: int) -> None:
        super().__init__(backbone, description, dim)
        self.designated = nn.Parameter(torch.randn(self.width) * backbone.config.initializer_range)

    @classmethod
    def split(cls, whole: TextTower, upper: int | None, dim: int) -> tuple["CausalTextTower", list[nn.Module]]:
        """`whole`'s lower layers as a causal tower, and its `upper` layers."""
        config = copy.deepcopy(whole.backbone.config)
        if config.model_type not in PACKED_FAMILIES:
            raise UserError(
                f"CoCa needs a text model of {', '.join(sorted(PACKED_FAMILIES))}, not {config.model_type}. "
                "The image tower of a CLIP or a SigLIP can serve: name it as image.model, and leave out init"
            )
        depth = config.num_hidden_layers
        lower = depth - (upper or depth // 2)
        if not 0 < lower < depth:
            raise UserError(f"the text model has {depth} layers: CoCa needs at least one in each half")
        # Only a model that was built as a decoder is causal under every attention implementation.
        config.update({"is_decoder": True, "use_cache": False, "num_hidden_layers": lower})
        with SkipRandomFills():
            backbone = create_text_backbone(config, None)
        backbone.load_state_dict(whole.backbone.state_dict(), strict=False, assign=True)
        return cls(backbone, whole.description.changed(pooling="mean", prefix=""), dim), list(
            whole.backbone.encoder.layer[lower:]
        )

    def states(self, tokens: Tensor, packing: Packing) -> Tensor:
        """[T, width]."""
        words = self.words(packing.flat(tokens))
        words = torch.where(packing.flat(_is_last(packing.mask))[:, None], self.designated, words)
        return self.run_blocks(self.embed(words, packing.positions()), packing)

    def pooled(self, tokens: Tensor, mask: Tensor, places: Tensor | None = None) -> Tensor:
        packing = Packing.of(mask.bool(), places, causal=True)
        return packing.at_last(self.states(tokens, packing))


def at_designated(states: Tensor, packing: Packing) -> Tensor:
    return packing.at_last(states)


def _is_last(mask: Tensor) -> Tensor:
    return torch.arange(mask.shape[1], device=mask.device) == mask.sum(1, keepdim=True) - 1


class CrossAttention(nn.Module):
    """Starts small, so that pretrained layers around it work as they did."""

    def __init__(self, width: int, image_width: int, heads: int) -> None:
        super().__init__()
        self.heads = (heads, -1)
        self.query, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.key, self.value = nn.Linear(image_width, width, bias=False), nn.Linear(image_width, width)
        nn.init.normal_(self.out.weight, std=0.2 * width**-0.5)
        nn.init.zeros_(self.out.bias)

    def read(self, context: Tensor) -> ImageKeys:
        return self.key(context).unflatten(2, self.heads), self.value(context).unflatten(2, self.heads)

    def forward(self, hidden: Tensor, layout: Layout, image: ImageKeys) -> Tensor:
        return self.out(layout.flat(attend(layout.by_item(self.query(hidden)).unflatten(2, self.heads), *image)))


class MultimodalLayers(nn.Module):
    def __init__(self, layers: Sequence[Any], image_width: int) -> None:
        super().__init__()
        attention = layers[0].attention.self
        self.layers = nn.ModuleList(layers)
        self.cross: Any = nn.ModuleList(
            CrossAttention(attention.query.in_features, image_width, attention.num_attention_heads) for _ in layers
        )

    @classmethod
    def like(cls, text: CausalTextTower, count: int, image_width: int) -> "MultimodalLayers":
        return cls([copy.deepcopy(text.backbone.encoder.layer[0]) for _ in range(count)], image_width)

    def read(self, context: Tensor) -> list[ImageKeys]:
        return [cross.read(context) for cross in self.cross]

    def forward(self, text: CausalTextTower, hidden: Tensor, layout: Layout, image: list[ImageKeys]) -> Tensor:
        for layer, cross, keys in zip(self.layers, self.cross, image, strict=True):
            hidden = text.run_block(run_layer, layer, hidden, layout, cross, keys)
        return hidden


class TokenHead(nn.Linear):
    """Logits over the tokens that captions may use. `tokens` maps its classes to the tokenizer's ids."""

    tokens: Tensor

    def __init__(self, width: int, size: int) -> None:
        super().__init__(width, size)
        self.register_buffer("tokens", torch.zeros(size, dtype=torch.long))

    @classmethod
    @torch.no_grad()
    def for_counts(cls, counts: Tensor, word_table: Tensor) -> "TokenHead":
        """`counts` [V] of the training captions' tokens. It starts as their frequencies, over the word vectors."""
        tokens = counts.nonzero()[:, 0]
        head, rows = cls(word_table.shape[1], len(tokens)), word_table[tokens] - word_table[tokens].mean(0)
        head.tokens.copy_(tokens)
        head.weight.copy_(rows / rows.norm(dim=1).mean())
        head.bias.copy_((counts[tokens] / counts.sum()).log())
        return head

    @torch.no_grad()
    def widened(self, counts: Tensor, word_table: Tensor) -> "TokenHead":
        """With the tokens of further captions added."""
        head = self.for_counts(counts.index_add(0, self.tokens, torch.ones_like(self.tokens)), word_table)
        kept = head.classes_of(self.tokens)
        head.weight[kept], head.bias[kept] = self.weight, self.bias
        return head

    def classes_of(self, tokens: Tensor) -> Tensor:
        """-1 for a token that it cannot give."""
        found = torch.searchsorted(self.tokens, tokens).clamp_(max=len(self.tokens) - 1)
        return torch.where(self.tokens[found] == tokens, found, -1)
