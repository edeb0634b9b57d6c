"""The one place that recognises a source, and that says which of its parts serves which purpose."""

from collections.abc import Sequence
from pathlib import Path

from queuepretrain.config.data import Data, ReadConfig
from queuepretrain.data.layout.parts import SPLIT_TITLES, NoTrainingPartError, training_part, validation_part
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources import collections
from queuepretrain.data.sources.base import Joined, Reading, Source
from queuepretrain.data.sources.caption_files import FlickrTokens, JsonFile
from queuepretrain.data.sources.memory import HubDataset, Records
from queuepretrain.data.sources.shards import ShardSet
from queuepretrain.data.sources.table import TableFile
from queuepretrain.data.tables import Column
from queuepretrain.errors import UserError

LAYOUTS: tuple[type[Source], ...] = (HubDataset, Records, ShardSet, JsonFile, FlickrTokens, TableFile)


class Several(Joined):
    """A list of sources that the user gave. Each keeps its own parts."""


def open_source(data: Data, config: ReadConfig, skips: Skips, columns: Sequence[Column]) -> Source:
    return _open(data, Reading(config, skips, columns))


def _open(data: Data, reading: Reading) -> Source:
    if isinstance(data, list):
        return Several(", ".join(map(str, data)), [(None, _open(member, reading)) for member in data])
    if isinstance(data, Path):
        data = data.absolute()
    if isinstance(data, Path | str) and collections.is_pattern(data):
        return collections.open_pattern(data, reading, _open)
    for layout in LAYOUTS:
        if source := layout.recognises(data, reading):
            return source
    if isinstance(data, str):
        return collections.open_remote_folder(data, reading, _open)
    if isinstance(data, Path) and data.is_dir():
        return collections.open_folder(data, reading, _open)
    raise UserError(f"{data} does not exist")


def parts_of(source: Source, with_val: bool = True) -> tuple[Source | None, Source | None]:
    """What is trained on and what is validated on. The parts that are neither are recorded as left out."""
    if isinstance(source, Several):
        each = [parts_of(member, with_val) for _, member in source.members]
        train, val = ([part for part in side if part] for side in zip(*each, strict=True))
        return Joined.of(source, train) if train else None, Joined.of(source, val) if val else None
    parts = source.splits()
    if set(parts) == {"val"}:  # it is all there is, whatever its name
        parts = {None: parts["val"]}
    used = training_part(parts), validation_part(parts) if with_val else None
    skips = source.reading.skips
    skips.found(source.layout)
    if used[1] and "val" not in parts:
        skips.note("the set has no validation part, so its test part serves as one")
    for split, part in parts.items():
        if part not in used:
            what = f"the {SPLIT_TITLES[split]} part" if split else "what lies in none of the set's parts"
            skips.note(f"left out {what} ({part.extent()})")
    return used


def training_and_validation(source: Source, with_val: bool = True) -> tuple[Source, Source | None]:
    train, val = parts_of(source, with_val)
    if train is None:
        found = " and ".join(SPLIT_TITLES[split] for split in source.splits() if split)
        advice = "To train on that, name its own file or folder"
        raise NoTrainingPartError(f"{source} has no training part, only {found}. {advice}")
    return train, val


def part_to_score(source: Source) -> Source:
    """Its validation part, or else its test part, or else all of it."""
    if isinstance(source, Several):
        return Joined.of(source, [part_to_score(member) for _, member in source.members])
    parts = source.splits()
    source.reading.skips.found(source.layout)
    if scored := validation_part(parts):
        if len(parts) > 1:
            source.reading.skips.note(f"scoring the {'validation' if 'val' in parts else 'test'} part of {source}")
        return scored
    return source
