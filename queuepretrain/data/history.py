"""What earlier work asks of a run's data: the run that is already in `out`, and the model that `init` names."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np

from queuepretrain.data.holdout import TrainedOn
from queuepretrain.data.refs import ImageFile
from queuepretrain.errors import UserError


def format_1_digest(out: Path | None) -> str | None:
    """The data's digest, if `out` holds the work of a run of format 1, whose run.json names no format.

    Such a run knew no parts of a set, held images out by position, and left their content out of its digest.
    """
    if out is None or not (out / "run.json").is_file():
        return None
    if not (out / "model").is_dir() and not any(out.glob("checkpoints/*.ckpt")):
        return None
    begun = json.loads((out / "run.json").read_text(encoding="utf-8"))
    return None if "format" in begun else begun["data"]


def refuse_format_1(out: Path | None) -> NoReturn:
    raise UserError(
        f"{out} holds a run of an earlier version with other data: the set has changed, or that version read it "
        "differently. Choose another out, or finish the run with that version"
    )


def trained_on(init: Path | str | None) -> TrainedOn:
    """Of a run or a model folder. Empty for a published model, whose images are not known."""
    if init is None:
        return TrainedOn()
    return TrainedOn.from_folder(Path(init, "model")) or TrainedOn.from_folder(Path(init)) or TrainedOn()


def seen_in(record: TrainedOn, images: Sequence[ImageFile], marks: np.ndarray) -> np.ndarray:
    """A flag for each image."""
    return np.isin(marks, record.images)
