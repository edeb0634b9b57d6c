"""Puts annotations in the frame of the upright image."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from queuepretrain.data.images import ORIENTATION_TAG, ImageSource, opened, reading_errors
from queuepretrain.errors import UserError

# What each EXIF orientation that swaps the sides does after transposing: mirror x, mirror y.
MIRRORS_AFTER_TRANSPOSE = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}
TIFF_SIZE_TAGS = (256, 257)


class Geometry(NamedTuple):
    size: tuple[int, int]  # upright width and height
    orientation: int

    @classmethod
    def of(cls, path: ImageSource) -> "Geometry":
        with reading_errors(path), opened(path) as image:
            # A PNG's `getexif` decodes the whole image to look for a late chunk, unless it has seen one.
            has_exif = image.format != "PNG" or "exif" in image.info
            orientation = image.getexif().get(ORIENTATION_TAG, 1) if has_exif else 1
            # Pillow gives a TIFF's size as it is shown, and any other file's as it is stored.
            width, height = (image.tag_v2[tag] for tag in TIFF_SIZE_TAGS) if image.format == "TIFF" else image.size
            return cls((height, width) if orientation in MIRRORS_AFTER_TRANSPOSE else (width, height), orientation)

    def is_sideways(self, frame: tuple[int, int]) -> bool:
        """Whether an annotation of this size was drawn on the stored pixels, before their EXIF rotation."""
        return self.orientation in MIRRORS_AFTER_TRANSPOSE and frame != self.size and frame[::-1] == self.size

    def upright_boxes(self, boxes: np.ndarray, frame: tuple[int, int] | None, file: object) -> np.ndarray:
        """`boxes` [n, 4] drawn on an image of size `frame`, clipped to this one."""
        size = np.array(self.size, np.float32)
        corners = boxes.reshape(-1, 2, 2)
        if frame and self.is_sideways(frame):
            corners = corners[..., ::-1]
            corners = np.where(MIRRORS_AFTER_TRANSPOSE[self.orientation], size - corners, corners)
        elif frame and frame != self.size:
            scale = size / frame
            if abs(scale[0] / scale[1] - 1) > 0.02:
                raise UserError(f"{file} describes an image of {frame} px, but the image is {self.size}")
            corners = corners * scale  # the image was resized after it was annotated
        return np.sort(corners, axis=1).clip(0, size).reshape(-1, 4).astype(np.float32)

    def check_mask_size(self, frame: tuple[int, int], file: object) -> None:
        if frame != self.size and not self.is_sideways(frame):
            raise UserError(
                f"{file}: the mask is {frame[0]}x{frame[1]}, but its image is {self.size[0]}x{self.size[1]}"
            )

    def upright_mask(self, mask: np.ndarray, file: object) -> np.ndarray:
        frame = (mask.shape[1], mask.shape[0])
        self.check_mask_size(frame, file)
        if not self.is_sideways(frame):
            return mask
        mirror_x, mirror_y = MIRRORS_AFTER_TRANSPOSE[self.orientation]
        return mask.T[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]


def upright_size(image: ImageSource) -> tuple[int, int]:
    """Width and height."""
    return ImageOps.exif_transpose(image).size if isinstance(image, Image.Image) else Geometry.of(image).size
