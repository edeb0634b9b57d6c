"""What the tasks that say where things are have in common: they follow each image's own shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from queuepretrain.config.finetuning import EncoderConfig
from queuepretrain.data.annotations.geometry import Geometry, upright_size
from queuepretrain.data.images import ImageSource
from queuepretrain.tasks.base import Prediction, Size, Targets, VisionTask, rounded

if TYPE_CHECKING:
    from queuepretrain.data.tokenizer import Tokenizer
    from queuepretrain.models.towers.image import ImageTower

SHORTEST_LONG_SIDE, LONGEST_LONG_SIDE = 256, 512

Sizes = Sequence[tuple[int, int]]  # the original images' widths and heights


class OnImage(Protocol):
    @property
    def geometry(self) -> Geometry: ...


Target = TypeVar("Target", bound=OnImage)


class SpatialTask(VisionTask[Target, Targets, Sizes, Prediction]):
    coarsest_cell = 1  # of the head, in cells of the encoder's feature map

    def input_size(self, image: EncoderConfig, tower: ImageTower, targets: Sequence[Target]) -> Size:
        step = tower.stride * self.coarsest_cell
        if image.typed_size:
            return rounded(image.typed_size, step)
        typical = np.median([target.geometry.size[::-1] for target in targets], axis=0)
        long_side = np.clip(typical.max(), SHORTEST_LONG_SIDE, LONGEST_LONG_SIDE)
        return rounded(typical * long_side / typical.max(), step)

    def given_with_targets(self, targets: Sequence[Target], tokenizer: Tokenizer | None) -> Sizes:
        return [target.geometry.size for target in targets]

    def given_with_images(self, images: Sequence[ImageSource], question: str, tokenizer: Tokenizer | None) -> Sizes:
        return [upright_size(image) for image in images]
