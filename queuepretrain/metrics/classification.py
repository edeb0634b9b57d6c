"""Accuracy, overall and for each class."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from queuepretrain.metrics.tallies import Tally, share_tally

SCORES_AT_ONCE = 2**22


def label_ranks(scores: Tensor, labels: Tensor) -> Tensor:
    """From 1, by `scores` [n, classes]. The earlier class wins a tie. NaN or a label of -1 has no rank."""
    rows, classes, ranks = max(1, SCORES_AT_ONCE // scores.shape[1]), torch.arange(scores.shape[1]), []
    for block, truths in zip(scores.cpu().split(rows), labels.cpu()[:, None].split(rows), strict=True):
        right = block.gather(1, truths.clamp(min=0))
        ahead = (block > right) | ((block == right) & (classes < truths))
        ranks.append(torch.where(block.isnan().any(1) | (truths[:, 0] < 0), torch.inf, ahead.sum(1) + 1))
    return torch.cat(ranks)


def label_hits(scores: Tensor, labels: Tensor) -> dict[str, np.ndarray]:
    ranks = label_ranks(scores, labels).numpy()
    return {"accuracy": ranks == 1, "top5": ranks <= 5}


def label_tally(scores: Tensor, labels: Tensor) -> Tally:
    return share_tally(label_hits(scores, labels))


def classification_scores(scores: Tensor, labels: Tensor, names: Sequence[str]) -> dict[str, Any]:
    """`scores` [n, classes]. Results run from 0 to 1; `per_class` leaves out the classes that have no sample."""
    hits, truths = label_hits(scores, labels), labels.cpu().numpy()
    right, sizes = np.bincount(truths, hits["accuracy"]), np.bincount(truths)
    per_class = {names[index]: float(right[index] / sizes[index]) for index in np.flatnonzero(sizes).tolist()}
    return {**share_tally(hits).scores(), "per_class": per_class}
