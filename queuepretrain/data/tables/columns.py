"""The columns that a reader wants, and how they are found in a header."""

import ast
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from queuepretrain.data.layout.image_paths import URLS_FIRST
from queuepretrain.errors import NoCaptionsError, UserError

log = logging.getLogger(__name__)

Table = dict[str, list[Any]]  # by role; a cell is a text, a list of texts, an image, or as it was stored
OTHER = "column:"  # a key's prefix for a column that is kept under its own name
QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")
PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{QUOTED.pattern})[,\s]*)*\]")
URL_NAMES = ("url", "imageurl", "imgurl", "imagelink", "photoimageurl")


@dataclass(frozen=True)
class Column:
    role: str
    usual_names: tuple[str, ...]  # in order of preference
    chosen: str | None = None
    required: bool = True
    in_settings: bool = True  # whether `data.ROLE_column` names it, as well as a flag
    kind: Literal["text", "image", "raw"] = "text"
    several: bool = False  # `caption_1` and `caption_2`, or a choice of `a,b`, give a list in each cell

    def find(self, header: Sequence[str]) -> list[int]:
        """The places in `header` that could be this column, best first."""
        found = [simplify(name) for name in header]
        names = [self.chosen] if self.chosen else self.usual_names
        places = [index for name in names for index, cell in enumerate(found) if cell == simplify(name)]
        return places or self.family(header)[:1]

    def family(self, header: Sequence[str]) -> list[int]:
        """The places of the columns that are read together as this one."""
        found = [simplify(name) for name in header]
        if not self.several or (self.chosen and simplify(self.chosen) in found):
            return []
        if self.chosen:
            names = [simplify(name) for name in self.chosen.split(",")]
            return [found.index(name) for name in names] if set(names) <= set(found) else []
        for name in map(simplify, self.usual_names):
            if places := [index for index, cell in enumerate(found) if cell.rstrip("0123456789") == name]:
                return places
        return []


EVERY_OTHER = Column("others", (), required=False, in_settings=False, kind="raw")  # every column but the image's


def image_column(chosen: str | None, required: bool = True) -> Column:
    names = ("image", "filepath", "file_name", "image_path", "image_file", "image_name", "img", "img_path", "path")
    more = ("file", "photo", "picture", "images", "video", "clip", "jpg", "png", "webp")
    return Column("image", (*names, *more), chosen, required, kind="image")


def text_column(chosen: str | None, required: bool = True, several: bool = False) -> Column:
    names = (
        "caption",
        "text",
        "title",
        "captions",
        "description",
        "alt_text",
        "sentence",
        "txt",
        "sentences",
        "comment",
    )
    return Column("text", names, chosen, required, several=several)


def label_column(chosen: str | None, required: bool = True) -> Column:
    names = ("label", "class", "category", "class_name", "labels", "cls", "fine_label")
    return Column("label", names, chosen, required)


@lru_cache(maxsize=1024)  # the search for a header compares each of its candidates with the same usual names
def simplify(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold()) or name


def fits(header: Sequence[str], columns: Sequence[Column]) -> int:
    """How many of the columns are in `header`; 0 if a required one is not."""
    found = [column for column in columns if column.find(header)]
    if any(column.required and column not in found for column in columns):
        return 0
    return sum(column.kind != "raw" or column.required for column in found)


def choose_columns(path: Path | str, header: Sequence[str], columns: Sequence[Column]) -> dict[str, int]:
    chosen = {}
    for column in columns:
        places = column.find(header)
        is_last_hope = column.kind != "raw" and not any(other.find(header) for other in columns if other.kind != "raw")
        if not places and (column.required or column.chosen or is_last_hope):
            raise _missing(path, header, column)
        if len(places) > 1:
            if simplify(header[places[0]]) == simplify(header[places[1]]):
                raise UserError(f"{path} has two columns named '{header[places[0]]}'")
            log.warning("%s: using column '%s', not '%s'", path, header[places[0]], header[places[1]])
        if places:
            chosen[column.role] = places[0]
    return chosen


def _missing(path: Path | str, header: Sequence[str], column: Column) -> UserError:
    names = [simplify(name) for name in header]
    has_urls = any(name.strip().startswith(("http://", "https://")) for name in header) or set(URL_NAMES) & set(names)
    if column.role == "image" and not column.chosen and has_urls:
        return UserError(f"{path} {URLS_FIRST}")
    if column.role == "text" and not column.chosen and {"conversations", "messages"} & set(names):
        return UserError(f"{path} holds conversations, not captions: write a table of images and their captions")
    expected = f"'{column.chosen}'" if column.chosen else f"({', '.join(column.usual_names[:4])}, ...)"
    setting = f"data.{column.role}_column= or " if column.in_settings else ""
    kind = NoCaptionsError if column.role == "text" and not column.chosen else UserError
    return kind(
        f"{path} has no {column.role} column {expected}. Columns found: {', '.join(header)[:300] or 'none'}. "
        f"Add a header row, or name the column with {setting}--{column.role.replace('_', '-')}-column"
    )


def assemble(
    path: Path | str,
    header: Sequence[str],
    columns: Sequence[Column],
    read: Callable[[Mapping[int, str]], dict[int, list[Any]]],
) -> Table:
    """`read` takes the kind of cell that is wanted at each place of the header, and gives the cells there."""
    chosen = choose_columns(path, header, columns)
    found = [column for column in columns if column.role in chosen]
    places = {column.role: column.family(header) or [chosen[column.role]] for column in found}
    kinds: dict[int, str] = {place: column.kind for column in found for place in places[column.role]}
    others = [place for place, name in enumerate(header) if name.strip() and kinds.get(place) != "image"]
    others = others if EVERY_OTHER in columns else []
    cells = read(dict.fromkeys(others, "raw") | kinds)
    table = {OTHER + header[place].strip(): cells[place] for place in others if place in cells}
    for column in found:
        family = [_with_lists(cells[place]) if column.several else cells[place] for place in places[column.role]]
        table[column.role] = family[0] if len(family) == 1 else list(map(_gathered, zip(*family, strict=True)))
    return table


def _gathered(cells: Sequence[str | list[str]]) -> list[str]:
    return [text for cell in cells for text in (cell if isinstance(cell, list) else [cell]) if text]


def _with_lists(cells: list[Any]) -> list[Any]:
    """pandas saves a list of captions as Python prints it. Every cell of the column must be one."""
    if not any(cells) or not all(isinstance(cell, str) and PRINTED_LIST.fullmatch(cell) for cell in cells if cell):
        return cells
    try:
        return [[text_cell(ast.literal_eval(text)) for text in QUOTED.findall(cell)] for cell in cells]
    except SyntaxError, ValueError:
        return cells


def text_cell(value: object) -> str | list[Any]:
    """A stored value as text, or as a list of texts. Raises TypeError if it is neither."""
    match value:
        case str() if value.isascii():
            return value.strip()
        case str():  # a cut text may end in half an emoji, which no tokenizer takes
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "ignore").strip()
        case list() | tuple():
            return [text_cell(item) for item in value]
        case {"raw": text}:  # a sentence of Karpathy's splits
            return text_cell(text)
        case dict() | bytes():
            raise TypeError
    return "" if value is None or value != value else str(value).strip()


def text_cells(path: Path | str, name: str, values: Sequence[object]) -> list[Any]:
    try:
        return [text_cell(value) for value in values]
    except TypeError, RecursionError:
        raise UserError(f"{path}: column '{name}' has nested or binary cells, where texts are expected") from None
