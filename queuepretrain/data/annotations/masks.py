"""Segmentation masks, from index or palette PNGs and from COCO outlines."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageOps

from queuepretrain.config.finetuning import IGNORED
from queuepretrain.data.annotations.geometry import Geometry
from queuepretrain.data.images import find_images, opened, reading_errors
from queuepretrain.errors import ImageError, UserError

MAX_CLASSES = 255
MASK_FOLDERS = ("masks", "annotations", "labels")


@dataclass(frozen=True)
class MaskFile:
    file: str
    geometry: Geometry

    def digest(self) -> bytes:
        return Path(self.file).read_bytes()

    def values(self) -> np.ndarray:
        try:
            with reading_errors(self.file), opened(self.file) as image:
                mask = np.asarray(ImageOps.exif_transpose(image))
        except ImageError as error:  # unlike a bad image, a bad mask is never skipped
            raise UserError(str(error)) from None
        if mask.ndim == 3:
            if mask.shape[2] > 2 and (mask[..., :3] != mask[..., :1]).any():
                raise UserError(f"{self.file} is a colour picture: save masks as index or palette PNGs")
            mask = mask[..., 0]
        return self.geometry.upright_mask(mask.astype(np.uint16), self.file)


@dataclass(frozen=True)
class Outlines:
    file: str
    geometry: Geometry
    frame: tuple[int, int]
    shapes: list[tuple[int, Any]]  # a value and its COCO polygons or run lengths, in the order of painting

    def digest(self) -> bytes:
        return repr(self.shapes).encode()

    def values(self) -> np.ndarray:
        from faster_coco_eval.core import mask as run_lengths

        width, height = self.frame
        mask = np.zeros((height, width), np.uint16)
        for value, shape in self.shapes:
            if isinstance(shape, list):
                polygons = [polygon for polygon in shape if len(polygon) >= 6]
                shape = polygons and run_lengths.merge(run_lengths.frPyObjects(polygons, height, width))
            elif isinstance(shape["counts"], list):
                shape = run_lengths.frPyObjects(shape, height, width)
            if shape:
                mask[run_lengths.decode(shape) > 0] = value
        return self.geometry.upright_mask(mask, self.file)


def pair_with_masks(folder: Path) -> list[tuple[str, str]]:
    """Each file under images/ with the one of the same name under masks/."""
    parts = {path.name.lower(): path for path in folder.iterdir() if path.is_dir()} if folder.is_dir() else {}
    masks = next((parts[name] for name in MASK_FOLDERS if name in parts), None)
    if "images" not in parts or masks is None:
        raise UserError(f"{folder} must hold images/ and masks/, or be a COCO .json with polygons")
    by_name = {path.relative_to(masks).with_suffix(""): path for path in find_images(masks)}
    pairs = []
    for image in find_images(parts["images"]):
        name = image.relative_to(parts["images"]).with_suffix("")
        mask = by_name.get(name) or by_name.get(name.with_name(f"{name.name}_mask"))
        if mask is None:
            raise UserError(f"{image} has no mask: expected {masks / name}.png")
        if mask.suffix.lower() in (".jpg", ".jpeg"):
            raise UserError(f"{mask}: JPEG changes a mask's values; save masks as PNG")
        pairs.append((str(image.absolute()), str(mask.absolute())))
    return pairs


@dataclass(frozen=True)
class ClassMask:
    drawing: MaskFile | Outlines
    values: list[int]
    ignored: int | None

    @property
    def geometry(self) -> Geometry:
        return self.drawing.geometry

    def indices(self) -> np.ndarray:
        return class_indices(self.drawing, self.values, self.ignored)


def class_indices(mask: MaskFile | Outlines, values: list[int], ignore_index: int | None) -> np.ndarray:
    """uint8 [height, width]: each pixel's place in `values`, or IGNORED."""
    table = np.full(2**16, -1, np.int16)
    table[values] = np.arange(len(values))
    if ignore_index is not None:
        table[ignore_index] = IGNORED
    raw = mask.values()
    indices = table[raw]
    if indices.min() < 0:
        raise UserError(f"{mask.file}: unknown label {raw[indices < 0][0]}. If it marks void, set data.ignore_index")
    return indices.astype(np.uint8)
