"""What the dense heads are built from: the encoder says what is where, and convolutions on the pixels where it ends."""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from queuepretrain.models.towers.image import ImageTower

WIDTH, DETAIL_WIDTH = 64, 32
STRIDE = 8  # px for each cell of the fused map
RARITY_POWER = 0.3


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def hidden_kernels(*parts: nn.Module) -> list[nn.Parameter]:
    """The weights of the `convolution`s in `parts`, but for the one that reads the pixels."""
    layers = [layer for part in parts for layer in part.modules() if isinstance(layer, nn.Conv2d)]
    return [weight for layer in layers if layer.bias is None and layer.in_channels > 3 for weight in layer.parameters()]


def resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    return maps if maps.shape[2:] == tuple(size) else functional.interpolate(maps, tuple(size), mode="bilinear")


class Context(nn.Module):
    """Adds the encoder's maps to a map of `stride`. A coarser map's cell fills four, each in its own way."""

    def __init__(self, tower: ImageTower, stride: int) -> None:
        super().__init__()
        self.entries = nn.ModuleList()
        for shape in tower.map_shapes:
            split = 2 if shape.stride > 1.5 * stride else 1
            self.entries.append(nn.Sequential(convolution(shape.width, WIDTH * split**2, 1), nn.PixelShuffle(split)))

    def forward(self, features: Tensor, maps: Sequence[Tensor]) -> Tensor:
        for entry, one in zip(self.entries, maps, strict=True):
            features = features + resized(entry(one), features.shape[2:])
        return features


class Neck(nn.Module):
    def __init__(self, tower: ImageTower) -> None:
        super().__init__()
        self.detail = nn.Sequential(convolution(3, 16, 3, 2), convolution(16, DETAIL_WIDTH, 3, 2))
        self.down = convolution(DETAIL_WIDTH, WIDTH, 3, 2)
        self.context = Context(tower, STRIDE)
        self.fuse = convolution(WIDTH, WIDTH, 3)

    def forward(self, normalised: Tensor, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The pixels' detail [B, DETAIL_WIDTH, H / 4, W / 4], and the fused map [B, WIDTH, H / 8, W / 8]."""
        detail = self.detail(normalised.contiguous(memory_format=torch.channels_last))
        return detail, self.fuse(self.context(self.down(detail), maps))


class Rarity(nn.Module):
    """Each class's weight in a loss, from the targets that training has met so far. The commonest has 1."""

    counts: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("counts", torch.ones(classes))

    def forward(self, counts: Tensor) -> Tensor:
        if self.training:
            counts = counts.to(self.counts.dtype, copy=True)
            if distributed.is_available() and distributed.is_initialized():
                distributed.all_reduce(counts)  # a checkpoint holds one rank's, and all resume from it
            self.counts += counts
        return (self.counts.amax() / self.counts) ** RARITY_POWER
