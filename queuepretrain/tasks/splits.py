"""The training and validation sets of a fine-tuning run."""

import hashlib
import itertools
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from queuepretrain.config.finetuning import AnnotatedDataConfig, FinetuneConfig
from queuepretrain.data.annotations.class_names import plainly
from queuepretrain.data.annotations.sets import Annotated, LabelSpace, Request, Wanted
from queuepretrain.data.fingerprints import Fingerprints
from queuepretrain.data.history import format_1_digest, refuse_format_1, seen_in, trained_on
from queuepretrain.data.holdout import TrainedOn, held_out, held_out_by_position
from queuepretrain.data.pairs import distinct
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError
from queuepretrain.tasks.base import AnyTask
from queuepretrain.tasks.choice import task_named

CLASSES_SHOWN = 10


@dataclass(frozen=True)
class AnnotatedSplits:
    task: AnyTask
    train: Annotated[Any]
    val: Annotated[Any] | None
    skips: Skips
    marks: np.ndarray  # the fingerprint of each row's image, training rows first
    copies: np.ndarray  # for each row, a number that it shares with the rows of the same image
    before: TrainedOn  # what `init` was trained on
    held_out: bool = False  # whether `val` was drawn from the training part
    of_format_1: bool = False

    def digest(self) -> str:
        """Changes when images are added, removed, replaced or annotated differently, and not when they are moved."""
        digest = hashlib.sha256(repr(self.train.space).encode())
        of_target = self.task.format_1_digest if self.of_format_1 else self.task.digest
        for target in [*self.train.targets, *(self.val.targets if self.val else [])]:
            digest.update(of_target(target))
        if not self.of_format_1:
            digest.update(b"%d:" % len(self.train) + self.marks.tobytes())
        return digest.hexdigest()

    def model_files(self) -> dict[str, bytes]:
        """What a model's folder keeps about its training data."""
        return self.before.plus(self.marks[: len(self.train)]).files()

    def report(self) -> None:
        """Say what was read, as a run starts."""
        classes, validation = self.train.classes, f"{self.val.image_count if self.val else 0} validation images"
        shown = ", ".join(classes[:CLASSES_SHOWN]) + (", ..." if len(classes) > CLASSES_SHOWN else "")
        self.skips.report(
            f"{self.train.image_count} training images",
            f"{validation}, held out of the set" if self.held_out else validation,
            f"{len(classes)} classes ({shown})",
        )

    def count_shared(self) -> int:
        """How many validation images, or copies of them, are also trained on."""
        return len(np.intersect1d(self.copies[: len(self.train)], self.copies[len(self.train) :]))

    def holding_out(self, held: np.ndarray) -> "AnnotatedSplits":
        held = self.task.may_hold_out(self.train.targets, held)
        if not held.any():
            return self
        train, val, order = self.train.select(~held), self.train.select(held), np.argsort(held, kind="stable")
        return replace(self, train=train, val=val, marks=self.marks[order], copies=self.copies[order], held_out=True)


def read_annotated_splits(config: FinetuneConfig) -> AnnotatedSplits:
    task, data = task_named(config.task), config.data
    if digest := format_1_digest(config.out):
        return _as_format_1_read(config, digest)
    wanted: Wanted = "train and val" if data.holdout and not data.val else "train"
    splits = read_parts(task, data, Skips(data.max_skipped), wanted)
    splits = replace(splits, before=trained_on(None if config.init == "random" else config.init))
    seen = seen_in(splits.before, splits.train.images + (splits.val.images if splits.val else []), splits.marks)
    if splits.val is None:
        for other in data.unseen_by or []:
            seen |= seen_in(trained_on(other), splits.train.images, splits.marks)
        return splits.holding_out(held_out(splits.marks, data.holdout, seen))
    if shared := splits.count_shared():
        splits.skips.note(f"{shared} validation images are also in the training set, which flatters the scores")
    val_copies, val_seen = splits.copies[len(splits.train) :], seen[len(splits.train) :]
    if known := len(np.unique(val_copies[val_seen])):
        splits.skips.note(f"init was trained on {known} of the validation images, which flatters the scores")
    return splits


def read_parts(task: AnyTask, data: AnnotatedDataConfig, skips: Skips, wanted: Wanted) -> AnnotatedSplits:
    """With nothing held out yet, and without the training images that cannot be opened."""
    splits = _read_as_spelt(task, data, skips, wanted, "score")
    classes = list(map(plainly, splits.train.classes))
    if data.classes or len(set(classes)) < len(classes):  # a list may tell such names apart
        return splits
    space = splits.train.space._replace(classes=classes)
    val = replace(splits.val, space=space) if splits.val else None
    return replace(splits, train=replace(splits.train, space=space), val=val)


def _read_as_spelt(
    task: AnyTask, data: AnnotatedDataConfig, skips: Skips, wanted: Wanted, wanted_of_val: Wanted
) -> AnnotatedSplits:
    if data.train is None:
        raise UserError("data.train is required")
    train, *others = task.read(
        Request(data.train, wanted, data, LabelSpace(data.classes, None, data.ignore_index), skips)
    )
    if data.val:
        others = task.read(Request(data.val, wanted_of_val, data, train.space, skips))
    val = others[0] if others and others[0].images else None
    images, rows = distinct(train.images + (val.images if val else []))
    prints = Fingerprints.of(images, skips)
    skips.enforce_limit()
    learnable = np.array([task.can_learn(target) for target in train.targets], bool)
    kept = prints.readable[rows[: len(train)]] & learnable
    skips.leave_out("rows whose target is not among data.classes", int((~learnable).sum()))
    train_rows, val_rows = rows[: len(train)][kept], rows[len(train) :]
    rows = np.concatenate([train_rows, val_rows])
    train = train.select(kept)
    if not train.images or (data.val and not val):
        cause = f". The first: {next(iter(skips.lost))}" if skips.lost else ""
        raise UserError(f"{data.val if train.images else data.train} has no readable image{cause}")
    if len(train.classes) < task.fewest_classes:
        raise UserError(f"{data.train} has fewer than two classes")
    return AnnotatedSplits(task, train, val, skips, prints.marks[rows], prints.first[rows], TrainedOn())


def _as_format_1_read(config: FinetuneConfig, digest: str) -> AnnotatedSplits:
    """Such a run took a set's training part or all of the set, as its layout fell, and held images out by position."""
    task, data = task_named(config.task), config.data
    of_train: tuple[Wanted, ...] = ("train", "whole")
    of_val: tuple[Wanted, ...] = ("score", "whole") if data.val else ("score",)
    for wanted in itertools.product(of_train, of_val):
        with suppress(UserError):
            splits = replace(_read_as_spelt(task, data, Skips(data.max_skipped), *wanted), of_format_1=True)
            if splits.val is None:
                images, places = distinct(splits.copies.tolist())
                splits = splits.holding_out(held_out_by_position(len(images), data.holdout)[places])
            if splits.digest() == digest:
                return replace(splits, before=trained_on(None if config.init == "random" else config.init))
    refuse_format_1(config.out)
