"""The one place that recognises a set of boxes or masks, and says which of its parts serves which purpose."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from queuepretrain.config.data import Data
from queuepretrain.data.annotations.layouts.base import (
    Found,
    Layout,
    NoAnnotationsError,
    Parts,
    Reading,
    files_in,
    folders_in,
)
from queuepretrain.data.annotations.layouts.coco import find_coco
from queuepretrain.data.annotations.layouts.cvat import find_cvat
from queuepretrain.data.annotations.layouts.label_studio import find_label_studio
from queuepretrain.data.annotations.layouts.mask_folders import NAME as MASK_FOLDERS
from queuepretrain.data.annotations.layouts.mask_folders import find_mask_folders
from queuepretrain.data.annotations.layouts.table import find_table, open_rows
from queuepretrain.data.annotations.layouts.voc import find_voc
from queuepretrain.data.annotations.layouts.yolo import find_yolo
from queuepretrain.data.annotations.layouts.yolo_yaml import YAML_SUFFIXES
from queuepretrain.data.annotations.marks import Listing
from queuepretrain.data.layout.parts import Split, split_of, splits_among
from queuepretrain.data.layout.walk import walk
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.collections import is_pattern
from queuepretrain.errors import UserError

# For a file, the first that recognises it reads it. In a folder, only one may.
LAYOUTS: tuple[Layout, ...] = (
    find_coco,
    find_label_studio,
    find_cvat,
    find_voc,
    find_yolo,
    find_mask_folders,
    find_table,
)
MAX_DEPTH = 3  # of folders around a set, as in download/VOCdevkit/VOC2012
MAX_FOLDERS_SEARCHED = 20
EXPECTED = {
    False: "boxes: a COCO .json, Pascal VOC .xml files, or YOLO's images/ and labels/ or .yaml",
    True: "masks: images/ and masks/, a COCO .json with polygons, or YOLO polygons",
}


def recognise(data: Data, reading: Reading) -> Found:
    if not isinstance(data, Path) or is_pattern(data):
        return open_rows(data, reading)
    if not data.exists():
        raise UserError(f"{data} does not exist")
    source = Path(os.path.abspath(data))
    found = _search(source, reading, MAX_DEPTH)
    if found is None:
        raise _no_layout(source, reading)
    return found


def _search(source: Path, reading: Reading, depth: int) -> Found | None:
    each = (found for layout in LAYOUTS if (found := layout(source, reading)))
    if source.is_file():
        return next(each, None)
    here = _preferred(list(each), reading)
    if len(here) > 1:
        raise _several(source, here)
    if here or not depth:
        return here[0] if here else None
    folders = folders_in(source)
    splits = splits_among([folder.name for folder in folders])
    if splits:
        return _from_part_folders(source, splits, reading, depth - 1)
    if len(folders) > MAX_FOLDERS_SEARCHED:
        return None
    inner = {folder.name: found for folder in folders if (found := _search(folder, reading, depth - 1))}
    if len(inner) > 1:
        raise _several(source, list(inner.values()))
    if splits := splits_among(inner):
        return _from_part_folders(source, splits, reading, depth - 1)
    return next((found._replace(is_piece=False) for found in inner.values()), None)


def _preferred(found: list[Found], reading: Reading) -> list[Found]:
    """A YAML file says which of its folder's files make the set, and finished masks leave nothing to paint."""
    described = [one for one in found if one.place.suffix.lower() in YAML_SUFFIXES]
    preferred = described or [one for one in found if one.layout == MASK_FOLDERS] or found
    for one in found:
        if one not in preferred and not (described and one.layout == MASK_FOLDERS):
            reading.skips.note(f"{one.place} ({one.layout}) is not read: name it to read it instead")
    return preferred


def _several(source: Path, found: Sequence[Found]) -> UserError:
    listed = ", ".join(f"{one.place} ({one.layout})" for one in found[:5])
    return UserError(f"{source} holds several sets of annotations. Name the one to read: {listed}")


def _from_part_folders(source: Path, splits: dict[str, Split], reading: Reading, depth: int) -> Found | None:
    """train/, valid/ and test/, each a set of its own."""
    found: dict[Split, Found] = {}
    for name, split in splits.items():
        inner = _search(source / name, reading, depth)
        if inner and split in found:
            raise _several(source, [found[split], inner])
        if inner:
            found[split] = inner
    if not found:
        return None
    if len({one.layout for one in found.values()}) > 1:
        raise _several(source, list(found.values()))
    parts: Parts = {split: partial(_unrecognised, source / name, reading) for name, split in splits.items()}
    for split, inner in found.items():
        if split not in inner.parts and len(inner.parts) > 1:
            raise UserError(f"{inner.place} has parts of its own: name its folder in place of {source}")
        parts[split] = inner.parts.get(split) or next(iter(inner.parts.values()))
    return Found(next(iter(found.values())).layout, source, parts)


def other_parts(piece: Path, found: Found, reading: Reading) -> Parts:
    """The validation and test parts beside a training part that was named itself, as images/train or train.txt."""
    parts: Parts = {}
    for split, path in _sibling_parts(Path(os.path.abspath(piece))):
        with suppress(UserError):
            other = _search(path, reading, 0)
            if other and other.layout == found.layout and len(other.parts) == 1:
                parts.setdefault(split, *other.parts.values())
    return parts


def _sibling_parts(piece: Path) -> Iterator[tuple[Split, Path]]:
    for named in (piece, piece.parent):
        if split_of(named.name) == "train":
            for other in [*files_in(named.parent), *folders_in(named.parent)]:
                split = splits_among([named.name, other.name]).get(other.name)
                path = other / piece.relative_to(named)
                same_year = re.findall(r"\d+", named.name) == re.findall(r"\d+", other.name)
                if split and split != "train" and same_year and path.exists():
                    yield split, path
            return


def _unrecognised(folder: Path, reading: Reading, skips: Skips) -> Listing:
    raise _no_layout(folder, reading)


def _no_layout(source: Path, reading: Reading) -> NoAnnotationsError:
    return NoAnnotationsError(f"{source} {_contents(source)}, and no layout of {EXPECTED[reading.masks]}")


def _contents(source: Path) -> str:
    if source.is_file():
        return "is a file of another kind"
    kinds = Counter(os.path.splitext(file)[1].lower() or "other" for file in walk(source))
    files = ", ".join(f"{count} {suffix}" for suffix, count in kinds.most_common(5)) or "no"
    folders = ", ".join(f"{folder.name}/" for folder in folders_in(source)[:5])
    return f"holds {files} files" + (f" (in {folders})" if folders else "")
