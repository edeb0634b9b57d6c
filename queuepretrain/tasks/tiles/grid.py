"""Where a photo's tiles lie. Everything here is in the photo's own pixels, width first."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from queuepretrain.errors import ImageError

OVERLAP = 0.25  # of a tile: an object no longer than this lies whole in the tile that answers for its centre
MAX_TILES = 10_000

Extent = tuple[int, int]  # width and height


class Region(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def around(cls, point: np.ndarray, extent: Extent, photo: Extent) -> "Region":
        """Centred on `point`, as far as the photo's edges allow."""
        left, top = (point - np.divide(extent, 2)).clip(0, np.subtract(photo, extent).clip(min=0)).astype(int).tolist()
        return cls(left, top, left + extent[0], top + extent[1])

    @property
    def extent(self) -> Extent:
        return self.right - self.left, self.bottom - self.top

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def holds(self, points: np.ndarray, margin: float = 0) -> np.ndarray:
        """A flag for each of `points` [n, 2]."""
        across, down = ((points >= np.subtract(self[:2], margin)) & (points < np.add(self[2:], margin))).T
        return across & down


class Tile(NamedTuple):
    window: Region  # what the model sees; it reaches past a photo that is smaller than a tile
    core: Region  # what it answers for: the cores cover the photo once


def tile_extent(tile: int, input_size: tuple[int, int]) -> Extent:
    """It has the shape of the input, whose height comes first."""
    height, width = (max(1, round(tile * side / max(input_size))) for side in input_size)
    return width, height


def tiles_to_cover(photo: Extent, extent: Extent) -> int:
    """With no overlap."""
    return math.ceil(photo[0] / extent[0]) * math.ceil(photo[1] / extent[1])


def check_tile_count(photo: Extent, extent: Extent, name: object) -> None:
    if (count := math.prod(map(_count, photo, extent, strict=True))) > MAX_TILES:
        raise ImageError(f"{name}: it makes {count:,} tiles of {max(extent)} px, past the limit of {MAX_TILES:,}")


def tiles_of(photo: Extent, extent: Extent) -> list[Tile]:
    across, down = map(_spans, photo, extent, strict=True)
    return [
        Tile(Region(left, top, left + extent[0], top + extent[1]), Region(core_left, core_top, core_right, core_bottom))
        for (top, core_top, core_bottom), (left, core_left, core_right) in itertools.product(down, across)
    ]


def _count(length: int, side: int) -> int:
    return 1 + math.ceil(max(0, length - side) / (side * (1 - OVERLAP)))


def _spans(length: int, side: int) -> list[tuple[int, int, int]]:
    """Along one axis: where each tile starts, and where its core starts and ends."""
    starts = np.linspace(0, max(0, length - side), _count(length, side)).round().astype(int).tolist()
    seams = [0, *((first + side + second) // 2 for first, second in itertools.pairwise(starts)), length]
    return list(zip(starts, seams, seams[1:], strict=False))
