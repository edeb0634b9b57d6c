"""FCOS's loss at fixed shapes. torchvision's picks out the foreground, for which each step would wait for the GPU.

A is the anchors, and M an image's boxes. A box is held as its four distances from an anchor's centre.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from queuepretrain.models.heads.box_loss import NO_BOX

CENTRE_RADIUS = 1.5  # in anchor sizes, as are the next two
LEAST_REACH, MOST_REACH = 4, 8


def fcos_loss(
    outputs: Mapping[str, Tensor], anchors: Tensor, level_sizes: Sequence[int], targets: Sequence[Mapping[str, Tensor]]
) -> Tensor:
    """Focal, GIoU and centre-ness losses, for each foreground anchor. `outputs` are those of torchvision's head."""
    matches = [_match(anchors, level_sizes, target["boxes"], target["labels"]) for target in targets]
    labels, wanted = map(torch.stack, zip(*matches, strict=True))  # [B, A] and [B, A, 4]
    is_object, logits = labels != NO_BOX, outputs["cls_logits"]
    classes = labels[..., None] == torch.arange(logits.shape[2], device=labels.device)
    total = sigmoid_focal_loss(logits, classes.to(logits.dtype), reduction="sum")

    before, after = wanted.chunk(2, 2)
    centreness = (torch.minimum(before, after) / torch.maximum(before, after)).prod(2).sqrt()
    each = functional.binary_cross_entropy_with_logits(outputs["bbox_ctrness"][..., 0], centreness, reduction="none")
    each = each + _giou_loss(outputs["bbox_regression"], wanted)
    return (total + (each * is_object).sum()) / is_object.sum().clamp(min=1)


def _match(anchors: Tensor, level_sizes: Sequence[int], boxes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each anchor's label [A] and box [A, 4], in anchor sizes: the smallest that is near it and suits its level."""
    if not len(boxes):
        return labels.new_full((len(anchors),), NO_BOX), torch.ones_like(anchors)
    centres = (anchors[:, None, :2] + anchors[:, None, 2:]) / 2  # [A, 1, 2]
    sizes = anchors[:, 2:3] - anchors[:, :1]  # [A, 1]
    sides = torch.cat([centres - boxes[:, :2], boxes[:, 2:] - centres], 2)  # [A, M, 4]
    off_centre = (centres - (boxes[:, :2] + boxes[:, 2:]) / 2).abs().amax(2)
    least, most, reach = LEAST_REACH * sizes, MOST_REACH * sizes, sides.amax(2)
    least[: level_sizes[0]].zero_()
    most[-level_sizes[-1] :].fill_(torch.inf)
    fits = (off_centre < CENTRE_RADIUS * sizes) & (sides.amin(2) > 0) & (reach > least) & (reach < most)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1).masked_fill(labels == NO_BOX, torch.inf)
    smallest, chosen = areas.masked_fill(~fits, torch.inf).min(1)
    is_background = smallest.isinf()
    wanted = sides.gather(1, chosen[:, None, None].expand(-1, 1, 4))[:, 0] / sizes
    return labels[chosen].masked_fill(is_background, NO_BOX), wanted.masked_fill(is_background[:, None], 1)


def _giou_loss(found: Tensor, wanted: Tensor) -> Tensor:
    """Both boxes hold the anchor's centre, so their overlap and their hull are boxes of the same form."""
    overlap, hull = _area(torch.minimum(found, wanted)), _area(torch.maximum(found, wanted))
    union = _area(found) + _area(wanted) - overlap
    return 1 - overlap / union + (hull - union) / hull


def _area(sides: Tensor) -> Tensor:
    left, top, right, bottom = sides.unbind(-1)
    return (left + right) * (top + bottom)
