"""COCO's mAP, and precision and recall at one threshold of the score. T levels of overlap."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from queuepretrain.config.finetuning import DEFAULT_MIN_SCORE
from queuepretrain.metrics.ranking import (
    RIGHT,
    UNCOUNTED,
    WRONG,
    RankedTally,
    Ranking,
    best_threshold,
    coco_precision,
)
from queuepretrain.metrics.tallies import finding_tally
from queuepretrain.metrics.vision import Scores

OVERLAPS = np.linspace(0.5, 0.95, 10)
LEVELS = {"map": slice(None), "map_50": slice(0, 1), "map_75": slice(5, 6)}
PAIRS_AT_ONCE = 2**20
UNMATCHED = -1


class TrueBoxes(NamedTuple):
    boxes: np.ndarray  # [m, 4]
    labels: np.ndarray
    crowds: np.ndarray  # flags: any number of guesses may fall on these, and count neither way


class Judged(NamedTuple):
    """One image's guesses, surest first."""

    boxes: np.ndarray  # [n, 4]
    labels: np.ndarray
    scores: np.ndarray
    outcomes: np.ndarray  # [T, n]
    partners: np.ndarray  # [n]: the true box of each at the lowest overlap, or UNMATCHED
    truth: TrueBoxes

    def at(self, min_score: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The places of the right guesses, of the wrong ones, and of the true boxes that were missed."""
        kept = self.scores >= min_score
        right, wrong = (np.flatnonzero(kept & (self.outcomes[0] == outcome)) for outcome in (RIGHT, WRONG))
        return right, wrong, np.setdiff1d(np.flatnonzero(~self.truth.crowds), self.partners[right])

    def confusions(self, min_score: float, nothing: int) -> np.ndarray:
        """[n, 2]: a true class and the class that was found in its place. Either may be `nothing`."""
        right, wrong, missed = self.at(min_score)
        unnamed = TrueBoxes(self.truth.boxes[missed], np.zeros(len(missed), int), np.zeros(len(missed), bool))
        (mistaken,) = partners_of(self.boxes[wrong], np.zeros(len(wrong), int), unnamed, OVERLAPS[:1])
        beneath = np.append(self.truth.labels[missed], nothing)[mistaken]  # UNMATCHED is the last place
        unseen = self.truth.labels[np.delete(missed, mistaken[mistaken != UNMATCHED])]
        truths = [self.labels[right], beneath, unseen]
        guesses = [self.labels[right], self.labels[wrong], np.full(len(unseen), nothing)]
        return np.stack([np.concatenate(truths), np.concatenate(guesses)], 1)


class BoxScorer:
    """Every detection counts, since the model has already kept as many as its data calls for.

    With no `min_score`, it takes the best one for this data.
    """

    def __init__(self, classes: Sequence[str], min_score: float | None = None) -> None:
        self.classes, self._min_score = classes, min_score
        self.images: list[Judged] = []

    def update(self, predictions: Sequence[Mapping[str, Tensor]], truths: Sequence[TrueBoxes]) -> None:
        for found, truth in zip(predictions, truths, strict=True):
            order = found["scores"].argsort(descending=True, stable=True)
            boxes, labels, scores = (found[key][order].numpy() for key in ("boxes", "labels", "scores"))
            partners = partners_of(boxes, labels, truth, OVERLAPS)
            outcomes = np.append(np.where(truth.crowds, UNCOUNTED, RIGHT), WRONG).astype(np.int8)[partners]
            self.images.append(Judged(boxes, labels, scores.astype(float), outcomes, partners[0].copy(), truth))

    def min_score(self) -> float:
        if self._min_score is not None:
            return self._min_score
        scores = np.concatenate([image.scores for image in self.images])
        outcomes = np.concatenate([image.outcomes[0] for image in self.images])
        wanted, counted = sum(int((~image.truth.crowds).sum()) for image in self.images), outcomes != UNCOUNTED
        return best_threshold(scores[counted], outcomes[counted] == RIGHT, wanted) or DEFAULT_MIN_SCORE

    def tally(self) -> RankedTally:
        min_score = self.min_score()
        sums = finding_tally(*np.array([list(map(len, image.at(min_score))) for image in self.images]).T)
        return RankedTally(
            sums.counts, sums.formula, rankings=self._rankings(), precision=coco_precision, levels=LEVELS
        )

    def compute(self) -> Scores:
        tally = self.tally()
        return {**tally.scores(), "min_score": self.min_score(), "per_class": tally.per_class(self.classes)}

    def _rankings(self) -> list[Ranking]:
        images, guesses = self._by_class([image.labels for image in self.images])
        true_images, truths = self._by_class([image.truth.labels[~image.truth.crowds] for image in self.images])
        scores = np.concatenate([image.scores for image in self.images])
        outcomes = np.concatenate([image.outcomes for image in self.images], 1)
        return [
            Ranking.of(images[own], scores[own], outcomes[:, own], true_images[true])
            for own, true in zip(guesses, truths, strict=True)
        ]

    def _by_class(self, labels: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        """Of all the images' boxes end to end: each one's image, and the places of each class's."""
        joined = np.concatenate(labels)
        ends = np.bincount(joined, minlength=len(self.classes)).cumsum()
        return np.repeat(np.arange(len(labels)), list(map(len, labels))), np.split(
            np.argsort(joined, kind="stable"), ends[:-1]
        )


def partners_of(boxes: np.ndarray, labels: np.ndarray, truth: TrueBoxes, levels: np.ndarray) -> np.ndarray:
    """[T, n]. In turn, each guess takes the free box of its class that it overlaps most, or failing that a crowd."""
    partners = np.full((len(levels), len(boxes)), UNMATCHED)
    is_free = np.ones((len(levels), len(truth.boxes)), bool)
    rows = max(1, PAIRS_AT_ONCE // max(1, len(truth.boxes)))
    for start in range(0, len(boxes), rows):
        block = slice(start, start + rows)
        overlaps = _overlaps(boxes[block], truth) * (labels[block, None] == truth.labels)
        for row in np.flatnonzero((overlaps >= levels[0]).any(1)):
            near = np.flatnonzero(overlaps[row] >= levels[0])[::-1]  # COCO gives a tie to the later box
            fits = (overlaps[row, near] >= levels[:, None]) & is_free[:, near]
            matched = np.flatnonzero(fits.any(1))
            best = near[(fits[matched] * (overlaps[row, near] + ~truth.crowds[near])).argmax(1)]
            partners[matched, start + row] = best
            is_free[matched, best] = truth.crowds[best]
    return partners


def _overlaps(boxes: np.ndarray, truth: TrueBoxes) -> np.ndarray:
    """[n, m]: intersection over union, and for a crowd the share of the guess that lies in it."""
    left, top, right, bottom = boxes.astype(float).T[..., None]
    true_left, true_top, true_right, true_bottom = truth.boxes.astype(float).T
    across = np.minimum(right, true_right) - np.maximum(left, true_left)
    down = np.minimum(bottom, true_bottom) - np.maximum(top, true_top)
    shared, own = across.clip(min=0) * down.clip(min=0), (right - left) * (bottom - top)
    union = own + (true_right - true_left) * (true_bottom - true_top) - shared
    return shared / np.where(truth.crowds, own, union).clip(min=1e-12)
