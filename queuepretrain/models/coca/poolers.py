"""CoCa's image tower: a backbone's patches, from one frame or several, through attentional poolers."""

from typing import Any

import torch
from torch import Tensor, nn

from queuepretrain.models.description import ImageDescription
from queuepretrain.models.fast.attention import attend
from queuepretrain.models.towers.image import ImageTower

HEAD_WIDTH = 32


class AttentionalPooler(nn.Module):
    """One attention layer with learned queries. It starts as a set of weighted means, which keeps what is known."""

    def __init__(self, width: int, queries: int, sharpness: float) -> None:
        super().__init__()
        self.heads = (width // HEAD_WIDTH if width % HEAD_WIDTH == 0 else 1, -1)
        self.queries = nn.Parameter(sharpness * torch.randn(queries, width))
        self.key, self.value, self.out = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.key.weight, std=width**-0.5)
        for layer in (self.value, self.out):
            nn.init.eye_(layer.weight)

    def forward(self, tokens: Tensor) -> Tensor:
        """[B, N, width] to [B, queries, width]."""
        key, value = self.key(tokens), self.value(tokens)
        query = self.queries.to(key.dtype).expand(tokens.shape[0], -1, -1)
        return self.norm(self.out(attend(*(part.unflatten(2, self.heads) for part in (query, key, value)))).float())


class PooledImageTower(ImageTower):
    """`description.queries` is 0 for plain patch pooling."""

    def __init__(self, backbone: Any, description: ImageDescription, dim: int = 0) -> None:
        super().__init__(backbone, description, dim)
        queries = description.queries
        self.for_decoder = AttentionalPooler(self.width, queries, 2.0) if queries else None
        self.for_embedding = AttentionalPooler(self.width, 1, 0.1) if queries else None

    @property
    def can_split(self) -> bool:
        return False

    def _pooled_width(self) -> int:
        return self.map_width

    def context(self, pixels: Tensor) -> Tensor:
        """[B, tokens, width]: what the decoder reads."""
        return self.run_blocks(pixels)

    def blocks(self, pixels: Tensor) -> Tensor:
        tokens = self.patch_tokens(pixels)
        return self.for_decoder(tokens) if self.for_decoder else tokens

    def summarise(self, context: Tensor) -> Tensor:
        return self.for_embedding(context)[:, 0] if self.for_embedding else context.float().mean(1)

    def pooled(self, pixels: Tensor) -> Tensor:
        return self.summarise(self.context(pixels))
