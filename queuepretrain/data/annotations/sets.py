"""A set of images with a label, boxes, a mask or a question each."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from queuepretrain.config.data import ReadConfig
from queuepretrain.config.finetuning import TaskName
from queuepretrain.data.annotations.class_names import ClassNames
from queuepretrain.data.annotations.geometry import Geometry
from queuepretrain.data.annotations.masks import MAX_CLASSES, ClassMask, MaskFile, Outlines, pair_with_masks
from queuepretrain.data.annotations.object_formats import read_coco, read_objects
from queuepretrain.data.annotations.questions import Question, read_questions
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.labels import read_labelled, split_folder
from queuepretrain.errors import ImageError, UserError

log = logging.getLogger(__name__)

CROWD_VALUE = 65535
Target = TypeVar("Target")
Entry = TypeVar("Entry", bound=tuple)


class LabelSpace(NamedTuple):
    """What a model's outputs mean. Whatever is None is taken from the data."""

    classes: list[str] | None = None
    mask_values: list[int] | None = None  # each class's value in mask files
    ignore_index: int | None = None


class Objects(NamedTuple):
    boxes: np.ndarray  # [n, 4] in the upright image's pixels
    labels: np.ndarray
    iscrowd: np.ndarray
    area: np.ndarray
    geometry: Geometry


@dataclass(frozen=True)
class Annotated(Generic[Target]):
    space: LabelSpace
    images: list[str]
    targets: list[Target]

    def __len__(self) -> int:
        return len(self.images)

    def select(self, keep: Iterable[bool]) -> "Annotated":
        rows = np.flatnonzero(list(keep))
        return replace(self, images=[self.images[row] for row in rows], targets=[self.targets[row] for row in rows])

    @property
    def classes(self) -> list[str]:
        return self.space.classes or []


def read_annotated(
    task: TaskName, source: Path, split: str, config: ReadConfig, space: LabelSpace, skips: Skips
) -> Annotated:
    if not source.exists():
        raise UserError(f"{source} does not exist")
    source = split_folder(source, split)
    found: Annotated[Any]
    match task:
        case "classification":
            images, labels = read_labelled(source, config)
            names = ClassNames(space.classes or sorted(set(labels)))
            targets = [names.index(label, f"{source} ({image})") for image, label in zip(images, labels, strict=True)]
            skips.total += len(images)
            found = Annotated(LabelSpace(names.names), images, targets)
        case "vqa":
            rows = read_questions(source, config)
            answers = {name: row for row, name in enumerate(space.classes or sorted({row[2] for row in rows}))}
            questions = [Question(text, answers.get(answer, -1)) for _, text, answer in rows]
            found = Annotated(LabelSpace(list(answers)), [row[0] for row in rows], questions)
            skips.total += len(set(found.images))
            if split == "train":
                found = found.select(question.answer >= 0 for question in questions)
        case "detection":
            found = _read_boxes(source, split, config, space, skips)
        case "segmentation" if source.suffix.lower() == ".json":
            found = _read_outlines(source, config, space, skips)
        case "segmentation":
            found = _read_masks(source, space, skips)
    skips.enforce_limit()
    if not found.images:
        raise UserError(f"{source} has no readable image")
    return found


def _measured(entries: list[Entry], skips: Skips) -> Iterator[tuple[Entry, Geometry]]:
    """Each entry whose image, its first item, can be opened."""
    skips.total += len(entries)
    for entry in entries:
        try:
            yield entry, Geometry.of(entry[0])
        except ImageError as error:
            skips.add(str(error))


def _read_boxes(source: Path, split: str, config: ReadConfig, space: LabelSpace, skips: Skips) -> Annotated:
    listing, listed = read_objects(source, split, config, space.classes)
    seen = {item.name for entry in listing for item in entry.objects}
    names, images, targets, flat = ClassNames(space.classes or listed or sorted(seen)), [], [], 0
    for entry, geometry in _measured(listing, skips):
        drawn = np.array([item.box for item in entry.objects], np.float32).reshape(-1, 4)
        boxes = geometry.upright_boxes(drawn * (geometry.size * 2 if entry.relative else 1), entry.frame, entry.file)
        sides = boxes[:, 2:] - boxes[:, :2]
        labels = np.array([names.index(item.name, entry.file) for item in entry.objects], np.int64)
        crowd = np.array([item.crowd for item in entry.objects], np.int64)
        area = np.array([item.area or own for item, own in zip(entry.objects, sides.prod(1), strict=True)], np.float32)
        real = (sides > 0).all(1)
        flat += int((~real).sum())
        images.append(entry.image)
        targets.append(Objects(boxes[real], labels[real], crowd[real], area[real], geometry))
    if flat:
        log.warning("%s: left out %d boxes with no area", source, flat)
    if images and not any(len(target.boxes) for target in targets):
        raise UserError(f"{source} has no boxes")
    return Annotated(LabelSpace(names.names), images, targets)


def _read_outlines(source: Path, config: ReadConfig, space: LabelSpace, skips: Skips) -> Annotated:
    listing, listed = read_coco(source, config)
    if not any(item.outline for entry in listing for item in entry.objects):
        raise UserError(f"{source} has no polygons")
    names = ClassNames(space.classes or dict.fromkeys(["background", *(listed or [])]))
    values, images, targets = space.mask_values or _checked(list(range(len(names.names))), source), [], []
    for entry, geometry in _measured(listing, skips):
        large_first = sorted(entry.objects, key=lambda item: (not item.crowd, -(item.area or 0)))
        shapes = [
            (CROWD_VALUE if item.crowd else values[names.index(item.name, entry.file)], item.outline)
            for item in large_first
            if item.outline
        ]
        images.append(entry.image)
        targets.append(
            ClassMask(Outlines(entry.file, geometry, entry.frame or geometry.size, shapes), values, CROWD_VALUE)
        )
    return Annotated(LabelSpace(names.names, values, space.ignore_index), images, targets)


def _read_masks(source: Path, space: LabelSpace, skips: Skips) -> Annotated:
    """Every mask is read now, so that a wrong one stops the run at its start."""
    masks = {image: MaskFile(mask, geometry) for (image, mask), geometry in _measured(pair_with_masks(source), skips)}
    first_with: dict[int, str] = {}
    for mask in masks.values():
        first_with = dict.fromkeys(np.flatnonzero(np.bincount(mask.values().ravel())).tolist(), mask.file) | first_with
    classes, values, ignored = space
    if values is None:
        binary = first_with.keys() == {0, 255}
        ignored = 255 if ignored is None and not binary else ignored
        values = [value for value in sorted(first_with) if value != ignored]
        if classes and not (binary and len(classes) == 2):
            values = [value for value in range(len(classes) + 1) if value != ignored][: len(classes)]
    for value, file in first_with.items():
        if value != ignored and value not in values:
            raise UserError(f"{file}: unknown label {value}. If it marks void, set data.ignore_index={value}")
    space = LabelSpace(classes or list(map(str, values)), _checked(values, source), ignored)
    return Annotated(space, list(masks), [ClassMask(mask, values, ignored) for mask in masks.values()])


def _checked(values: list[int], source: Path) -> list[int]:
    if len(values) > MAX_CLASSES:
        raise UserError(f"{source} has {len(values)} classes; segmentation takes at most {MAX_CLASSES}")
    return values
