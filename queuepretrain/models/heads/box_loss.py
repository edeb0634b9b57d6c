"""A detector's loss. Each box goes to the anchors that already find it best, as in TOOD (Feng and others, 2021).

A is the anchors, and M an image's boxes. Every shape is fixed, so that a step never waits for the GPU.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from queuepretrain.models.heads.neck import STRIDE

NO_BOX = -1  # a label: the box was cropped away
ANCHORS_A_BOX = 9
OVERLAP_POWER = 3  # how much more an anchor's box counts than its score, when anchors compete
LEAST_SCORE = 0.15  # wanted of a box's best anchor. At 0, a small box that nothing overlaps yet is never learned
USUAL_MASS = 3  # the sum of the scores wanted for one box
BOX_WEIGHT = 4
TINY = 1e-6


def box_loss(
    boxes: Tensor, logits: Tensor, anchors: Tensor, targets: Sequence[Mapping[str, Tensor]], rarity: Tensor
) -> Tensor:
    """Quality focal and GIoU losses. `boxes` [B, A, 4]; `logits` [B, A, classes]; `anchors` [A, 3]: x, y and stride."""
    chances = logits.sigmoid()
    with torch.no_grad():
        assigned = [
            _assign(own_boxes, own_chances, anchors, target["boxes"], target["labels"], rarity)
            for own_boxes, own_chances, target in zip(boxes, chances, targets, strict=True)
        ]
    wanted_boxes, wanted_scores, weights = map(torch.stack, zip(*assigned, strict=True))
    scoring = functional.binary_cross_entropy_with_logits(logits, wanted_scores, reduction="none")
    scoring = scoring * (chances - wanted_scores).square() * torch.where(wanted_scores > 0, weights[..., None], 1)
    shares = wanted_scores.sum(2) * weights
    placing = (1 - generalised_overlap(boxes, wanted_boxes)) * shares
    return (scoring.sum() + BOX_WEIGHT * placing.sum()) / shares.sum().clamp(min=1)


def _assign(
    found: Tensor, chances: Tensor, anchors: Tensor, boxes: Tensor, labels: Tensor, rarity: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each anchor of one image: the box [A, 4] and the scores [A, classes] wanted of it, and its weight [A]."""
    scores = torch.zeros_like(chances)
    if not len(boxes):
        return found, scores, torch.ones_like(anchors[:, 0])
    may_take = _near(anchors, boxes) & (labels != NO_BOX)[:, None]  # [M, A]
    labels = labels.clamp(min=0)
    overlaps = _overlap(found, boxes[:, None])[0] * may_take
    merits = chances.T[labels] * overlaps**OVERLAP_POWER
    best = merits.topk(min(ANCHORS_A_BOX, len(anchors)), 1).indices
    takes = torch.zeros_like(may_take).scatter_(1, best, True) & may_take
    owners = (overlaps * takes).argmax(0)  # of an anchor that several boxes chose
    takes &= torch.arange(len(boxes), device=boxes.device)[:, None] == owners

    # A box's best anchor should score the best overlap that any of them has, and the others less by their merit.
    merits, ceilings = merits * takes, LEAST_SCORE + (1 - LEAST_SCORE) * (overlaps * takes).amax(1, keepdim=True)
    wanted = merits / merits.amax(1, keepdim=True).clamp(min=1e-30) * ceilings
    weights = rarity[labels] * USUAL_MASS / (wanted.sum(1) + 0.1)  # a small box has few anchors, and counts no less
    scores.scatter_(1, labels[owners, None], wanted.amax(0)[:, None])
    return boxes[owners], scores, weights[owners]


def _near(anchors: Tensor, boxes: Tensor) -> Tensor:
    """[M, A]: the anchors within each box. One that is smaller than a cell has those next to its centre."""
    centres, reach = (boxes[:, :2] + boxes[:, 2:]) / 2, ((boxes[:, 2:] - boxes[:, :2]) / 2).clamp(min=STRIDE / 2)
    return ((anchors[:, :2] - centres[:, None]).abs() <= reach[:, None]).all(2)


def generalised_overlap(first: Tensor, second: Tensor) -> Tensor:
    """GIoU, for boxes that broadcast."""
    overlap, union = _overlap(first, second)
    hull = _area(torch.minimum(first[..., :2], second[..., :2]), torch.maximum(first[..., 2:], second[..., 2:])) + TINY
    return overlap - (hull - union) / hull


def _overlap(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """IoU, and the union's area."""
    shared = _area(torch.maximum(first[..., :2], second[..., :2]), torch.minimum(first[..., 2:], second[..., 2:]))
    union = _area(first[..., :2], first[..., 2:]) + _area(second[..., :2], second[..., 2:]) - shared + TINY
    return shared / union, union


def _area(top_left: Tensor, bottom_right: Tensor) -> Tensor:
    width, height = (bottom_right - top_left).clamp(min=0).unbind(-1)
    return width * height
