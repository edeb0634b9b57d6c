"""A loaded classifier, detector, segmenter or question answerer that takes files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from queuepretrain.config.data import ReadConfig
from queuepretrain.config.finetuning import DEFAULT_MIN_SCORE
from queuepretrain.config.schema import Precision
from queuepretrain.data.annotations.geometry import Geometry
from queuepretrain.data.annotations.sets import LabelSpace, read_annotated
from queuepretrain.data.batching.annotated import AnnotatedBatches
from queuepretrain.data.images import ImageSource
from queuepretrain.data.skips import Skips
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.errors import UserError
from queuepretrain.inference.batching import as_list, decoded_batches, images_a_batch
from queuepretrain.inference.loaded import LoadedModel
from queuepretrain.inference.zero_shot import ranked_labels
from queuepretrain.models.description import FinetunedDescription
from queuepretrain.models.folder import ModelFolder
from queuepretrain.models.heads.building import from_description


class Predictor(LoadedModel):
    def __init__(self, folder: ModelFolder, device: str = "auto", precision: Precision = "fp32") -> None:
        super().__init__(folder, device, precision)
        assert isinstance(folder.description, FinetunedDescription)
        self.description = described = folder.description
        self.classes = described.classes
        self.space = LabelSpace(described.classes, described.mask_values, described.ignore_index)
        self.network = folder.restore(lambda: from_description(described))
        self.network.to(self.device)
        self.image_tower = self.network.image
        self.batch_size = images_a_batch(self.device, self.image_tower.size, self.image_tower.frames)
        self.tokenizer = Tokenizer.from_folder(folder.path, described.text.max_tokens) if described.text else None

    def predict(
        self,
        images: ImageSource | Sequence[ImageSource],
        min_score: float = DEFAULT_MIN_SCORE,
        question: str | None = None,
    ) -> list[dict[str, Any]]:
        """For each image: its `label`, `objects` or `answer`, or its `mask` as an array of the classes' values."""
        return list(self.stream(images, min_score, question))

    def stream(
        self, images: ImageSource | Sequence[ImageSource], min_score: float, question: str | None = None
    ) -> Iterator[dict[str, Any]]:
        if self.tokenizer and not (question and question.strip()):
            raise UserError("this model answers a question about each image: add --question")
        images, tower = as_list(images), self.image_tower
        for rows, pixels in decoded_batches(images, tower.size, (tower.frames,) * 2, self.batch_size, None):
            given: Any = None
            if self.tokenizer and question:
                given = self.tokenizer([question.strip()] * len(rows))
            elif self.task != "classification":
                given = [_upright_size(images[row]) for row in rows]
            with self.inference():
                predictions = self.network.predict(pixels.to(self.device), given)
            yield from (self._describe(prediction, min_score) for prediction in predictions)

    def _describe(self, prediction: Any, min_score: float) -> dict[str, Any]:
        match self.task:
            case "classification":
                return ranked_labels(prediction[None], self.classes)[0]
            case "vqa":
                best = ranked_labels(prediction[None], self.classes)[0]
                return {"answer": best["label"], "score": best["score"], "scores": dict([*best["scores"].items()][:5])}
            case "detection":
                found = zip(*(prediction[key].tolist() for key in ("labels", "scores", "boxes")), strict=True)
                objects = [{"label": self.classes[label], "score": score, "box": box} for label, score, box in found]
                return {"objects": [item for item in objects if item["score"] >= min_score]}
        values = self.space.mask_values or []
        return {"mask": np.array(values, np.min_scalar_type(max(values)))[prediction.numpy()]}

    def evaluate(self, source: Path, config: ReadConfig) -> dict[str, Any]:
        from queuepretrain.metrics.vision import VisionScorer  # torchmetrics is slow to import

        skips, scorer = Skips(config.max_skipped), VisionScorer(self.task, self.classes)
        data = read_annotated(self.description.task, source, "val", config, self.space, skips)
        batches = AnnotatedBatches(data, self.image_tower, 0, self.tokenizer)
        for batch in map(batches.of_validation, batches.validation_plan(self.batch_size)):
            skips.add_all(batch["problems"])
            if batch["truths"]:
                with self.inference():
                    predictions = self.network.predict(batch["pixels"].to(self.device), batch["given"])
                scorer.update(predictions, batch["truths"])
        if not scorer.images:
            raise UserError(f"{source} has no readable image")
        return scorer.compute() | {"images": scorer.images, "skipped_images": skips.count}


def _upright_size(image: Any) -> tuple[int, int]:
    return ImageOps.exif_transpose(image).size if isinstance(image, Image.Image) else Geometry.of(image).size
