"""A fine-tuned model's scores on annotated images."""

from typing import Any

import numpy as np
import torch

from queuepretrain.config.data import Data, ReadConfig
from queuepretrain.data.annotations.sets import LabelSpace, Request
from queuepretrain.data.pairs import distinct
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.labels import labelled_columns, question_columns
from queuepretrain.errors import UserError
from queuepretrain.inference.evaluation.exam import WORST_SHOWN, Item, Miss, Misses, Outcome, Queries
from queuepretrain.inference.evaluation.groups import read_groups, source_to_score
from queuepretrain.inference.evaluation.labels import worst_labels
from queuepretrain.inference.loaded import LoadedModel
from queuepretrain.inference.predictor import Predictor
from queuepretrain.metrics.vision import LabelScorer, MaskScorer, Scorer, Tallying
from queuepretrain.models.description import FinetunedDescription
from queuepretrain.tasks.batches import AnnotatedBatches
from queuepretrain.tasks.choice import task_named


class FinetunedExam:
    def __init__(
        self, model: FinetunedDescription, data: Data, config: ReadConfig, by: str | None, compared: bool
    ) -> None:
        self.task, self.skips, self.groups = task_named(model.task), Skips(config.max_skipped), None
        scorer = self.task.scorer(model.classes)
        if compared and not isinstance(scorer, Tallying):
            raise UserError(
                f"--against has no interval for task={model.task}, as `{self.task.main_score}` is not a sum over "
                "images: evaluate each model on its own"
            )
        if by is not None and not isinstance(scorer, LabelScorer):
            raise UserError(f"--by groups recall or accuracy, and task={model.task} has neither: see its `per_class`")
        space = LabelSpace(model.classes, model.mask_values, model.ignore_index)
        (self.data,) = self.task.read(Request(data, "score", config, space, self.skips))
        if by is not None:
            columns = question_columns(config) if self.task.takes_question else labelled_columns(config)
            self.groups = read_groups(source_to_score(data, config, Skips(quiet=True), columns, by), by)
        self.skips.report(f"{self.data.image_count} images")

    def score(self, model: LoadedModel) -> Outcome:
        assert isinstance(model, Predictor)
        batches = AnnotatedBatches(self.task, self.data, model.description.image, model.tokenizer, 0)
        scorer, scored = self.task.scorer(model.classes), np.zeros(len(self.data), bool)
        for batch in map(batches.of_validation, batches.validation_plan(model.batch_size)):
            self.skips.add_all(batch["problems"])
            if batch["truths"]:
                with model.inference():
                    predictions = model.network.predict(batch["pixels"].to(model.device), batch["given"])
                scorer.update(predictions, batch["truths"])
                scored[batch["rows"]] = True
        if not scored.any():
            raise UserError(f"no image can be read. The first: {next(iter(self.skips.lost))}")
        scores = {**scorer.compute(), "images": int(scored.sum()), "skipped_images": self.skips.count}
        return self._explained(scores, scorer, scored)

    def _explained(self, scores: dict[str, Any], scorer: Scorer[Any, Any], scored: np.ndarray) -> Outcome:
        """With whatever this kind of scorer can tell of each image."""
        rows, image_ids = np.flatnonzero(scored), distinct(self.data.images)[1]
        match scorer:
            case LabelScorer():
                chances, truths = torch.stack(scorer.probabilities), torch.tensor(scorer.labels)
                ranks, misses = worst_labels(chances, truths, scorer.classes, lambda query: self._item(rows[query]))
                return Outcome(scores, Queries.one_a_row(scorer.tally(), scored, image_ids, ranks), [misses])
            case MaskScorer():
                tally = scorer.tally()
                wrong = np.array(
                    [1 - overlaps.sum() / pixels if pixels else 0 for overlaps, _, pixels in scorer.images]
                )
                worst = [
                    Miss(query, Item(f"{wrong[query]:.1%} of its pixels are wrong", self.data.images[rows[query]]))
                    for query in np.argsort(-wrong, kind="stable")[:WORST_SHOWN]
                    if wrong[query]
                ]
                return Outcome(scores, Queries.one_a_row(tally, scored, image_ids), [Misses("Worst images", worst)])
        return Outcome(scores)

    def _item(self, row: int) -> Item:
        return Item(self.data.targets[row].text if self.task.takes_question else "", self.data.images[row])
