"""The one table reader: CSV and its relatives, JSON Lines and Parquet. Every cell is read as text."""

import csv
import io
import itertools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from queuepretrain.data.images import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from queuepretrain.errors import NoCaptionsError, UserError

log = logging.getLogger(__name__)

SEPARATORS = ",\t;|"
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", *JSON_SUFFIXES)
HEADER_SEARCH_LINES = 50
MAX_TABLE_BYTES = 4 * 2**30
NAMES_AN_IMAGE = re.compile(f"({'|'.join(map(re.escape, IMAGE_SUFFIXES + VIDEO_SUFFIXES))})\\b", re.IGNORECASE)

Table = dict[str, list[Any]]  # column role -> cells; a cell is text, or a list of texts in JSON and Parquet


@dataclass(frozen=True)
class Column:
    role: str
    usual_names: tuple[str, ...]  # in order of preference
    chosen: str | None = None
    required: bool = True
    in_settings: bool = True  # whether `data.ROLE_column` names it, as well as a flag

    def find(self, header: Sequence[str]) -> list[int]:
        """The places in `header` that could be this column, best first."""
        found = [_simplify(name) for name in header]
        names = [self.chosen] if self.chosen else self.usual_names
        return [index for name in names for index, cell in enumerate(found) if cell == _simplify(name)]


def image_column(chosen: str | None, required: bool = True) -> Column:
    names = ("image", "filepath", "file_name", "image_path", "image_file", "image_name", "img", "img_path", "path")
    return Column("image", (*names, "file", "photo", "picture", "images", "video", "clip"), chosen, required)


def text_column(chosen: str | None, required: bool = True) -> Column:
    names = ("caption", "text", "title", "captions", "description", "alt_text", "sentence", "txt")
    return Column("text", names, chosen, required)


def read_text(path: Path, encoding: str) -> str:
    with decoding_errors(path, encoding):
        return path.read_text(encoding=encoding).removeprefix("\ufeff")


@contextmanager
def decoding_errors(path: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        advice = "save it as UTF-8, or name its encoding (data.encoding=cp1252, or --encoding utf-16)"
        raise UserError(f"{path} is not {encoding} text: {advice}") from None
    except LookupError:
        raise UserError(f"unknown encoding '{encoding}'") from None


def read_table(path: Path, columns: Sequence[Column], encoding: str = "utf-8") -> Table:
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_TABLE_BYTES >> 30} GB for a table")
    match path.suffix.lower():
        case ".parquet":
            return _read_parquet(path, columns)
        case suffix if suffix in JSON_SUFFIXES:
            return table_of_records(path, read_json(path, encoding), columns)
    refuse_spreadsheet(path)
    return _read_delimited(path, list(io.StringIO(read_text(path, encoding))), columns)


def tables_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() in TABLE_SUFFIXES]


def refuse_spreadsheet(path: Path) -> None:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UserError(f"{path} is a spreadsheet: save it as CSV")


def has_columns(path: Path, columns: Sequence[Column], encoding: str) -> bool:
    """From the start of the file alone."""
    refuse_spreadsheet(path)
    if path.suffix.lower() == ".parquet":
        with _parquet(path) as file:
            return bool(_fits(file.schema_arrow.names, columns))
    with decoding_errors(path, encoding), path.open(encoding=encoding) as file:
        lines = list(itertools.islice(iter(lambda: file.readline(100_000), ""), HEADER_SEARCH_LINES))
    if path.suffix.lower() in JSON_SUFFIXES:
        return bool(_fits(re.findall(r'"([^"]*)"\s*:', "".join(lines)), columns))
    return bool(_fits(find_header(path, lines, columns)[2], columns))


def read_json(path: Path, encoding: str) -> list[Any]:
    """The values of a JSON Lines file, the items of a JSON list, or a JSON object as a list of one."""
    text, values, decoder = read_text(path, encoding), [], json.JSONDecoder()
    next_value, position = re.compile(r"[^\s\ufeff]"), 0
    try:
        while start := next_value.search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            values.append(value)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values


def table_of_records(path: Path, records: list[Any], columns: Sequence[Column]) -> Table:
    if not all(isinstance(record, dict) for record in records):
        raise UserError(f"{path}: each record must be a JSON object")
    spelling = {key: _simplify(key) for key in dict.fromkeys(key for record in records for key in record)}
    header = list(dict.fromkeys(spelling.values()))
    table = {}
    for role, index in choose_columns(path, header, columns).items():
        keys = [key for key, name in spelling.items() if name == header[index]]
        table[role] = [_cell(path, next((record[key] for key in keys if key in record), None)) for record in records]
    return table


