"""Which images are held out for validation, and a model's record of those that it was trained on."""

import io
import logging
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from queuepretrain.errors import UserError

log = logging.getLogger(__name__)

MAX_HELD_OUT_IMAGES = 1000
MIN_HELD_OUT_IMAGES = 2
MIXER = 0x9E3779B97F4A7C15
RECORD = "trained_on.npz"


def sorted_once(marks: np.ndarray) -> np.ndarray:
    """As np.unique, which takes many times as long for millions of fingerprints."""
    marks = np.sort(marks)
    return np.delete(marks, np.flatnonzero(marks[1:] == marks[:-1]))


def _no_marks() -> np.ndarray:
    return np.empty(0, np.uint64)


@dataclass(frozen=True)
class TrainedOn:
    """The fingerprints of what a model, and each model that it started from, was trained on."""

    images: np.ndarray = field(default_factory=_no_marks)
    shards: np.ndarray = field(default_factory=_no_marks)  # streamed ones, whose images were never listed
    spared: np.ndarray = field(default_factory=_no_marks)  # the images of those shards that were held out

    @classmethod
    def from_folder(cls, model: Path) -> "TrainedOn | None":
        try:
            with np.load(model / RECORD, allow_pickle=False) as arrays:
                return cls(arrays["images"], arrays["shards"], arrays["spared"])
        except FileNotFoundError, NotADirectoryError:
            return None
        except ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile:
            raise UserError(f"{model / RECORD} is damaged") from None

    def plus(self, marks: np.ndarray) -> "TrainedOn":
        return TrainedOn(sorted_once(np.concatenate([self.images, marks])), self.shards, self.spared)

    def joined(self, other: "TrainedOn") -> "TrainedOn":
        """A shard's image stays spared unless a model that streamed any shard did not spare it."""
        each = [record.spared for record in (self, other) if len(record.shards)] or [self.spared]
        spared = np.intersect1d(each[0], each[-1])
        return TrainedOn(self.plus(other.images).images, np.union1d(self.shards, other.shards), spared)

    def files(self) -> dict[str, bytes]:
        """For the model's folder."""
        file = io.BytesIO()
        np.savez(file, images=self.images, shards=self.shards, spared=self.spared)
        return {RECORD: file.getvalue()}


def held_out(
    marks: np.ndarray, share: float, trained: np.ndarray | None = None, most: int = MAX_HELD_OUT_IMAGES, salt: int = 0
) -> np.ndarray:
    """A flag for each fingerprint: the lowest ones are held out, so names, order and seed play no part.

    `trained` flags the images that the starting model has seen, which are passed over. A very small set keeps all.
    """
    different = sorted_once(marks[marks != 0])
    wanted = min(int(len(different) * share), most)
    free = different if trained is None else different[~np.isin(different, marks[trained])]
    if len(free) < MIN_HELD_OUT_IMAGES <= wanted:
        warn_of_nothing_unseen()
    if salt:  # multiplying by an odd number reorders them
        free = free[np.argsort(free * np.uint64((2 * salt + 1) * MIXER % 2**64))]
    chosen = free[:wanted]
    return np.isin(marks, chosen) if len(chosen) >= MIN_HELD_OUT_IMAGES else np.zeros(len(marks), bool)


def warn_of_nothing_unseen() -> None:
    log.warning("init or the teacher was trained on these images, so none can be held out: give data.val to validate")


def held_out_by_position(count: int, share: float) -> np.ndarray:
    """[count] flags, as runs of format 1 drew them."""
    wanted = min(int(count * share), MAX_HELD_OUT_IMAGES)
    return np.random.default_rng(0).permutation(count) < (wanted if wanted >= MIN_HELD_OUT_IMAGES else 0)
