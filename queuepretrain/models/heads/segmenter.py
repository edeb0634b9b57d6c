"""A class for each pixel."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from queuepretrain.config.finetuning import IGNORED
from queuepretrain.models.heads.base import Sizes, VisionModel
from queuepretrain.models.towers.image import ImageTower

SCORES_AT_ONCE = 2**21


class Segmenter(VisionModel[Tensor, Sizes, Tensor]):
    """The encoder says what is where on a coarse grid, and two convolutions on the pixels say where it ends."""

    WIDTH, DETAIL_WIDTH = 64, 32

    def __init__(self, tower: ImageTower, classes: int) -> None:
        super().__init__(tower)
        self.context = _convolution(tower.map_width, self.WIDTH, 1)
        self.detail = nn.Sequential(
            _convolution(3, self.DETAIL_WIDTH, 3, stride=2), _convolution(self.DETAIL_WIDTH, self.WIDTH, 3, stride=2)
        )
        self.fuse = nn.Sequential(_convolution(self.WIDTH, self.WIDTH, 3), nn.Conv2d(self.WIDTH, classes, 1))

    def decode(self, features: Tensor, normalised: Tensor) -> Tensor:
        detail = self.detail(normalised.contiguous(memory_format=torch.channels_last))
        return self.fuse(detail + _resize(self.context(features), detail.shape[2:])).float()

    def forward(self, pixels: Tensor) -> Tensor:
        """[B, classes, H / 4, W / 4]."""
        return self.decode(self.image.feature_map(pixels), self.image.normalise(pixels))

    def loss(self, pixels: Tensor, targets: Tensor) -> Tensor:
        # At half size: a quarter of the work, and the random crops visit the pixels in between.
        masks = targets[:, 0, ::2, ::2].long()
        total = functional.cross_entropy(
            _resize(self(pixels), masks.shape[1:]), masks, ignore_index=IGNORED, reduction="sum"
        )
        return total / (masks != IGNORED).sum().clamp(min=1)

    def predict(self, pixels: Tensor, sizes: Sizes) -> list[Tensor]:
        return [_likeliest(logits, size).cpu() for logits, size in zip(self(pixels), sizes, strict=True)]


def _likeliest(logits: Tensor, size: tuple[int, int]) -> Tensor:
    """uint8 [height, width]. Only classes that win somewhere nearby are enlarged, a band of rows at a time."""
    (width, height), last_row = size, logits.shape[1] - 1
    candidates = logits.topk(2, dim=0).indices.unique()
    logits, classes = logits[None, candidates].contiguous(memory_format=torch.channels_last), candidates.byte()
    # Where each row of the mask lies among those of the logits, as in bilinear resizing.
    places = ((torch.arange(height) + 0.5) * (logits.shape[2] / height) - 0.5).clamp(0, last_row)
    mask, rows = classes.new_empty(height, width), max(1, SCORES_AT_ONCE // (width * len(classes)))
    for band, own in zip(mask.split(rows), places.split(rows), strict=True):
        first, last = int(own[0]), min(int(own[-1]) + 1, last_row)
        widened = _resize(logits[:, :, first : last + 1], (last + 1 - first, width))[0].permute(1, 2, 0)
        own = own.to(logits.device) - first
        above, below = own.long(), (own.long() + 1).clamp(max=last - first)
        scores = widened.index_select(0, above).lerp_(widened.index_select(0, below), own.frac()[:, None, None])
        band.copy_(classes[scores.max(2).indices])
    return mask


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    return functional.interpolate(maps, tuple(size), mode="bilinear")
