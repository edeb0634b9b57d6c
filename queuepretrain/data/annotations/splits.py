"""The training and validation sets of a fine-tuning run."""

import hashlib
import logging
from typing import NamedTuple

import numpy as np

from queuepretrain.config.finetuning import FinetuneConfig
from queuepretrain.data.annotations.sets import Annotated, LabelSpace, read_annotated
from queuepretrain.data.copies import count_shared, originals
from queuepretrain.data.pairs import distinct, held_out
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError

log = logging.getLogger(__name__)


class AnnotatedSplits(NamedTuple):
    train: Annotated
    val: Annotated | None
    skips: Skips

    def digest(self) -> str:
        """Changes when images are added, removed or annotated differently, and not when they are moved."""
        digest = hashlib.sha256(repr(self.train.space).encode())
        for part in filter(None, (self.train, self.val)):
            for target in part.targets:
                match part.task:
                    case "classification":
                        digest.update(b"%d," % target)
                    case "vqa":
                        digest.update(repr(tuple(target)).encode())
                    case "detection":
                        digest.update(target.boxes.tobytes() + target.labels.tobytes() + b",")
                    case "segmentation":
                        digest.update(target.digest())
        return digest.hexdigest()


def read_annotated_splits(config: FinetuneConfig) -> AnnotatedSplits:
    data, skips = config.data, Skips(config.data.max_skipped)
    if data.train is None:
        raise UserError("data.train is required")
    train = read_annotated(
        config.task, data.train, "train", data, LabelSpace(data.classes, None, data.ignore_index), skips
    )
    if config.task != "detection" and len(train.space.classes or []) < 2:
        raise UserError(f"{data.train} has fewer than two classes")
    val = data.val and read_annotated(config.task, data.val, "val", data, train.space, skips)
    first = originals(train.images + (val.images if val else []), skips)
    skips.enforce_limit()
    train = train.select(image in first for image in train.images)
    if not train.images:
        raise UserError(f"{data.train} has no readable image")
    images, ids = distinct(first[image] for image in train.images)
    if val:
        if shared := count_shared(first, train.images, val.images):
            log.warning("%d validation images are also in the training set, which flatters the scores", shared)
        return AnnotatedSplits(train, val, skips)
    held = held_out(len(images), data.holdout)[ids]
    if config.task == "classification":  # a rare class keeps its images
        held &= np.isin(train.targets, np.array(train.targets)[~held])
    return AnnotatedSplits(train.select(~held), train.select(held) if held.any() else None, skips)
