"""Batches of annotated images, and the augmentation that moves boxes and masks with them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from queuepretrain.data.annotations.sets import Annotated
from queuepretrain.data.batching.augment import apply_views, move_boxes
from queuepretrain.data.batching.order import rows_of_step
from queuepretrain.data.batching.pairs import Batch, next_readable, readable_pixels
from queuepretrain.data.batching.pixel_cache import PixelCache
from queuepretrain.data.pairs import distinct
from queuepretrain.data.skips import Problem

MIN_VISIBLE_SHARE = 0.25


class AnnotatedBatches:
    def __init__(self, data: Annotated, tower: Any, cache_mb: int, tokenizer: Any = None) -> None:
        """`tower` gives the input's `size` and `frames`. Questions need the tokenizer."""
        self.data, self.size, self.tokenizer = data, tower.size, tokenizer
        masked = data.task == "segmentation"
        images, self.image_of = distinct(data.images)
        self.pixels = PixelCache(images, self.size, cache_mb * 3 // 4 if masked else cache_mb, tower.frames)
        self.masks = PixelCache(range(len(data)), self.size, cache_mb // 4 * masked, load_mask=ResizedMask(data))

    def _pixels(self, row: int) -> np.ndarray:
        return self.pixels[self.image_of[row]]

    def of_step(self, step: int, batch_size: int, seed: int) -> Batch:
        """`targets`: labels [B], masks [B, 1, H, W], or for each image its boxes in the resized pixels and labels."""
        problems: list[Problem] = []
        count = len(self.data)
        rows = rows_of_step(step, batch_size, count, seed)
        rows, pixels = zip(*(next_readable(row, count, self._pixels, problems) for row in rows), strict=True)
        targets: Any
        match self.data.task:
            case "classification":
                targets = torch.tensor([self.data.targets[row] for row in rows])
            case "vqa":
                questions, answers = zip(*(self.data.targets[row] for row in rows), strict=True)
                targets = self.tokenizer(questions), torch.tensor(answers)
            case "detection":
                targets = [self._boxes(row) for row in rows]
            case "segmentation":
                targets = torch.from_numpy(np.stack([self.masks[row] for row in rows]))
        return {"pixels": torch.from_numpy(np.stack(pixels)), "targets": targets, "problems": problems}

    def _boxes(self, row: int) -> dict[str, Tensor]:
        objects = self.data.targets[row]
        single, scale = objects.iscrowd == 0, np.tile(np.divide(self.size[::-1], objects.geometry.size), 2)
        boxes = torch.from_numpy(objects.boxes[single] * scale).float()
        return {"boxes": boxes, "labels": torch.from_numpy(objects.labels[single])}

    def validation_plan(self, batch_size: int) -> list[range]:
        return [range(len(self.data))[start : start + batch_size] for start in range(0, len(self.data), batch_size)]

    def of_validation(self, rows: Sequence[int]) -> Batch:
        """`truths` are in the original images' pixels. `given` is what a model's `predict` takes beside them."""
        found, pixels, problems = readable_pixels(self._pixels, rows)
        targets = [self.data.targets[row] for row in found]
        truths = [self.data.mask(row) for row in found] if self.data.task == "segmentation" else targets
        given = []
        if self.data.task in ("detection", "segmentation"):
            given = [target.geometry.size for target in targets]
        elif self.data.task == "vqa" and targets:
            given = self.tokenizer([target.text for target in targets])
        return {"pixels": pixels, "truths": truths, "given": given, "problems": problems}


class ResizedMask:
    def __init__(self, data: Annotated) -> None:
        self.data = data

    def __call__(self, row: int, size: tuple[int, int]) -> np.ndarray:
        return np.asarray(Image.fromarray(self.data.mask(row)).resize(size[::-1], Image.Resampling.NEAREST))[None]


def augment(task: str, pixels: Tensor, targets: Any, views: Tensor) -> tuple[Tensor, Any]:
    if task == "segmentation":
        targets = apply_views(targets, views, "nearest")
    elif task == "detection":
        moved = []
        for target, view in zip(targets, views, strict=True):
            boxes, visible = move_boxes(target["boxes"], view, pixels.shape[2:])
            kept = visible >= MIN_VISIBLE_SHARE
            moved.append({"boxes": boxes[kept], "labels": target["labels"][kept]})
        targets = moved
    return apply_views(pixels, views), targets
