"""The training and validation sets of a fine-tuning run."""

import hashlib
import logging
from typing import NamedTuple

from queuepretrain.config.finetuning import FinetuneConfig
from queuepretrain.data.annotations.sets import Annotated, LabelSpace
from queuepretrain.data.copies import count_shared, originals
from queuepretrain.data.pairs import distinct, held_out
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError
from queuepretrain.tasks.base import AnyTask
from queuepretrain.tasks.choice import task_named

log = logging.getLogger(__name__)


class AnnotatedSplits(NamedTuple):
    task: AnyTask
    train: Annotated
    val: Annotated | None
    skips: Skips

    def digest(self) -> str:
        """Changes when images are added, removed or annotated differently, and not when they are moved."""
        digest = hashlib.sha256(repr(self.train.space).encode())
        for part in filter(None, (self.train, self.val)):
            for target in part.targets:
                digest.update(self.task.digest(target))
        return digest.hexdigest()


def read_annotated_splits(config: FinetuneConfig) -> AnnotatedSplits:
    data, skips = config.data, Skips(config.data.max_skipped)
    if data.train is None:
        raise UserError("data.train is required")
    task = task_named(config.task)
    train = task.read(data.train, "train", data, LabelSpace(data.classes, None, data.ignore_index), skips)
    if len(train.classes) < task.fewest_classes:
        raise UserError(f"{data.train} has fewer than two classes")
    val = data.val and task.read(data.val, "val", data, train.space, skips)
    first = originals(train.images + (val.images if val else []), skips)
    skips.enforce_limit()
    train = train.select(image in first for image in train.images)
    if not train.images:
        raise UserError(f"{data.train} has no readable image")
    images, ids = distinct(first[image] for image in train.images)
    if val:
        if shared := count_shared(first, train.images, val.images):
            log.warning("%d validation images are also in the training set, which flatters the scores", shared)
        return AnnotatedSplits(task, train, val, skips)
    held = held_out(len(images), data.holdout)[ids]
    held = task.may_hold_out(train.targets, held)
    return AnnotatedSplits(task, train.select(~held), train.select(held) if held.any() else None, skips)
