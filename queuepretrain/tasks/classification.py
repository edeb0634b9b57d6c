"""One label for each image or clip."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from queuepretrain.data.annotations.labels import read_labels
from queuepretrain.data.annotations.sets import Annotated, Request
from queuepretrain.data.images import ImageSource
from queuepretrain.models.description import FinetunedDescription
from queuepretrain.tasks.base import Defaults, Feed, Result, VisionTask

if TYPE_CHECKING:
    from torch import Tensor

    from queuepretrain.data.tokenizer import Tokenizer
    from queuepretrain.metrics.vision import LabelScorer
    from queuepretrain.models.heads.classifier import Classifier
    from queuepretrain.models.towers.image import ImageTower


class Classification(VisionTask[int, "Tensor", None, "Tensor"]):
    defaults = Defaults(batch_size=32, epochs=15)
    main_score = "accuracy"
    takes_clips = True
    takes_pooler = True

    def read(self, request: Request) -> list[Annotated[int]]:
        return read_labels(request)

    def digest(self, target: int) -> bytes:
        return b"%d," % target

    def may_hold_out(self, targets: Sequence[int], held: np.ndarray) -> np.ndarray:
        """A rare class keeps its images."""
        return held & np.isin(targets, np.array(targets)[~held])

    def collate(self, targets: Sequence[int], feed: Feed) -> Callable[[Sequence[int]], Tensor]:
        return partial(_labels, targets)

    def build(self, tower: ImageTower, description: FinetunedDescription) -> Classifier:
        from queuepretrain.models.heads.classifier import Classifier

        return Classifier(tower, len(description.classes), description.pooler)

    def given_with_targets(self, targets: Sequence[int], tokenizer: Tokenizer | None) -> None:
        return None

    def given_with_images(self, images: Sequence[ImageSource], question: str, tokenizer: Tokenizer | None) -> None:
        return None

    def scorer(self, classes: Sequence[str], min_score: float | None) -> LabelScorer:
        from queuepretrain.metrics.vision import LabelScorer

        return LabelScorer(classes)

    def describe(self, prediction: Tensor, description: FinetunedDescription, min_score: float) -> Result:
        return ranked_label(prediction.tolist(), description.classes)


def _labels(targets: Sequence[int], rows: Sequence[int]) -> Tensor:
    import torch

    return torch.tensor([targets[row] for row in rows])


def ranked_label(probabilities: Sequence[float], names: Sequence[str]) -> Result:
    """The best `label`, its `score`, and all `scores`, best first."""
    ranked = sorted(zip(names, probabilities, strict=True), key=lambda item: -item[1])
    label, score = ranked[0]
    return {"label": label, "score": score, "scores": dict(ranked)}
