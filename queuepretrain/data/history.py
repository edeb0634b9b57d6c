"""What earlier work asks of a run's data: the run that is already in `out`, and the model that `init` names."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from queuepretrain.config.data import PairDataConfig, ReadConfig, as_source
from queuepretrain.config.loader import validate
from queuepretrain.config.pretraining import ClickConfig
from queuepretrain.data import remote
from queuepretrain.data.fingerprints import Fingerprints
from queuepretrain.data.holdout import TrainedOn, held_out_by_position
from queuepretrain.data.layout.boundary import is_allowed
from queuepretrain.data.pretraining.reader import Format1
from queuepretrain.data.pretraining.sets import TrainingSets, read_sets
from queuepretrain.data.refs import ImageFile, ShardMember
from queuepretrain.data.shards.stream import shard_mark
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.captions import read_rows
from queuepretrain.data.tables.parquet import ParquetCell
from queuepretrain.errors import UserError

log = logging.getLogger(__name__)


def format_1_digest(out: Path | None) -> str | None:
    """The data's digest, if `out` holds a run of format 1: one with work done whose run.json names no later format.

    Such a run knew no parts of a set, held images out by position, and left their content out of its digest.
    """
    begun = _run_file(out) if out else {}
    if out is None or begun.get("format", 1) != 1:
        return None
    has_work = (out / "model").is_dir() or any(out.glob("checkpoints/*.ckpt"))
    return begun.get("data") if has_work or "format" in begun else None


def _run_file(run: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((run / "run.json").read_text(encoding="utf-8")))
    except FileNotFoundError, NotADirectoryError:
        return {}
    except ValueError, TypeError, RecursionError:
        raise UserError(f"{run / 'run.json'} is damaged") from None


def refuse_format_1(out: Path | None) -> NoReturn:
    raise UserError(
        f"{out} holds a run of an earlier version with other data: the set has changed, or that version read it "
        "differently. Choose another out, or finish the run with that version"
    )


def sets_of_format_1(
    data: PairDataConfig, clicks: ClickConfig | None, digest: str, skips: Skips
) -> TrainingSets | None:
    """The training and validation sets that gave `digest`; None if no way of reading the data gives it now."""
    ways = [Format1(train, val) for train in (True, False) for val in ((True, False) if data.val else (True,))]
    for way in ways:
        with suppress(UserError), skips.attempt():
            sets = _cut_by_position(read_sets(data, clicks, skips, way), data)
            if sets.rows_digest() != digest:
                raise UserError("other data")
            return sets
    return None


def _cut_by_position(sets: TrainingSets, data: PairDataConfig) -> TrainingSets:
    held = np.zeros(len(sets.marks), bool)
    if sets.stream and not data.val:
        return sets.holding_out_of_stream(sets.stream.hold_out(data.holdout), with_copies=False)
    if not data.val:
        main = sets.main_images()
        held[main] = held_out_by_position(len(main), data.holdout)
    return sets.holding_out(held)


def trained_on(init: Path | str | None) -> TrainedOn:
    """Of a run or a model folder. Empty for a published model, whose images are not known."""
    if init is None:
        return TrainedOn()
    model = next((path for path in (Path(init, "model"), Path(init)) if (path / "model.json").is_file()), None)
    if model is None:
        return TrainedOn()
    if record := TrainedOn.from_folder(model):
        return record
    run = model.parents[1] if model.parent.name == "checkpoints" else model.parent
    with suppress(UserError, OSError, KeyError):
        return _read_again(_run_file(run))
    log.warning("%s has no record of its training images: if they are in this set, validation is flattered", init)
    return TrainedOn()


def _read_again(begun: dict[str, Any]) -> TrainedOn:
    """A model of format 1 has no record, but its run names its data. If that has changed, all of it counts."""
    settings = begun["settings"]
    named = [value for key, value in settings.items() if key == "data.train" or key.endswith(".path")]
    if any(remote.is_url(place) or not is_allowed(place) for place in named):
        raise UserError("its data is out of reach")

    def section(name: str) -> dict[str, Any]:
        return {key.partition(".")[2]: value for key, value in settings.items() if key.startswith(f"{name}.")}

    init = settings["init"]
    earlier = trained_on(None if init == settings["out"] else init)
    if "task" in settings:
        reading = validate(
            ReadConfig, {key: settings[f"data.{key}"] for key in ("image_column", "image_root", "encoding")}
        )
        images = read_rows(as_source(settings["data.train"]), reading, Skips(quiet=True)).images or []
        return earlier.plus(Fingerprints.of(images, Skips(quiet=True)).marks)
    data = validate(PairDataConfig, section("data"))
    clicks = validate(ClickConfig, section("clicks")) if settings["objective"] == "clicks" else None
    sets = sets_of_format_1(data, clicks, begun["data"], Skips(quiet=True))
    everything = data.model_copy(update={"val": None})
    sets = sets or read_sets(everything, clicks, Skips(quiet=True), Format1(True, True))
    return sets.added_to(earlier)


def seen_in(record: TrainedOn, images: Sequence[ImageFile], marks: np.ndarray) -> np.ndarray:
    """A flag for each image: whether the model was trained on it, or on a stream of the shard that it lies in."""
    seen = np.isin(marks, record.images)
    if len(record.shards):
        homes = [_shard_of(image) for image in images]
        streamed = {home for home in set(homes) if home and shard_mark(home, remote.size_of(home)) in record.shards}
        inside = np.array([home in streamed for home in homes], bool)
        seen |= inside & ~np.isin(marks, record.spared)
    return seen


def _shard_of(image: ImageFile) -> str | None:
    match image:
        case ShardMember():
            return image.shard
        case ParquetCell():
            return image.group.location
    return None
