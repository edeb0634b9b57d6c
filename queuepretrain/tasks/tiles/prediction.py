"""One photo's prediction, from its tiles'. Only a batch of tiles is in memory at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image

from queuepretrain.config.preprocessing import WHOLE_PICTURE
from queuepretrain.data.annotations.geometry import upright_size
from queuepretrain.data.clips import preview
from queuepretrain.data.images import ImageSource
from queuepretrain.data.preprocessing import fitted
from queuepretrain.models.heads.base import VisionModel
from queuepretrain.tasks.base import AnyTask, Size
from queuepretrain.tasks.spatial import SpatialTask
from queuepretrain.tasks.tiles.grid import Extent, Tile, check_tile_count, tiles_of


def open_photo(source: ImageSource, extent: Extent) -> Image.Image:
    check_tile_count(upright_size(source), extent, source)
    return preview(source)


def tile_pixels(piece: Image.Image, size: Size) -> np.ndarray:
    """uint8 [3, height, width]. Training's tiles and prediction's both pass through here."""
    return np.asarray(fitted(piece, size, WHOLE_PICTURE)).transpose(2, 0, 1)


def predict_in_tiles[Prediction](
    task: AnyTask, network: VisionModel[Any, Any, Prediction], photo: Image.Image, extent: Extent, batch_size: int
) -> Prediction:
    assert isinstance(task, SpatialTask)
    tiles, tower = tiles_of(photo.size, extent), network.image

    def pieces() -> Iterator[tuple[Tile, Prediction]]:
        for start in range(0, len(tiles), batch_size):
            batch = tiles[start : start + batch_size]
            pixels = torch.from_numpy(np.stack([tile_pixels(photo.crop(tile.window), tower.size) for tile in batch]))
            yield from zip(batch, network.predict(pixels.to(tower.mean.device), [extent] * len(batch)), strict=True)

    return task.join(pieces(), photo.size)
