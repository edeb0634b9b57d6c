"""Accuracy, from torchmetrics."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics.functional.classification import multiclass_accuracy


def classification_scores(scores: Tensor, labels: Tensor, names: Sequence[str]) -> dict[str, Any]:
    """`scores` [n, classes]. Results run from 0 to 1; `per_class` leaves out the classes that have no sample."""
    count = len(names)
    # A row of NaN names no class: it is given to an extra one, and top-5 is zeroed for it below.
    broken = scores.isnan().any(1)
    guesses = torch.where(broken, count, scores.argmax(1))
    per_class = multiclass_accuracy(guesses, labels, count + 1, average="none")
    top5 = torch.zeros(())
    if not broken.all():
        top5 = multiclass_accuracy(scores[~broken], labels[~broken], count, "micro", top_k=min(5, count))
    return {
        "accuracy": float(multiclass_accuracy(guesses, labels, count + 1, average="micro")),
        "top5": float(top5 * (~broken).float().mean()),
        "per_class": {names[index]: float(per_class[index]) for index in labels.unique().tolist()},
    }
