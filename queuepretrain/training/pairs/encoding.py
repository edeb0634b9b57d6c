"""A batch through the encoder: whole, in chunks for gradient caching, or from a frozen tower's known features."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from queuepretrain.data.batching.pairs import Batch
from queuepretrain.models.coca.model import CoCa
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.models.towers.tower import Tower
from queuepretrain.training.terms.term import Features


class KnownFeatures(Protocol):
    """What is known of one side's training items, so that a step need not read them."""

    readable: np.ndarray  # a flag for each item

    def pooled(self, tower: Tower, ids: Tensor) -> Tensor:
        """What `tower.pooled` would give for these items."""


class PooledFeatures:
    """A wholly frozen tower's, [items, width], with NaN for an image that cannot be read."""

    def __init__(self, features: Tensor) -> None:
        self.features, self.readable = features, features.isfinite().all(1).cpu().numpy()

    def pooled(self, tower: Tower, ids: Tensor) -> Tensor:
        return self.features[ids]


def fit_memory(count: int, tower: Tower, megabytes: int) -> bool:
    """Whether that many items' pooled features, in fp32, may be kept."""
    return 4 * count * tower.width <= megabytes * 2**20


def all_pixels(batch: Batch) -> Tensor:
    """The uncaptioned images, the pairs' images, then each link's two in turn."""
    parts = [batch[key] for key in ("lone_pixels", "pixels", "link_pixels") if key in batch]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def encode(
    encoder: DualEncoder, pixels: Tensor, batch: Batch, known: Mapping[str, KnownFeatures], chunk_size: int | None
) -> Features:
    """`pixels` are `all_pixels`, augmented."""
    lone = len(batch.get("lone_pixels", ()))

    def chunked(tensor: Tensor) -> list[tuple[Tensor]]:
        return [(chunk,) for chunk in tensor.split(chunk_size or len(tensor))]

    def vectors(side: str, chunks: Sequence[Sequence[Tensor]], column: int) -> Tensor:
        tower = encoder.tower(side)
        if side in known:
            id_chunks = chunked(batch["ids"][:, column])
            return tower.projection(torch.cat(_in_chunks(partial(known[side].pooled, tower), id_chunks)))
        return torch.cat(_in_chunks(tower, chunks))

    if isinstance(encoder, CoCa):
        chunks = [(*image, *texts) for image, texts in zip(chunked(pixels[lone:]), batch["texts"], strict=True)]
        image, text, states, targets = map(torch.cat, zip(*_in_chunks(encoder, chunks), strict=True))
        alone = vectors("image", chunked(pixels[:lone]), 0) if lone else None
        return Features(image, text, batch["ids"], next_tokens=(states, targets), uncaptioned=alone)

    # Texts go first, so the backward pass frees the images' many activations before it makes the text's gradients.
    texts = vectors("text", batch["texts"], 1) if "texts" in batch else None
    images = vectors("image", chunked(pixels), 0)
    alone, images = images[:lone] if lone else None, images[lone:]
    if texts is None and lone:
        return Features(images, images, batch["lone_ids"].new_empty(0, 2), uncaptioned=alone)
    if texts is None:
        first, second = images[::2], images[1::2]
        return Features(first, second, batch["link_ids"], linked=(first, second))
    count = len(texts)
    linked = (images[count::2], images[count + 1 :: 2]) if "link_pixels" in batch else None
    return Features(images[:count], texts, batch["ids"], linked=linked, uncaptioned=alone)


def _in_chunks[Output](network: Callable[..., Output], chunks: Sequence[Sequence[Tensor]]) -> list[Output]:
    """Several chunks are gradient caching: each is encoded again, with its random state, in the backward pass."""
    if len(chunks) == 1 or not torch.is_grad_enabled():
        return [network(*chunk) for chunk in chunks]
    device = chunks[0][0].device.type
    # Shared half-precision copies of the weights would also sum the chunks' gradients in half precision.
    with torch.autocast(device, enabled=torch.is_autocast_enabled(device), cache_enabled=False):
        return [checkpoint(network, *chunk, use_reentrant=False) for chunk in chunks]
