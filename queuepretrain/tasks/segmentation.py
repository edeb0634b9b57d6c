"""A class for each pixel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from queuepretrain.data.annotations.masks import ClassMask, read_masks
from queuepretrain.data.annotations.sets import Annotated, Request
from queuepretrain.data.batching.pixel_cache import PixelCache
from queuepretrain.models.description import FinetunedDescription
from queuepretrain.tasks.base import Defaults, Feed, Result, Size
from queuepretrain.tasks.spatial import SpatialTask

if TYPE_CHECKING:
    from torch import Tensor

    from queuepretrain.metrics.vision import MaskScorer
    from queuepretrain.models.heads.segmenter import Segmenter
    from queuepretrain.models.towers.image import ImageTower


class Segmentation(SpatialTask[ClassMask, "Tensor", "Tensor"]):
    defaults = Defaults(batch_size=4, epochs=12)
    main_score = "miou"
    target_cache_share = 0.25  # a mask is one channel beside the image's three

    def read(self, request: Request) -> list[Annotated[ClassMask]]:
        return read_masks(request)

    def digest(self, target: ClassMask) -> bytes:
        return target.drawing.digest()

    def collate(self, targets: Sequence[ClassMask], feed: Feed) -> Callable[[Sequence[int]], Tensor]:
        return partial(_stacked, PixelCache(targets, feed.size, feed.cache_mb, load_mask=_resized))

    def augment(self, targets: Tensor, views: Tensor, size: Size) -> Tensor:
        from queuepretrain.data.batching.augment import apply_views

        return apply_views(targets, views, "nearest")

    def build(self, tower: ImageTower, description: FinetunedDescription) -> Segmenter:
        from queuepretrain.models.heads.segmenter import Segmenter

        return Segmenter(tower, len(description.classes))

    def truth(self, target: ClassMask) -> np.ndarray:
        return target.indices()

    def scorer(self, classes: Sequence[str]) -> MaskScorer:
        from queuepretrain.metrics.vision import MaskScorer

        return MaskScorer(classes)

    def describe(self, prediction: Tensor, description: FinetunedDescription, min_score: float) -> Result:
        """The mask holds each class's value in the set's own mask files."""
        values = description.mask_values or []
        return {"mask": np.array(values, np.min_scalar_type(max(values)))[prediction.numpy()]}


def _resized(mask: ClassMask, size: Size) -> np.ndarray:
    return np.asarray(Image.fromarray(mask.indices()).resize(size[::-1], Image.Resampling.NEAREST))[None]


def _stacked(masks: PixelCache, rows: Sequence[int]) -> Tensor:
    """[B, 1, H, W]."""
    import torch

    return torch.from_numpy(np.stack([masks[row] for row in rows]))
