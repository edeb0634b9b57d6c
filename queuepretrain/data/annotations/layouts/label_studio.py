"""Label Studio's own JSON export: a list of tasks, with rectangles and polygons in percent of each image."""

from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from queuepretrain.config.data import IMAGE_SUFFIXES
from queuepretrain.data import tables
from queuepretrain.data.annotations.layouts.base import Found, Reading, images_under
from queuepretrain.data.annotations.layouts.coco import BROKEN, json_files_of, mentions
from queuepretrain.data.annotations.layouts.cvat import turned
from queuepretrain.data.annotations.layouts.lists import FileIndex
from queuepretrain.data.annotations.marks import Listing, Marked, MarkedImage
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError


def find_label_studio(source: Path, reading: Reading) -> Found | None:
    files = [file for file in json_files_of(source) if mentions(file, "data", "result", "from_name")]
    if len(files) > 1:
        raise UserError(f"{source} has several Label Studio exports: name {files[0]} or {files[1]}")
    return Found("Label Studio", files[0], {None: partial(_read, files[0], reading)}) if files else None


def _read(file: Path, reading: Reading, skips: Skips) -> Listing:
    root = reading.config.image_root or file.parent
    index, images = FileIndex(images_under(root)), []
    for place, task in enumerate(tables.read_json(file, reading.config.encoding), 1):
        try:
            done = [note for note in task.get("annotations") or [] if not note.get("was_cancelled")]
            if not done:
                skips.leave_out("images that were never annotated")
                continue
            skips.leave_out("earlier annotations of an image", len(done) - 1)
            name = _image_name(task["data"])
            shapes = [shape for result in done[-1]["result"] for shape in _objects(result, reading, skips)]
        except BROKEN as error:
            raise UserError(f"{file}, task {place}, is not a whole Label Studio task: {error!r}") from None
        base = Path(name).name
        # An upload gets a random prefix, as in 8f3a1c2e-photo.jpg.
        image = index.find(name) or index.find(base.partition("-")[2]) or str(root / base)
        images.append(MarkedImage(image, f"{file} ({base})", shapes, relative=True, fields=task["data"]))
    return Listing(images)


def _image_name(data: dict[str, Any]) -> str:
    for value in data.values():
        if isinstance(value, str) and value.lower().endswith(IMAGE_SUFFIXES):
            return unquote(value).replace("\\", "/").rpartition("?d=")[2]
    raise ValueError("its data names no image")


def _objects(result: dict[str, Any], reading: Reading, skips: Skips) -> list[Marked]:
    kind, value = result["type"], result.get("value")
    if kind == "choices" and reading.tags:
        return [Marked.of_whole_image(str(name).strip()) for name in result["value"][kind]]
    if kind == "brushlabels":
        raise UserError("Label Studio's brush strokes are not read: export them as COCO, or as a mask for each image")
    if kind not in ("rectanglelabels", "polygonlabels") or not (value and value[kind]):
        skips.leave_out(f"Label Studio results of the kind '{kind}'")
        return []
    name = str(value[kind][0]).strip()
    if kind == "polygonlabels":
        return [Marked.of_polygon(name, (np.array(value["points"], float).reshape(-1, 2) / 100).ravel().tolist())]
    # A rectangle turns about its first corner, in pixels.
    size = np.array([result.get("original_width") or 1, result.get("original_height") or 1], float)
    corner, sides = np.array([[value["x"], value["y"]], [value["width"], value["height"]]], float) * size / 100
    corners = corner + sides * np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    points = np.reshape(turned(corners, corner, float(value.get("rotation") or 0)), (-1, 2)) / size
    return [Marked.of_polygon(name, points.ravel().tolist())._replace(outline=None)]
