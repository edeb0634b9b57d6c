"""A set of images with a label, boxes, a mask or a question each, and what a reader of one is asked for."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from queuepretrain.config.data import Data, ReadConfig
from queuepretrain.data.refs import ImageFile
from queuepretrain.data.skips import Skips

# The training part, with or without the set's own validation part; the part to score; or all parts as one.
Wanted = Literal["train", "train and val", "score", "whole"]


class LabelSpace(NamedTuple):
    """What a model's outputs mean. Whatever is None is taken from the data."""

    classes: list[str] | None = None
    mask_values: list[int] | None = None  # each class's value in mask files
    ignore_index: int | None = None


class Request(NamedTuple):
    """A reader answers with a list: the wanted part, and for "train and val" the validation part if there is one."""

    data: Data
    wanted: Wanted
    config: ReadConfig
    space: LabelSpace
    skips: Skips


@dataclass(frozen=True)
class Annotated[Target]:
    space: LabelSpace
    images: list[ImageFile]
    targets: list[Target]

    def __len__(self) -> int:
        return len(self.images)

    @property
    def classes(self) -> list[str]:
        return self.space.classes or []

    @property
    def image_count(self) -> int:
        """An image may have several rows."""
        return len(set(self.images))

    def select(self, keep: Iterable[bool]) -> "Annotated[Target]":
        rows = np.flatnonzero(list(keep))
        return replace(self, images=[self.images[row] for row in rows], targets=[self.targets[row] for row in rows])
