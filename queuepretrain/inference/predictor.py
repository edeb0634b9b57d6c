"""A loaded classifier, detector or segmenter that takes files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from queuepretrain.config.finetuning import DEFAULT_MIN_SCORE
from queuepretrain.config.schema import Precision, ReadConfig
from queuepretrain.data.annotated import LabelSpace, read_annotated
from queuepretrain.data.annotated_batches import AnnotatedBatches
from queuepretrain.data.geometry import Geometry
from queuepretrain.data.images import ImageSource
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError
from queuepretrain.inference.embedder import as_list, decoded_batches, images_a_batch
from queuepretrain.inference.zero_shot import ranked_labels
from queuepretrain.models.folder import ModelFolder
from queuepretrain.models.hardware import choose_device, choose_dtype, inference
from queuepretrain.models.image_tower import ImageTower
from queuepretrain.models.vision_models import with_head


class Predictor:
    def __init__(self, folder: ModelFolder, device: str = "auto", precision: Precision = "fp32") -> None:
        self.folder, self.device = folder, choose_device(device)
        self.dtype = choose_dtype(precision, self.device)
        described = folder.description
        self.task, self.classes = described["task"], described["classes"]
        self.space = LabelSpace(*(described[key] for key in LabelSpace._fields))
        self.network = folder.restore(lambda: with_head(ImageTower.from_description(described["image"]), described))
        self.network.to(self.device)
        self.image_tower = self.network.image
        self.batch_size = images_a_batch(self.device, self.image_tower.size)

    def predict(
        self, images: ImageSource | Sequence[ImageSource], min_score: float = DEFAULT_MIN_SCORE
    ) -> list[dict[str, Any]]:
        """For each path or PIL image: its `label`, its `objects`, or its `mask` as an array of the classes' values."""
        return list(self.stream(images, min_score))

    def stream(self, images: ImageSource | Sequence[ImageSource], min_score: float) -> Iterator[dict[str, Any]]:
        images = as_list(images)
        for rows, pixels in decoded_batches(images, self.image_tower.size, self.batch_size, None):
            sizes = [] if self.task == "classification" else [_upright_size(images[row]) for row in rows]
            with inference(self.device, self.dtype):
                predictions = self.network.predict(pixels.to(self.device), sizes)
            yield from (self._describe(prediction, min_score) for prediction in predictions)

    def _describe(self, prediction: Any, min_score: float) -> dict[str, Any]:
        match self.task:
            case "classification":
                return ranked_labels(prediction[None], self.classes)[0]
            case "detection":
                found = zip(*(prediction[key].tolist() for key in ("labels", "scores", "boxes")), strict=True)
                objects = [{"label": self.classes[label], "score": score, "box": box} for label, score, box in found]
                return {"objects": [item for item in objects if item["score"] >= min_score]}
        values = self.space.mask_values or []
        return {"mask": np.array(values, np.min_scalar_type(max(values)))[prediction.numpy()]}

    def evaluate(self, source: Path, config: ReadConfig) -> dict[str, Any]:
        from queuepretrain.metrics.vision import VisionScorer  # torchmetrics is slow to import

        skips, scorer = Skips(config.max_skipped), VisionScorer(self.task, self.classes)
        data = read_annotated(self.task, source, "val", config, self.space, skips)
        batches = AnnotatedBatches(data, self.image_tower.size, 0)
        for batch in map(batches.of_validation, batches.validation_plan(self.batch_size)):
            for problem in batch["problems"]:
                skips.add(problem)
            skips.enforce_limit()
            if batch["truths"]:
                with inference(self.device, self.dtype):
                    predictions = self.network.predict(batch["pixels"].to(self.device), batch["sizes"])
                scorer.update(predictions, batch["truths"])
        if not scorer.images:
            raise UserError(f"{source} has no readable image")
        return scorer.compute() | {"images": scorer.images, "skipped_images": skips.count}


def _upright_size(image: Any) -> tuple[int, int]:
    return ImageOps.exif_transpose(image).size if isinstance(image, Image.Image) else Geometry.of(image).size
