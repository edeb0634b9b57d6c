"""Choosing among models on the slice of the training data that is held back for it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from queuepretrain.metrics.retrieval import first_right_ranks

STANDARD_ERRORS = 2.0
STANDARD_ERRORS_OVER_CHANCE = 4.0


class Merit(NamedTuple):
    """Each query's 1 / log2(1 + rank), which moves more smoothly than recall."""

    images: Tensor
    texts: Tensor

    @classmethod
    def of(cls, images: Tensor, texts: Tensor, rows: Tensor) -> "Merit":
        """Unit vectors, and the rows [n, 2] that pair them, which use every one."""
        return cls(*(1 / torch.log2(1 + ranks.float()) for ranks in first_right_ranks(images, texts, rows)))

    @property
    def mean(self) -> float:
        return float(self.images.mean() + self.texts.mean()) / 2

    def is_surely_above(self, other: "Merit", standard_errors: float = STANDARD_ERRORS) -> bool:
        """The two directions, and one image's several captions, are taken to share all their noise."""
        count = min(len(self.images), len(self.texts))
        spread = float((self.images - other.images).std() + (self.texts - other.texts).std()) / 2
        return self.mean - other.mean > standard_errors * spread / math.sqrt(count)


def beats_chance(images: Tensor, texts: Tensor, rows: Tensor) -> bool:
    """Whether the vectors fit these rows far better than shuffled ones.

    Where captions have nothing to do with their images, every model is at chance, and a ruined one may lead by luck.
    """
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    chance = Merit.of(images, texts, torch.stack([rows[:, 0], rows[order, 1]], 1))
    return Merit.of(images, texts, rows).is_surely_above(chance, STANDARD_ERRORS_OVER_CHANCE)
