"""The slice of the training data that an adapting run holds back, to choose on."""

import dataclasses

import numpy as np

from queuepretrain.data.batching.order import Part
from queuepretrain.data.history import seen_in
from queuepretrain.data.holdout import TrainedOn, held_out
from queuepretrain.data.splits import Splits
from queuepretrain.errors import UserError

SHARE, MOST_IMAGES, LEAST_IMAGES = 0.2, 500, 10
SALT = 1  # so that the slice is not the next in line for `data.holdout`


def split_off_slice(splits: Splits, earlier: TrainedOn) -> tuple[Splits, np.ndarray]:
    """What is left to train on, and the slice's rows [n, 2]. Images and texts keep their numbers.

    `earlier` is the starting model's record.
    """
    pairs, marks = splits.train, splits.train.marks
    if splits.stream or marks is None:
        raise UserError("adapting needs data that is not streamed: copy it to this machine, or use another preset")
    if len(pairs.images) < LEAST_IMAGES:
        raise UserError(f"adapting needs at least {LEAST_IMAGES} different images, and this set has {len(marks)}")
    seen = seen_in(earlier, pairs.images, marks)
    # Images that the start was trained on flatter it, which can only make the choice more cautious.
    has_unseen = (~seen).sum() >= min(SHARE * len(marks), MOST_IMAGES)
    held = held_out(marks, SHARE, seen if has_unseen else None, MOST_IMAGES, SALT)
    in_slice = held[pairs.rows[:, 0]]
    record = splits.trained_on
    rest = dataclasses.replace(
        splits,
        train=dataclasses.replace(pairs, rows=pairs.rows[~in_slice]),
        val=None,
        parts=_parts_of(splits.parts, ~in_slice),
        trained_on=dataclasses.replace(record, images=np.setdiff1d(record.images, marks[held & ~seen])),
    )
    return rest, pairs.rows[in_slice]


def _parts_of(parts: list[Part], kept: np.ndarray) -> list[Part]:
    before = np.concatenate([[0], kept.cumsum()]).tolist()
    shrunk = [Part(before[start], before[start + count] - before[start], share) for start, count, share in parts]
    return [part for part in shrunk if part.count]
