"""Boxes, in the pixels of the upright image."""

from typing import NamedTuple

import numpy as np

from queuepretrain.data.annotations.class_names import ClassNames
from queuepretrain.data.annotations.geometry import Geometry
from queuepretrain.data.annotations.listings import read_listings
from queuepretrain.data.annotations.marks import Listing, MarkedImage, measured, object_classes
from queuepretrain.data.annotations.sets import Annotated, LabelSpace, Request
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError


class Objects(NamedTuple):
    boxes: np.ndarray  # [n, 4]: left, top, right, bottom
    labels: np.ndarray
    iscrowd: np.ndarray
    geometry: Geometry

    @property
    def has_target(self) -> bool:
        return not self.iscrowd.all()


def read_boxes(request: Request) -> list[Annotated[Objects]]:
    listings = read_listings(request, masks=False)
    names = ClassNames(request.space.classes or object_classes(listings, request.skips))
    parts = [_part(listing, names, request.skips) for listing in listings]
    targets = parts[0].targets
    if targets and not any(len(objects.boxes) for objects in targets):
        raise UserError(f"{request.data} has no boxes")
    if targets and not any(objects.has_target for objects in targets):
        raise UserError(f"{request.data}: every object is marked as a crowd or as difficult, so none is a target")
    if targets and all(objects.boxes.max(initial=0) <= 1 for objects in targets):
        raise UserError(f"{request.data}: every box lies within one pixel. This layout takes pixels, not shares of 1")
    return parts


def _part(listing: Listing, names: ClassNames, skips: Skips) -> Annotated[Objects]:
    found = [(entry.image, _objects(entry, geometry, names, skips)) for entry, geometry in measured(listing, skips)]
    return Annotated(LabelSpace(names.names), [image for image, _ in found], [objects for _, objects in found])


def _objects(entry: MarkedImage, geometry: Geometry, names: ClassNames, skips: Skips) -> Objects:
    drawn = np.array([item.box for item in entry.objects], np.float32).reshape(-1, 4)
    if entry.relative:
        drawn = drawn * np.tile(geometry.size, 2)
    boxes = geometry.upright_boxes(drawn, entry.frame, entry.file)
    sides = boxes[:, 2:] - boxes[:, :2]
    labels = np.array([names.index(item.name, entry.file) for item in entry.objects], np.int64)
    crowd = np.array([item.crowd for item in entry.objects], np.int64)
    real = (sides > 0).all(1)
    skips.leave_out("boxes with no area inside their image", int((~real).sum()))
    return Objects(boxes[real], labels[real], crowd[real], geometry)
