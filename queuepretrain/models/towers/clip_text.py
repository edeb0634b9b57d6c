"""The text towers of CLIP and SigLIP, which share their layers and both pool the last token."""

from typing import Any

from torch import Tensor

from queuepretrain.models.description import CLIP_TEXT, SIGLIP_TEXT, TextDescription
from queuepretrain.models.fast import clip_text, switch
from queuepretrain.models.fast.packed_layers import Layout, Packing
from queuepretrain.models.towers.text import TextTower, pool


class ClipTextTower(TextTower):
    """CLIP is causal and pools its end token. SigLIP reads its padding too, so its `mask` is true everywhere."""

    has_large_channels = False

    def __init__(self, backbone: Any, description: TextDescription, dim: int) -> None:
        super().__init__(backbone, description, dim)
        self.is_causal = backbone.config.model_type == CLIP_TEXT
        self.is_packed = switch.shortens_clip_text()

    @property
    def can_split(self) -> bool:
        return True

    def _pooled_width(self) -> int:
        config = self.backbone.config
        return config.projection_size if config.model_type == SIGLIP_TEXT else config.hidden_size

    def limit_tokens(self, wanted: int) -> None:
        """SigLIP reads all its positions however short a text is, so a lower limit would only lose words."""
        config = self.backbone.config
        super().limit_tokens(config.max_position_embeddings if config.model_type == SIGLIP_TEXT else wanted)

    def pooled(self, tokens: Tensor, mask: Tensor, places: Tensor | None = None) -> Tensor:
        if self.is_packed and places is not None:
            packing = self._packing(mask, places, tokens)
            return self.run_blocks(self._embedded(tokens, packing), packing)
        hidden = self.run_block(lambda: self.backbone(input_ids=tokens).last_hidden_state)
        return self._head(pool(hidden, mask, "last"))

    def blocks(self, hidden: Tensor, layout: Layout) -> Tensor:
        """[T, width] to the pooled features."""
        assert isinstance(layout, Packing)
        return self._pooled_above(0, hidden, layout)

    def _packing(self, mask: Tensor, places: Tensor | None, tokens: Tensor | None = None) -> Packing:
        if not self.is_causal:
            return Packing.of(mask, None)
        packing = Packing.of(mask, places, causal=True)
        # Dropout would differ between the texts, and a GPU would have to wait for the count.
        if tokens is not None and tokens.is_cpu and self.is_packed and not self.training:
            return packing.sharing_starts(tokens)
        return packing

    def embed(self, words: Tensor, positions: Tensor) -> Tensor:
        return words + self.backbone.embeddings.position_embedding(positions)

    def _run_layers(self, span: slice, hidden: Tensor, layout: Layout) -> Tensor:
        for layer in list(self.backbone.encoder.layers)[span]:
            hidden = self.run_block(clip_text.block, layer, hidden, layout)
        return hidden

    def _pooled_above(self, blocks: int, hidden: Tensor, packing: Packing) -> Tensor:
        layers = self.backbone.encoder.layers
        if blocks == len(layers):
            last = packing.at_last(hidden)
        else:
            hidden = self._run_layers(slice(blocks, -1), hidden, packing)
            last = self.run_block(clip_text.block_at_last, layers[-1], hidden, packing)
        return self._head(self.backbone.final_layer_norm(last))

    def _head(self, normed: Tensor) -> Tensor:
        return (normed if self.is_causal else self.backbone.head(normed)).float()


def restored_text_tower(description: TextDescription, dim: int) -> TextTower:
    """Of the class that suits `description`, with no weights yet."""
    is_clip_like = description.model_type in (CLIP_TEXT, SIGLIP_TEXT)
    return (ClipTextTower if is_clip_like else TextTower).from_description(description, dim)
