"""A ViTDet-style pyramid, built from the encoder's last feature map alone, under torchvision's FCOS."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOS, FCOSHead
from torchvision.models.detection.image_list import ImageList

from queuepretrain.models.heads.detector import BaseDetector, Boxes
from queuepretrain.models.heads.format_1.fcos_loss import fcos_loss
from queuepretrain.models.towers.image import ImageTower

WIDTH = 96


class Pyramid(nn.Module):
    """Three levels: twice the map's resolution, its own, and half."""

    out_channels = WIDTH

    def __init__(self, width: int) -> None:
        super().__init__()
        entries = (nn.ConvTranspose2d(width, WIDTH, 2, 2), nn.Conv2d(width, WIDTH, 1), nn.Conv2d(width, WIDTH, 1))
        self.levels = nn.ModuleList(nn.Sequential(entry, nn.GroupNorm(32, WIDTH), nn.GELU()) for entry in entries)

    def forward(self, features: Tensor) -> list[Tensor]:
        inputs = (features, features, functional.max_pool2d(features, 2))
        return [level(maps) for level, maps in zip(self.levels, inputs, strict=True)]


class FcosDetector(BaseDetector):
    def __init__(self, tower: ImageTower, classes: int, max_detections: int) -> None:
        super().__init__(tower, max_detections)
        strides = ((tower.stride // 2,), (tower.stride,), (tower.stride * 2,))
        anchors = AnchorGenerator(strides, ((1.0,),) * 3)
        head = FCOSHead(WIDTH, 1, classes, num_convs=2)
        self.fcos = FCOS(Pyramid(tower.map_width), classes, anchor_generator=anchors, head=head)
        # Every input has the tower's size, so the anchors are made once.
        grid = [side // tower.stride for side in tower.size]
        levels = [torch.empty(1, 1, *(int(side * scale) for side in grid)) for scale in (2, 1, 0.5)]
        self.level_sizes = [level.numel() for level in levels]
        self.register_buffer(
            "anchors", anchors(ImageList(torch.empty(1, 1, *tower.size), [tower.size]), levels)[0], False
        )

    def _outputs(self, pixels: Tensor) -> dict[str, Tensor]:
        outputs = self.fcos.head(self.fcos.backbone(self.image.feature_map(pixels)))
        return {name: output.float() for name, output in outputs.items()}

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self._outputs(pixels)
        scores = (outputs["cls_logits"].sigmoid() * outputs["bbox_ctrness"].sigmoid()).sqrt()
        return self.fcos.box_coder.decode(outputs["bbox_regression"], self.anchors), scores

    def loss(self, pixels: Tensor, targets: list[Boxes]) -> Tensor:
        outputs = self._outputs(pixels)
        with torch.autocast(pixels.device.type, enabled=False):
            return fcos_loss(outputs, self.anchors, self.level_sizes, targets)
