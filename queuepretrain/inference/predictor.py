"""A loaded classifier, detector, segmenter or question answerer that takes files."""

from collections.abc import Iterator

from queuepretrain.config.finetuning import DEFAULT_MIN_SCORE
from queuepretrain.config.schema import Precision
from queuepretrain.data.batching.decoding import decoded_batches
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.errors import UserError
from queuepretrain.inference.batching import as_list, images_a_batch
from queuepretrain.inference.loaded import Images, LoadedModel
from queuepretrain.models.description import FinetunedDescription
from queuepretrain.models.folder import ModelFolder
from queuepretrain.tasks.base import Result
from queuepretrain.tasks.choice import task_named


class Predictor(LoadedModel):
    def __init__(self, folder: ModelFolder, device: str = "auto", precision: Precision = "fp32") -> None:
        super().__init__(folder, device, precision)
        assert isinstance(folder.description, FinetunedDescription)
        self.description = described = folder.description
        self.classes = described.classes
        self.vision_task = task_named(described.task)
        self.network = folder.restore(lambda: self.vision_task.rebuild(described))
        self.network.to(self.device)
        self.image_tower = self.network.image
        self.batch_size = images_a_batch(self.device, self.image_tower.size, self.image_tower.frames)
        self.tokenizer = Tokenizer.from_folder(folder.path, described.text.max_tokens) if described.text else None

    def predict(
        self, images: Images, min_score: float = DEFAULT_MIN_SCORE, question: str | None = None
    ) -> list[Result]:
        """For each image: its `label`, `objects` or `answer`, or its `mask` as an array of the classes' values."""
        return list(self.stream(images, min_score, question))

    def stream(self, images: Images, min_score: float, question: str | None = None) -> Iterator[Result]:
        task, question = self.vision_task, (question or "").strip()
        if task.takes_question and not question:
            raise UserError("this model answers a question about each image: add --question")
        images, tower = as_list(images), self.image_tower
        for rows, pixels in decoded_batches(images, tower.size, (tower.frames,) * 2, self.batch_size, None):
            given = task.given_with_images([images[row] for row in rows], question, self.tokenizer)
            with self.inference():
                predictions = self.network.predict(pixels.to(self.device), given)
            yield from (task.describe(prediction, self.description, min_score) for prediction in predictions)
