"""An image tower with a head for classification, detection or segmentation."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.layers import AttentionPoolLatent
from torch import Tensor, nn
from torch.nn import functional

from queuepretrain.config.finetuning import IGNORED
from queuepretrain.errors import UserError
from queuepretrain.models.towers.image import ImageTower

Sizes = Sequence[tuple[int, int]]  # the original images' widths and heights


class VisionModel(nn.Module):
    """`forward` takes pixels from 0 to 255 and gives the dense outputs that `output_names` names."""

    output_names: tuple[str, ...] = ("logits",)

    def __init__(self, tower: ImageTower) -> None:
        super().__init__()
        self.image = tower

    def pretrained_layers(self) -> list[list[nn.Parameter]]:
        """From input to output. Every other parameter is the head's."""
        return self.image.layers()

    def loss(self, pixels: Tensor, targets: Any) -> Tensor:
        raise NotImplementedError

    def predict(self, pixels: Tensor, given: Any) -> list[Any]:
        """One result for each image, on the CPU. `given` is the original images' Sizes, or the questions."""
        raise NotImplementedError


class Classifier(VisionModel):
    def __init__(self, tower: ImageTower, classes: int, pooler: str) -> None:
        super().__init__(tower)
        width = tower.width
        self.pooler = None
        if pooler == "attention":
            width = tower.map_width
            if tower.frames > 1 and width != tower.width:
                raise UserError("this architecture has layers after its pooling: use head.pooler=encoder for clips")
            heads = width // 64 if width % 64 == 0 else 1
            self.pooler = AttentionPoolLatent(width, num_heads=heads, mlp_ratio=2, norm_layer=nn.LayerNorm)
        self.linear = nn.Linear(width, classes)
        nn.init.normal_(self.linear.weight, std=0.01)

    def forward(self, pixels: Tensor) -> Tensor:
        if self.pooler:
            return self.linear(self.pooler(self.image.patch_tokens(pixels)))
        return self.linear(self.image.pooled(pixels))

    def loss(self, pixels: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(self(pixels).float(), targets, label_smoothing=0.1)

    def predict(self, pixels: Tensor, sizes: Sizes) -> list[Tensor]:
        return list(self(pixels).float().softmax(1).cpu())


class Segmenter(VisionModel):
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
    """uint8 [height, width]. Only classes that win somewhere nearby are enlarged, a few at a time."""
    candidates = logits.topk(2, dim=0).indices.unique()
    best = winner = None
    for group in candidates.split(max(1, 2**25 // (size[0] * size[1]))):
        enlarged = _resize(logits[None, group].contiguous(memory_format=torch.channels_last), size[::-1])
        score, place = enlarged[0].permute(1, 2, 0).max(2)
        if best is None or winner is None:
            best, winner = score, group[place]
        else:
            best, winner = torch.maximum(best, score), torch.where(score > best, group[place], winner)
    assert winner is not None
    return winner.byte()


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    return functional.interpolate(maps, tuple(size), mode="bilinear")
