"""One shard's samples, indexed so that they can be read in any order."""

import json
import os
import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

from queuepretrain.config.data import MEDIA_SUFFIXES
from queuepretrain.data import remote
from queuepretrain.data.refs import ImageFile, ShardMember
from queuepretrain.data.tables.columns import EVERY_OTHER, Column, Table, simplify
from queuepretrain.data.tables.parquet import read_parquet
from queuepretrain.data.tables.records import table_of_records
from queuepretrain.data.tables.text import decoding_errors
from queuepretrain.errors import UserError

END_MARKER_BYTES = 1024
MEMBER_SUFFIXES = {"text": ("txt", "text", "caption"), "label": ("cls",)}
PACKED_KEY = re.compile(r"\d{10}-([0-9a-f]{16})")  # a row's number, and its image's fingerprint before packing

Sample = dict[str, tarfile.TarInfo]  # by what follows the key in the member's name


class Shard(NamedTuple):
    location: str  # a path or a URL
    samples: int | None = None  # as recorded when it was written
    size: int | None = None
    held_out: bool = False
    is_validation: bool = False  # the packed set's own validation part, as opposed to a slice of it


class ShardIndex(NamedTuple):
    table: Table  # a row for each image
    kinds: Counter[str]  # of members
    problem: tuple[str, int] | None  # what is wrong, and the samples lost to it

    @property
    def images(self) -> list[ImageFile]:
        return self.table["image"]


def is_parquet(shard: Shard) -> bool:
    return remote.shown(shard.location).lower().endswith(".parquet")


def index_shard(shard: Shard, columns: Sequence[Column], encoding: str) -> ShardIndex:
    if is_parquet(shard):
        return ShardIndex(read_parquet(shard.location, columns, streamed=True), Counter(), None)
    name = remote.shown(shard.location)
    table: Table = {"image": []}
    kinds = Counter[str]()
    try:
        with remote.open_file(shard.location) as file:
            members, damage = _members(file)
            samples = _samples(members, name)
            kinds.update(kind for sample in samples.values() for kind in sample)
            images = {key: image for key, sample in samples.items() if (image := _image_of(key, sample, shard))}
            if damage:  # the sample at the cut may have lost its caption
                images = {key: image for key, image in images.items() if _is_whole(samples[key], kinds)}
            table = _fields([samples[key] for key in images], file, name, columns, encoding)
            table["image"] = list(images.values())
    except FileNotFoundError:
        damage = "missing"
    count, problem = len(table["image"]), None
    if shard.samples is not None and count < shard.samples:
        lost = shard.samples - count
        problem = f"{name}: {damage or 'incomplete'}, {lost} of {shard.samples} samples lost", lost
    elif damage:
        problem = f"{name}: {damage} after {count} samples; no manifest or _stats.json says how many are lost", 1
    return ShardIndex(table, kinds, problem)


def _members(file: BinaryIO) -> tuple[list[tarfile.TarInfo], str | None]:
    """The whole ones, and what is wrong with the file."""
    members, size, end = [], os.fstat(file.fileno()).st_size, 0
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                end = member.offset_data + member.size
                if end > size:
                    break
                if member.isfile() and not os.path.basename(member.name).startswith("."):
                    members.append(member)
    except tarfile.TarError:
        return members, "cut short" if end else "not an uncompressed tar file"
    file.seek(end)
    return members, None if file.read(2 * END_MARKER_BYTES).startswith(bytes(END_MARKER_BYTES)) else "cut short"


def _samples(members: list[tarfile.TarInfo], name: str) -> dict[str, Sample]:
    """A key ends at the last dot, as in bottle_1.5l.jpg, unless only the first pairs anything, as in a.input.jpg."""

    def grouped(key_of: Callable[[str], str]) -> dict[str, Sample]:
        samples: dict[str, Sample] = defaultdict(dict)
        for member in members:
            key = key_of(member.name)
            kind = member.name[len(key) + 1 :].lower()
            if kind in samples[key] and _is_image(kind):
                raise UserError(f"{name} has two images with the key '{key}'")
            samples[key][kind] = member
        return samples

    samples = grouped(lambda path: os.path.splitext(path)[0])
    if any(len(sample) > 1 and any(map(_is_image, sample)) for sample in samples.values()):
        return samples
    short = grouped(lambda path: path[: path.rfind("/") + 1] + path.rpartition("/")[2].partition(".")[0])
    has_notes = any(not _is_image(kind) for sample in short.values() for kind in sample)
    return short if has_notes else samples


def _is_image(kind: str) -> bool:
    return f".{kind}".endswith(MEDIA_SUFFIXES)


def _image_of(key: str, sample: Sample, shard: Shard) -> ShardMember | None:
    kinds = [kind for kind in sample if _is_image(kind)]
    if len(kinds) > 1:
        raise UserError(f"{remote.shown(shard.location)} has two images with the key '{key}': {', '.join(kinds)}")
    if not kinds:
        return None
    member, packed = sample[kinds[0]], PACKED_KEY.fullmatch(key)
    return ShardMember(
        shard.location, member.name, member.offset_data, member.size, int(packed[1], 16) if packed else 0
    )


def _is_whole(sample: Sample, kinds: Counter[str]) -> bool:
    return "txt" in sample if "txt" in kinds else len(sample) > 1


def _fields(samples: list[Sample], file: BinaryIO, name: str, columns: Sequence[Column], encoding: str) -> Table:
    """Each role from a member of its own, or else from a field of the sample's .json."""

    def text_of(member: tarfile.TarInfo) -> str:
        file.seek(member.offset_data)
        return file.read(member.size).decode(encoding).removeprefix("\ufeff")

    def record_of(sample: Sample) -> dict[str, Any]:
        member = next((member for kind, member in sample.items() if kind.endswith("json")), None)
        try:
            record = json.loads(text_of(member)) if member else {}
        except json.JSONDecodeError, RecursionError:
            raise UserError(f"{name}:{member.name if member else ''} is not valid JSON") from None
        return record if isinstance(record, dict) else {"caption": record}

    kinds = list(dict.fromkeys(kind for sample in samples for kind in sample if not _is_image(kind)))
    table: Table = {}
    with decoding_errors(f"a member of {name}", encoding):
        for column in columns:
            if kind := _kind_for(column, kinds, name):
                table[column.role] = [text_of(sample[kind]).strip() if kind in sample else "" for sample in samples]
        rest = [column for column in columns if column.role != "image" and column.role not in table]
        if rest and any(kind.endswith("json") for kind in kinds):
            records = [record_of(sample) for sample in samples]
            header = list(dict.fromkeys(key for record in records for key in record))
            present = [replace(column, required=False) for column in rest if column.find(header)]
            table |= table_of_records(name, records, [*present, *{EVERY_OTHER}.intersection(rest)])
    return table


def _kind_for(column: Column, kinds: list[str], name: str) -> str | None:
    """The kind of member that holds a role."""
    if column.chosen:
        return next((kind for kind in kinds if simplify(kind) == simplify(column.chosen)), None)
    suffixes = MEMBER_SUFFIXES.get(column.role, ())
    found = [kind for kind in kinds if kind in suffixes] or [k for k in kinds if k.rpartition(".")[2] in suffixes]
    if len(found) > 1 and found[0] not in suffixes:
        raise UserError(f"{name} has the members {', '.join(found[:5])}: name one with --{column.role}-column")
    return found[0] if found else None
