"""One linear map on each side's vectors, fitted in large batches on the starting model's cached features."""

import logging
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.models.towers.tower import Projection
from queuepretrain.objectives.infonce import QueueInfoNCE
from queuepretrain.runs.adapting.choice import Merit
from queuepretrain.runs.adapting.encoded import EncodedData
from queuepretrain.runs.adapting.pooled_pairs import PooledPairs

log = logging.getLogger(__name__)

LENGTHS = (30, 100, 300)  # steps
BLENDS = (1.0, 0.7, 0.4)  # the map's share, beside the identity
BATCH, RATE = 512, 3e-3
DECAY = 1e-3


def fit_maps(data: EncodedData, held: PooledPairs, config: PretrainConfig) -> None:
    """Fold into the projections the length and blend that do best on `held`, which may be no map at all."""
    projections = [side.tower.projection for side in data.sides]
    device = projections[0].weight.device
    images, texts, rows = (part.to(device) for part in data.map_pairs().vectors(data.sides))
    with torch.no_grad():
        everyday = projections[1](data.everyday_features().to(device))
    held_images, held_texts, held_rows = held.vectors(data.sides)

    def merit(changes: list[Tensor]) -> float:
        return Merit.of(_mapped(held_images, changes[0]), _mapped(held_texts, changes[1]), held_rows).mean

    best = [torch.zeros(images.shape[1], images.shape[1])] * 2
    best_merit, name = merit(best), "none helps"
    for steps in LENGTHS:
        fitted = _fitted(images, texts, rows, everyday, projections, steps, config)
        tried = [(merit([share * change for change in fitted]), share) for share in BLENDS]
        found, share = max(tried)
        if found <= best_merit:  # longer fits would only do worse
            break
        best, best_merit, name = [share * change for change in fitted], found, f"{steps} steps, at {share:.0%}"
    log.info("maps on %d pairs: %s", len(rows), name)
    for projection, change in zip(projections, best, strict=True):
        projection.weight.data += change.to(device) @ projection.weight.data


def _mapped(vectors: Tensor, change: Tensor) -> Tensor:
    return functional.normalize(vectors + vectors @ change.T, dim=1)


def _fitted(
    images: Tensor,
    texts: Tensor,
    rows: Tensor,
    everyday: Tensor,
    projections: list[Projection],
    steps: int,
    config: PretrainConfig,
) -> list[Tensor]:
    """Each side's map less the identity [D, D], on the CPU."""
    dim = images.shape[1]
    changes = [nn.Parameter(images.new_zeros(dim, dim), one.weight.requires_grad) for one in projections]
    optimizer = torch.optim.Adam(changes, RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    infonce = QueueInfoNCE(dim, 0, temperature=config.loss.temperature).to(images.device)
    for ids in _batches(rows, steps, config.train.seed):
        loss = infonce(_mapped(images[ids[:, 0]], changes[0]), _mapped(texts[ids[:, 1]], changes[1]), ids)
        loss = loss + config.adapt.guard * DECAY * sum(change.square().sum() for change in changes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return [change.data.cpu() for change in changes]


def _batches(rows: Tensor, steps: int, seed: int) -> Iterator[Tensor]:
    draw = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        yield rows[torch.randperm(len(rows), generator=draw)[:BATCH].to(rows.device)]
