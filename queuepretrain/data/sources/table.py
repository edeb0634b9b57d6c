"""A table with a row for each image or caption."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from queuepretrain.config.data import Data
from queuepretrain.data import remote, tables
from queuepretrain.data.fingerprints import first_copies
from queuepretrain.data.layout.image_paths import resolve_images
from queuepretrain.data.layout.parts import Split, split_folders
from queuepretrain.data.shards.index import Shard
from queuepretrain.data.sources.base import SPLIT_COLUMN, Listed, Reading, Rows, Source
from queuepretrain.data.tables.parquet import CLASSES, footer, read_parquet
from queuepretrain.errors import UserError


def rows_of_table(table: tables.Table, path: Path | str, reading: Reading) -> Rows:
    """With the names of images made into paths, and stored copies of an image made into one."""
    classes = table.pop(CLASSES, None)
    for role in [column.role for column in reading.columns if column.kind == "image" and column.role in table]:
        cells = table[role]
        names: list[Any] = [cell for cell in cells if isinstance(cell, str | list)]
        if isinstance(path, str) and any(names):
            raise UserError(f"{remote.shown(path)} names its images and does not hold them: download the set first")
        paths = resolve_images(names, Path(path), reading.config.image_root)
        if len(names) == len(cells):
            table[role] = paths
        else:
            resolved = iter(paths)
            table[role] = first_copies([next(resolved) if isinstance(cell, str) else cell for cell in cells])
    return Rows(table, classes)


class TableFile(Listed):
    layout = "a table"

    def __init__(self, path: Path | str, reading: Reading) -> None:
        super().__init__(remote.shown(str(path)), reading)
        self.path = path
        if tables.suffix_of(self.name) == ".parquet":
            self.layout = "Parquet"

    @classmethod
    def recognises(cls, data: Data, reading: Reading) -> Source | None:
        if isinstance(data, str):
            return cls(data, reading) if tables.suffix_of(remote.shown(data)) == ".parquet" else None
        return cls(data, reading) if isinstance(data, Path) and data.is_file() else None

    def splits(self) -> Mapping[Split | None, Source]:
        if self.layout == "Parquet" and not SPLIT_COLUMN.find(footer(str(self.path))[0].names):
            return {None: self}  # without reading its images
        return super().splits()

    def shards(self) -> list[Shard]:
        return [Shard(str(self.path))] if self.layout == "Parquet" else []

    def read(self) -> Rows:
        columns = [*self.reading.columns, SPLIT_COLUMN]
        if isinstance(self.path, str):
            table = read_parquet(self.path, columns)
        else:
            table = tables.read_table(self.path, columns, self.reading.config.encoding, self.reading.takes_everything)
        return rows_of_table(table, self.path, self.reading)


class ImageFolderTable(TableFile):
    """The table of a whole folder, as Hugging Face's metadata.csv. The folders of its images may be the parts."""

    def __init__(self, path: Path, reading: Reading) -> None:
        super().__init__(path, reading)
        self.layout = "a folder with a table"

    def read(self) -> Rows:
        rows = super().read()
        files = [image for image in rows.images or [] if isinstance(image, str)]
        if "split" in rows.cells or len(files) < len(rows):
            return rows
        folders = split_folders(filter(None, files), Path(self.path).parent, self.reading.wants("label"))
        if folders:
            above = {folder: [str(folder), *map(str, folder.parents)] for folder in {Path(f).parent for f in files}}
            split_at = {folder: next(filter(None, map(folders.get, path)), None) for folder, path in above.items()}
            splits = [split_at[Path(file).parent] for file in files]
            outside = (file for file, split in zip(files, splits, strict=True) if split is None)
            if len(set(folders.values())) == 1 and not any(map(os.path.exists, outside)):
                splits = [next(iter(folders.values()))] * len(files)  # rows that name missing files are no part
            rows.cells["split"] = splits
        return rows
