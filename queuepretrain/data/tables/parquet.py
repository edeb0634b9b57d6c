"""Parquet, also with images in its cells. Those are read a few at a time, and never all held in memory."""

import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from queuepretrain.data import remote
from queuepretrain.data.refs import ImageFile, fingerprint_of_bytes
from queuepretrain.data.tables.columns import Column, Table, assemble, text_cells
from queuepretrain.errors import UserError

if TYPE_CHECKING:
    import pyarrow
    from pyarrow import parquet

CELLS_AT_ONCE = 32
LABEL_KEYS = ("category", "categories", "label", "labels", "category_id")  # of an object
VECTORS_KEY = b"queuepretrain.model="  # marks a file of `embed`, and names its model
CLASSES = "classes"  # the table's key for the label names that the file declares


@dataclass(frozen=True, slots=True)
class RowGroup:
    location: str
    column: str
    number: int | None  # None: all of a streamed file, of which only the latest few are kept
    version: int  # so that a file which was rewritten is unpacked anew

    def open(self) -> BinaryIO:
        """Its images end to end. They are decoded once, to the disk, for every worker and epoch."""
        return remote.open_cached(repr(self), ".copy" if self.number is None else ".cells", self._unpack)

    def _unpack(self, target: Path) -> None:
        with opened(self.location) as file, target.open("wb") as unpacked:
            unpacked.writelines(content for content, _ in _contents(file, self.column, self.number))


@dataclass(frozen=True, slots=True)
class ParquetCell:
    group: RowGroup
    row: int
    name: str
    offset: int
    size: int
    known: int  # its fingerprint

    def __str__(self) -> str:
        return f"{remote.shown(self.group.location)}:{self.row}" + (f":{self.name}" if self.name else "")

    def open(self) -> BinaryIO:
        with self.group.open() as file:
            file.seek(self.offset)
            return io.BytesIO(file.read(self.size))

    def fingerprint(self) -> int:
        return self.known


@contextmanager
def opened(location: str) -> Iterator["parquet.ParquetFile"]:
    import pyarrow
    from pyarrow import parquet

    try:
        stream = remote.open_file(location)
    except FileNotFoundError:
        raise UserError(f"{remote.shown(location)} does not exist") from None
    with stream:
        try:
            yield parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        except (pyarrow.ArrowException, OSError) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the file's
                raise
            raise UserError(f"{remote.shown(location)} is not a readable Parquet file: {error}") from None


def footer(location: str) -> tuple["pyarrow.Schema", int]:
    """Its schema and its number of rows. An object store serves these without the rest."""
    import pyarrow
    from pyarrow import parquet

    def read(filesystem: Any, path: str) -> "parquet.FileMetaData | None":
        with filesystem.open(path, "rb", cache_type="none") as stream, suppress(pyarrow.ArrowInvalid):
            return parquet.read_metadata(stream)
        return None

    if remote.is_url(location) and not location.startswith("http"):
        with suppress(FileNotFoundError):
            if found := remote.with_retries(location, read):
                return found.schema.to_arrow_schema(), found.num_rows
    with opened(location) as file:
        return file.schema_arrow, file.metadata.num_rows


def holds_bytes(kind: "pyarrow.DataType") -> bool:
    """Plain bytes, or the hub's {bytes, path}."""
    from pyarrow import types

    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return types.is_binary(kind) or types.is_large_binary(kind) or str(kind) == "binary_view"


def with_stored_images(schema: "pyarrow.Schema", columns: Sequence[Column]) -> list[Column]:
    """A column that holds the images themselves comes before one that only names them."""
    stored = [field.name for field in schema if holds_bytes(field.type)]

    def settled(column: Column) -> Column:
        if column.role != "image" or column.chosen or not stored:
            return column
        if places := column.find(stored):
            return replace(column, chosen=stored[places[0]])
        return replace(column, chosen=stored[0]) if len(stored) == 1 and not column.find(schema.names) else column

    return [settled(column) for column in columns]


def class_names(schema: "pyarrow.Schema") -> dict[str, list[str]]:
    """The names behind the numbers of each of the hub's ClassLabel columns, or of the objects in a column."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {name: names for name, about in features.items() if (names := _names_in(about))}
    except KeyError, ValueError, TypeError, AttributeError, RecursionError:
        return {}


def _names_in(feature: object) -> list[str] | None:
    match feature:
        case {"names": list(names)}:
            return list(map(str, names))
        case [inner] | {"feature": inner}:  # a list of them
            return _names_in(inner)
        case dict():
            return next((_names_in(feature[key]) for key in LABEL_KEYS if key in feature), None)
    return None


def with_class_names(values: list[Any], names: list[str] | None) -> list[Any]:
    """The hub marks a row with no label by -1."""
    if names is None:
        return values
    known: dict[object, str] = {-1: "", **dict(enumerate(names))}
    return [known.get(value, value) if isinstance(value, int) else value for value in values]


def read_parquet(location: str, columns: Sequence[Column], streamed: bool = False) -> Table:
    shown = remote.shown(location)
    declared: dict[str, list[str]]

    def read(file: "parquet.ParquetFile", kinds: Mapping[int, str]) -> dict[int, list[Any]]:
        found: dict[int, list[Any]] = {}
        for place, kind in kinds.items():
            field = file.schema_arrow.field(place)
            if kind == "image" and holds_bytes(field.type):
                found[place] = list(_images(file, location, field.name, streamed))
            elif kind != "raw" or not holds_bytes(field.type):
                values = with_class_names(file.read([field.name]).column(0).to_pylist(), declared.get(field.name))
                found[place] = values if kind == "raw" else text_cells(shown, field.name, values)
        return found

    with opened(location) as file:
        header, declared = file.schema_arrow.names, class_names(file.schema_arrow)
        table = assemble(shown, header, with_stored_images(file.schema_arrow, columns), partial(read, file))
    return table | declared_classes(header, columns, declared)


def declared_classes(header: Sequence[str], columns: Sequence[Column], declared: Mapping[str, list[str]]) -> Table:
    labels = [header[place] for column in columns if column.role == "label" for place in column.find(header)[:1]]
    return {CLASSES: declared[labels[0]]} if labels and labels[0] in declared else {}


def _images(file: "parquet.ParquetFile", location: str, column: str, streamed: bool) -> Iterator[ImageFile]:
    """A cell with a path and no bytes names a file."""
    version = 0 if remote.is_url(location) else os.stat(location).st_mtime_ns
    remote.cache_folder()  # made now, so that loader workers share it
    row = 0
    for number in [None] if streamed else range(file.num_row_groups):
        group, offset = RowGroup(location, column, number, version), 0
        for content, name in _contents(file, column, number):
            yield (
                ParquetCell(group, row, name, offset, len(content), fingerprint_of_bytes(content)) if content else name
            )
            row, offset = row + 1, offset + len(content)
        if remote.is_url(location):  # while the fetched file is still on the disk
            group.open().close()


def _contents(file: "parquet.ParquetFile", column: str, group: int | None) -> Iterator[tuple[bytes, str]]:
    groups = None if group is None else [group]
    for batch in file.iter_batches(CELLS_AT_ONCE, row_groups=groups, columns=[column], use_threads=False):
        yield from map(content_of, batch.column(0).to_pylist())


def content_of(cell: dict[str, Any] | bytes | None) -> tuple[bytes, str]:
    """An image cell's bytes and name, either of which may be empty."""
    if isinstance(cell, dict):
        return cell["bytes"] or b"", cell.get("path") or ""
    return cell or b"", ""
