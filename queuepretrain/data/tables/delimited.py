"""Rows of cells under a header: CSV and its relatives, and spreadsheets."""

import csv
import itertools
import logging
import os
import zipfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from queuepretrain.config.data import MEDIA_SUFFIXES
from queuepretrain.data.tables.columns import Column, Table, assemble, fits
from queuepretrain.data.tables.text import check_size, open_text
from queuepretrain.errors import UserError

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

log = logging.getLogger(__name__)

SEPARATORS = ",\t;|"
HEADER_SEARCH_LINES = 50
LONGEST_HEADER = 100_000

Record = tuple[int, list[str]]  # its first line's number, and its cells


def find_header(path: Path, lines: list[str], columns: Sequence[Column]) -> tuple[int, str, list[str]]:
    """Its line's index, the separator and its cells."""
    candidates = [
        (number, separator, next(csv.reader([line[:LONGEST_HEADER]], delimiter=separator, skipinitialspace=True), []))
        for number, line in enumerate(lines[:HEADER_SEARCH_LINES])
        if line.strip()
        for separator in SEPARATORS
    ]
    return _likeliest_header(path, candidates, columns)


def _likeliest_header(
    path: Path, candidates: list[tuple[int, str, list[str]]], columns: Sequence[Column]
) -> tuple[int, str, list[str]]:
    """The first that names the most columns. If none has all that are required, the one for the error to list."""
    if not candidates:
        raise UserError(f"{path} is empty")
    best = max(candidates, key=lambda found: (fits(found[2], columns), -found[0], len(found[2])))
    if fits(best[2], columns):
        return best
    with_urls = [found for found in candidates if any(cell.startswith("http") for cell in found[2])]
    named = [column for column in columns if column.kind != "raw"]
    with_some = [found for found in candidates if any(column.find(found[2]) for column in named)]
    return max(with_urls or with_some or candidates, key=lambda found: len(found[2]))


def read_delimited(path: Path, columns: Sequence[Column], encoding: str, every_row: bool) -> Table:
    with open_text(path, encoding) as file:
        lines = [line.removeprefix("\ufeff") for line in itertools.islice(file, HEADER_SEARCH_LINES)]
        start, separator, header = find_header(path, lines, columns)
        spaced = f"{separator} " in lines[start]
        records = _records(path, itertools.chain(lines[start + 1 :], file), start + 2, separator, spaced)
        return assemble(path, header, columns, lambda kinds: _cells(path, header, records, kinds, every_row, separator))


def _records(path: Path, lines: Iterator[str], number: int, separator: str, spaced: bool) -> Iterator[Record]:
    """A quote that is never closed, or that swallows later rows, is just a character."""
    taken: list[str] = []
    again: deque[str] = deque()

    def feed() -> Iterator[str]:
        while line := (again.popleft() if again else next(lines, "")):
            taken.append(line)
            yield line.rstrip(" \n") + "\n"

    has_warned = False
    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, strict=True, skipinitialspace=True):
                if len(taken) > 1 and _swallows_rows(path, cells, separator, spaced):
                    break
                yield number, cells
                number += len(taken)
                taken.clear()
            else:
                return
        except csv.Error:
            pass
        if len(taken) > 1 and not has_warned:
            log.warning("%s, line %d: a quote is not closed in its row, and is read as a character", path, number)
            has_warned = True
        yield number, taken[0].rstrip("\n").split(separator)
        number += 1
        again.extendleft(reversed(taken[1:]))
        taken.clear()


