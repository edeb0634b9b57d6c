"""One linear map on each side's vectors, fitted in large batches on the starting model's cached features.

A map is held as its `change` [D, D] from the identity.
"""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.objectives.pair_loss import not_negatives
from queuepretrain.runs.adapting.choice import Merit
from queuepretrain.runs.adapting.encoded import EncodedData
from queuepretrain.runs.adapting.pooled_pairs import PooledPairs

log = logging.getLogger(__name__)

LENGTHS = (30, 100, 300, 1000)  # steps
BLENDS = (1.0, 0.7, 0.4)  # the map's share, beside the identity
BATCH, RATE = 512, 1e-3
MOST_EPOCHS = 50
ANY_DIRECTION, EVERYDAY_DIRECTIONS = 1e-3, 3.0  # what the guard charges for a squared change
LEFT_OUT = -60.0  # a logit; far lower ones make the exponential slow


def fit_maps(data: EncodedData, held: PooledPairs, config: PretrainConfig) -> None:
    """Fold into the projections the length and blend that do best on `held`, which may be no map at all."""
    projections = [side.tower.projection for side in data.sides]
    device = projections[0].weight.device
    images, texts, rows = (part.to(device) for part in data.map_pairs().vectors(data.sides))
    with torch.no_grad():
        charges = _charges(projections[1](data.everyday_features().to(device)), config.adapt.guard)
    trains = [projection.weight.requires_grad for projection in projections]
    held_images, held_texts, held_rows = held.vectors(data.sides)

    def merit(changes: Sequence[Tensor], share: float) -> float:
        image, text = _mapped(held_images, share * changes[0]), _mapped(held_texts, share * changes[1])
        return Merit.of(image, text, held_rows).mean

    best = [torch.zeros_like(charge, device="cpu") for charge in charges]
    best_merit, name = merit(best, 0), "none helps"
    longest = max(LENGTHS[0], MOST_EPOCHS * len(rows) / min(BATCH, len(rows)))
    for steps in (steps for steps in LENGTHS if steps <= longest):
        changes = _fitted((images, texts), rows, charges, trains, steps, config)
        found, share = max((merit(changes, share), share) for share in BLENDS)
        if found <= best_merit:  # longer fits would only do worse
            break
        best, best_merit, name = [share * change for change in changes], found, f"{steps} steps, at {share:.0%}"
    log.info("maps on %d pairs: %s", len(rows), name)
    for projection, change in zip(projections, best, strict=True):
        projection.weight.data += change.to(device) @ projection.weight.data


def _mapped(vectors: Tensor, change: Tensor) -> Tensor:
    return functional.normalize(vectors + vectors @ change.T, dim=1)


def _charges(everyday: Tensor, guard: float) -> list[Tensor]:
    """For each side a matrix C [D, D]: the guard adds trace(change C change') to the loss.

    For texts that is how far the `everyday` ones move. There are no everyday images, so the directions in which those
    texts differ stand in for theirs.
    """
    identity = torch.eye(everyday.shape[1], device=everyday.device)
    sides = everyday - everyday.mean(0), everyday
    moments = [side.T @ side / side.square().sum().clamp(min=1e-12) for side in sides]
    return [guard * (ANY_DIRECTION * identity + EVERYDAY_DIRECTIONS * moment) for moment in moments]


def _fitted(
    vectors: Sequence[Tensor],
    rows: Tensor,
    charges: Sequence[Tensor],
    trains: Sequence[bool],
    steps: int,
    config: PretrainConfig,
) -> list[Tensor]:
    """Each side's change, on the CPU."""
    changes = [nn.Parameter(torch.zeros_like(charge), flag) for charge, flag in zip(charges, trains, strict=True)]
    optimizer = torch.optim.Adam(changes, RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    draw = torch.Generator().manual_seed(config.train.seed)
    for _ in range(steps):
        ids = rows[torch.randperm(len(rows), generator=draw)[:BATCH].to(rows.device)]
        image, text = (_mapped(vectors[side][ids[:, side]], changes[side]) for side in (0, 1))
        logits = image @ text.T / config.loss.temperature
        logits = logits.masked_fill(not_negatives(ids).fill_diagonal_(False), LEFT_OUT)
        loss = -(logits.log_softmax(0) + logits.log_softmax(1)).diagonal().mean() / 2
        for change, charge in zip(changes, charges, strict=True):
            change.grad = 2 * change.data @ charge if change.requires_grad else None  # the guard's part
        loss.backward()
        optimizer.step()
        schedule.step()
    return [change.data.cpu() for change in changes]
