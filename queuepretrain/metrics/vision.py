"""The fine-tuning tasks' scores, from 0 to 1, gathered batch by batch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from queuepretrain.config.finetuning import IGNORED
from queuepretrain.metrics.classification import classification_scores, label_hits, label_tally
from queuepretrain.metrics.tallies import Tally, overlap_tally, share_tally

PIXELS_AT_ONCE = 2**21

Scores = Mapping[str, float | dict[str, float]]  # `per_class` leaves out the classes that the data lacks


class Scorer[Prediction, Truth](Protocol):
    def update(self, predictions: Sequence[Prediction], truths: Sequence[Truth]) -> None: ...

    def compute(self) -> Scores: ...

    def tally(self) -> Tally:
        """The scores image by image, so that they can be grouped and resampled."""


class LabelScorer:
    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self.probabilities: list[Tensor] = []
        self.labels: list[int] = []

    def update(self, predictions: Sequence[Tensor], truths: Sequence[int]) -> None:
        self.probabilities += predictions
        self.labels += truths

    def tensors(self) -> tuple[Tensor, Tensor]:
        """The probabilities [images, classes], and the right labels."""
        return torch.stack(self.probabilities), torch.tensor(self.labels)

    def compute(self) -> Scores:
        return classification_scores(*self.tensors(), self.classes)

    def tally(self) -> Tally:
        return label_tally(*self.tensors())


class AnswerScorer(LabelScorer):
    """An answer that training never saw is -1, and a miss."""

    def compute(self) -> Scores:
        return self.tally().scores()

    def tally(self) -> Tally:
        return share_tally({"accuracy": label_hits(*self.tensors())["accuracy"]})


class MaskScorer:
    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self.confusion = np.zeros((len(classes), len(classes)), np.int64)  # pixels, by true and by predicted class
        self.images: list[tuple[np.ndarray, np.ndarray, int]] = []  # as `overlap_tally` takes them

    def update(self, predictions: Sequence[Tensor], truths: Sequence[np.ndarray]) -> None:
        for predicted, mask in zip(predictions, truths, strict=True):
            overlaps, true, guessed = np.zeros((3, len(self.classes)), np.int64)
            for truth, guess, lengths in _runs(mask.ravel(), predicted.numpy().ravel()):
                np.add.at(self.confusion, (truth, guess), lengths)
                np.add.at(overlaps, truth, lengths * (truth == guess))
                np.add.at(true, truth, lengths)
                np.add.at(guessed, guess, lengths)
            self.images.append((overlaps, true + guessed - overlaps, int(true.sum())))

    def tally(self) -> Tally:
        return overlap_tally(*map(np.array, zip(*self.images, strict=True)))

    def compute(self) -> Scores:
        overlaps, true = self.confusion.diagonal(), self.confusion.sum(1)
        unions = true + self.confusion.sum(0) - overlaps
        per_class = {name: float(overlaps[row] / unions[row]) for row, name in enumerate(self.classes) if true[row]}
        return {**self.tally().scores(), "per_class": per_class}


def _runs(truth: np.ndarray, guess: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The classes and the lengths of the scored stretches in which neither changes. They are far fewer than pixels."""
    for start in range(0, len(truth), PIXELS_AT_ONCE):
        true, guessed = truth[start : start + PIXELS_AT_ONCE], guess[start : start + PIXELS_AT_ONCE]
        changes = (true[1:] != true[:-1]) | (guessed[1:] != guessed[:-1])
        ends = np.append(np.flatnonzero(changes), len(true) - 1)
        scored = true[ends] != IGNORED
        yield true[ends][scored], guessed[ends][scored], np.diff(ends, prepend=-1)[scored]
