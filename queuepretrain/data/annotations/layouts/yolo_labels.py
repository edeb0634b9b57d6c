"""YOLO's label files: a line for each object, with a class number and a box or a polygon in shares of the image."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from queuepretrain.data import tables
from queuepretrain.data.annotations.layouts.base import NoAnnotationsError, Reading, files_in, folder_within, stem_of
from queuepretrain.data.annotations.marks import Listing, Marked, MarkedImage
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError

MAX_CLASSES = 10_000
MAX_SHARE = 1.5  # a box may reach a little past its image
IMAGE_FOLDERS = ("images", "jpegimages")


class Line(NamedTuple):
    where: str
    label: int
    numbers: list[float]


def twin_folder(folder: Path, name: str) -> Path | None:
    """`labels/train` for `images/train`: the last `images` in the path becomes `name`."""
    for inner in (folder, *folder.parents):
        if inner.name.lower() in IMAGE_FOLDERS:
            return folder_within(inner.parent, name / folder.relative_to(inner))
    return None


def label_files(images: Sequence[str]) -> list[Path | None]:
    """For each image, the one under labels/, or else the one beside it."""

    @cache
    def labels_for(folder: Path) -> dict[str, Path]:
        places = filter(None, (folder, twin_folder(folder, "labels")))
        return {stem_of(file): file for place in places for file in files_in(place, ".txt")}

    return [labels_for(Path(image).parent).get(stem_of(image)) for image in images]


def read_labels(
    names: dict[int, str], has_keypoints: bool, reading: Reading, images: Sequence[str], skips: Skips
) -> Listing:
    files = label_files(images)
    if not any(files):
        place = Path(images[0]).parent if images else "the part"
        raise NoAnnotationsError(f"{place} has no image with a YOLO label file, under labels/ or beside it")
    if unlabelled := files.count(None):
        folder = Path(images[files.index(None)]).parent
        skips.note(f"{unlabelled} images have no label file, and count as background (as in {folder})")
    lines = [_lines(file, reading.config.encoding) if file else [] for file in files]
    every = [line for own in lines for line in own]
    has_keypoints = has_keypoints or _have_keypoints(every)
    if not names:  # each number stays at its own index
        count = max((line.label for line in every), default=0) + 1
        names = dict(enumerate(reading.classes or map(str, range(count))))
    entries = [
        MarkedImage(image, str(file or image), [_object(line, names, has_keypoints) for line in own], relative=True)
        for image, file, own in zip(images, files, lines, strict=True)
    ]
    return Listing(entries, [names[number] for number in sorted(names)])


def _lines(file: Path, encoding: str) -> list[Line]:
    lines = []
    for number, text in enumerate(tables.read_text(file, encoding).splitlines(), 1):
        where = f"{file}, line {number}"
        if not text.strip():
            continue
        try:
            label, *numbers = map(float, text.split())
        except ValueError:
            raise _malformed(where) from None
        if not (0 <= label < MAX_CLASSES and label.is_integer() and len(numbers) >= 4):
            raise _malformed(where)
        lines.append(Line(where, int(label), numbers))
    return lines


def _malformed(where: str) -> UserError:
    return UserError(f"{where}: expected a class number, then x, y, width and height or a polygon, from 0 to 1")


def _have_keypoints(lines: Sequence[Line]) -> bool:
    """Without a YAML's `kpt_shape`, a box and its keypoints look much like a polygon."""
    lengths = {len(line.numbers) for line in lines}
    if len(lengths) != 1 or min(lengths) < 6:
        return False
    numbers = np.array([line.numbers for line in lines])
    centres, sides, rest = numbers[:, None, :2], numbers[:, None, 2:4], numbers[:, 4:]
    if rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all() and (rest.shape[1] % 2 or rest.max() == 2):
        return True  # every third number says whether a point is visible
    if rest.shape[1] % 2 == 0:
        points = rest.reshape(len(lines), -1, 2)
        inside = (np.abs(points - centres) <= 0.55 * sides).all(2) | (points == 0).all(2)
        second_point_is_far = (np.abs(sides - centres) > 0.55 * sides).any(2)
        if inside.all() and second_point_is_far.mean() > 0.5:
            raise UserError(
                f"{lines[0].where} may be a polygon, or a box with keypoints. For keypoints, put kpt_shape in the "
                "set's YAML file"
            )
    return False


def _object(line: Line, names: dict[int, str], has_keypoints: bool) -> Marked:
    numbers = line.numbers[:4] if has_keypoints else line.numbers
    if len(numbers) % 2 or not all(abs(number) <= MAX_SHARE for number in numbers):
        raise _malformed(line.where)
    if line.label not in names:
        raise UserError(f"{line.where}: unknown label {line.label}; there are {len(names)} class names")
    if len(numbers) > 4:
        return Marked.of_polygon(names[line.label], numbers)
    x, y, width, height = numbers
    return Marked(names[line.label], [x - width / 2, y - height / 2, x + width / 2, y + height / 2])
