"""A box and a label for each object."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from queuepretrain.config.finetuning import DEFAULT_MIN_SCORE, USUAL_MAX_DETECTIONS, FinetuneConfig
from queuepretrain.data.annotations.boxes import Objects, read_boxes
from queuepretrain.data.annotations.geometry import Geometry
from queuepretrain.data.annotations.sets import Annotated, Request
from queuepretrain.models.description import FinetunedDescription
from queuepretrain.tasks.base import Defaults, Feed, Result, Size
from queuepretrain.tasks.spatial import DENSE_HEAD_LR, SpatialTask
from queuepretrain.tasks.tiles.choice import Measures
from queuepretrain.tasks.tiles.grid import OVERLAP, Extent, Region, Tile, tile_extent, tiles_of

if TYPE_CHECKING:
    from torch import Tensor

    from queuepretrain.metrics.boxes import BoxScorer, TrueBoxes
    from queuepretrain.models.heads.detector import BaseDetector, Boxes
    from queuepretrain.models.towers.image import ImageTower

log = logging.getLogger(__name__)

MIN_VISIBLE_SHARE = 0.25  # of a box that a crop cuts
DETECTIONS_AN_OBJECT = 2  # room for wrong guesses, and for busier images than training saw
SEAM = 0.02  # of a tile: two tiles may disagree by this much on a box's centre, and then both keep it
USUAL_SHARE = 0.95  # of the objects


class Detection(SpatialTask[Objects, "list[Boxes]", "Boxes"]):
    defaults = Defaults(batch_size=4, epochs=15, min_crop=0.7, head_lr=DENSE_HEAD_LR)
    main_score = "map"
    usual_min_score = DEFAULT_MIN_SCORE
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
        """A box that is cropped away keeps its row, since dropping it would wait for the GPU."""
        from queuepretrain.data.batching.augment import move_boxes
        from queuepretrain.models.heads.box_loss import NO_BOX

        moved = []
        for target, view in zip(targets, views, strict=True):
            boxes, visible = move_boxes(target["boxes"], view, size)
            moved.append({"boxes": boxes, "labels": target["labels"].where(visible >= MIN_VISIBLE_SHARE, NO_BOX)})
        return moved

    def in_few_shapes(self, targets: list[Boxes]) -> list[Boxes]:
        from torch.nn.functional import pad

        from queuepretrain.models.heads.box_loss import NO_BOX

        rows = 1 << max(len(target["boxes"]) for target in targets).bit_length()
        padded = []
        for target in targets:
            spare = rows - len(target["boxes"])
            boxes, labels = pad(target["boxes"], (0, 0, 0, spare)), pad(target["labels"], (0, spare), value=NO_BOX)
            padded.append({"boxes": boxes, "labels": labels})
        return padded

    def build(self, tower: ImageTower, description: FinetunedDescription) -> BaseDetector:
        from queuepretrain.models.heads.detector import Detector
        from queuepretrain.models.heads.format_1.detector import FcosDetector

        kind = Detector if description.has_neck else FcosDetector
        return kind(tower, len(description.classes), description.max_detections)

    def fit(self, tower: ImageTower, config: FinetuneConfig, data: Annotated[Objects]) -> FinetunedDescription:
        description = super().fit(tower, config, data)
        extent = tile_extent(description.tile, tower.size) if description.tile else None
        if extent and (objects := self.measure(data.targets)) and objects.longest > OVERLAP * max(extent):
            advice = f"image.tile={objects.longest / OVERLAP:.0f} or more keeps them whole"
            log.warning(
                "objects of %.0f px are longer than the tiles' overlap, and may be found in pieces: %s",
                objects.longest,
                advice,
            )
        return description.changed(max_detections=max_detections(data.targets, extent))

    def truth(self, target: Objects) -> TrueBoxes:
        from queuepretrain.metrics.boxes import TrueBoxes

        return TrueBoxes(target.boxes, target.labels, target.iscrowd > 0)

    def scorer(self, classes: Sequence[str], min_score: float | None) -> BoxScorer:
        from queuepretrain.metrics.boxes import BoxScorer

        return BoxScorer(classes, min_score)

    def describe(self, prediction: Boxes, description: FinetunedDescription, min_score: float) -> Result:
        found = zip(*(prediction[key].tolist() for key in ("labels", "scores", "boxes")), strict=True)
        objects = [
            {"label": description.classes[label], "score": score, "box": box}
            for label, score, box in found
            if score >= min_score
        ]
        return {"objects": objects}

    def measure(self, targets: Sequence[Objects]) -> Measures | None:
        singles = [target.boxes[target.iscrowd == 0] for target in targets]
        boxes = np.concatenate(singles)
        sides = boxes[:, 2:] - boxes[:, :2]
        if not len(sides):
            return None
        return Measures(float(np.median(np.sqrt(sides.prod(1)))), float(np.quantile(sides.max(1), USUAL_SHARE)))

    def landmark(self, target: Objects, chance: np.random.Generator) -> np.ndarray | None:
        return chance.choice(centres(target.boxes[target.iscrowd == 0])) if target.has_target else None

    def collate_windows(self, targets: Sequence[Objects], windows: Sequence[Region], size: Size) -> list[Boxes]:
        return _resized_boxes(list(map(_within, targets, windows, strict=True)), size, range(len(targets)))

    def join(self, pieces: Iterable[tuple[Tile, Boxes]], photo: Extent) -> Boxes:
        import torch

        from queuepretrain.models.heads.detector import without_repeats

        kept = []
        for (window, core), found in pieces:
            boxes = (found["boxes"] + torch.tensor(window[:2] * 2)).minimum(torch.tensor(photo * 2))
            is_own = torch.from_numpy(core.holds(centres(boxes.numpy()), SEAM * max(window.extent)))
            is_own &= (boxes[:, 2:] > boxes[:, :2]).all(1)  # and not in the padding of a small photo
            kept.append({key: values[is_own] for key, values in (found | {"boxes": boxes}).items()})
        return without_repeats({key: torch.cat([found[key] for found in kept]) for key in kept[0]})


def centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def _within(objects: Objects, window: Region) -> Objects:
    """As if the window were the image."""
    moved = objects.boxes - np.array(window[:2] * 2, np.float32)
    inside = moved.clip(0, window.extent * 2)
    whole, visible = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (moved, inside))
    kept = visible >= MIN_VISIBLE_SHARE * whole
    return Objects(inside[kept], objects.labels[kept], objects.iscrowd[kept], Geometry(window.extent, 1))


def _most_in_a_tile(objects: Objects, extent: Extent) -> int:
    if len(objects.boxes) <= USUAL_MAX_DETECTIONS:
        return len(objects.boxes)
    points = centres(objects.boxes)
    return max(int(tile.window.holds(points).sum()) for tile in tiles_of(objects.geometry.size, extent))


def max_detections(targets: Sequence[Objects], tile: Extent | None) -> int:
    """COCO's limit wherever it holds every input's objects, so that scores compare with published ones."""
    most = max(_most_in_a_tile(target, tile) if tile else len(target.boxes) for target in targets)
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
