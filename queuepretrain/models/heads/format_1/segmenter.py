"""The encoder's last feature map, fused with two convolutions on the pixels."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from queuepretrain.config.finetuning import IGNORED
from queuepretrain.models.heads.neck import convolution, resized
from queuepretrain.models.heads.segmenter import BaseSegmenter
from queuepretrain.models.towers.image import ImageTower


class OneMapSegmenter(BaseSegmenter):
    WIDTH, DETAIL_WIDTH = 64, 32

    def __init__(self, tower: ImageTower, classes: int) -> None:
        super().__init__(tower)
        self.context = convolution(tower.map_width, self.WIDTH, 1)
        self.detail = nn.Sequential(
            convolution(3, self.DETAIL_WIDTH, 3, stride=2), convolution(self.DETAIL_WIDTH, self.WIDTH, 3, stride=2)
        )
        self.fuse = nn.Sequential(convolution(self.WIDTH, self.WIDTH, 3), nn.Conv2d(self.WIDTH, classes, 1))

    def decode(self, features: Tensor, normalised: Tensor) -> Tensor:
        detail = self.detail(normalised.contiguous(memory_format=torch.channels_last))
        return self.fuse(detail + resized(self.context(features), detail.shape[2:])).float()

    def forward(self, pixels: Tensor) -> Tensor:
        return self.decode(self.image.feature_map(pixels), self.image.normalise(pixels))

    def loss(self, pixels: Tensor, targets: Tensor) -> Tensor:
        # At half size: a quarter of the work, and the random crops visit the pixels in between.
        masks = targets[:, 0, ::2, ::2].long()
        total = functional.cross_entropy(
            resized(self(pixels), masks.shape[1:]), masks, ignore_index=IGNORED, reduction="sum"
        )
        return total / (masks != IGNORED).sum().clamp(min=1)
