"""Masks that are painted from objects' polygons and run lengths."""

from dataclasses import dataclass

import numpy as np

from queuepretrain.data.annotations.geometry import Geometry
from queuepretrain.data.annotations.marks import Marked, MarkedImage, Outline

CROWD_VALUE = 65535


@dataclass(frozen=True)
class Outlines:
    file: str
    geometry: Geometry
    frame: tuple[int, int]
    shapes: list[tuple[int, Outline]]  # each with its value, in the order of painting

    @classmethod
    def of(cls, entry: MarkedImage, geometry: Geometry, values: list[int]) -> "Outlines":
        """`values` has one for each of the entry's objects. Small objects lie over large ones, and all over crowds."""
        frame = entry.frame or geometry.size
        ordered = sorted(zip(entry.objects, values, strict=True), key=lambda pair: (not pair[0].crowd, -_area(pair[0])))
        shapes = []
        for item, value in ordered:
            outline = item.outline
            if entry.relative and isinstance(outline, list):
                outline = [(np.reshape(polygon, (-1, 2)) * frame).ravel().tolist() for polygon in outline]
            if outline:
                shapes.append((CROWD_VALUE if item.crowd else value, outline))
        geometry.check_mask_size(frame, entry.file)
        return cls(entry.file, geometry, frame, shapes)

    def digest(self) -> bytes:
        return repr(self.shapes).encode()

    def values(self) -> np.ndarray:
        from faster_coco_eval.core import mask as run_lengths

        width, height = self.frame
        mask = np.zeros((height, width), np.uint16)
        for value, shape in self.shapes:
            if isinstance(shape, list):
                polygons = [polygon for polygon in shape if len(polygon) >= 6]
                if not polygons:
                    continue
                region = run_lengths.merge(run_lengths.frPyObjects(polygons, height, width))
            elif isinstance(shape["counts"], list):
                region = run_lengths.frPyObjects(shape, height, width)
            else:
                region = shape
            mask[run_lengths.decode(region) > 0] = value
        return self.geometry.upright_mask(mask, self.file)


def _area(item: Marked) -> float:
    """Its box's, in a layout that has no areas."""
    left, top, right, bottom = item.box
    return (right - left) * (bottom - top) if item.area is None else item.area
