"""Hugging Face's layouts: a row for each image with its `objects` or its mask, in Parquet or a metadata table."""

from functools import partial
from pathlib import Path
from typing import Any

from queuepretrain.config.data import Data
from queuepretrain.data import tables
from queuepretrain.data.annotations.layouts.base import Found, NoAnnotationsError, Parts, Reading, files_in, subfolder
from queuepretrain.data.annotations.layouts.coco import BROKEN
from queuepretrain.data.annotations.layouts.yolo_labels import MAX_CLASSES
from queuepretrain.data.annotations.marks import Listing, Marked, MarkedImage
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.base import Source
from queuepretrain.data.sources.recognise import open_source
from queuepretrain.data.tables.columns import EVERY_OTHER
from queuepretrain.data.tables.parquet import LABEL_KEYS
from queuepretrain.errors import UserError

MASK_COLUMNS = ("mask", "annotation", "segmentation", "label", "mask_path", "mask_file_name", "label_file_name")
FILE_SUFFIXES = (".parquet", ".jsonl", ".json", ".csv", ".tsv", ".xlsx")


def find_table(source: Path, reading: Reading) -> Found | None:
    if source.is_file():
        return open_rows(source, reading) if source.suffix.lower() in FILE_SUFFIXES else None
    files = [*files_in(source), *files_in(subfolder(source, "data") or source)]
    own = [file for file in files if file.suffix.lower() == ".parquet" or file.name.lower() == "metadata.jsonl"]
    own += [file for file in files if reading.masks and file.name.lower() == "metadata.csv"]
    if own and tables.has_columns(own[0], _columns(reading), reading.config.encoding):
        return open_rows(source, reading)._replace(place=own[0])
    return None


def open_rows(data: Data, reading: Reading) -> Found:
    """Also for what is not a path on this machine: a pattern, a URL, or records in memory."""
    source = open_source(data, reading.config, reading.skips, _columns(reading))
    parts: Parts = {split: partial(_read, part, reading) for split, part in source.splits().items()}
    return Found(source.layout, Path(str(source)), parts)


def _columns(reading: Reading) -> list[tables.Column]:
    chosen = reading.config.label_column
    if reading.masks:
        target = tables.Column("label", MASK_COLUMNS, chosen, kind="image")
    else:
        target = tables.Column("label", ("objects", "annotations"), chosen, kind="raw")
    return [tables.image_column(reading.config.image_column), target, *([EVERY_OTHER] if reading.fields else [])]


def _read(source: Source, reading: Reading, skips: Skips) -> Listing:
    rows, masks, images = source.rows(), reading.masks, []
    classes, columns = rows.classes or reading.classes, rows.columns
    for number, (image, cell) in enumerate(zip(rows.images or [], rows.cells["label"], strict=True), 1):
        where, fields = f"{source}, row {number}", {name: cells[number - 1] for name, cells in columns.items()}
        if not image or (masks and not cell):
            skips.leave_out("rows with no image or no mask")
        elif masks:
            images.append(MarkedImage(image, where, mask=cell, fields=fields))
        else:
            try:
                images.append(MarkedImage(image, where, _objects(cell, classes), fields=fields))
            except BROKEN:
                raise UserError(f"{where}: `objects` must hold a `bbox` and a `category` for each object") from None
    names = {item.name for image in images for item in image.objects}
    if not (images if masks else names):
        raise NoAnnotationsError(f"{source} has no annotations")
    if not classes and names and all(name.isdecimal() and int(name) < MAX_CLASSES for name in names):
        classes = [str(number) for number in range(max(map(int, names)) + 1)]  # each stays at its own index
    return Listing(images, classes)


def _objects(cell: Any, classes: list[str] | None) -> list[Marked]:
    """From a list of objects or an object of lists. A `bbox` is x, y, width and height, as in COCO."""
    if isinstance(cell, dict):
        key = next((key for key in LABEL_KEYS if key in cell), LABEL_KEYS[0])
        cell = [{"bbox": box, key: label} for box, label in zip(cell["bbox"] or [], cell[key] or [], strict=True)]
    objects = []
    for item in cell or []:
        label = item[next((key for key in LABEL_KEYS if key in item), LABEL_KEYS[0])]
        is_index = isinstance(label, int) and 0 <= label < len(classes or [])
        name = classes[label] if classes and is_index else str(label).strip()
        left, top, width, height = map(float, item["bbox"])
        objects.append(Marked(name, [left, top, left + width, top + height]))
    return objects
