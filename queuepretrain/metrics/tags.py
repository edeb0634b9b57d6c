"""Scores for images that each have any number of labels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from queuepretrain.config.finetuning import EVEN_ODDS
from queuepretrain.metrics.ranking import RankedTally, Ranking, best_threshold, plain_precision
from queuepretrain.metrics.tallies import finding_tally
from queuepretrain.metrics.vision import Scores


class TagScorer:
    """With no `min_score`, it takes the best one for this data."""

    def __init__(self, classes: Sequence[str], min_score: float | None = None) -> None:
        self.classes, self._min_score = classes, min_score
        self._chances: list[Tensor] = []
        self._truths: list[Sequence[int]] = []

    def update(self, predictions: Sequence[Tensor], truths: Sequence[Sequence[int]]) -> None:
        self._chances += predictions
        self._truths += truths

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Each label's chance [images, classes], in which NaN is 0, and whether the image has it."""
        chances = torch.stack(self._chances).nan_to_num().double().numpy()
        flags = np.zeros(chances.shape, bool)
        for row, labels in enumerate(self._truths):
            flags[row, list(labels)] = True
        return chances, flags

    def min_score(self) -> float:
        if self._min_score is not None:
            return self._min_score
        chances, flags = self.arrays()
        return best_threshold(chances.ravel(), flags.ravel(), int(flags.sum())) or EVEN_ODDS

    def tally(self) -> RankedTally:
        return self._tally(self.min_score())

    def compute(self) -> Scores:
        min_score = self.min_score()
        tally = self._tally(min_score)
        return {**tally.scores(), "min_score": min_score, "per_class": tally.per_class(self.classes)}

    def _tally(self, min_score: float) -> RankedTally:
        chances, flags = self.arrays()
        given, images = chances >= min_score, np.arange(len(flags))
        sums = finding_tally((given & flags).sum(1), (given & ~flags).sum(1), (~given & flags).sum(1), exact=True)
        rankings = [
            Ranking.of(images, scores, has[None].astype(np.int8), images[has])
            for scores, has in zip(chances.T, flags.T, strict=True)
        ]
        levels = {"map": slice(None)}
        return RankedTally(sums.counts, sums.formula, rankings=rankings, precision=plain_precision, levels=levels)
