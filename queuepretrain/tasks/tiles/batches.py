"""Batches of tiles from random places for training, and of one whole photo for scoring."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from queuepretrain.data import remote
from queuepretrain.data.annotations.sets import Annotated
from queuepretrain.data.batching.order import rows_of_step
from queuepretrain.data.batching.pairs import Batch, next_readable
from queuepretrain.data.refs import fingerprint
from queuepretrain.data.skips import Problem
from queuepretrain.errors import ImageError
from queuepretrain.tasks.base import Size
from queuepretrain.tasks.spatial import SpatialTask
from queuepretrain.tasks.tiles.grid import Region, tile_extent, tiles_to_cover
from queuepretrain.tasks.tiles.prediction import open_photo, tile_pixels
from queuepretrain.tasks.tiles.unpacked import cut, unpacked

SHARE_ON_OBJECTS = 0.5  # where objects are few, tiles from anywhere would nearly all be empty
ROWS_AT_ONCE = 256


class TiledBatches:
    def __init__(self, task: SpatialTask[Any, Any, Any], data: Annotated[Any], size: Size, tile: int) -> None:
        self.task, self.data, self.size, self.extent = task, data, size, tile_extent(tile, size)
        counts = [tiles_to_cover(target.geometry.size, self.extent) for target in data.targets]
        self.row_of = np.repeat(np.arange(len(data)), counts)  # an epoch draws as many tiles as would cover the photo
        self.samples = len(self.row_of)
        remote.cache_folder()  # made now, so that loader workers share it

    def of_step(self, step: int, batch_size: int, seed: int) -> Batch:
        problems: list[Problem] = []
        targets, windows, pixels = [], [], []
        for place, sample in enumerate(rows_of_step(step, batch_size, self.samples, seed), step * batch_size):
            row, photo = next_readable(int(self.row_of[sample]), len(self.data), self._photo, problems)
            targets.append(self.data.targets[row])
            windows.append(self._window(targets[-1], np.random.default_rng([seed, place, 1])))
            pixels.append(tile_pixels(Image.fromarray(cut(photo, windows[-1], 0)), self.size))
        inside = self.task.collate_windows(targets, windows, self.size)
        return {"pixels": torch.from_numpy(np.stack(pixels)), "targets": inside, "problems": problems}

    def _window(self, target: Any, chance: np.random.Generator) -> Region:
        photo = target.geometry.size
        landmark = self.task.landmark(target, chance) if chance.random() < SHARE_ON_OBJECTS else None
        if landmark is None:
            return Region.around(chance.random(2) * photo, self.extent, photo)
        return Region.around(landmark + (chance.random(2) - 0.5) * self.extent, self.extent, photo)

    def _photo(self, row: int) -> np.ndarray:
        image, (width, height) = self.data.images[row], self.data.targets[row].geometry.size
        try:
            key = f"{image} {fingerprint(image)}"
        except OSError as error:
            raise ImageError(f"{image}: {error.strerror}") from None
        return unpacked(key, (height, width, 3), partial(self._bands, row))

    def _bands(self, row: int) -> Iterator[bytes]:
        photo = self._opened(row)
        for top in range(0, photo.height, ROWS_AT_ONCE):
            yield photo.crop((0, top, photo.width, min(top + ROWS_AT_ONCE, photo.height))).tobytes()

    def _opened(self, row: int) -> Image.Image:
        photo = open_photo(self.data.images[row], self.extent)
        if photo.size != self.data.targets[row].geometry.size:
            raise ImageError(f"{self.data.images[row]}: it is not of the size that its header gave")
        return photo

    def validation_plan(self, batch_size: int) -> list[range]:
        return [range(row, row + 1) for row in range(len(self.data))]

    def of_validation(self, rows: Sequence[int]) -> Batch:
        """Of one row or none."""
        try:
            photos = [self._opened(row) for row in rows]
        except ImageError as error:
            return {"rows": [], "truths": [], "problems": [str(error)]}
        truths = [self.task.truth(self.data.targets[row]) for row in rows]
        return {"photos": photos, "extent": self.extent, "rows": list(rows), "truths": truths, "problems": []}
