"""Boxes from three levels of the neck. Each cell of each level is an anchor, and gives one box."""

import math

import torch
from torch import Tensor, nn
from torchvision.ops import batched_nms, clip_boxes_to_image

from queuepretrain.models.heads.base import Sizes, VisionModel
from queuepretrain.models.heads.box_loss import box_loss
from queuepretrain.models.heads.neck import STRIDE, WIDTH, Context, Neck, Rarity, convolution, hidden_kernels
from queuepretrain.models.towers.image import ImageTower

MIN_SCORE, NMS_IOU = 0.05, 0.6
CANDIDATES_A_DETECTION = 10
FIRST_CHANCE = 0.01  # of each class at each anchor, before training
MOST_LOG_SIZE = 6

Boxes = dict[str, Tensor]  # one image's `boxes` [n, 4] and `labels` [n], and in a prediction their `scores` [n]


class BaseDetector(VisionModel[list[Boxes], Sizes, Boxes]):
    """`forward` gives, before suppression, boxes [B, anchors, 4] in the input's px and scores [B, anchors, classes]."""

    output_names = ("boxes", "scores")
    anchors: Tensor

    def __init__(self, tower: ImageTower, max_detections: int) -> None:
        super().__init__(tower)
        self.max_detections = max_detections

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


class Detector(BaseDetector):
    def __init__(self, tower: ImageTower, classes: int, max_detections: int) -> None:
        super().__init__(tower, max_detections)
        # A level of one cell would leave batch norm nothing to average.
        strides = [stride for stride in (STRIDE, 2 * STRIDE, 4 * STRIDE) if stride < max(tower.size)]
        self.neck, self.rarity = Neck(tower), Rarity(classes)
        self.coarser = nn.ModuleList(_CoarserLevel(tower, stride) for stride in strides[1:])
        self.branches = nn.ModuleList(_branch(classes) for _ in strides)
        self.register_buffer("anchors", torch.cat([_anchors(tower.size, stride) for stride in strides]), False)

    def _outputs(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes and logits."""
        normalised = self.image.normalise(pixels)
        maps = self.image.feature_maps(normalised)
        levels = [self.neck(normalised, maps)[1]]
        for level in self.coarser:
            levels.append(level(levels[-1], maps))
        each = [branch(level).flatten(2).mT for branch, level in zip(self.branches, levels, strict=True)]
        outputs, strides = torch.cat(each, 1).float(), self.anchors[:, 2:]
        centres = self.anchors[:, :2] + outputs[..., :2] * strides
        halves = outputs[..., 2:4].clamp(max=MOST_LOG_SIZE).exp() * strides
        return torch.cat([centres - halves, centres + halves], 2), outputs[..., 4:]

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        boxes, logits = self._outputs(pixels)
        return boxes, logits.sigmoid()

    def loss(self, pixels: Tensor, targets: list[Boxes]) -> Tensor:
        boxes, logits = self._outputs(pixels)
        labels = torch.cat([target["labels"] for target in targets])
        counts = (labels[:, None] == torch.arange(logits.shape[2], device=labels.device)).sum(0)
        with torch.autocast(pixels.device.type, enabled=False):
            return box_loss(boxes, logits, self.anchors, targets, self.rarity(counts))

    def hidden_kernels(self) -> list[nn.Parameter]:
        return hidden_kernels(self.neck, self.coarser, self.branches)


class _CoarserLevel(nn.Module):
    """From the level below. The first also reads the encoder again."""

    def __init__(self, tower: ImageTower, stride: int) -> None:
        super().__init__()
        self.down = convolution(WIDTH, WIDTH, 3, 2)
        self.context = Context(tower, stride) if stride == 2 * STRIDE else None
        self.fuse = convolution(WIDTH, WIDTH, 3) if self.context else nn.Identity()

    def forward(self, finer: Tensor, maps: list[Tensor]) -> Tensor:
        features = self.down(finer)
        return self.fuse(self.context(features, maps) if self.context else features)


def _branch(classes: int) -> nn.Module:
    """For each cell: its box's shift from the anchor and its log size, in strides; then the classes' logits."""
    last = nn.Conv2d(WIDTH, 4 + classes, 1)
    assert last.bias is not None
    nn.init.normal_(last.weight, std=0.01)
    nn.init.zeros_(last.bias[:4])
    nn.init.constant_(last.bias[4:], math.log(FIRST_CHANCE))
    return nn.Sequential(convolution(WIDTH, WIDTH, 3), convolution(WIDTH, WIDTH, 3), last)


def _anchors(size: tuple[int, int], stride: int) -> Tensor:
    """[cells, 3]: each centre's x and y, and the stride."""
    downs, acrosses = ((torch.arange(math.ceil(side / stride)) + 0.5) * stride for side in size)
    y, x = torch.meshgrid(downs, acrosses, indexing="ij")
    return torch.stack([x, y, torch.full_like(x, stride)], 2).flatten(0, 1)


def without_repeats(found: Boxes) -> Boxes:
    """Best first, and only the best of those of one class that overlap much."""
    kept = batched_nms(found["boxes"], found["scores"], found["labels"], NMS_IOU)
    return {key: values[kept] for key, values in found.items()}
