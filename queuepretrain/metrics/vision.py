"""The fine-tuning tasks' scores, from 0 to 1, gathered batch by batch."""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torchmetrics.classification import MulticlassJaccardIndex
from torchmetrics.detection import MeanAveragePrecision

from queuepretrain.config.finetuning import IGNORED, USUAL_MAX_DETECTIONS
from queuepretrain.metrics.classification import classification_scores, label_hits, label_tally
from queuepretrain.metrics.tallies import Tally, overlap_tally, share_tally

Scores = Mapping[str, float | dict[str, float]]  # `per_class` leaves out the classes that the data lacks

Prediction = TypeVar("Prediction", contravariant=True)
Truth = TypeVar("Truth", contravariant=True)


class Scorer(Protocol[Prediction, Truth]):
    def update(self, predictions: Sequence[Prediction], truths: Sequence[Truth]) -> None: ...

    def compute(self) -> Scores: ...


@runtime_checkable
class Tallying(Protocol):
    """A scorer whose scores add up over images, so that they can be grouped and resampled."""

    def tally(self) -> Tally: ...


class LabelScorer:
    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self.probabilities: list[Tensor] = []
        self.labels: list[int] = []

    def update(self, predictions: Sequence[Tensor], truths: Sequence[int]) -> None:
        self.probabilities += predictions
        self.labels += truths

    def compute(self) -> Scores:
        return classification_scores(torch.stack(self.probabilities), torch.tensor(self.labels), self.classes)

    def tally(self) -> Tally:
        return label_tally(torch.stack(self.probabilities), torch.tensor(self.labels))


class AnswerScorer(LabelScorer):
    """An answer that training never saw is -1, and a miss."""

    def compute(self) -> Scores:
        return self.tally().scores()

    def tally(self) -> Tally:
        hits = label_hits(torch.stack(self.probabilities), torch.tensor(self.labels))
        return share_tally({"accuracy": hits["accuracy"]})


class BoxScorer:
    """COCO's mAP. Every detection counts, since the model has already kept as many as its data calls for."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self.most_detections = USUAL_MAX_DETECTIONS
        # With pycocotools, any limit but 100 gives an mAP of -1.
        self.metric = MeanAveragePrecision(class_metrics=True, backend="faster_coco_eval", sync_on_compute=False)
        self.metric.warn_on_many_detections = False

    def update(self, predictions: Sequence[dict[str, Tensor]], truths: Sequence[dict[str, np.ndarray]]) -> None:
        """A truth holds `boxes`, `labels`, `iscrowd` and `area`."""
        for found in predictions:
            self.most_detections = max(self.most_detections, len(found["boxes"]))
        tensors = [{name: torch.from_numpy(values) for name, values in truth.items()} for truth in truths]
        self.metric.update(list(predictions), tensors)

    def compute(self) -> Scores:
        self.metric.max_detection_thresholds = [1, 10, self.most_detections]
        found = self.metric.compute()  # -1 stands for no boxes
        each = zip(found["classes"].view(-1).tolist(), found["map_per_class"].view(-1).tolist(), strict=False)
        per_class = {self.classes[index]: score for index, score in each if score >= 0}
        overall = {name: max(0.0, float(found[name])) for name in ("map", "map_50", "map_75")}
        return {**overall, "per_class": per_class}


class MaskScorer:
    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self.metric = MulticlassJaccardIndex(
            len(classes), ignore_index=IGNORED, validate_args=False, sync_on_compute=False
        )
        self.images: list[tuple[np.ndarray, np.ndarray, int]] = []  # as `overlap_tally` takes them

    def update(self, predictions: Sequence[Tensor], truths: Sequence[np.ndarray]) -> None:
        for predicted, truth in zip(predictions, truths, strict=True):
            before = self.metric.confmat.clone()
            self.metric.update(predicted[None].long(), torch.from_numpy(truth)[None].long())
            counts = (self.metric.confmat - before).numpy()
            overlaps = counts.diagonal().copy()
            self.images.append((overlaps, counts.sum(0) + counts.sum(1) - overlaps, counts.sum()))

    def tally(self) -> Tally:
        return overlap_tally(*map(np.array, zip(*self.images, strict=True)))

    def compute(self) -> Scores:
        counts = self.metric.confmat.double()
        overlap = counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal())
        return {
            "miou": float(self.metric.compute().nan_to_num()),
            "pixel_accuracy": float(counts.trace() / counts.sum().clamp(min=1)),
            "per_class": {name: float(overlap[row]) for row, name in enumerate(self.classes) if counts[row].any()},
        }
