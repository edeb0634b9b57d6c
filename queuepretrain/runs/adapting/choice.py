"""Choosing among models on the slice of the training data that is held back for it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from queuepretrain.metrics.retrieval import first_right_ranks

STANDARD_ERRORS = 2.0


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

    def is_surely_above(self, other: "Merit") -> bool:
        """The two directions, and one image's several captions, are taken to share all their noise."""
        count = min(len(self.images), len(self.texts))
        spread = float((self.images - other.images).std() + (self.texts - other.texts).std()) / 2
        return self.mean - other.mean > STANDARD_ERRORS * spread / math.sqrt(count)
