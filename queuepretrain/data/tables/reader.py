"""A table file of any kind, by its suffix."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from queuepretrain.config.data import MEDIA_SUFFIXES
from queuepretrain.data.tables import delimited, parquet
from queuepretrain.data.tables.columns import Column, Table, fits
from queuepretrain.data.tables.records import read_json, table_of_records
from queuepretrain.data.tables.text import check_size, open_text
from queuepretrain.errors import UserError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", *JSON_SUFFIXES, *SPREADSHEET_SUFFIXES)
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".7z", ".rar", ".bz2", ".xz", ".zst")
JSON_KEY = re.compile(r'"([^"]{1,100})"\s*:')


def suffix_of(path: Path | str) -> str:
    """In lower case, and before any .gz."""
    return Path(str(path).lower().removesuffix(".gz")).suffix


def read_table(path: Path, columns: Sequence[Column], encoding: str = "utf-8", every_row: bool = False) -> Table:
    """With `every_row`, a row of empty cells keeps its place."""
    suffix = suffix_of(path)
    if suffix == ".parquet":
        return parquet.read_parquet(str(path), columns)
    if suffix in ARCHIVE_SUFFIXES:
        raise UserError(f"{path} is a compressed archive: unpack it, and name the folder or the .tar shards")
    if suffix in MEDIA_SUFFIXES:
        raise UserError(f"{path} is one image or clip, not a data set: name its folder, or a table that lists it")
    if suffix in (".yaml", ".yml", ".xml"):
        raise UserError(f"{path} is no table. If it describes boxes or masks, the task is detection or segmentation")
    check_size(path, path.stat().st_size)
    if suffix in JSON_SUFFIXES:
        return table_of_records(path, read_json(path, encoding), columns)
    if suffix in SPREADSHEET_SUFFIXES:
        return delimited.read_spreadsheet(path, columns, every_row)
    if suffix == ".numbers":
        raise UserError(f"{path} is a Numbers document: save it as CSV or .xlsx")
    return delimited.read_delimited(path, columns, encoding, every_row)


def has_columns(path: Path, columns: Sequence[Column], encoding: str) -> bool:
    """From the start of the file alone, unless it is a spreadsheet."""
    suffix = suffix_of(path)
    if suffix == ".parquet":
        schema = parquet.footer(str(path))[0]
        is_data = parquet.VECTORS_KEY not in (schema.metadata or {})
        return is_data and bool(fits(schema.names, parquet.with_stored_images(schema, columns)))
    if suffix in SPREADSHEET_SUFFIXES:
        return delimited.sheet_has_columns(path, columns)
    with open_text(path, encoding) as text:
        starts = iter(lambda: text.readline(delimited.LONGEST_HEADER), "")
        lines = list(itertools.islice(starts, delimited.HEADER_SEARCH_LINES))
    if suffix in JSON_SUFFIXES:
        return bool(fits(list(dict.fromkeys(JSON_KEY.findall("".join(lines)))), columns))
    return bool(fits(delimited.find_header(path, lines, columns)[2], columns))