def _swallows_rows(path: Path, cells: list[str], separator: str, spaced: bool) -> bool:
    """Whether a line inside the quotes names an image as a row does, and not as a sentence does."""
    has_spaces = any(
        " " in cell.strip() for cell in cells if cell.lower().endswith(MEDIA_SUFFIXES) and "\n" not in cell
    )
    for cell in cells:
        lines = cell.split("\n")
        for depth, line in enumerate(lines if len(lines) > 1 else []):
            pieces = line.split(separator)
            if sum(bool(piece.strip()) for piece in pieces) < 2 and not line.endswith(separator):
                continue
            for place, piece in enumerate(pieces):
                name = piece.strip()
                if not name.lower().endswith(MEDIA_SUFFIXES) or depth == place == 0:
                    continue
                neighbour = piece if place else pieces[1]
                reads_as_prose = (neighbour.startswith(" ") and not spaced) or (" " in name and not has_spaces)
                if not reads_as_prose or os.path.isfile(path.parent / name):
                    return True
    return False


def _cells(
    path: Path, header: list[str], records: Iterable[Record], places: Mapping[int, str], every_row: bool, separator: str
) -> dict[int, list[str]]:
    """With `every_row`, a row of empty cells between others is kept, so that later rows keep their places."""
    width = max(index for index, name in enumerate(header) if name.strip()) + 1
    names = [name.strip() for name in header[:width]]
    found: dict[int, list[str]] = {place: [] for place in places}
    blanks, filled, gaps = 0, 0, 0
    for number, raw in records:
        cells = [cell.strip().removeprefix("\ufeff") for cell in raw]
        if not any(cells):
            if every_row and (width == 1 or len(cells) > 1):
                blanks += 1
            continue
        if len(cells) > width and any(cells[width:]):
            advice = f". Put a text that holds {separator!r} in double quotes" if separator else ""
            raise UserError(f"{path}, line {number}: {len(cells)} cells under {width} columns{advice}")
        if cells[0] == names[0] and cells[:width] == names:  # joined files repeat their header
            continue
        filled, gaps = filled + 1, gaps + bool(blanks)
        for place, column in found.items():
            if blanks:
                column += [""] * blanks
            column.append(cells[place] if place < len(cells) else "")
        blanks = 0
    if width == 1 and gaps == filled:  # a blank line after every line is a doubled line end
        return {place: list(filter(None, column)) for place, column in found.items()}
    return found


def read_spreadsheet(path: Path, columns: Sequence[Column], every_row: bool) -> Table:
    """The one sheet that has the columns."""
    sheets = {}
    for name, rows in _sheets(path).items():
        candidates = [(number, "", row) for number, row in enumerate(rows[:HEADER_SEARCH_LINES]) if any(row)]
        if candidates:
            start, _, header = _likeliest_header(path, candidates, columns)
            sheets[name] = header, enumerate(rows[start + 1 :], start + 2)
    if not sheets:
        raise UserError(f"{path} is empty")
    fitting = [name for name, (header, _) in sheets.items() if fits(header, columns)]
    if len(fitting) > 1:
        raise UserError(f"{path} has several sheets with these columns ({', '.join(fitting)}): save each as a file")
    header, records = sheets[(fitting or list(sheets))[0]]
    return assemble(path, header, columns, lambda kinds: _cells(path, header, records, kinds, every_row, ""))


def _sheets(path: Path) -> dict[str, list[list[str]]]:
    from python_calamine import CalamineError, CalamineWorkbook

    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(entry.file_size for entry in archive.infolist()))
    try:
        with CalamineWorkbook.from_path(str(path)) as book:
            merged = path.suffix.lower() != ".ods"  # the library reads no merged cells of those
            return {name: _rows_of(book.get_sheet_by_name(name, load_merged_cells=merged)) for name in book.sheet_names}
    except CalamineError as error:
        raise UserError(f"{path} is not a readable spreadsheet ({error}): save it as CSV") from None


def _rows_of(sheet: "CalamineSheet") -> list[list[str]]:
    """A cell that is merged down several rows belongs to each of them."""
    rows = [list(map(_as_typed, row)) for row in sheet.to_python(skip_empty_area=False)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _as_typed(value: object) -> str:
    """A spreadsheet holds 7 as 7.0."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def sheet_has_columns(path: Path, columns: Sequence[Column]) -> bool:
    return any(fits(row, columns) for rows in _sheets(path).values() for row in rows[:HEADER_SEARCH_LINES])
