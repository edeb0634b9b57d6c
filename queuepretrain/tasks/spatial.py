"""What the tasks that say where things are have in common: they follow each image's own shape, or work on tiles."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from queuepretrain.config.finetuning import EncoderConfig, FinetuneConfig
from queuepretrain.data.annotations.geometry import Geometry, upright_size
from queuepretrain.data.annotations.sets import Annotated
from queuepretrain.data.history import format_1_digest
from queuepretrain.data.images import ImageSource
from queuepretrain.models.description import FinetunedDescription
from queuepretrain.tasks.base import Size, VisionTask, rounded
from queuepretrain.tasks.tiles.choice import Measures, chosen_tile
from queuepretrain.tasks.tiles.grid import Extent, Region, Tile, check_tile_count, tile_extent, tiles_to_cover

if TYPE_CHECKING:
    from queuepretrain.data.tokenizer import Tokenizer
    from queuepretrain.models.towers.image import ImageTower

SHORTEST_LONG_SIDE, LONGEST_LONG_SIDE = 256, 512
DENSE_HEAD_LR = 5e-3

Sizes = Sequence[tuple[int, int]]  # the original images' widths and heights


class OnImage(Protocol):
    @property
    def geometry(self) -> Geometry: ...


class SpatialTask[Target: OnImage, Targets, Prediction](VisionTask[Target, Targets, Sizes, Prediction]):
    coarsest_cell = 1  # of the head, in cells of the encoder's feature map
    takes_tiles = True

    def input_size(self, image: EncoderConfig, tower: ImageTower, targets: Sequence[Target]) -> Size:
        return rounded(_wanted_size(image, targets).tolist(), tower.stride * self.coarsest_cell)

    def fit(self, tower: ImageTower, config: FinetuneConfig, data: Annotated[Target]) -> FinetunedDescription:
        return super().fit(tower, config, data).changed(has_neck=not format_1_digest(config.out))

    def given_with_targets(self, targets: Sequence[Target], tokenizer: Tokenizer | None) -> Sizes:
        return [target.geometry.size for target in targets]

    def given_with_images(self, images: Sequence[ImageSource], question: str, tokenizer: Tokenizer | None) -> Sizes:
        return [upright_size(image) for image in images]

    # Tiles

    def default_tile(self, image: EncoderConfig, targets: Sequence[Target]) -> int:
        photo_side, input_side = _typical_size(targets).max(), _wanted_size(image, targets).max()
        return chosen_tile(photo_side, input_side, lambda: self.measure(targets))

    def samples(self, image: EncoderConfig, data: Annotated[Target]) -> int:
        if not image.tile:
            return len(data)
        extent = tile_extent(image.tile, image.typed_size or (1, 1))
        for file, target in zip(data.images, data.targets, strict=True):
            check_tile_count(target.geometry.size, extent, file)
        return sum(tiles_to_cover(target.geometry.size, extent) for target in data.targets)

    @abstractmethod
    def measure(self, targets: Sequence[Target]) -> Measures | None:
        """None if there is no object to measure."""

    @abstractmethod
    def landmark(self, target: Target, chance: np.random.Generator) -> np.ndarray | None:
        """The x and y of a point on one of its objects."""

    @abstractmethod
    def collate_windows(self, targets: Sequence[Target], windows: Sequence[Region], size: Size) -> Targets:
        """What lies in each target's window, as `collate` gives it for an input of `size`."""

    @abstractmethod
    def join(self, pieces: Iterable[tuple[Tile, Prediction]], photo: Extent) -> Prediction:
        """Each piece is in the pixels of its own window."""


def _typical_size(targets: Sequence[OnImage]) -> np.ndarray:
    return np.median([target.geometry.size[::-1] for target in targets], axis=0)


def _wanted_size(image: EncoderConfig, targets: Sequence[OnImage]) -> np.ndarray:
    """The input's height and width, before they are rounded to whole cells."""
    if image.typed_size:
        return np.array(image.typed_size)
    seen = np.array([image.tile] * 2) if image.tile else _typical_size(targets)
    return seen * np.clip(seen.max(), SHORTEST_LONG_SIDE, LONGEST_LONG_SIDE) / seen.max()
