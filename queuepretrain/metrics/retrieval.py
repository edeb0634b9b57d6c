"""Recall at k and median rank, with any number of right answers for a query."""

import torch
from torch import Tensor

RECALL_AT = (1, 5, 10)
SCORES_AT_ONCE = 2**23


def retrieval_scores(images: Tensor, texts: Tensor, pairs: Tensor) -> dict[str, float]:
    """Recalls in %. `pairs` [n, 2] indexes the right answers; only the vectors that it names take part."""
    (image_ids, image_of), (text_ids, text_of) = (column.unique(return_inverse=True) for column in pairs.T)
    images = images if len(image_ids) == len(images) else images[image_ids]
    texts = texts if len(text_ids) == len(texts) else texts[text_ids]
    pairs = torch.stack([image_of, text_of], dim=1)
    ranks = {
        "image_to_text": first_right_rank(images, texts, pairs),
        "text_to_image": first_right_rank(texts, images, pairs.flip(1)),
    }
    scores = {
        f"{way}_R@{k}": 100 * float((rank <= k).double().mean()) for way, rank in ranks.items() for k in RECALL_AT
    }
    scores["mean_recall"] = sum(scores.values()) / len(scores)
    for (way, rank), candidates in zip(ranks.items(), (texts, images), strict=True):
        scores[f"{way}_median_rank"] = float(rank.clamp(max=len(candidates)).quantile(0.5))
    return scores


def first_right_rank(queries: Tensor, candidates: Tensor, pairs: Tensor) -> Tensor:
    """Rank from 1 of each query's best right answer. Ties and NaN count against the model."""
    pairs = pairs[pairs[:, 0].argsort()]
    query_of_pair = pairs[:, 0].contiguous()
    rows = max(1, SCORES_AT_ONCE // len(candidates))
    ranks = torch.empty(len(queries))
    for start in range(0, len(queries), rows):
        scores = queries[start : start + rows] @ candidates.T
        first, last = torch.searchsorted(query_of_pair, torch.tensor([start, start + rows])).tolist()
        row, column = pairs[first:last, 0] - start, pairs[first:last, 1]
        right = scores[row, column].nan_to_num(nan=-torch.inf)
        best = scores.new_full((len(scores),), -torch.inf).scatter_reduce(0, row, right, "amax")
        scores[row, column] = -torch.inf
        # The margin keeps rounding in the matmul from breaking a tie between identical vectors.
        ahead = len(candidates) - (scores < best[:, None] - 1e-6).count_nonzero(1)
        ranks[start : start + rows] = torch.where(best.isfinite(), ahead + 1, torch.inf)
    return ranks
