"""Average precision, which is no sum over images, so that a resampling must weigh each guess by its image.

Q images, D guesses, T levels of strictness, R resamples.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from queuepretrain.metrics.tallies import Formula, Tally

WRONG, RIGHT, UNCOUNTED = 0, 1, -1  # what came of a guess
COCO_RECALLS = np.linspace(0, 1, 101)
WEIGHTS_AT_ONCE = 2**21


class Ranking(NamedTuple):
    """One class's guesses, surest first."""

    images: np.ndarray  # [D]
    scores: np.ndarray  # [D]
    outcomes: np.ndarray  # [T, D]
    truths: np.ndarray  # the image of each thing that there is to find

    @classmethod
    def of(cls, images: np.ndarray, scores: np.ndarray, outcomes: np.ndarray, truths: np.ndarray) -> "Ranking":
        order = np.argsort(-scores, kind="stable")
        return cls(images[order], scores[order], outcomes[:, order], truths)

    def renumbered(self, numbers: np.ndarray) -> "Ranking":
        """`numbers` [Q] has each image's new number, or -1 to leave it out."""
        images, truths = numbers[self.images], numbers[self.truths]
        kept = images >= 0
        return Ranking(images[kept], self.scores[kept], self.outcomes[:, kept], truths[truths >= 0])


Precision = Callable[[Ranking, np.ndarray], np.ndarray]  # from the images' weights [R, Q] to averages [R, T]


def coco_precision(ranking: Ranking, weights: np.ndarray) -> np.ndarray:
    """The mean, over 101 levels of recall, of the best precision at that recall or beyond."""
    counts = weights[:, ranking.images]
    seen, wanted = counts.cumsum(1), weights[:, ranking.truths].sum(1, keepdims=True)
    averages = []
    for outcomes in ranking.outcomes:
        hits, uncounted = np.flatnonzero(outcomes == RIGHT), np.flatnonzero(outcomes == UNCOUNTED)
        found = counts[:, hits].cumsum(1)
        passed_over = np.pad(counts[:, uncounted].cumsum(1), ((0, 0), (1, 0)))[:, np.searchsorted(uncounted, hits)]
        precision = found / (seen[:, hits] - passed_over).clip(min=1)
        best_from_here = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        levels_reached = np.searchsorted(COCO_RECALLS, found / wanted.clip(min=1), "right")
        averages.append((best_from_here * np.diff(levels_reached, axis=1, prepend=0)).sum(1) / len(COCO_RECALLS))
    return np.stack(averages, 1)


def plain_precision(ranking: Ranking, weights: np.ndarray) -> np.ndarray:
    """The mean of the precision at each right guess. Guesses with one score come all at once."""
    counts, hits = weights[:, ranking.images], np.flatnonzero(ranking.outcomes[0] == RIGHT)
    last_tied = np.searchsorted(-ranking.scores, -ranking.scores[hits], "right") - 1
    found = counts[:, hits].cumsum(1)[:, np.searchsorted(hits, last_tied, "right") - 1]
    precision = found / counts.cumsum(1)[:, last_tied].clip(min=1)
    return ((precision * counts[:, hits]).sum(1) / weights[:, ranking.truths].sum(1).clip(min=1))[:, None]


@dataclass(frozen=True, kw_only=True)
class RankedTally(Tally):
    """Mean average precisions, ahead of the scores that are sums. A class with nothing to find has no part in them."""

    rankings: Sequence[Ranking]  # one for each class
    precision: Precision
    levels: dict[str, slice]  # for each score, the levels of strictness that it averages

    def select(self, queries: np.ndarray | slice) -> "RankedTally":
        counts, numbers = self.counts[queries], np.full(len(self.counts), -1)
        numbers[queries] = np.arange(len(counts))
        return replace(self, counts=counts, rankings=[ranking.renumbered(numbers) for ranking in self.rankings])

    def scores(self) -> dict[str, float]:
        means = self._means(np.ones((1, len(self.counts))))
        return {name: float(mean[0]) for name, mean in means.items()} | super().scores()

    def per_class(self, names: Sequence[str]) -> dict[str, float]:
        once, named = np.ones((1, len(self.counts))), zip(names, self.rankings, strict=True)
        return {name: float(self.precision(ranking, once).mean()) for name, ranking in named if len(ranking.truths)}

    def resampler(self, cluster_of: np.ndarray) -> Formula:
        of_sums = super().resampler(cluster_of)
        return lambda times: self._means(times[:, cluster_of]) | of_sums(times)

    def _means(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        totals, classes = np.zeros((len(weights), len(self.rankings[0].outcomes))), np.zeros(len(weights))
        for ranking in self.rankings:
            if not len(ranking.truths):
                continue
            rows = max(1, WEIGHTS_AT_ONCE // max(len(ranking.images), len(ranking.truths)))
            for start in range(0, len(weights), rows):
                block = slice(start, start + rows)
                totals[block] += self.precision(ranking, weights[block])
                classes[block] += weights[block][:, ranking.truths].any(1)
        return {name: totals[:, levels].mean(1) / classes.clip(min=1) for name, levels in self.levels.items()}


def best_threshold(scores: np.ndarray, are_right: np.ndarray, wanted: int) -> float | None:
    """The one with the highest F1, halfway between the last guess kept and the first dropped. None if none is right."""
    if not are_right.any():
        return None
    order = np.argsort(-scores, kind="stable")
    falling = np.append(scores[order], 0)
    f1 = 2 * are_right[order].cumsum() / (np.arange(1, len(order) + 1) + wanted)
    last = np.where(falling[:-1] > falling[1:], f1, 0).argmax()  # no threshold parts equal scores
    return float(falling[last : last + 2].mean())
