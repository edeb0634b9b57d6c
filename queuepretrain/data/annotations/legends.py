"""The files beside a set's masks that say what their values or colours mean."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from queuepretrain.data import tables
from queuepretrain.errors import UserError

Colour = tuple[int, ...]  # red, green, blue

VOID = 255
VOC_VOID_COLOUR = (224, 224, 192)
COLOUR = r"(?P<red>\d+)[, \t]+(?P<green>\d+)[, \t]+(?P<blue>\d+)"
CHANNELS = ("red", "green", "blue")
NAME_COLUMN = tables.Column("name", ("class", "name", "class_name", "label"), in_settings=False)
VALUE_COLUMN = tables.Column("value", ("pixel_value", "value", "id", "index"), in_settings=False)
COLOUR_COLUMNS = [tables.Column(channel, (channel[0], channel), in_settings=False) for channel in CHANNELS]

# By the file's name, in order of preference: the form of its lines, or its columns.
FORMS: dict[str, str | list[tables.Column]] = {
    "labelmap.txt": rf"(?P<name>[^:#]+):{COLOUR}.*",  # CVAT's Segmentation mask
    "label_colors.txt": rf"{COLOUR}\s+(?P<name>.+)",  # CamVid, and CVAT's export in its layout
    "class_dict.csv": [NAME_COLUMN, *COLOUR_COLUMNS],
    "_classes.csv": [NAME_COLUMN, VALUE_COLUMN],  # Roboflow
    "objectinfo150.txt": r"(?P<value>\d+)\t.*\t(?P<name>[^\t]+)",  # ADE20K
    "class_names.txt": r"(?P<name>.+)",
    "classes.txt": r"(?P<name>.+)",
}


class Legend(NamedTuple):
    names: dict[int, str]  # by mask value
    void: int | None = None
    colours: dict[Colour, int] | None = None  # the value that each stands for
    renumbering: dict[int, int] | None = None  # from the values in the files to those of `names`
    is_hint: bool = False  # a bare list of names, which may not be in the order of the values


def legend_among(files: Iterable[Path], encoding: str) -> Legend | None:
    by_name = {file.name.lower(): file for file in files}
    for name, form in FORMS.items():
        if name in by_name and (rows := _rows_of(by_name[name], form, encoding)):
            return _legend_of(rows, by_name[name])
    return None


def _rows_of(file: Path, form: str | list[tables.Column], encoding: str) -> list[dict[str, str]]:
    if isinstance(form, list):
        table = tables.read_table(file, form, encoding)
        return [{column.role: table[column.role][row] for column in form} for row in range(len(table["name"]))]
    lines = [line.strip() for line in tables.read_text(file, encoding).splitlines()]
    matches = [re.fullmatch(form, line) for line in lines]
    for number, (line, match) in enumerate(zip(lines, matches, strict=True), 1):
        # Headers and comments are passed over. A broken entry is not, or the later classes would move up.
        if not match and re.match(r"[^#]*\d", line) and any(matches):
            raise UserError(f"{file}, line {number}: '{line[:100]}' is not written as the other classes are")
    return [match.groupdict() for match in matches if match]


def _legend_of(rows: list[dict[str, str]], file: Path) -> Legend:
    names = {_number(row.get("value", place), file): row["name"].strip() for place, row in enumerate(rows)}
    if "red" in rows[0]:
        colours = {tuple(_number(row[channel], file) for channel in CHANNELS): place for place, row in enumerate(rows)}
        if len(colours) < len(rows):
            raise UserError(f"{file} gives two classes the same colour")
        return Legend(names, colours={VOC_VOID_COLOUR: VOID, **colours})
    if file.name.lower() == "objectinfo150.txt":  # 0 is "other objects", which the benchmark does not score
        return Legend(names, void=0)
    return Legend(names, is_hint="value" not in rows[0])


def _number(cell: str | int, file: Path) -> int:
    with suppress(ValueError):
        if float(cell).is_integer() and 0 <= float(cell) < 2**16:
            return int(float(cell))
    raise UserError(f"{file}: '{cell}' is not a whole number from 0 to 65535")
