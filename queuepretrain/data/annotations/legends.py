"""The files beside a set's masks that say what their values or colours mean."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from queuepretrain.data import tables
from queuepretrain.errors import UserError

Colour = tuple[int, int, int]

VOID = 255
VOC_VOID_COLOUR = (224, 224, 192)
COLOUR = r"(?P<red>\d+)[, \t]+(?P<green>\d+)[, \t]+(?P<blue>\d+)"
LINE_FORMS = {  # by the file's name, in order of preference
    "labelmap.txt": rf"(?P<name>[^:#]+):{COLOUR}.*",  # CVAT's Segmentation mask
    "label_colors.txt": rf"{COLOUR}\s+(?P<name>.+)",  # CamVid, and CVAT's export in its layout
    "class_dict.csv": rf"(?P<name>[^,]+),\s*{COLOUR}",
    "_classes.csv": r"(?P<value>\d+)\s*[,;\t]\s*(?P<name>.+)",  # Roboflow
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
    for name, form in LINE_FORMS.items():
        if name in by_name:
            return _read_legend(by_name[name], form, encoding)
    return None


def _read_legend(file: Path, form: str, encoding: str) -> Legend | None:
    """Headers and comments are the lines that do not have the form."""
    lines = (re.fullmatch(form, line.strip()) for line in tables.read_text(file, encoding).splitlines())
    rows = [line.groupdict() for line in lines if line]
    if not rows:
        return None
    names = {int(row.get("value", place)): row["name"].strip(' "') for place, row in enumerate(rows)}
    if max(names) >= 2**16:
        raise UserError(f"{file}: {max(names)} is too large for a mask's value")
    if "red" in rows[0]:
        colours = {(int(row["red"]), int(row["green"]), int(row["blue"])): place for place, row in enumerate(rows)}
        if len(colours) < len(rows):
            raise UserError(f"{file} gives two classes the same colour")
        return Legend(names, colours={VOC_VOID_COLOUR: VOID} | colours)
    if file.name.lower() == "objectinfo150.txt":  # 0 is "other objects", which the benchmark does not score
        return Legend(names, void=0)
    return Legend(names, is_hint="value" not in rows[0])
