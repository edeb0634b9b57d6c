"""webdataset shards as a source."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from queuepretrain.config.data import Data
from queuepretrain.data import remote
from queuepretrain.data.fingerprints import first_copies
from queuepretrain.data.layout.parts import Split, split_by_place, split_folders
from queuepretrain.data.shards.finding import counted, lines_near, listed_in
from queuepretrain.data.shards.index import Shard, index_shard
from queuepretrain.data.sources.base import Reading, Rows, Source
from queuepretrain.data.tables import label_column, text_column
from queuepretrain.errors import NoCaptionsError, UserError


class ShardSet(Source):
    layout = "webdataset shards"

    def __init__(self, name: object, shards: list[Shard], reading: Reading, root: str | None = None) -> None:
        """With `root`, the shards' names and their folders under it may name parts."""
        super().__init__(remote.shown(str(name)), reading)
        self._shards, self.root = shards, root

    @classmethod
    def recognises(cls, data: Data, reading: Reading) -> Source | None:
        """One shard, or a folder that `data pack` wrote."""
        if not isinstance(data, Path | str):
            return None
        name = remote.shown(str(data))
        if isinstance(data, Path) and data.is_dir():
            shards = listed_in(name)
        elif name.endswith(".tar"):
            shards = counted([str(data)])
        elif os.path.basename(name) == "manifest.json" or (isinstance(data, str) and not name.endswith(".parquet")):
            shards = listed_in(str(data).removesuffix("manifest.json").rstrip("/"))
        else:
            shards = []
        return cls(data, shards, reading) if shards else None

    def splits(self) -> Mapping[Split | None, Source]:
        own = [shard for shard in self._shards if shard.is_validation]
        if own and len(own) < len(self._shards):
            rest = [shard for shard in self._shards if not shard.is_validation]
            return {"train": ShardSet(self, rest, self.reading), "val": ShardSet(self, own, self.reading)}
        if self.root is None:
            return {None: self}
        by_location = {shard.location: shard for shard in self._shards}
        return {
            split: ShardSet(self, [by_location[location] for location in locations], self.reading)
            for split, locations in split_by_place(list(by_location), self.root).items()
        }

    def shards(self) -> list[Shard]:
        return self._shards

    def has_only_labels(self) -> bool:
        return bool(lines_near(self._shards[0].location, "classnames.txt", self.reading.config.encoding))

    def extent(self) -> str:
        return f"{len(self._shards)} shards"

    def rows(self) -> Rows:
        encoding, parts, kinds = self.reading.config.encoding, [], Counter[str]()
        for shard in self._shards:
            index = index_shard(shard, self.reading.columns, encoding)
            parts.append(Rows(index.table))
            kinds += index.kinds
            if index.problem:
                self.reading.skips.add(*index.problem)
        cells = Rows.joined(parts).cells
        if not cells["image"] and all(remote.size_of(shard.location) == 0 for shard in self._shards):
            raise UserError(f"{remote.shown(self._shards[0].location)} does not exist")
        for column in self.reading.columns:
            if column.required and kinds and not any(cells.get(column.role, ())):
                members = ", ".join(f"{count} .{kind}" for kind, count in kinds.most_common(8))
                kind = NoCaptionsError if column.role == "text" and not column.chosen else UserError
                raise kind(f"{self} has no sample with an image and its {column.role}. Its members: {members}")
        cells["image"] = first_copies(cells["image"])  # a shard repeats an image for each of its captions
        if any("\n" in text for text in cells.get("text", ()) if isinstance(text, str)) and self._is_for_retrieval():
            cells["text"] = [text.splitlines() for text in cells["text"]]
        classes = lines_near(self._shards[0].location, "classnames.txt", encoding) if "label" in cells else None
        if classes:
            cells["label"] = [self._class_name(label, classes) for label in cells["label"]]
        return Rows(cells, list(dict.fromkeys(classes)) if classes else None)

    def _is_for_retrieval(self) -> bool:
        """CLIP_benchmark then writes an image's captions on the lines of one file."""
        return lines_near(self._shards[0].location, "dataset_type.txt", self.reading.config.encoding) == ["retrieval"]

    def _class_name(self, label: str, classes: list[str]) -> str:
        if not (isinstance(label, str) and label.isdecimal()):
            return label
        if len(label) > 9 or int(label) >= len(classes):
            raise UserError(f"{self} has the class {label[:20]}, and its classnames.txt has {len(classes)} names")
        return classes[int(label)]


def is_shard(path: Path, roles: Sequence[str]) -> bool:
    """As opposed to an archive of a folder: each image has one of the roles beside it, and no folder names a part."""
    columns = [text_column(None), label_column(None)]
    try:
        table = index_shard(Shard(str(path)), [column for column in columns if column.role in roles], "latin-1").table
    except UserError:
        return False
    names = [f"/{member.name}" for member in table["image"]]
    return any(any(table.get(role, ())) for role in roles) and not split_folders(map(os.path.abspath, names), "/")
