"""The labels of each row of a table, shards or a folder, and which of the columns hold them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from queuepretrain.config.data import ReadConfig
from queuepretrain.data import tables
from queuepretrain.data.annotations.class_names import ClassNames, joined_classes
from queuepretrain.data.annotations.sets import Request
from queuepretrain.data.annotations.tags.cells import Cell, are_vectors, opened_cell, set_in, splitter
from queuepretrain.data.annotations.tags.flags import flag_columns, flagged
from queuepretrain.data.refs import ImageFile
from queuepretrain.data.sources.base import Rows
from queuepretrain.data.tables.columns import EVERY_OTHER, simplify
from queuepretrain.errors import UserError

NAMES = (
    "labels",
    "tags",
    "classes",
    "categories",
    "finding_labels",
    "label_name",
    "choice",
    "choices",
    "target",
    "tag",
)
LABELS = tables.Column(
    "label", tuple(dict.fromkeys([*NAMES[:4], *tables.label_column(None).usual_names, *NAMES])), None, False, kind="raw"
)
TAG_FILES = tables.Column("text", (), required=False)  # a .txt beside each image
VERDICT = "confidence"  # in Open Images, 0 says that the row's label was looked for and is absent


class Tagged(NamedTuple):
    """An image may have several rows."""

    images: list[ImageFile]
    labels: list[list[str]]
    classes: list[str] | None = None  # as the set declares them


def tag_columns(config: ReadConfig) -> list[tables.Column]:
    chosen = None if "," in (config.label_column or "") else config.label_column
    return [tables.image_column(config.image_column), replace(LABELS, chosen=chosen), EVERY_OTHER]


def tagged_rows(parts: Sequence[Rows], request: Request) -> list[Tagged]:
    """The first part shows the form, and all are read alike."""
    if names := _class_columns(parts, request):
        if others := [name for name in parts[0].columns if name not in names]:
            request.skips.note(f"these columns are not read as classes: {', '.join(others)[:300]}")
        return [_from_flags(part, names, request) for part in parts]
    cells = [_cells(part, request) for part in parts]
    known = request.space.classes or joined_classes([part.classes for part in parts])
    texts = {cell for part in cells for cell in part if isinstance(cell, str) and cell}
    if _is_a_row_a_label(parts[0], cells[0]):
        texts = {text for text in texts if set(text) & set("|;")}
    split = splitter(texts, known, request.data, request.skips)
    pieces = {"": list[str]()} | {text: split(text) for text in texts}
    lists = [[pieces.get(cell, [cell]) if isinstance(cell, str) else cell for cell in part] for part in cells]
    if are_vectors([cell for part in lists for cell in part]):
        return [_from_vectors(part, own, known, request) for part, own in zip(parts, lists, strict=True)]
    return [_by_name(part, own, request) for part, own in zip(parts, lists, strict=True)]


def _listing_columns(part: Rows, config: ReadConfig) -> list[str]:
    """`label_1` and `label_2`, or a choice of `a,b`."""
    header, chosen = list(part.columns), config.label_column
    names = [header[place] for place in replace(LABELS, chosen=chosen, several=True).family(header)]
    return names if len(names) > 1 else []


def _class_columns(parts: Sequence[Rows], request: Request) -> list[str]:
    """Empty if the labels are listed in cells."""
    part, chosen, classes = parts[0], request.config.label_column, request.space.classes
    flags, listing = flag_columns(Rows.joined(parts).columns), _listing_columns(part, request.config)
    flags = [name for name in flags if name in part.columns]
    if chosen and "," in chosen and not listing:
        raise UserError(f"{request.data} lacks a column of '{chosen}'. Columns found: {', '.join(part.columns)[:300]}")
    if listing or chosen:
        return listing if set(listing) & set(flags) else []
    known = ClassNames(classes or [])
    named = [name for name in part.columns if known.find(name) is not None]
    if named and (len(named) == len(known.names) or "label" not in part.cells):
        return named
    if "label" not in part.cells and "text" not in part.cells and not flags:
        raise UserError(
            f"{request.data} has no labels: expected a column that lists them (labels, tags, ...), or one of 0 and 1 "
            f"for each class. Columns found: {', '.join(part.columns)[:300] or 'none'}. Name it in data.label_column"
        )
    if "label" not in part.cells:
        return flags
    if len(flags) > 1 and not classes and not any(map(_may_be_several, part.cells["label"])):
        raise UserError(
            f"{request.data} has a column of single labels, and also columns of 0 and 1: name the one, or the others "
            f"as data.label_column={','.join(flags)[:200]}"
        )
    return []


def _may_be_several(cell: object) -> bool:
    return bool(set(str(cell).strip()) & set(" ,;|"))


def _from_flags(part: Rows, names: list[str], request: Request) -> Tagged:
    spellings = {simplify(name): name for name in part.columns} | {name: name for name in part.columns}
    own = {name: spellings.get(name) or spellings.get(simplify(name)) for name in names}
    columns = {name: part.columns[there] for name, there in own.items() if there}
    if not columns:
        return Tagged(part.images or [], [[] for _ in range(len(part))])
    present = ClassNames(columns)
    if absent := [name for name in request.space.classes or names if present.find(name) is None]:
        request.skips.note(f"a table has no column for {', '.join(absent)[:300]}, so none of its images has that")
    return Tagged(part.images or [], flagged(columns, list(columns), request.data), names)


def _cells(part: Rows, request: Request) -> list[Cell]:
    if listing := _listing_columns(part, request.config):
        return [opened_cell(row, request.data) for row in zip(*(part.columns[name] for name in listing), strict=True)]
    values = part.cells.get("text") or part.cells.get("label") or [""] * len(part)
    return [opened_cell(value, request.data) for value in values]


def _is_a_row_a_label(part: Rows, cells: list[Cell]) -> bool:
    """Whether many images have different cells on rows of their own. A comma or a space is then part of a name."""
    rows = {(image, cell) for image, cell in zip(part.images or [], cells, strict=True) if isinstance(cell, str)}
    images = {image for image, _ in rows}
    return len(rows) - len(images) > len(images) // 20


def _from_vectors(part: Rows, vectors: list[list[str]], known: list[str], request: Request) -> Tagged:
    length = max(map(len, vectors), default=0)
    names = part.classes or known or [str(place) for place in range(length)]
    if length and length != len(names):
        raise UserError(f"{request.data} has {length} flags in a cell, and there are {len(names)} classes")
    return Tagged(part.images or [], [[names[place] for place in set_in(vector)] for vector in vectors], names)


def _by_name(part: Rows, lists: list[list[str]], request: Request) -> Tagged:
    """A set that declares its classes may give their numbers."""
    declared = part.classes or []
    name_of = {str(number): name for number, name in enumerate(declared)} | {"-1": ""}
    if declared and not set(declared).issuperset(name for own in lists for name in own):
        lists = [list(filter(None, (name_of.get(name, name) for name in own))) for own in lists]
    if verdicts := flag_columns({name: cells for name, cells in part.columns.items() if simplify(name) == VERDICT}):
        holds = flagged(part.columns, verdicts, request.data)
        lists = [own if is_there else [] for own, is_there in zip(lists, holds, strict=True)]
    return Tagged(part.images or [], lists, part.classes)
