"""A ViTDet-style pyramid, built from the encoder's last feature map alone, under torchvision's FCOS."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOS, FCOSHead
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import batched_nms, clip_boxes_to_image

from queuepretrain.models.heads.base import Sizes, VisionModel
from queuepretrain.models.heads.fcos_loss import fcos_loss
from queuepretrain.models.towers.image import ImageTower

WIDTH = 96
MIN_SCORE, NMS_IOU = 0.05, 0.6
CANDIDATES_A_DETECTION = 10

Boxes = dict[str, Tensor]  # one image's `boxes` [n, 4] and `labels` [n], and in a prediction their `scores` [n]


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


class Detector(VisionModel[list[Boxes], Sizes, Boxes]):
    output_names = ("boxes", "scores")
    anchors: Tensor

    def __init__(self, tower: ImageTower, classes: int, max_detections: int) -> None:
        super().__init__(tower)
        self.max_detections = max_detections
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
        """Before suppression: boxes [B, anchors, 4] in the input's pixels, and scores [B, anchors, classes]."""
        outputs = self._outputs(pixels)
        scores = (outputs["cls_logits"].sigmoid() * outputs["bbox_ctrness"].sigmoid()).sqrt()
        return self.fcos.box_coder.decode(outputs["bbox_regression"], self.anchors), scores

    def loss(self, pixels: Tensor, targets: list[Boxes]) -> Tensor:
        outputs = self._outputs(pixels)
        with torch.autocast(pixels.device.type, enabled=False):
            return fcos_loss(outputs, self.anchors, self.level_sizes, targets)

    def predict(self, pixels: Tensor, sizes: Sizes) -> list[Boxes]:
        results = []
        for boxes, scores, (width, height) in zip(*self(pixels), sizes, strict=True):
            best, places = scores.flatten().topk(min(CANDIDATES_A_DETECTION * self.max_detections, scores.numel()))
            best, places = best[best > MIN_SCORE], places[best > MIN_SCORE]
            boxes = clip_boxes_to_image(boxes[places // scores.shape[1]], self.image.size)
            labels = places % scores.shape[1]
            kept = batched_nms(boxes, best, labels, NMS_IOU)[: self.max_detections]
            scale = torch.tensor([width / self.image.size[1], height / self.image.size[0]] * 2)
            results.append(
                {"boxes": boxes[kept].cpu() * scale, "scores": best[kept].cpu(), "labels": labels[kept].cpu()}
            )
        return results


def without_repeats(found: Boxes) -> Boxes:
    """Best first, and only the best of those of one class that overlap much."""
    kept = batched_nms(found["boxes"], found["scores"], found["labels"], NMS_IOU)
    return {key: values[kept] for key, values in found.items()}
