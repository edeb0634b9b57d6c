"""COCO: a .json file of images, categories and annotations for each part."""

import mmap
import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from queuepretrain.data import tables
from queuepretrain.data.annotations.layouts.base import Found, NoAnnotationsError, Parts, Reading, files_in, subfolder
from queuepretrain.data.annotations.marks import Listing, Marked, MarkedImage, Outline, box_around, frame_of
from queuepretrain.data.layout.image_paths import resolve_images
from queuepretrain.data.layout.parts import split_files, split_named_files, split_of
from queuepretrain.data.refs import ImageFile
from queuepretrain.data.skips import Skips
from queuepretrain.data.tables.columns import text_cell
from queuepretrain.errors import UserError

NAME = "COCO"
BROKEN = (KeyError, IndexError, TypeError, ValueError, OverflowError, AttributeError)
MAX_FILES_EXAMINED = 100  # a folder with more has a file for each image, which is another layout

Record = dict[str, Any]  # as the file has it


def mentions(file: Path, *keys: str) -> bool:
    """Whether a JSON file has all these keys, at any depth. Far quicker than parsing it."""
    if not file.stat().st_size:
        return False
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return all(content.find(f'"{key}"'.encode()) >= 0 for key in keys)


def json_files_of(source: Path) -> list[Path]:
    if source.is_file():
        return [source] if source.suffix.lower() == ".json" else []
    notes = subfolder(source, "annotations")
    return [*files_in(source, ".json"), *(files_in(notes, ".json") if notes else [])][:MAX_FILES_EXAMINED]


def find_coco(source: Path, reading: Reading) -> Found | None:
    files = json_files_of(source)
    if source.is_file():
        if not files or _is_another_layout(source):
            return None
        return Found(NAME, source, _parts_in(source, reading), is_piece=True)
    # COCO's own folder also has captions, keypoints and stuff.
    instances = [file for file in files if file.name.lower().startswith("instances")]
    files = [file for file in instances or files if _is_coco(file)]
    if not files:
        return None
    if len(files) == 1 and not split_of(files[0].stem):
        return Found(NAME, files[0], _parts_in(files[0], reading))
    by_split = split_named_files([str(file) for file in files])
    for own in by_split.values():
        if len(own) > 1:
            raise UserError(f"{source} has several COCO files for one part: name {own[0]} or {own[1]}")
    return Found(NAME, files[0], {split: partial(_read, Path(own[0]), reading) for split, own in by_split.items()})


def _parts_in(file: Path, reading: Reading) -> Parts:
    """One file may list the images of train/ and of val/, unless it is itself named as a part."""
    if split_of(file.stem) or split_of(file.parent.name, alone=True):
        return {None: partial(_read, file, reading)}
    whole = _read(file, reading, reading.skips)
    paths = [str(entry.image) for entry in whole.images if entry.image]
    by_split = split_files(paths, os.path.commonpath(paths)) if len(set(paths)) > 1 else {}
    parts: Parts = {split: partial(_among, whole, set(own)) for split, own in by_split.items() if split}
    return parts | {None: lambda _: whole}


def _among(whole: Listing, images: set[str], skips: Skips) -> Listing:
    return whole._replace(images=[entry for entry in whole.images if entry.image in images])


def _is_coco(file: Path) -> bool:
    return mentions(file, "images", "categories", "category_id")


def _is_another_layout(file: Path) -> bool:
    """Label Studio's, or a table. Any other file is read as COCO, so that its message can say what it lacks."""
    return not _is_coco(file) and (mentions(file, "from_name") or mentions(file, "objects"))


def _read(file: Path, reading: Reading, skips: Skips) -> Listing:
    try:
        coco = next(iter(tables.read_json(file, reading.config.encoding)), dict[str, Any]())
        entries = _by_id(coco["images"], "file_name", file)
        notes = _notes_of(coco, file)
        categories = _by_id(sorted(coco["categories"], key=lambda category: int(category["id"])), "name", file)
        names = {key: str(text_cell(category["name"])) for key, category in categories.items()}
        frames = {key: frame_of(entry.get("width"), entry.get("height")) for key, entry in entries.items()}
        files = [entry["file_name"].strip() for entry in entries.values()]
        paths = resolve_images(files, file, reading.config.image_root)
    except BROKEN as error:
        raise UserError(f"{file} is not a whole COCO instances file: {_cause(error)}") from None

    objects = defaultdict(list)
    for place, note in enumerate(notes, 1):
        try:
            image, category = str(note["image_id"]), str(note["category_id"])
            if image not in entries:
                raise UserError(f"{file}: image_id {image} has annotations, but is not in 'images'")
            if category not in names:
                raise UserError(f"{file}: unknown label: category_id {category} is not in 'categories'")
            objects[image].append(_object(note, names[category], frames[image], reading.masks))
        except BROKEN as error:
            raise UserError(f"{file}, annotation {place} (id {note.get('id')}): {_cause(error)}") from None
    if _crowd_means_mask(notes):
        skips.note(f"{file.name}: objects with iscrowd=1 are read as ordinary ones, since CVAT marks every mask so")
        objects.update({key: [item._replace(crowd=False) for item in items] for key, items in objects.items()})
    images = [
        MarkedImage(
            path, f"{file} ({entry['file_name']})", objects[key], frames[key], fields=entry if reading.fields else {}
        )
        for path, (key, entry) in zip(paths, entries.items(), strict=True)
    ]
    return Listing(images, list(dict.fromkeys(names.values())))


