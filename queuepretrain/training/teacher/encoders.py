"""What the teacher makes of images and of texts, as rows for the feature cache."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from queuepretrain.data.batching.augment import apply_views
from queuepretrain.data.pairs import taken
from queuepretrain.models.running import Inference
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.tower import Tower
from queuepretrain.training.frozen.readers import ImageReader, Reader, pooled_batches, pooled_mark
from queuepretrain.training.frozen.states import States, items_a_batch
from queuepretrain.training.teacher.views import StoredViews

MOST_ENLARGEMENT = 2.0  # of a picture that is about to be cropped


class WholeItems:
    """Texts, or images as the teacher's own library would prepare them."""

    rows_an_item = 1

    def __init__(self, side: str, tower: Tower, reader: Reader, dtype: torch.dtype) -> None:
        self.side, self.tower, self.reader, self.inference = side, tower, reader, Inference(tower.device, dtype)
        self.mark = pooled_mark(tower, reader, dtype)
        self.states: States | None = None

    @property
    def item_bytes(self) -> int:
        return 4 * self.rows_an_item * self.tower.width

    def look_for_states(self, folder: Path) -> None:
        """A model that was adapted to these items left the states under its trained blocks."""
        self.states = States.highest_stored(folder, self.tower, self.reader, self.inference.dtype)

    def encode(self, items: Sequence[Any], keys: Sequence[bytes]) -> Iterator[tuple[list[int], np.ndarray]]:
        """Places in `items`, and their rows."""
        has_states = self.states.file.has(keys) if self.states else np.zeros(len(keys), bool)
        stored, rest = np.flatnonzero(has_states), np.flatnonzero(~has_states)
        count = items_a_batch(self.tower.device)
        for places in (stored[start : start + count] for start in range(0, len(stored), count)):
            assert self.states
            with self.inference():
                pooled = self.states.pooled(self.tower, taken(keys, places))
            yield places.tolist(), pooled.float().cpu().numpy()
        for done, pooled in pooled_batches(self.tower, self.reader, taken(items, rest), self.inference):
            yield rest[done].tolist(), pooled.numpy()


class ViewedImages(WholeItems):
    """Images framed as the student will see them, in each stored view."""

    tower: ImageTower

    def __init__(
        self,
        reader: ImageReader,
        dtype: torch.dtype,
        student: ImageTower,
        views: StoredViews,
    ) -> None:
        tower, enlargement = reader.tower, min(views.min_crop**-0.5, MOST_ENLARGEMENT)
        reader.size = round(tower.size[0] * enlargement), round(tower.size[1] * enlargement)
        reader.preprocessing, reader.passes = student.preprocessing, reader.passes * views.number
        reader.facts = (reader.facts, student.preprocessing.model_dump_json(), tuple(views))
        super().__init__("image", tower, reader, dtype)
        self.views, self.rows_an_item = views, views.number

    def encode(self, items: Sequence[Any], keys: Sequence[bytes]) -> Iterator[tuple[list[int], np.ndarray]]:
        for places, (pixels,), _ in self.reader.batches(items):
            viewed = self._viewed(pixels.to(self.tower.device), [keys[place] for place in places])
            with self.inference():
                pooled = self.tower.pooled(viewed).float()
            yield places, pooled.reshape(len(places), -1).cpu().numpy()

    def _viewed(self, pixels: Tensor, keys: Sequence[bytes]) -> Tensor:
        """[n * views, channels, height, width], with an image's views together."""
        count = self.views.number
        maps = self.views.maps([key for key in keys for _ in range(count)], list(range(count)) * len(keys))
        viewed = apply_views(pixels.repeat_interleave(count, 0), maps.to(pixels.device))
        return functional.interpolate(viewed, self.tower.size, mode="bilinear", antialias=True)
