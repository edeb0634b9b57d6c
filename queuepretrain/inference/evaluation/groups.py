"""A data set's rows, grouped by one of its columns."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from queuepretrain.config.data import Data, ReadConfig
from queuepretrain.config.names import TaskName
from queuepretrain.data.annotations.listings import read_listings
from queuepretrain.data.annotations.needs import NEEDS
from queuepretrain.data.annotations.sets import Request
from queuepretrain.data.annotations.tags.reader import holds_objects
from queuepretrain.data.refs import ImageFile
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.base import Source
from queuepretrain.data.sources.recognise import open_source, part_to_score
from queuepretrain.data.tables.columns import EVERY_OTHER, Column, simplify, text_cells
from queuepretrain.errors import UserError
from queuepretrain.inference.evaluation.exam import Groups

BLANK, FOLDER = "(blank)", "folder"


class NoGroupsError(UserError):
    """The data is sound, and the column to group it by is not."""


def source_to_score(data: Data, config: ReadConfig, skips: Skips, columns: Sequence[Column], by: str | None) -> Source:
    return part_to_score(open_source(data, config, skips, columns if by is None else [*columns, EVERY_OTHER]))


def read_groups(source: Source, by: str | None) -> Groups | None:
    """Largest first. Rows are numbered as they are scored: one for each caption, and none that lacks a needed cell.

    A cell that holds a list puts its row in several groups.
    """
    if by is None:
        return None
    rows = source.rows().one_for_each_caption()
    columns = rows.columns or ({"label": rows.cells["label"]} if "label" in rows.cells else {})
    name = _column_named(by, list(columns), source)
    needed = [rows.cells[column.role] for column in source.reading.columns if column.required]
    cells = [cell for cell, *others in zip(columns[name], *needed, strict=True) if all(others)]
    return _groups(enumerate(text_cells(source.name, name, cells)))


def annotated_groups(task: TaskName, request: Request, images: Sequence[ImageFile], by: str) -> Groups | None:
    """Of a fine-tuned model's rows, which have these images. Beyond single labels, `folder` is a column too."""
    request, needs = request._replace(skips=Skips(quiet=True)), NEEDS[task]
    records: list[tuple[ImageFile, Mapping[str, object]]]
    if needs.columns and not (task == "multilabel" and holds_objects(request)):
        source = source_to_score(request.data, request.config, request.skips, needs.columns(request.config), by)
        if task != "multilabel":
            return read_groups(source, by)
        rows = source.rows()
        columns, listed = rows.columns, enumerate(rows.images or [])
        records = [(image, {name: cells[row] for name, cells in columns.items()}) for row, image in listed]
    else:
        (listing,) = read_listings(request, needs.masks, tags=task == "multilabel", fields=True)
        records = [(entry.image, entry.fields) for entry in listing.images]

    names = list(dict.fromkeys(name for _, fields in records for name in fields))
    if FOLDER not in map(simplify, names) and all(isinstance(image, str) for image, _ in records):
        records = [
            (image, {**fields, FOLDER: os.path.basename(os.path.dirname(str(image)))}) for image, fields in records
        ]
        names.append(FOLDER)
    name, rows_of = _column_named(by, names, request.data), defaultdict(list)
    for row, image in enumerate(images):
        rows_of[str(image)].append(row)
    cells = text_cells(str(request.data), name, [fields.get(name) for _, fields in records])
    return _groups((row, cell) for (image, _), cell in zip(records, cells, strict=True) for row in rows_of[str(image)])


def _groups(cells: Iterable[tuple[int, object]]) -> Groups:
    members = defaultdict(set)
    for row, cell in cells:
        for group in (cell or [""]) if isinstance(cell, list) else [cell]:
            members[str(group) or BLANK].add(row)
    largest_first = sorted(members, key=lambda group: (-len(members[group]), group))
    return {group: np.array(sorted(members[group])) for group in largest_first}


def _column_named(by: str, names: list[str], source: object) -> str:
    alike = [by] if by in names else [name for name in names if simplify(name) == simplify(by)]
    if len(alike) != 1:
        found = ", ".join(names)[:300] or "none, as it is not a table"
        raise NoGroupsError(f"{source} has no column '{by}' to group by. Columns found: {found}")
    return alike[0]
