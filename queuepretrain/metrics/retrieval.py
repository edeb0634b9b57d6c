"""Recall at k and median rank, with any number of right answers for a query."""

import math

import torch
from torch import Tensor

from queuepretrain.metrics.tallies import WAYS, recall_tally

SCORES_AT_ONCE = 2**20


def retrieval_scores(images: Tensor, texts: Tensor, pairs: Tensor) -> dict[str, float]:
    """Recalls in %. `pairs` [n, 2] indexes the right answers; only the vectors that it names take part."""
    (image_ids, image_of), (text_ids, text_of) = (column.unique(return_inverse=True) for column in pairs.T)
    images = images if len(image_ids) == len(images) else images[image_ids]
    texts = texts if len(text_ids) == len(texts) else texts[text_ids]
    return scores_of_ranks(*first_right_ranks(images, texts, torch.stack([image_of, text_of], dim=1)))


def scores_of_ranks(image_ranks: Tensor, text_ranks: Tensor) -> dict[str, float]:
    scores = recall_tally(image_ranks.cpu().numpy(), text_ranks.cpu().numpy()).scores()
    scores["mean_recall"] = scores.pop("mean_recall")  # after those that it is the mean of
    for way, ranks, candidates in zip(WAYS, (image_ranks, text_ranks), (text_ranks, image_ranks), strict=True):
        scores[f"{way}_median_rank"] = float(ranks.clamp(max=len(candidates)).quantile(0.5))
    return scores


def first_right_ranks(images: Tensor, texts: Tensor, pairs: Tensor) -> list[Tensor]:
    """For images and for texts, the rank from 1 of each one's best right answer. Ties and NaN count against it.

    One pass over the scores, a tile at a time, serves both ways.
    """
    blocks = pairs.split(max(1, SCORES_AT_ONCE // images.shape[1]))
    right = torch.cat([(images[block[:, 0]] * texts[block[:, 1]]).sum(1) for block in blocks])
    # The margin keeps rounding in the matmul from breaking a tie between identical vectors.
    right = right.nan_to_num(nan=-torch.inf) - 1e-6
    sides = list(zip((images, texts), pairs.T, strict=True))
    best = [right.new_full((len(side),), -torch.inf).scatter_reduce(0, ids, right, "amax") for side, ids in sides]
    behind, side = [torch.zeros(len(one), dtype=torch.long) for one in best], math.isqrt(SCORES_AT_ONCE)
    for top in range(0, len(images), side):
        rows = slice(top, top + side)
        band = pairs[pairs[:, 0] // side == top // side]
        for left in range(0, len(texts), side):
            columns = slice(left, left + side)
            scores, inside = images[rows] @ texts[columns].T, band[band[:, 1] // side == left // side]
            scores[inside[:, 0] - top, inside[:, 1] - left] = -torch.inf
            flags = torch.empty_like(scores)  # summing floats is several times faster than counting booleans
            behind[0][rows] += torch.lt(scores, best[0][rows, None], out=flags).sum(1).long()
            behind[1][columns] += torch.lt(scores, best[1][columns], out=flags).sum(0).long()
    ways = zip(best, behind, (len(texts), len(images)), strict=True)
    return [torch.where(score.isfinite(), candidates - count + 1, torch.inf) for score, count, candidates in ways]
