"""One linear map on each side's vectors, fitted in large batches on the starting model's cached features.

A map reads I numbers: the vector, then what the projection discards of the pooled features. It is held as its `change`
[D, I] from passing the vector on.
"""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.models.towers.tower import Projection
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
DISCARDED_SIZE = 0.6  # of the discarded directions' spread, beside the vectors'
LEFT_OUT = -60.0  # a logit; far lower ones make the exponential slow


def fit_maps(data: EncodedData, held: PooledPairs, config: PretrainConfig) -> None:
    """Fold into the projections the length and blend that do best on `held`, which may be no map at all."""
    projections = [side.tower.projection for side in data.sides]
    device, dim = projections[0].weight.device, len(projections[0].weight)
    pairs = data.map_pairs()
    image_inputs, text_inputs = readers = _Inputs(projections[0], pairs.images), _Inputs(projections[1], pairs.texts)
    inputs, rows = (image_inputs(pairs.images).to(device), text_inputs(pairs.texts).to(device)), pairs.rows.to(device)
    charges = _charges(text_inputs(data.everyday_features()), dim, len(image_inputs.rows), config.adapt.guard)
    trains = [projection.weight.requires_grad for projection in projections]
    held_images, held_texts = image_inputs(held.images), text_inputs(held.texts)

    def merit(changes: Sequence[Tensor], share: float) -> float:
        image, text = _mapped(held_images, share * changes[0]), _mapped(held_texts, share * changes[1])
        return Merit.of(image, text, held.rows).mean

    best = [torch.zeros(dim, len(charge)) for charge in charges]
    best_merit, name = merit(best, 0), "none helps"
    longest = max(LENGTHS[0], MOST_EPOCHS * len(rows) / min(BATCH, len(rows)))
    for steps in (steps for steps in LENGTHS if steps <= longest):
        changes = _fitted(inputs, rows, [charge.to(device) for charge in charges], trains, steps, config)
        found, share = max((merit(changes, share), share) for share in BLENDS)
        if found <= best_merit:  # longer fits would only do worse
            break
        best, best_merit, name = [share * change for change in changes], found, f"{steps} steps, at {share:.0%}"
    log.info("maps on %d pairs: %s", len(rows), name)
    for projection, reader, change in zip(projections, readers, best, strict=True):
        projection.weight.data += (change @ reader.rows).to(device)


class _Inputs:
    """From pooled features [n, width] to a map's inputs [n, I], on the CPU. `sample` sets the discarded part's size."""

    def __init__(self, projection: Projection, sample: Tensor) -> None:
        self.center, self.rows = projection.center.cpu(), projection.weight.detach().cpu().clone()
        self.dim = len(self.rows)
        discarded = torch.linalg.svd(self.rows).Vh[self.dim :]
        if len(discarded):
            kept_spread, discarded_spread = ((sample @ rows.T).var(0).sum().sqrt() for rows in (self.rows, discarded))
            self.rows = torch.cat([self.rows, discarded * DISCARDED_SIZE * kept_spread / (discarded_spread + 1e-12)])

    def __call__(self, pooled: Tensor) -> Tensor:
        inputs = (pooled - self.center) @ self.rows.T
        return inputs / inputs[:, : self.dim].norm(dim=1, keepdim=True).clamp(min=1e-12)


def _mapped(inputs: Tensor, change: Tensor) -> Tensor:
    return functional.normalize(inputs[:, : len(change)] + inputs @ change.T, dim=1)


def _charges(everyday: Tensor, dim: int, image_inputs: int, guard: float) -> list[Tensor]:
    """For each side a matrix C [I, I]: the guard adds trace(change C change') to the loss.

    For texts that is how far the `everyday` ones move. There are no everyday images, so the directions in which those
    texts' vectors differ stand in for theirs.
    """
    differences = functional.pad((everyday - everyday.mean(0))[:, :dim], (0, image_inputs - dim))
    moments = [side.T @ side / side[:, :dim].square().sum().clamp(min=1e-12) for side in (differences, everyday)]
    return [guard * (ANY_DIRECTION * torch.eye(len(moment)) + EVERYDAY_DIRECTIONS * moment) for moment in moments]


def _fitted(
    inputs: Sequence[Tensor],
    rows: Tensor,
    charges: Sequence[Tensor],
    trains: Sequence[bool],
    steps: int,
    config: PretrainConfig,
) -> list[Tensor]:
    """Each side's change, on the CPU."""
    starts = [charge.new_zeros(config.embed_dim, len(charge)) for charge in charges]
    changes = [nn.Parameter(start, flag) for start, flag in zip(starts, trains, strict=True)]
    optimizer = torch.optim.Adam(changes, RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    draw = torch.Generator().manual_seed(config.train.seed)
    for _ in range(steps):
        ids = rows[torch.randperm(len(rows), generator=draw)[:BATCH].to(rows.device)]
        image, text = (_mapped(inputs[side][ids[:, side]], changes[side]) for side in (0, 1))
        logits = image @ text.T / config.loss.temperature
        logits = logits.masked_fill(not_negatives(ids).fill_diagonal_(False), LEFT_OUT)
        loss = -(logits.log_softmax(0) + logits.log_softmax(1)).diagonal().mean() / 2
        for change, charge in zip(changes, charges, strict=True):
            change.grad = 2 * change.data @ charge if change.requires_grad else None  # the guard's part
        loss.backward()
        optimizer.step()
        schedule.step()
    return [change.data.cpu() for change in changes]
