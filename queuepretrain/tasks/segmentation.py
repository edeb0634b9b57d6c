"""A class for each pixel."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from queuepretrain.config.finetuning import IGNORED
from queuepretrain.data.annotations.mask_files import value_counts
from queuepretrain.data.annotations.masks import ClassMask, read_masks
from queuepretrain.data.annotations.sets import Annotated, Request
from queuepretrain.data.batching.pixel_cache import PixelCache
from queuepretrain.models.description import FinetunedDescription
from queuepretrain.tasks.base import Defaults, Feed, Result, Size
from queuepretrain.tasks.spatial import DENSE_HEAD_LR, SpatialTask
from queuepretrain.tasks.tiles.choice import Measures
from queuepretrain.tasks.tiles.grid import Extent, Region, Tile
from queuepretrain.tasks.tiles.unpacked import cut, unpacked

if TYPE_CHECKING:
    from torch import Tensor

    from queuepretrain.metrics.vision import MaskScorer
    from queuepretrain.models.heads.segmenter import BaseSegmenter
    from queuepretrain.models.towers.image import ImageTower

MASKS_MEASURED = 16
LANDMARK_STEP = 8  # px between those that are looked at


class Segmentation(SpatialTask[ClassMask, "Tensor", "Tensor"]):
    defaults = Defaults(batch_size=4, epochs=12, head_lr=DENSE_HEAD_LR)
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

    def build(self, tower: ImageTower, description: FinetunedDescription) -> BaseSegmenter:
        from queuepretrain.models.heads.format_1.segmenter import OneMapSegmenter
        from queuepretrain.models.heads.segmenter import Segmenter

        return (Segmenter if description.has_neck else OneMapSegmenter)(tower, len(description.classes))

    def truth(self, target: ClassMask) -> np.ndarray:
        return target.indices()

    def scorer(self, classes: Sequence[str], min_score: float | None) -> MaskScorer:
        from queuepretrain.metrics.vision import MaskScorer

        return MaskScorer(classes)

    def describe(self, prediction: Tensor, description: FinetunedDescription, min_score: float) -> Result:
        """The mask holds each class's value in the set's own mask files."""
        values = description.mask_values or []
        return {"mask": np.array(values, np.min_scalar_type(max(values)))[prediction.numpy()]}

    def measure(self, targets: Sequence[ClassMask]) -> Measures | None:
        sample = targets[:: -(-len(targets) // MASKS_MEASURED)]
        widths = [width for mask in sample for width in _widths(mask.indices())]
        return Measures(float(np.median(widths))) if widths else None

    def landmark(self, target: ClassMask, chance: np.random.Generator) -> np.ndarray | None:
        """Each class but the commonest has the same chance."""
        left, top = corner = chance.integers(LANDMARK_STEP, size=2)
        sample = np.array(_unpacked(target)[top::LANDMARK_STEP, left::LANDMARK_STEP])
        classes = _object_classes(value_counts(sample, IGNORED + 1))
        if not len(classes):
            return None
        is_chosen = sample == chance.choice(classes)
        place = chance.choice(np.argwhere(is_chosen))
        return corner + LANDMARK_STEP * np.flip(place)

    def collate_windows(self, targets: Sequence[ClassMask], windows: Sequence[Region], size: Size) -> Tensor:
        import torch

        pieces = [cut(_unpacked(mask), window, IGNORED) for mask, window in zip(targets, windows, strict=True)]
        return torch.from_numpy(np.stack([_at_size(piece, size) for piece in pieces]))

    def join(self, pieces: Iterable[tuple[Tile, Tensor]], photo: Extent) -> Tensor:
        import torch

        mask = torch.empty(photo[::-1], dtype=torch.uint8)
        for (window, core), piece in pieces:
            width, height = core.extent
            mask[core.slices] = piece[core.top - window.top :, core.left - window.left :][:height, :width]
        return mask


def _object_classes(areas: np.ndarray) -> np.ndarray:
    """Those with any pixels, but for the background, which has the most."""
    present = np.flatnonzero(areas[:IGNORED])
    return np.delete(present, areas[present].argmax()) if len(present) else present


def _widths(mask: np.ndarray) -> np.ndarray:
    """For each class of objects, the mean length of its runs along rows and columns. For squares it is their side."""
    areas, runs = value_counts(mask, IGNORED + 1), np.zeros(IGNORED + 1)
    for lines in (mask, mask.T):
        changes = lines[1:] != lines[:-1]
        later_starts = lines[1:][changes]
        for starts in (lines[:1], later_starts[:, None]):
            runs += value_counts(starts, IGNORED + 1)
    classes = _object_classes(areas)
    return 2 * areas[classes] / runs[classes]


@lru_cache(maxsize=2**14)
def _content_key(mask: ClassMask) -> str:
    return hashlib.sha256(ascii(mask.drawing).encode() + mask.drawing.digest() + mask.table.tobytes()).hexdigest()


def _unpacked(mask: ClassMask) -> np.ndarray:
    return unpacked(_content_key(mask), mask.geometry.size[::-1], lambda: [mask.indices().tobytes()])


def _at_size(indices: np.ndarray, size: Size) -> np.ndarray:
    return np.asarray(Image.fromarray(indices).resize(size[::-1], Image.Resampling.NEAREST))[None]


def _resized(mask: ClassMask, size: Size) -> np.ndarray:
    return _at_size(mask.indices(), size)


def _stacked(masks: PixelCache, rows: Sequence[int]) -> Tensor:
    """[B, 1, H, W]."""
    import torch

    return torch.from_numpy(np.stack([masks[row] for row in rows]))
