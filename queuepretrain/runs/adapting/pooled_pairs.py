"""Pairs as their towers' pooled features, which the projections alone turn into vectors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from queuepretrain.runs.adapting.features import TowerFeatures

Pool = Callable[[TowerFeatures, np.ndarray], Tensor]  # TowerFeatures.at_start or TowerFeatures.now


class PooledPairs(NamedTuple):
    images: Tensor  # [distinct images, width]
    texts: Tensor
    rows: Tensor  # [n, 2], which use every one

    @classmethod
    def of(cls, sides: Sequence[TowerFeatures], rows: np.ndarray, pool: Pool) -> "PooledPairs":
        """Less the rows whose image cannot be read."""
        places, image_of = np.unique(rows[:, 0], return_inverse=True)
        images = pool(sides[0], places)
        is_readable = sides[0].readable[places]
        kept = is_readable[image_of]
        text_places, text_of = np.unique(rows[kept, 1], return_inverse=True)
        image_of = (is_readable.cumsum() - 1)[image_of[kept]]
        return cls(images[is_readable], pool(sides[1], text_places), torch.from_numpy(np.stack([image_of, text_of], 1)))

    @torch.no_grad()
    def vectors(self, sides: Sequence[TowerFeatures]) -> tuple[Tensor, Tensor, Tensor]:
        """Unit vectors by the present projections, on the CPU, and the rows."""
        image, text = (side.tower.projection for side in sides)
        device = image.weight.device
        return image(self.images.to(device)).cpu(), text(self.texts.to(device)).cpu(), self.rows
