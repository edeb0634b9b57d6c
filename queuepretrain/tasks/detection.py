"""A box and a label for each object."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from queuepretrain.config.finetuning import USUAL_MAX_DETECTIONS, FinetuneConfig
from queuepretrain.data.annotations.boxes import Objects, read_boxes
from queuepretrain.data.annotations.sets import Annotated, Request
from queuepretrain.models.description import FinetunedDescription
from queuepretrain.tasks.base import Defaults, Feed, Result, Size
from queuepretrain.tasks.spatial import SpatialTask

if TYPE_CHECKING:
    from torch import Tensor

    from queuepretrain.metrics.vision import BoxScorer
    from queuepretrain.models.heads.detector import Boxes, Detector
    from queuepretrain.models.towers.image import ImageTower

MIN_VISIBLE_SHARE = 0.25  # of a box that a crop cuts
DETECTIONS_AN_OBJECT = 2  # room for wrong guesses, and for busier images than training saw


class Detection(SpatialTask[Objects, "list[Boxes]", "Boxes"]):
    defaults = Defaults(batch_size=4, epochs=15)
    main_score = "map"
    fewest_classes = 1
    coarsest_cell = 2

    def read(self, request: Request) -> list[Annotated[Objects]]:
        return read_boxes(request)

    def digest(self, target: Objects) -> bytes:
        return self.format_1_digest(target) + target.iscrowd.tobytes()

    def format_1_digest(self, target: Objects) -> bytes:
        return target.boxes.tobytes() + target.labels.tobytes() + b","

    def may_hold_out(self, targets: Sequence[Objects], held: np.ndarray) -> np.ndarray:
        """Not the only images with objects."""
        has_target = np.array([objects.has_target for objects in targets])
        return held if has_target[~held].any() else held & ~has_target

    def collate(self, targets: Sequence[Objects], feed: Feed) -> Callable[[Sequence[int]], list[Boxes]]:
        return partial(_resized_boxes, targets, feed.size)

    def augment(self, targets: list[Boxes], views: Tensor, size: Size) -> list[Boxes]:
        from queuepretrain.data.batching.augment import move_boxes

        moved = []
        for target, view in zip(targets, views, strict=True):
            boxes, visible = move_boxes(target["boxes"], view, size)
            kept = visible >= MIN_VISIBLE_SHARE
            moved.append({"boxes": boxes[kept], "labels": target["labels"][kept]})
        return moved

    def build(self, tower: ImageTower, description: FinetunedDescription) -> Detector:
        from queuepretrain.models.heads.detector import Detector

        return Detector(tower, len(description.classes), description.max_detections)

    def fit(self, tower: ImageTower, config: FinetuneConfig, data: Annotated[Objects]) -> FinetunedDescription:
        return super().fit(tower, config, data).changed(max_detections=max_detections(data.targets))

    def truth(self, target: Objects) -> dict[str, np.ndarray]:
        return {"boxes": target.boxes, "labels": target.labels, "iscrowd": target.iscrowd, "area": target.area}

    def scorer(self, classes: Sequence[str]) -> BoxScorer:
        from queuepretrain.metrics.vision import BoxScorer

        return BoxScorer(classes)

    def describe(self, prediction: Boxes, description: FinetunedDescription, min_score: float) -> Result:
        found = zip(*(prediction[key].tolist() for key in ("labels", "scores", "boxes")), strict=True)
        objects = [
            {"label": description.classes[label], "score": score, "box": box}
            for label, score, box in found
            if score >= min_score
        ]
        return {"objects": objects}


def max_detections(targets: Sequence[Objects]) -> int:
    """COCO's limit wherever it holds every image's objects, so that scores compare with published ones."""
    most = max(len(target.boxes) for target in targets)
    return USUAL_MAX_DETECTIONS if most <= USUAL_MAX_DETECTIONS else DETECTIONS_AN_OBJECT * most


def _resized_boxes(targets: Sequence[Objects], size: Size, rows: Sequence[int]) -> list[Boxes]:
    import torch

    batch = []
    for row in rows:
        objects = targets[row]
        single = objects.iscrowd == 0
        scale = np.tile(np.divide(size[::-1], objects.geometry.size), 2)
        boxes = torch.from_numpy(objects.boxes[single] * scale).float()
        batch.append({"boxes": boxes, "labels": torch.from_numpy(objects.labels[single])})
    return batch