@contextmanager
def _parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    from pyarrow import parquet

    try:
        yield parquet.ParquetFile(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from None


def _read_parquet(path: Path, columns: Sequence[Column]) -> Table:
    with _parquet(path) as file:
        header = file.schema_arrow.names
        names = {role: header[index] for role, index in choose_columns(path, header, columns).items()}
        cells = file.read(list(names.values())).to_pydict()
    return {role: [_cell(path, value) for value in cells[name]] for role, name in names.items()}


def _cell(path: Path, value: Any) -> str | list[Any]:
    if isinstance(value, list):
        return [_cell(path, item) for item in value]
    if isinstance(value, dict | bytes):
        raise UserError(f"{path} has nested or binary cells, where paths and texts are expected")
    return "" if value is None or value != value else str(value).strip()


def _simplify(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold()) or name


def _fits(header: Sequence[str], columns: Sequence[Column]) -> int:
    """How many of the columns are in `header`; 0 if a required one is not."""
    found = [bool(column.find(header)) for column in columns]
    return sum(found) if all(here or not column.required for here, column in zip(found, columns, strict=True)) else 0


def choose_columns(path: Path, header: Sequence[str], columns: Sequence[Column]) -> dict[str, int]:
    chosen = {}
    for column in columns:
        places = column.find(header)
        if not places and (column.required or column.chosen or not _fits(header, columns)):
            expected = f"'{column.chosen}'" if column.chosen else f"({', '.join(column.usual_names[:4])}, ...)"
            setting = f"data.{column.role}_column= or " * column.in_settings
            raise (NoCaptionsError if column.role == "text" and not column.chosen else UserError)(
                f"{path} has no {column.role} column {expected}. Columns found: {', '.join(header)[:300] or 'none'}. "
                f"Add a header row, or name the column with {setting}--{column.role.replace('_', '-')}-column"
            )
        if len(places) > 1:
            if _simplify(header[places[0]]) == _simplify(header[places[1]]):
                raise UserError(f"{path} has two columns named '{header[places[0]]}'")
            log.warning("%s: using column '%s', not '%s'", path, header[places[0]], header[places[1]])
        if places:
            chosen[column.role] = places[0]
    return chosen


def find_header(path: Path, lines: list[str], columns: Sequence[Column]) -> tuple[int, str, list[str]]:
    """Its line's index, the separator and its cells."""
    candidates = [
        (number, separator, next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), []))
        for number, line in enumerate(lines[:HEADER_SEARCH_LINES])
        if line.strip()
        for separator in SEPARATORS
    ]
    if not candidates:
        raise UserError(f"{path} is empty")
    # The first line that names the most columns; failing that, the widest, so that the error can list its cells.
    start, separator, header = max(candidates, key=lambda found: (_fits(found[2], columns), -found[0], len(found[2])))
    if not _fits(header, columns):
        header = max((found[2] for found in candidates), key=len)
    return start, separator, header


def _read_delimited(path: Path, lines: list[str], columns: Sequence[Column]) -> Table:
    start, separator, header = find_header(path, lines, columns)
    places = choose_columns(path, header, columns)
    width = max(index for index, name in enumerate(header) if name.strip()) + 1
    names = [name.strip() for name in header[:width]]
    table: Table = {role: [] for role in places}
    for number, cells in _records(lines, start + 1, separator, width):
        cells = [cell.strip().removeprefix("\ufeff") for cell in cells]
        if any(cells[width:]):
            raise UserError(
                f"{path}, line {number}: {len(cells)} cells under {width} columns. "
                f"Put a text that holds {separator!r} in double quotes"
            )
        if any(cells) and cells[:width] != names:  # joined files repeat their header
            for role, index in places.items():
                table[role].append(cells[index] if index < len(cells) else "")
    return table


def _records(lines: list[str], position: int, separator: str, width: int) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and cells. A quote that is never closed, or that swallows later rows, is just a character."""
    while position < len(lines):
        cells, used = lines[position].rstrip("\n").split(separator), 1
        if '"' in lines[position]:
            following = (lines[index].rstrip(" \n") + "\n" for index in range(position, len(lines)))
            reader = csv.reader(following, delimiter=separator, strict=True, skipinitialspace=True)
            try:
                quoted = next(reader)
            except csv.Error:
                pass
            else:
                # The line that closes a true multi-line cell may name the row's own image, after the quote.
                inside = [line for cell in quoted for line in cell.split("\n")[1:]]
                swallowed = lines[position + 1 : position + reader.line_num]
                if not (
                    any(NAMES_AN_IMAGE.search(line) and line.count(separator) >= min(width - 1, 1) for line in inside)
                    or (swallowed and all(_is_row(line, separator, width) for line in [lines[position], *swallowed]))
                ):
                    cells, used = quoted, reader.line_num
        yield position + 1, cells
        position += used


def _is_row(line: str, separator: str, width: int) -> bool:
    return line.count(separator) == width - 1 and bool(NAMES_AN_IMAGE.search(line))


def clean_caption(text: str) -> str:
    """Web pages and fixed-width exports leave these, and a tokenizer would make other words of them."""
    return text.removeprefix("\ufeff").replace("\xa0", " ").replace("\0", "").strip()
