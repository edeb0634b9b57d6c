"""YOLO: a YAML file, a list of images, or images/ beside labels/."""

import os
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from queuepretrain.config.data import IMAGE_SUFFIXES
from queuepretrain.data import tables
from queuepretrain.data.annotations.layouts.base import (
    Found,
    NoAnnotationsError,
    Parts,
    Reading,
    enclosing,
    files_in,
    folders_in,
    images_under,
    subfolder,
)
from queuepretrain.data.annotations.layouts.lists import (
    FileIndex,
    ReadFiles,
    lines_of,
    parts_of,
    root_of_list,
    split_lists,
)
from queuepretrain.data.annotations.layouts.mask_folders import pair_masks
from queuepretrain.data.annotations.layouts.yolo_labels import IMAGE_FOLDERS, label_files, read_labels, twin_folder
from queuepretrain.data.annotations.layouts.yolo_yaml import YAML_SUFFIXES, YoloYaml, locate, yamls_in
from queuepretrain.data.annotations.marks import Listing
from queuepretrain.data.layout.parts import Split
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError

NAME = "YOLO"
NAME_LISTS = ("classes.txt", ".names", "_darknet.labels")  # as LabelImg, Darknet and Roboflow end them


def find_yolo(source: Path, reading: Reading) -> Found | None:
    encoding = reading.config.encoding
    if source.is_dir():
        described = [yaml for yaml in yamls_in(source, encoding) if yaml.parts]
        if any((yaml.parts, yaml.names) != (described[0].parts, described[0].names) for yaml in described):
            raise UserError(f"{source} has several YOLO files: name {described[0].file} or {described[-1].file}")
        return _from_yaml(described[0], reading) if described else _from_folder(source, None, reading)
    if source.suffix.lower() in YAML_SUFFIXES:
        yaml = YoloYaml.read(source, encoding)
        return _from_yaml(yaml, reading) if yaml.parts else _from_folder(source.parent, yaml, reading)
    if source.suffix.lower() != ".txt":
        return None
    images = _listed(source, [], encoding)
    if not any(label_files(images)):
        return None
    read = _reader(root_of_list(source), None, reading)
    return Found(NAME, source, {None: partial(read, images)}, is_piece=True)


def _from_yaml(yaml: YoloYaml, reading: Reading) -> Found:
    parts: Parts = {split: partial(_read_part, yaml, split, reading) for split in yaml.parts}
    return Found(NAME, yaml.file, parts)


def _read_part(yaml: YoloYaml, split: Split, reading: Reading, skips: Skips) -> Listing:
    places = {name: yaml.locate(name) for name in yaml.parts[split]}
    images = []
    for name, place in places.items():
        if place is None:
            error = UserError if any(places.values()) else NoAnnotationsError
            raise error(f"{yaml.file}: '{name}' does not exist")
        if place.is_dir():
            images += images_under(subfolder(place, "images") or place)
        else:
            images += _listed(place, [yaml.file.parent], reading.config.encoding)
    if not images:
        raise NoAnnotationsError(f"{yaml.file}: there is no image in {', '.join(places)}")
    return _reader(yaml.file.parent, yaml, reading)(list(dict.fromkeys(images)), skips)


def _listed(file: Path, bases: list[Path], encoding: str) -> list[str]:
    """An image that cannot be found keeps its place, to be counted as missing."""
    root = root_of_list(file)
    index = cache(lambda: FileIndex(images_under(subfolder(root, *IMAGE_FOLDERS) or root)))
    images = []
    for line in lines_of(file, encoding):
        found = locate(line, [file.parent, root, *bases]) or index().find(line)
        images.append(str(found or root / os.path.basename(line)))
    return images


def _from_folder(source: Path, yaml: YoloYaml | None, reading: Reading) -> Found | None:
    if source.name.lower() == "labels" and subfolder(source.parent, *IMAGE_FOLDERS):
        source = source.parent
    folder = subfolder(source, "images") or source
    is_piece = any(inner.name.lower() in IMAGE_FOLDERS for inner in (source, source.parent))
    lists = split_lists(source, "main")
    has_own_images = folder != source or is_piece or files_in(folder, *IMAGE_SUFFIXES)
    if not (has_own_images or lists or any(inner.name.startswith("obj_") for inner in folders_in(source))):
        return None
    images = images_under(folder)
    labels = next(filter(None, label_files(images)), None)
    if labels is None and not (reading.masks and yaml and yaml.masks_dir):
        return None
    if labels and labels.parent != twin_folder(folder, "labels") and files_in(labels.parent, ".xml"):
        return None  # LabelImg leaves both kinds beside the images
    parts = parts_of(images, folder, lists, _reader(source, yaml, reading), reading.config.encoding)
    return Found(NAME, subfolder(source, "labels") or source, parts, is_piece)


def _reader(folder: Path, yaml: YoloYaml | None, reading: Reading) -> ReadFiles:
    names = yaml.names if yaml else {}
    if not names:
        nearby, names = _names_near(folder, reading.config.encoding)
        yaml = yaml or nearby
    if reading.masks and yaml:
        return partial(_read_masks_or_labels, yaml, names, reading)
    return partial(read_labels, names, bool(yaml and yaml.has_keypoints), reading)


def _read_masks_or_labels(
    yaml: YoloYaml, names: dict[int, str], reading: Reading, images: Sequence[str], skips: Skips
) -> Listing:
    twin = cache(partial(twin_folder, name=yaml.masks_dir or "masks"))
    folders = map(twin, {Path(image).parent for image in images})
    if not (yaml.masks_dir or any(folder and folder.is_dir() for folder in folders)) and any(label_files(images)):
        return read_labels(names, yaml.has_keypoints, reading, images, skips)
    return pair_masks(lambda image: twin(image.parent), yaml.legend, images, skips)


def _names_near(folder: Path, encoding: str) -> tuple[YoloYaml | None, dict[int, str]]:
    """From the nearest file of this set. A YAML file above the set counts only if it names this folder."""
    own = enclosing(folder, IMAGE_FOLDERS)
    for inner in [*own, *own[-1].parents[:2]]:
        described = [yaml for yaml in yamls_in(inner, encoding, inner in own) if yaml.names]
        if inner not in own or len(described) > 1:
            described = [yaml for yaml in described if _covers(yaml, folder)] or (described if inner in own else [])
        if any(yaml.names != described[0].names for yaml in described):
            raise UserError(f"{inner} has YOLO files with different class names: name the one to read")
        if described:
            return described[0], described[0].names
        lists = [*files_in(inner, *NAME_LISTS), *files_in(subfolder(inner, "labels") or inner, *NAME_LISTS)]
        if lists and inner in own:
            lines = tables.read_text(lists[0], encoding).splitlines()
            return None, dict(enumerate(line.strip(" \t") for line in lines if line.strip()))
    return None, {}


def _covers(yaml: YoloYaml, folder: Path) -> bool:
    return any(place.is_relative_to(folder) or folder.is_relative_to(place) for place in yaml.places())
