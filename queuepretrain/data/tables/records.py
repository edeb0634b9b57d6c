"""Records with named fields, from JSON or from Python."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from queuepretrain.data.images import image_cell
from queuepretrain.data.tables.columns import Column, Table, assemble, simplify, text_cells
from queuepretrain.data.tables.text import read_text
from queuepretrain.errors import UserError

NEXT_VALUE = re.compile(r"[^\s\ufeff]")


def read_json(path: Path, encoding: str) -> list[Any]:
    """The values of a JSON Lines file, the items of a JSON list, or a JSON object as a list of one."""
    text, values, decoder, position = read_text(path, encoding), [], json.JSONDecoder(), 0
    try:
        while start := NEXT_VALUE.search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            values.append(value)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be read as JSON") from None
    except ValueError:
        raise UserError(f"{path} holds a number too long to read") from None
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values


def table_of_records(path: Path | str, records: Sequence[Any], columns: Sequence[Column]) -> Table:
    if not all(isinstance(record, Mapping) for record in records):
        raise UserError(f"{path}: each record must be a JSON object")
    spellings: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for record in records for key in record):
        spellings.setdefault(simplify(str(key)), []).append(key)
    fields = list(spellings.values())

    def cells(keys: list[str], kind: str) -> list[Any]:
        if len(keys) == 1:
            values = [record.get(keys[0]) for record in records]
        else:
            values = [next((record[key] for key in keys if key in record), None) for record in records]
        if kind == "image":
            return [image_cell(value, f"{path}, record {row + 1}") for row, value in enumerate(values)]
        return values if kind == "raw" else text_cells(path, keys[0], values)

    header = [str(keys[0]) for keys in fields]
    return assemble(path, header, columns, lambda kinds: {at: cells(fields[at], kind) for at, kind in kinds.items()})
