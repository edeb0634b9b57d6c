"""A loaded classifier, detector, segmenter or question answerer that takes files."""

from collections.abc import Iterator, Sequence

from queuepretrain.config.schema import InferencePrecision
from queuepretrain.data.batching.decoding import decoded_batches
from queuepretrain.data.images import ImageSource
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.errors import UserError
from queuepretrain.inference.batching import as_list, images_a_batch
from queuepretrain.inference.loaded import Images, LoadedModel
from queuepretrain.models.description import FinetunedDescription
from queuepretrain.models.folder import ModelFolder
from queuepretrain.tasks.base import Result
from queuepretrain.tasks.choice import task_named
from queuepretrain.tasks.tiles.grid import Extent, tile_extent
from queuepretrain.tasks.tiles.prediction import open_photo, predict_in_tiles


class Predictor(LoadedModel):
    def __init__(self, folder: ModelFolder, device: str = "auto", precision: InferencePrecision = "fp32") -> None:
        super().__init__(folder, device, precision)
        assert isinstance(folder.description, FinetunedDescription)
        self.description = described = folder.description
        self.classes = described.classes
        self.vision_task = task_named(described.task)
        self.min_score = self.vision_task.min_score(described)
        self.tile_extent = tile_extent(described.tile, described.image.size) if described.tile else None
        self.network = folder.restore(lambda: self.vision_task.rebuild(described))
        self.network.to(self.device)
        self.image_tower = self.network.image
        self.batch_size = images_a_batch(self.device, self.image_tower.size, self.image_tower.frames)
        self.tokenizer = Tokenizer.from_folder(folder.path, described.text.max_tokens) if described.text else None

    def predict(self, images: Images, min_score: float | None = None, question: str | None = None) -> list[Result]:
        return list(self.stream(images, min_score, question))

    def stream(self, images: Images, min_score: float | None = None, question: str | None = None) -> Iterator[Result]:
        task, question = self.vision_task, (question or "").strip()
        if task.takes_question and not question:
            raise UserError("this model answers a question about each image: add --question")
        if min_score is not None and not 0 <= min_score <= 1:
            raise UserError(f"min_score runs from 0 to 1, and cannot be {min_score}")
        threshold = (self.min_score or 0) if min_score is None else min_score
        if self.tile_extent:
            for image in as_list(images):
                yield task.describe(self._in_tiles(image, self.tile_extent), self.description, threshold)
        else:
            for prediction in self._whole(as_list(images), question):
                yield task.describe(prediction, self.description, threshold)

    def _in_tiles(self, image: ImageSource, extent: Extent) -> object:
        with self.inference():
            return predict_in_tiles(self.vision_task, self.network, open_photo(image, extent), extent, self.batch_size)

    def _whole(self, images: Sequence[ImageSource], question: str) -> Iterator[object]:
        task, tower = self.vision_task, self.image_tower
        for rows, pixels in decoded_batches(images, tower.size, (tower.frames,) * 2, self.batch_size, None):
            given = task.given_with_images([images[row] for row in rows], question, self.tokenizer)
            with self.inference():
                predictions = self.network.predict(pixels.to(self.device), given)
            yield from predictions
