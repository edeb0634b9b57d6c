"""Data that a Python program holds: records, a datasets.Dataset, or a data frame."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from queuepretrain.config.data import Data, InMemory
from queuepretrain.data import tables
from queuepretrain.data.layout.parts import split_of
from queuepretrain.data.refs import ImageFile, fingerprint_of_bytes
from queuepretrain.data.sources.base import SPLIT_COLUMN, Joined, Listed, Reading, Rows, Source
from queuepretrain.data.sources.table import rows_of_table
from queuepretrain.data.tables import parquet
from queuepretrain.data.tables.columns import assemble, text_cells

if TYPE_CHECKING:
    import pyarrow

NAME = "the data in memory"


class Records(Listed):
    """Relative paths start at the working folder."""

    layout = "records"

    def __init__(self, records: Sequence[Any], reading: Reading) -> None:
        super().__init__(NAME, reading)
        self.records = records

    @classmethod
    def recognises(cls, data: Data, reading: Reading) -> Source | None:
        if not isinstance(data, InMemory):
            return None
        return cls(data.value if isinstance(data.value, list) else data.value.to_dict("records"), reading)

    def read(self) -> Rows:
        records = [record if isinstance(record, Mapping) else {"image": record} for record in self.records]
        table = tables.table_of_records(NAME, records, [*self.reading.columns, SPLIT_COLUMN])
        return rows_of_table(table, Path.cwd() / NAME, self.reading)


@dataclass(frozen=True, eq=False)
class _StoredColumn:
    """Its bytes stay where the dataset keeps them, which is usually a mapped file."""

    dataset: Any
    name: str

    def cells(self, start: int, stop: int) -> list[tuple[bytes, str]]:
        return [parquet.content_of(cell) for cell in self.dataset[start:stop].column(self.name).to_pylist()]


@dataclass(frozen=True, slots=True)
class DatasetCell:
    column: _StoredColumn
    row: int
    name: str
    known: int  # its fingerprint

    def __str__(self) -> str:
        return f"row {self.row}" + (f":{self.name}" if self.name else "")

    def open(self) -> BinaryIO:
        return io.BytesIO(self.column.cells(self.row, self.row + 1)[0][0])

    def fingerprint(self) -> int:
        return self.known


class HubDataset(Listed):
    """A datasets.Dataset, or a DatasetDict of the parts. No image is decoded here."""

    layout = "a Dataset"

    def __init__(self, dataset: Any, reading: Reading) -> None:
        super().__init__(NAME, reading)
        self.dataset = dataset.with_format("arrow")

    @classmethod
    def recognises(cls, data: Data, reading: Reading) -> Source | None:
        if not isinstance(data, InMemory) or not hasattr(data.value, "with_format"):
            return None
        if isinstance(data.value, Mapping):
            return Joined(NAME, [(split_of(str(name)), cls(part, reading)) for name, part in data.value.items()])
        return cls(data.value, reading)

    def read(self) -> Rows:
        schema: pyarrow.Schema = self.dataset.features.arrow_schema
        declared = parquet.class_names(schema)

        def read(kinds: Mapping[int, str]) -> dict[int, list[Any]]:
            found: dict[int, list[Any]] = {}
            for place, kind in kinds.items():
                field = schema.field(place)
                only = self.dataset.select_columns([field.name])
                if kind == "image" and parquet.holds_bytes(field.type):
                    found[place] = self._images(_StoredColumn(only, field.name))
                elif kind != "raw" or not parquet.holds_bytes(field.type):
                    values = parquet.with_class_names(only[:].column(0).to_pylist(), declared.get(field.name))
                    found[place] = values if kind == "raw" else text_cells(NAME, field.name, values)
            return found

        columns = parquet.with_stored_images(schema, [*self.reading.columns, SPLIT_COLUMN])
        table = assemble(NAME, schema.names, columns, read) | parquet.declared_classes(schema.names, columns, declared)
        return rows_of_table(table, Path.cwd() / NAME, self.reading)

    def _images(self, column: _StoredColumn) -> list[ImageFile]:
        images: list[ImageFile] = []
        for start in range(0, len(self.dataset), parquet.CELLS_AT_ONCE):
            for row, (content, name) in enumerate(column.cells(start, start + parquet.CELLS_AT_ONCE), start):
                images.append(DatasetCell(column, row, name, fingerprint_of_bytes(content)) if content else name)
        return images
