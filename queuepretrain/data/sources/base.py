"""What every layout provides."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from queuepretrain.config.data import Data, ReadConfig
from queuepretrain.data.layout.parts import Split, mixed_parts, split_of, splits_among
from queuepretrain.data.refs import ImageFile
from queuepretrain.data.shards.index import Shard
from queuepretrain.data.skips import Skips
from queuepretrain.data.tables.columns import OTHER, Column, Table
from queuepretrain.data.tables.text import clean_caption
from queuepretrain.errors import UserError

MOST_PARTS = 5
SPLIT_NAMES = ("split", "subset", "partition", "set", "data_split", "split_name", "data_set")
SPLIT_COLUMN = Column("split", SPLIT_NAMES, required=False, in_settings=False, kind="raw")


@dataclass(frozen=True)
class Reading:
    """What is wanted of a source, and where to record what is left out."""

    config: ReadConfig
    skips: Skips
    columns: Sequence[Column]

    def wants(self, role: str) -> bool:
        return any(column.role == role for column in self.columns)

    def needs(self, role: str) -> bool:
        return any(column.role == role and column.required for column in self.columns)

    @property
    def takes_everything(self) -> bool:
        """As `embed` and `search` do: every row keeps its place, whatever it lacks."""
        return not any(column.required for column in self.columns)


@dataclass(frozen=True)
class Rows:
    """A list of cells for each role that the source has. A blank cell is an empty text."""

    cells: Table
    classes: list[str] | None = None  # the labels that the set declares, in its order

    def __len__(self) -> int:
        return len(next(iter(self.cells.values()), ()))

    @property
    def images(self) -> list[ImageFile] | None:
        return self.cells.get("image")

    @property
    def texts(self) -> list[str] | None:
        return self.cells.get("text")

    @property
    def columns(self) -> Table:
        """A table's columns by their own names, but for the image's, if EVERY_OTHER was asked for."""
        return {key.removeprefix(OTHER): cells for key, cells in self.cells.items() if key.startswith(OTHER)}

    def named_columns(self) -> Table:
        """`columns`, with the captions as `caption` unless one of them, other than `text`, already holds them."""
        copies = {name for name, cells in self.columns.items() if self.texts and _are_texts(cells, self.texts)}
        columns = {name: cells for name, cells in self.columns.items() if name != "text" or name not in copies}
        if not self.texts or copies - {"text"}:
            return columns
        return {"caption": self.texts} | {
            f"{name}_column" if name == "caption" else name: cells for name, cells in columns.items()
        }

    def select(self, rows: Sequence[int]) -> "Rows":
        return replace(self, cells={key: [cells[row] for row in rows] for key, cells in self.cells.items()})

    def one_for_each_caption(self) -> "Rows":
        """Clean captions. A record with several becomes a row for each, and the role `record` then numbers them."""
        texts: list[Any] = self.cells.get("text", [])
        if not texts:
            return self
        if not any(isinstance(cell, list) for cell in texts):
            return replace(self, cells=self.cells | {"text": list(map(clean_caption, texts))})
        lists = [(cell or [""]) if isinstance(cell, list) else [cell] for cell in texts]
        if any(isinstance(text, list) for cell in lists for text in cell):
            raise UserError("a caption cell holds lists within a list: give each image a plain list of captions")
        records = [row for row, cell in enumerate(lists) for _ in cell]
        flat = [clean_caption(text) for cell in lists for text in cell]
        return replace(self, cells=self.select(records).cells | {"text": flat, "record": records})

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        cells: Table = {key: [] for part in parts for key in part.cells}
        for part in parts:
            for key, column in cells.items():
                column += part.cells.get(key) or [None if key.startswith(OTHER) else ""] * len(part)
        declared = [name for part in parts for name in part.classes or []]
        return cls(cells, list(dict.fromkeys(declared)) if all(part.classes for part in parts) else None)


def _are_texts(cells: list[Any], texts: list[str]) -> bool:
    """A cell may be an array, which cannot be compared with a text."""
    return all(isinstance(cell, str) and cell == text for cell, text in zip(cells, texts, strict=True))


class Source(ABC):
    """A data set, or a part of one. A new layout is a subclass with `recognises`, and an entry in `recognise`."""

    layout: str

    def __init__(self, name: object, reading: Reading) -> None:
        self.name, self.reading = str(name), reading

    def __str__(self) -> str:
        return self.name

    @classmethod
    def recognises(cls, data: Data, reading: Reading) -> "Source | None":
        """The source, if `data` is in this layout."""
        return None

    def splits(self) -> Mapping[Split | None, "Source"]:
        """Its own parts. What lies in none of them is under None."""
        return {None: self}

    @abstractmethod
    def rows(self) -> Rows:
        """All of it, whatever the part."""

    def shards(self) -> list[Shard]:
        """The shards that it consists of, if it can be streamed."""
        return []

    def has_only_labels(self) -> bool:
        """Whether, if it has no captions, they cannot be hiding under an unusual name."""
        return False

    def extent(self) -> str:
        """How much it holds, as far as is known without reading on."""
        return self.name


class Listed(Source):
    """A source that is read whole, and whose rows may each name their part in the role `split`."""

    @abstractmethod
    def read(self) -> Rows: ...

    @cached_property
    def _rows(self) -> Rows:
        return self.read()

    def rows(self) -> Rows:
        return self._rows

    def splits(self) -> Mapping[Split | None, Source]:
        cells = [str(cell or "").strip() for cell in self._rows.cells.get("split", [])]
        values = set(cells) - {""}
        named = set(splits_among(values))
        if not named and len(values) <= MOST_PARTS:  # `train` beside names of the set's own, such as `query`
            named = {name for name in values if split_of(name, alone=True)}
        if not named:
            self._note_unused_parts(values)
            return {None: self}
        rows: dict[Split | None, list[int]] = defaultdict(list)
        for row, name in enumerate(cells):
            rows[split_of(name) if name in named else None].append(row)
        return {split: Selection(self, places) for split, places in rows.items()}

    def _note_unused_parts(self, values: set[str]) -> None:
        skips = self.reading.skips
        if 1 < len(values) <= MOST_PARTS:
            listed = ", ".join(sorted(values))[:100]
            skips.note(f"the split column of {self} ({listed}) names no train, val or test part: every row is read")
        elif not split_of(Path(self.name).stem) and (remark := mixed_parts(self._rows.images or [])):
            skips.note(f"{remark}. A `split` column would keep them apart")


class Selection(Source):
    def __init__(self, whole: Source, places: list[int]) -> None:
        super().__init__(whole, whole.reading)
        self.whole, self.places, self.layout = whole, places, whole.layout

    def rows(self) -> Rows:
        return self.whole.rows().select(self.places)

    def extent(self) -> str:
        return f"{len(self.places)} rows"


class Joined(Source):
    """Several sources as one. A member's split is that of its file or folder, or else whatever it says itself."""

    def __init__(self, name: object, members: Sequence[tuple[Split | None, Source]]) -> None:
        super().__init__(name, members[0][1].reading)
        self.members = members
        self.layout = members[0][1].layout

    @classmethod
    def of(cls, name: object, sources: Sequence[Source]) -> Source:
        return sources[0] if len(sources) == 1 else cls(name, [(None, source) for source in sources])

    def splits(self) -> Mapping[Split | None, Source]:
        found: dict[Split | None, list[Source]] = defaultdict(list)
        is_one_part = len({split for split, _ in self.members}) == 1  # the hub may file a whole set under `test`
        for split, source in self.members:
            inner = source.splits() if is_one_part or not split else {}
            for own, part in (inner if set(inner) - {None} or not split else {split: source}).items():
                found[own].append(part)
        self.layout = " and ".join(dict.fromkeys(source.layout for _, source in self.members))
        return {split: Joined.of(self.name, parts) for split, parts in found.items()}

    def rows(self) -> Rows:
        return Rows.joined([source.rows() for _, source in self.members])

    def shards(self) -> list[Shard]:
        each = [source.shards() for _, source in self.members]
        return [shard for shards in each for shard in shards] if all(each) else []

    def extent(self) -> str:
        return f"{len(self.members)} files"
