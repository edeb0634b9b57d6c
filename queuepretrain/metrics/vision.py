"""Each fine-tuning task's scores, from 0 to 1, by torchmetrics."""

from collections.abc import Sequence
from typing import Any

import torch
from torchmetrics.classification import MulticlassJaccardIndex
from torchmetrics.detection import MeanAveragePrecision

from queuepretrain.config.finetuning import IGNORED
from queuepretrain.metrics.classification import classification_scores

MAIN_SCORE = {"classification": "accuracy", "detection": "map", "segmentation": "miou", "vqa": "accuracy"}


class VisionScorer:
    def __init__(self, task: str, classes: Sequence[str]) -> None:
        self.task, self.classes, self.images = task, classes, 0
        self.probabilities: list[torch.Tensor] = []
        self.labels: list[int] = []
        if task == "detection":
            self.boxes = MeanAveragePrecision(class_metrics=True, backend="faster_coco_eval", sync_on_compute=False)
        if task == "segmentation":
            self.overlap = MulticlassJaccardIndex(
                len(classes), ignore_index=IGNORED, validate_args=False, sync_on_compute=False
            )

    def update(self, predictions: list[Any], truths: list[Any]) -> None:
        self.images += len(truths)
        match self.task:
            case "classification":
                self.probabilities += predictions
                self.labels += truths
            case "vqa":
                self.probabilities += predictions
                self.labels += [truth.answer for truth in truths]
            case "detection":
                keys = ("boxes", "labels", "iscrowd", "area")
                self.boxes.update(predictions, [{k: torch.from_numpy(getattr(t, k)) for k in keys} for t in truths])
            case "segmentation":
                for predicted, truth in zip(predictions, truths, strict=True):
                    self.overlap.update(predicted[None].long(), torch.from_numpy(truth)[None].long())

    def compute(self) -> dict[str, Any]:
        """`per_class` leaves out the classes that the data lacks."""
        match self.task:
            case "classification":
                return classification_scores(torch.stack(self.probabilities), torch.tensor(self.labels), self.classes)
            case "vqa":  # an answer that training never saw is -1, and a miss
                chances = torch.stack(self.probabilities)
                right = (chances.argmax(1) == torch.tensor(self.labels)) & chances.isfinite().all(1)
                return {"accuracy": float(right.float().mean())}
            case "detection":
                found = self.boxes.compute()
                each = zip(found["classes"].view(-1).tolist(), found["map_per_class"].view(-1).tolist(), strict=False)
                scores = {name: max(0.0, float(found[name])) for name in ("map", "map_50", "map_75")}  # -1: no boxes
                return scores | {"per_class": {self.classes[index]: score for index, score in each if score >= 0}}
        counts = self.overlap.confmat.double()
        overlap = counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal())
        return {
            "miou": float(self.overlap.compute().nan_to_num()),
            "pixel_accuracy": float(counts.trace() / counts.sum().clamp(min=1)),
            "per_class": {name: float(overlap[row]) for row, name in enumerate(self.classes) if counts[row].any()},
        }
