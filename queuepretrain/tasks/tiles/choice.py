"""Whether a set needs tiles, and how large they should be."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from queuepretrain.tasks.tiles.grid import OVERLAP

# In the input's pixels. The detector's finest anchors are 8 apart, so a smaller box may hold none.
TOO_SMALL, LARGE_ENOUGH = 8, 24
LARGEST_SHARE = 2 / 3  # of the photo: a larger tile enlarges too little to be worth its cost
ROUNDING = 32


class Measures(NamedTuple):
    """Of a set's objects, in the photos' pixels."""

    typical: float
    longest: float = 0  # but for a few; 0 if an object may be cut by a tile's edge


def chosen_tile(photo_side: float, input_side: float, measure: Callable[[], Measures | None]) -> int:
    """0 unless shrinking a whole photo to the input would lose the typical object. Both sides are the long ones."""
    objects = measure() if input_side <= LARGEST_SHARE * photo_side else None
    if objects is None or objects.typical * input_side / photo_side >= TOO_SMALL:
        return 0
    side = max(input_side, input_side * objects.typical / LARGE_ENOUGH, objects.longest / OVERLAP)
    return int(np.ceil(side / ROUNDING)) * ROUNDING if side <= LARGEST_SHARE * photo_side else 0
