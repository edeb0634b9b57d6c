"""The crops of an image that the teacher sees. They follow from its content, so every run has the same ones."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.batching.augment import DRAWS, views_of


class StoredViews(NamedTuple):
    number: int  # for each image
    min_crop: float
    flip: bool

    @classmethod
    def of(cls, config: PretrainConfig) -> "StoredViews":
        image = config.image
        number = config.teacher.crops if image.min_crop < 1 else min(config.teacher.crops, 1 + image.flip)
        return cls(number, image.min_crop, image.flip)

    @property
    def change_images(self) -> bool:
        return self.min_crop < 1 or self.flip

    def maps(self, keys: Sequence[bytes], numbers: Sequence[int]) -> Tensor:
        """[n, 2, 3]: for each key, its view of that number. Where flips are on, every second view is mirrored."""
        digests = b"".join(xxhash.xxh3_64_digest(key, number) for key, number in zip(keys, numbers, strict=True))
        draws = torch.from_numpy((np.frombuffer(digests, np.uint8).reshape(-1, 8).T[:DRAWS] + 0.5) / 256).float()
        draws[-1] = 1 - torch.tensor(numbers) % 2
        return views_of(draws, self.min_crop, self.flip)