def _cause(error: Exception) -> str:
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)


def _by_id(records: list[Record], name: str, file: Path) -> dict[str, Record]:
    by_id: dict[str, Record] = {}
    for record in records:
        first = by_id.setdefault(str(record["id"]), record)
        if first[name] != record[name]:
            raise UserError(f"{file}: '{first[name]}' and '{record[name]}' both have the id {record['id']}")
    return by_id


def _notes_of(coco: Record, file: Path) -> list[Record]:
    notes = coco.get("annotations")
    if not notes:
        raise NoAnnotationsError(f"{file} has no annotations")
    if not all(isinstance(note, dict) for note in notes):
        raise TypeError("each annotation must be a JSON object")
    if "segments_info" in notes[0]:
        raise UserError(f"{file} is COCO's panoptic format, which is not read: use the instances file, or class masks")
    if "caption" in notes[0] and "category_id" not in notes[0]:
        raise UserError(f"{file} holds captions, not objects: use the instances file")
    return notes


def _crowd_means_mask(notes: list[Record]) -> bool:
    """CVAT's exports are known by an attribute that it gives every object. No other set is all crowds."""
    crowds = [note for note in notes if _is_crowd(note)]
    from_cvat = all(isinstance(note.get("attributes"), dict) and "occluded" in note["attributes"] for note in crowds)
    return bool(crowds) and (from_cvat or len(crowds) == len(notes))


def _is_crowd(note: Record) -> bool:
    return bool(int(note.get("iscrowd") or 0))


def _object(note: Record, name: str, frame: tuple[int, int] | None, masks: bool) -> Marked:
    box = note.get("bbox")
    outline = _outline(note.get("segmentation"), frame) if masks or not box else None
    if not box:
        box = _box_of(outline)
    if len(box) != 4:
        raise ValueError("bbox must be x, y, width and height")
    left, top, width, height = map(float, box)
    return Marked(name, [left, top, left + width, top + height], _is_crowd(note), float(note.get("area") or 0), outline)


def _outline(drawn: Any, frame: tuple[int, int] | None) -> Outline | None:
    if not drawn:
        return None
    if isinstance(drawn, dict):
        height, width = drawn["size"]
        if frame and (width, height) != frame:
            raise ValueError(f"its mask is {width}x{height}, but its image is {frame[0]}x{frame[1]}")
        counts = drawn["counts"]
        if not isinstance(counts, str) and (sum(counts) != width * height or min(counts) < 0):
            raise ValueError(f"its run lengths do not add up to {width}x{height} pixels")
        return drawn  # type: ignore[return-value]
    # Tools also write one polygon without its outer list, and points as pairs.
    if not isinstance(drawn[0], list) or all(len(point) == 2 and np.ndim(point) == 1 for point in drawn):
        drawn = [drawn]
    polygons = []
    for polygon in drawn:
        numbers = np.array(polygon, float).ravel()
        if len(numbers) % 2 or not (np.abs(numbers) < 2**20).all():
            raise ValueError("a polygon must be pairs of x and y, in pixels")
        is_plain = all(isinstance(number, int | float) for number in polygon)
        polygons.append(polygon if is_plain else numbers.tolist())
    return polygons


def _box_of(outline: Outline | None) -> list[float]:
    """x, y, width and height."""
    if isinstance(outline, dict):
        from faster_coco_eval.core import mask as run_lengths

        is_packed = isinstance(outline["counts"], str)
        return run_lengths.toBbox(outline if is_packed else run_lengths.frPyObjects(outline, *outline["size"])).tolist()
    points = [number for polygon in outline or [] for number in polygon]
    left, top, right, bottom = box_around(points or [0, 0])
    return [left, top, right - left, bottom - top]


def as_coco(listing: Listing, name_of: Callable[[ImageFile], str]) -> Record:
    """What was read from a COCO file, with other names for its images."""
    numbers = {name: number for number, name in enumerate(listing.classes or [])}
    images, notes = [], []
    for number, entry in enumerate(listing.images):
        width, height = entry.frame or (0, 0)
        images.append({"id": number, "file_name": name_of(entry.image), "width": width, "height": height})
        for item in entry.objects:
            left, top, right, bottom = item.box
            shape = {"bbox": [left, top, right - left, bottom - top], "area": item.area, "segmentation": item.outline}
            notes.append({"image_id": number, "category_id": numbers[item.name], "iscrowd": int(item.crowd), **shape})
    categories = [{"id": number, "name": name} for name, number in numbers.items()]
    return {"images": images, "categories": categories, "annotations": notes}
