"""Masks that are pictures, and what a set of them shows about the meaning of their values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import ImageOps

from queuepretrain.data.annotations.geometry import Geometry
from queuepretrain.data.annotations.legends import Colour, Legend
from queuepretrain.data.images import opened, reading_errors
from queuepretrain.data.refs import ImageFile, open_bytes
from queuepretrain.errors import ImageError, UserError

WHITE, CUT = 255, 128
JPEG_NOISE = 32  # how far JPEG may move a flat area's value, or a grey pixel's channels apart
MASKS_EXAMINED = 200
PIXELS_AT_ONCE = 2**21


def value_counts(mask: np.ndarray, length: int) -> np.ndarray:
    """As np.bincount, which would first copy the whole mask at 8 bytes a pixel. Every value is below `length`."""
    rows = max(1, PIXELS_AT_ONCE // max(1, mask.shape[1]))
    counts = np.zeros(length, np.int64)
    for top in range(0, len(mask), rows):
        counts += np.bincount(mask[top : top + rows].ravel(), minlength=length)
    return counts


@dataclass(frozen=True)
class MaskFile:
    file: ImageFile
    geometry: Geometry
    legend: Legend | None = None

    def digest(self) -> bytes:
        with open_bytes(self.file) as file:
            return file.read()

    def values(self) -> np.ndarray:
        return self.read()[0]

    def read(self) -> tuple[np.ndarray, bool]:
        """uint16 [height, width], and whether the file is a JPEG."""
        try:
            with reading_errors(self.file), opened(self.file) as image:
                is_jpeg = image.format in ("JPEG", "MPO")
                mask = np.asarray(ImageOps.exif_transpose(image))
        except ImageError as error:  # unlike a bad image, a bad mask is never skipped
            raise UserError(str(error)) from None
        if mask.ndim == 3:
            mask = self._one_channel(mask, is_jpeg)
        values = mask.astype(np.uint16)
        if mask.dtype.kind in "if" and (values != mask).any():
            raise UserError(f"{self.file}: a mask's values must be whole numbers from 0 to 65535")
        if self.legend and self.legend.renumbering:
            table = np.arange(2**16, dtype=np.uint16)
            table[list(self.legend.renumbering)] = list(self.legend.renumbering.values())
            values = table[values]
        return self.geometry.upright_mask(values, self.file), is_jpeg

    def _one_channel(self, mask: np.ndarray, is_jpeg: bool) -> np.ndarray:
        if mask.shape[2] < 3:
            return mask[..., 0]
        if self.legend and self.legend.colours:
            return self._values_of_colours(mask[..., :3], self.legend.colours)
        red, others = mask[..., :1], mask[..., 1:3].astype(np.int16)
        tints = others - red
        if np.abs(tints).max() > (JPEG_NOISE if is_jpeg else 0):
            raise UserError(
                f"{self.file} is a colour picture: save masks as index or palette PNGs, or list the colours in a "
                "labelmap.txt"
            )
        return mask[..., 0]

    def _values_of_colours(self, pixels: np.ndarray, colours: dict[Colour, int]) -> np.ndarray:
        packed, places = np.unique(pixels @ np.array([2**16, 2**8, 1]), return_inverse=True)
        present = [(number >> 16, number >> 8 & 255, number & 255) for number in packed.tolist()]
        if unknown := [colour for colour in present if colour not in colours]:
            if (pixels == pixels[..., :1]).all() and pixels.max() < len(colours):  # values, saved as RGB
                return pixels[..., 0]
            raise UserError(f"{self.file}: the colour {unknown[0]} is not in the set's list of colours")
        return np.array([colours[colour] for colour in present], np.uint16)[places].reshape(pixels.shape[:2])


class Census:
    """Every mask is read at the start, so that a wrong one does not stop a run later."""

    def __init__(self, masks: Sequence[MaskFile]) -> None:
        self.pixels = np.zeros(2**16, np.int64)  # with each value
        self.first_with: dict[int, ImageFile] = {}
        self.jpeg: ImageFile | None = None
        self.white_meets_another = False  # in one mask, beside 0
        self._with_greys: list[MaskFile] = []
        for mask in masks:
            values, is_jpeg = mask.read()
            counts = value_counts(values, int(values.max()) + 1)
            self.pixels[: len(counts)] += counts
            present = np.flatnonzero(counts).tolist()
            for value in present:
                self.first_with.setdefault(value, mask.file)
            if set(present) - {0, WHITE}:
                self._with_greys.append(mask)
                self.white_meets_another |= WHITE in present
            if is_jpeg:
                self.jpeg = mask.file

    @property
    def values(self) -> list[int]:
        return sorted(self.first_with)

    def is_black_and_white(self) -> bool:
        """Whether the other values are only soft edges, JPEG's noise or stray pixels. A class would fill areas."""
        greys = [value for value in self.values if value not in (0, WHITE)]
        if not greys:
            return self.values == [0, WHITE]
        if self.values[-1] > WHITE:
            return False
        if self.jpeg:
            bright = self.pixels[WHITE - JPEG_NOISE :].sum()
            return bool(bright > 0 and self._filled(JPEG_NOISE, WHITE - JPEG_NOISE) < 0.05 * bright)
        if not self.pixels[WHITE]:
            return False
        if greys[0] > WHITE - JPEG_NOISE:
            return True
        grey_pixels = self.pixels[greys].sum()
        are_few = grey_pixels < 0.01 * self.pixels[WHITE]
        form_a_ramp = len(greys) > 2 and greys[-1] >= CUT
        return bool((are_few or form_a_ramp) and self._filled(1, WHITE) < 0.25 * grey_pixels)

    def _filled(self, low: int, high: int) -> float:
        """About how many pixels have a value in this range, and begin a 3 by 3 square of that value."""
        examined = self._with_greys[:: len(self._with_greys) // MASKS_EXAMINED + 1]
        filled = 0
        for mask in examined:
            values = mask.values()
            across = (values[:, :-2] == values[:, 1:-1]) & (values[:, :-2] == values[:, 2:])
            corner = values[:-2, :-2]
            flat = across[:-2] & across[1:-1] & across[2:] & (corner == values[1:-1, :-2]) & (corner == values[2:, :-2])
            filled += int((flat & (corner >= low) & (corner < high)).sum())
        return filled * len(self._with_greys) / len(examined)
