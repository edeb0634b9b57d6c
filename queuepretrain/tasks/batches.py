"""Batches of annotated images, for training and for scoring."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from queuepretrain.data.annotations.sets import Annotated
from queuepretrain.data.batching.order import rows_of_step
from queuepretrain.data.batching.pairs import Batch, next_readable, readable_pixels
from queuepretrain.data.batching.pixel_cache import PixelCache
from queuepretrain.data.pairs import distinct
from queuepretrain.data.skips import Problem
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.models.description import FinetunedDescription, ImageDescription
from queuepretrain.models.heads.base import VisionModel
from queuepretrain.tasks.base import AnyTask, Feed
from queuepretrain.tasks.spatial import SpatialTask
from queuepretrain.tasks.tiles.batches import TiledBatches
from queuepretrain.tasks.tiles.prediction import predict_in_tiles


class AnnotatedBatches:
    def __init__(
        self, task: AnyTask, data: Annotated[Any], image: ImageDescription, tokenizer: Tokenizer | None, cache_mb: int
    ) -> None:
        self.task, self.data, self.tokenizer, self.samples = task, data, tokenizer, len(data)
        for_targets = int(cache_mb * task.target_cache_share)
        images, self.image_of = distinct(data.images)
        self.pixels = PixelCache(images, image.size, cache_mb - for_targets, image.frames)
        self.targets_of = task.collate(data.targets, Feed(image.size, tokenizer, for_targets, len(data.classes)))

    def _pixels(self, row: int) -> np.ndarray:
        return self.pixels[self.image_of[row]]

    def of_step(self, step: int, batch_size: int, seed: int) -> Batch:
        problems: list[Problem] = []
        count = len(self.data)
        drawn = rows_of_step(step, batch_size, count, seed)
        rows, pixels = zip(*(next_readable(row, count, self._pixels, problems) for row in drawn), strict=True)
        return {"pixels": torch.from_numpy(np.stack(pixels)), "targets": self.targets_of(rows), "problems": problems}

    def validation_plan(self, batch_size: int) -> list[range]:
        rows = range(len(self.data))
        return [rows[start : start + batch_size] for start in rows[::batch_size]]

    def of_validation(self, rows: Sequence[int]) -> Batch:
        """`rows` are those whose images can be read, which may be none."""
        found, pixels, problems = readable_pixels(self._pixels, rows)
        targets = [self.data.targets[row] for row in found]
        given = self.task.given_with_targets(targets, self.tokenizer) if targets else None
        truths = [self.task.truth(target) for target in targets]
        return {"pixels": pixels, "rows": found, "truths": truths, "given": given, "problems": problems}


def batches_of(
    task: AnyTask, data: Annotated[Any], model: FinetunedDescription, tokenizer: Tokenizer | None, cache_mb: int
) -> AnnotatedBatches | TiledBatches:
    if model.tile and isinstance(task, SpatialTask):
        return TiledBatches(task, data, model.image.size, model.tile)
    return AnnotatedBatches(task, data, model.image, tokenizer, cache_mb)


def predictions_of(task: AnyTask, network: VisionModel[Any, Any, Any], batch: Batch, tiles_at_once: int) -> list[Any]:
    """One for each of a validation batch's truths."""
    if not batch["truths"]:
        return []
    if "photos" in batch:
        return [predict_in_tiles(task, network, photo, batch["extent"], tiles_at_once) for photo in batch["photos"]]
    return network.predict(batch["pixels"].to(network.image.mean.device), batch["given"])
