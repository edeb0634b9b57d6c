"""Image-to-image measures: do images of one class lie together?"""

import torch
from torch import Tensor

NEIGHBOURS = 5
MAX_ANCHORS = 5000
SCORES_AT_ONCE = 2**22
TIE = 1e-6


def neighbour_scores(vectors: Tensor, labels: Tensor) -> dict[str, float]:
    """From 0 to 1, over the anchors whose class has another image; at most 5,000 of them, evenly spread.

    `knn_accuracy`: the 5 nearest other images vote, and the nearer breaks a draw.
    `triplet_accuracy`: over all (same class, other class) pairs, the first is nearer. Ties and NaN are misses.
    """
    sizes = labels.bincount()[labels]
    anchors = ((sizes > 1) & (sizes < len(labels))).nonzero()[:, 0]
    if not len(anchors):
        return {}
    anchors = anchors[torch.linspace(0, len(anchors) - 1, min(len(anchors), MAX_ANCHORS)).long()]
    hits, ordered = 0, 0.0
    for rows in anchors.split(max(1, SCORES_AT_ONCE // len(labels))):
        same = labels[rows, None] == labels
        scores = (vectors[rows] @ vectors.T).sub_(TIE * same).nan_to_num_(nan=-2).scatter_(1, rows[:, None], -3)
        scores.masked_fill_(same & (scores == -2), -2.5)
        in_class = same.gather(1, order := scores.argsort(1, descending=True)[:, :-1])
        nearest = labels[order[:, :NEIGHBOURS]]
        winner = (nearest[:, :, None] == nearest[:, None]).sum(2).argmax(1, keepdim=True)
        hits += int(in_class.gather(1, winner).sum())
        pairs = in_class.sum(1) * (~in_class).sum(1)
        ordered += float(((in_class.cumsum(1) * ~in_class).sum(1) / pairs).sum())
    return {"knn_accuracy": hits / len(anchors), "triplet_accuracy": ordered / len(anchors)}
