"""Scores as counts for each query. Any subset or resampling of the queries is then scored by adding up its counts.

Q queries, C counts, R resamples.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

RECALL_AT = (1, 5, 10)
WAYS = ("image_to_text", "text_to_image")

Formula = Callable[[np.ndarray], dict[str, np.ndarray]]


@dataclass(frozen=True)
class Tally:
    counts: np.ndarray  # [Q, C]
    formula: Formula  # from totals [..., C] to named scores [...], the main one first
    sizes: tuple[str, ...] = ("images",)  # what the first counts count
    best: float = 1.0  # the highest that a score can be

    def select(self, queries: np.ndarray | slice) -> "Tally":
        return Tally(self.counts[queries], self.formula, self.sizes, self.best)

    def scores(self) -> dict[str, float]:
        return {name: float(score) for name, score in self.formula(self.counts.sum(0)).items()}

    def size(self) -> dict[str, int]:
        return {name: int(self.counts[:, place].sum()) for place, name in enumerate(self.sizes)}

    def resampler(self, cluster_of: np.ndarray) -> Formula:
        """The function from how often each cluster is drawn [R, clusters] to scores [R]. `cluster_of` is [Q]."""
        sums = np.stack([np.bincount(cluster_of, column) for column in self.counts.T], 1)
        return lambda times: self.formula(times @ sums)


def recall_tally(image_ranks: np.ndarray, text_ranks: np.ndarray) -> Tally:
    """In %. The queries are the images and then the texts, each with the rank of its best right answer."""
    ranks = np.concatenate([image_ranks, text_ranks])
    is_image = np.arange(len(ranks)) < len(image_ranks)
    hits = [side & (ranks <= k) for side in (is_image, ~is_image) for k in RECALL_AT]
    return Tally(np.stack([is_image, ~is_image, *hits], 1), _recalls, ("images", "texts"), 100.0)


def _recalls(totals: np.ndarray) -> dict[str, np.ndarray]:
    recalls = 100 * (totals[..., 2:] / totals[..., :2].repeat(len(RECALL_AT), -1))
    names = [f"{way}_R@{k}" for way in WAYS for k in RECALL_AT]
    return {"mean_recall": recalls.mean(-1)} | {name: recalls[..., place] for place, name in enumerate(names)}


def share_tally(hits: dict[str, np.ndarray]) -> Tally:
    """Each score is the share of its flags [Q] that are set."""

    def shares(totals: np.ndarray) -> dict[str, np.ndarray]:
        return {name: totals[..., place] / totals[..., 0] for place, name in enumerate(hits, 1)}

    flags = np.stack(list(hits.values()), 1)
    return Tally(np.concatenate([np.ones((len(flags), 1), bool), flags], 1), shares)


def overlap_tally(overlaps: np.ndarray, unions: np.ndarray, pixels: np.ndarray) -> Tally:
    """For each image: each class's pixels in both masks and in either [Q, classes], and all its scored pixels [Q]."""
    return Tally(np.column_stack([np.ones_like(pixels), pixels, overlaps, unions]), _overlaps)


def _overlaps(totals: np.ndarray) -> dict[str, np.ndarray]:
    overlaps, unions = np.split(totals[..., 2:], 2, -1)
    present = (unions > 0).sum(-1)
    return {
        "miou": (overlaps / unions.clip(min=1)).sum(-1) / np.maximum(present, 1),
        "pixel_accuracy": overlaps.sum(-1) / np.maximum(totals[..., 1], 1),
    }


def finding_tally(right: np.ndarray, wrong: np.ndarray, missed: np.ndarray, exact: bool = False) -> Tally:
    """From each image's counts of labels or boxes [Q]. With `exact`, also the share of images with no mistake."""

    def scores(totals: np.ndarray) -> dict[str, np.ndarray]:
        images, hits, given, wanted, faultless = np.moveaxis(totals, -1, 0)
        return {
            "f1": 2 * hits / np.maximum(given + wanted, 1),
            "precision": hits / np.maximum(given, 1),
            "recall": hits / np.maximum(wanted, 1),
        } | ({"exact_match": faultless / images} if exact else {})

    counts = [np.ones_like(right), right, right + wrong, right + missed, wrong + missed == 0]
    return Tally(np.column_stack(counts), scores)
