"""A fine-tuned model's scores on annotated images."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from queuepretrain.config.data import Data, ReadConfig
from queuepretrain.data.annotations.sets import Annotated, LabelSpace, Request
from queuepretrain.data.batching.pairs import Batch
from queuepretrain.data.pairs import distinct, taken
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError
from queuepretrain.inference.evaluation import mistakes
from queuepretrain.inference.evaluation.exam import EVERYTHING, Detail, Groups, Item, Outcome, Queries, Section
from queuepretrain.inference.evaluation.groups import annotated_groups
from queuepretrain.inference.evaluation.labels import label_mistakes
from queuepretrain.inference.loaded import LoadedModel
from queuepretrain.inference.predictor import Predictor
from queuepretrain.metrics.boxes import BoxScorer
from queuepretrain.metrics.classification import label_ranks
from queuepretrain.metrics.tags import TagScorer
from queuepretrain.metrics.vision import LabelScorer, MaskScorer, Scorer
from queuepretrain.models.description import FinetunedDescription
from queuepretrain.tasks.batches import batches_of, predictions_of
from queuepretrain.tasks.choice import task_named


class FinetunedExam:
    def __init__(self, data: Annotated[Any], skips: Skips, groups: Groups | None = None) -> None:
        """`data` has the classes of the models that it will score."""
        self.data, self.skips, self.groups = data, skips, groups

    @classmethod
    def read(cls, model: FinetunedDescription, data: Data, config: ReadConfig, by: str | None) -> Self:
        space = LabelSpace(model.classes, model.mask_values, model.ignore_index)
        request = Request(data, "score", config, space, Skips(config.max_skipped))
        (annotated,) = task_named(model.task).read(request)
        groups = None if by is None else annotated_groups(model.task, request, annotated.images, by)
        request.skips.report(f"{annotated.image_count} images")
        return cls(annotated, request.skips, groups)

    @classmethod
    def of_annotated(cls, model: FinetunedDescription, data: Annotated[Any]) -> Self:
        """Of a set that has been read already, such as a run's held-out slice."""
        if data.classes != model.classes:
            raise UserError("the data does not have the model's classes")
        return cls(data, Skips(quiet=True, total=data.image_count))

    def score(self, model: LoadedModel, detail: Detail = EVERYTHING) -> Outcome:
        assert isinstance(model, Predictor)
        batches = batches_of(model.vision_task, self.data, model.description, model.tokenizer, 0)
        scorer, scored = model.vision_task.scorer(model.classes, model.min_score), np.zeros(len(self.data), bool)
        for rows in batches.validation_plan(model.batch_size):
            scored[self._score_batch(model, batches.of_validation(rows), scorer)] = True
        if not scored.any():
            raise UserError(f"no image can be read. The first: {next(iter(self.skips.lost))}")
        scores = {**scorer.compute(), "images": int(scored.sum()), "skipped_images": self.skips.count}

        queries = None
        if detail.queries:
            ranks = label_ranks(*scorer.tensors()).numpy() if isinstance(scorer, LabelScorer) else None
            queries = Queries.one_a_row(scorer.tally(), scored, lambda: distinct(self.data.images)[1], ranks)
        return Outcome(scores, queries, self._explained(model, scorer, scored) if detail.mistakes else [])

    def _score_batch(self, model: Predictor, batch: Batch, scorer: Scorer[Any, Any]) -> list[int]:
        """Gives the rows that could be read. The batch, which may be a large photo, goes before the next is decoded."""
        self.skips.add_all(batch["problems"])
        scorer.update(_predictions(model, batch), batch["truths"])
        return batch["rows"]

    def _explained(self, model: Predictor, scorer: Scorer[Any, Any], scored: np.ndarray) -> list[Section]:
        rows, task = np.flatnonzero(scored), model.vision_task
        images, targets = taken(self.data.images, rows), taken(self.data.targets, rows)

        def item(query: int) -> Item:
            return Item(targets[query].text if task.takes_question else "", images[query])

        if isinstance(scorer, LabelScorer):
            return label_mistakes(*scorer.tensors(), scorer.classes, item)
        if isinstance(scorer, TagScorer):
            return mistakes.tag_mistakes(scorer, images)
        view = mistakes.viewer(images, [target.geometry.size for target in targets], model.tile_extent)
        if isinstance(scorer, BoxScorer):
            return mistakes.box_mistakes(scorer, images, view)
        assert isinstance(scorer, MaskScorer)
        batches = batches_of(task, self.data, model.description, None, 0)

        def masks(query: int) -> tuple[np.ndarray, np.ndarray]:
            batch = batches.of_validation([int(rows[query])])
            if batch["problems"]:
                raise UserError(f"{batch['problems'][0]}, though it was read a moment ago")
            return batch["truths"][0], _predictions(model, batch)[0].numpy()

        return mistakes.mask_mistakes(scorer, images, view, masks)


def _predictions(model: Predictor, batch: Batch) -> Sequence[Any]:
    with model.inference():
        return predictions_of(model.vision_task, model.network, batch, model.batch_size)
