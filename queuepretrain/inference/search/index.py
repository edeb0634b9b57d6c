"""A collection of images to search. Its embeddings are kept on disk while the files and the model are unchanged."""

import hashlib
import json
import logging
import math
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from filelock import FileLock

from queuepretrain.config.data import Data, ReadConfig
from queuepretrain.data import remote
from queuepretrain.data.layout.walk import find_images
from queuepretrain.data.refs import ImageFile, ShardMember, exact_fingerprint
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.base import Rows
from queuepretrain.data.sources.captions import read_rows
from queuepretrain.data.tables import text_column
from queuepretrain.data.tables.parquet import ParquetCell, RowGroup
from queuepretrain.errors import UserError
from queuepretrain.files import atomic, user_cache
from queuepretrain.inference.embedder import Embedder, encode_readable
from queuepretrain.inference.loaded import AnyImage
from queuepretrain.inference.search import saved
from queuepretrain.inference.search.nearest import VECTORS, NearestVectors, write_vectors

log = logging.getLogger(__name__)

COLLECTIONS_KEPT = 8
SAME_MODEL = 0.98  # cosine between a stored vector and a fresh one, allowing for half precision


class ImageList(NamedTuple):
    """A collection that has already been read."""

    images: list[ImageFile]


class Match(TypedDict):
    image: str | None
    score: float
    row: int
    caption: NotRequired[str]
    columns: NotRequired[dict[str, Any]]


class SearchIndex:
    """A collection that is ready for many queries. A match's `row` indexes its `images` and `columns`.

    `images` is empty for saved embeddings that have no `path` array. `columns` are a table's, its captions too.
    """

    images: Sequence[ImageFile]
    columns: dict[str, list[Any]]

    def __init__(
        self, model: Embedder, source: Data | ImageList, reading: ReadConfig, cache: Path | None = None
    ) -> None:
        """`source` is a data set, or a file of `embed`."""
        self.model = model
        self._caption_column: str | None = None
        cache = cache or user_cache("search")
        cache.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._folder = cache / _mark(model.folder.path.resolve(), isinstance(source, ImageList) or source).hex()
        self._model_mark = _mark([_state_of(path) for path in model.folder.weight_files], model.dtype)
        with FileLock(self._folder.with_suffix(".lock")):
            if isinstance(source, Path) and saved.holds_vectors(source):
                self._open_saved(source, reading)
            else:
                self._open_files(source, reading)
            self._rows, self._nearest = np.load(self._folder / "rows.npy"), NearestVectors(self._folder)
            os.utime(self._folder)
        for old in sorted(filter(Path.is_dir, cache.glob("[!.]*")), key=os.path.getmtime)[:-COLLECTIONS_KEPT]:
            shutil.rmtree(old, ignore_errors=True)

    def __len__(self) -> int:
        return len(self._rows)

    def search(self, text: str | None = None, image: AnyImage | None = None, top: int = 10) -> list[Match]:
        """The best matches, each with its `image`, cosine `score`, and first `row` in the collection.

        Where the collection has them, a match also has that row's `caption`, and its other `columns` by name.
        """
        check_query(text, image, top)
        query = self.model.encode_images(image) if image is not None else self.model.encode_texts([text or ""])
        places, scores = self._nearest.find(query[0].numpy(), top)
        return [
            self._match(row, score) for row, score in zip(self._rows[places].tolist(), scores.tolist(), strict=True)
        ]

    def _match(self, row: int, score: float) -> Match:
        match = Match(image=str(self.images[row]) if self.images else None, score=score, row=row)
        cells = {name: _fit_for_json(column[row]) for name, column in self.columns.items()}
        if self._caption_column and isinstance(cells[self._caption_column], str):
            match["caption"] = cells.pop(self._caption_column)
        if cells:
            match["columns"] = cells
        return match

    def _refresh(self, mark: bytes, compute: Callable[[], tuple[np.ndarray, np.ndarray, np.ndarray]]) -> None:
        """`compute` gives vectors, their rows, and a mark for each."""
        state = json.dumps([self._model_mark.hex(), mark.hex()])
        if (self._folder / "state.json").is_file() and (self._folder / "state.json").read_text() == state:
            return
        vectors, rows, marks = compute()
        with atomic(self._folder) as fresh:
            fresh.mkdir()
            write_vectors(fresh, vectors)
            np.save(fresh / "rows.npy", rows)
            np.save(fresh / "marks.npy", marks)
            (fresh / "state.json").write_text(state)

    def _open_files(self, source: Data | ImageList, reading: ReadConfig) -> None:
        skips = Skips(reading.max_skipped)
        if isinstance(source, ImageList):
            table = Rows({"image": source.images})
        else:
            table = read_rows(source, reading, skips, with_columns=True)
        self.images, self.columns = table.images or [], table.named_columns()
        texts = {name: cells for name, cells in self.columns.items() if cells and isinstance(cells[0], str)}
        self._caption_column = next((name for name, cells in texts.items() if cells == table.texts), None)
        first_row = {image: row for row, image in reversed(list(enumerate(self.images))) if image}
        if not first_row:
            raise UserError(f"{source} names no images")
        rows = np.array(sorted(first_row.values()))
        images = [self.images[row] for row in rows]
        marks = np.frombuffer(b"".join(_mark(self._model_mark, str(i), _state_of(i)) for i in images), "V16")
        skips.total = len(images) + skips.count
        skips.report(f"{len(images)} images")

        def compute() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            vectors, stale = np.empty((len(images), self.model.dim), np.float32), np.ones(len(images), bool)
            if (self._folder / "marks.npy").exists():
                _, now, before = np.intersect1d(marks, np.load(self._folder / "marks.npy"), return_indices=True)
                if len(now):
                    vectors[now], stale[now] = np.load(self._folder / VECTORS, mmap_mode="r")[before], False
            log.info("embedding %d of %d images", stale.sum(), len(images))
            vectors[stale] = encode_readable(self.model, [images[i] for i in np.flatnonzero(stale)], skips)[0].numpy()
            usable = np.isfinite(vectors).all(1)
            return vectors[usable], rows[usable], marks[usable]

        self._refresh(_mark(marks.tobytes(), rows.tobytes()), compute)
        if (lost := len(images) - len(np.load(self._folder / "rows.npy"))) > skips.count:
            log.warning("%d unreadable images are left out", lost)

    def _open_saved(self, source: Path, reading: ReadConfig) -> None:
        paths = saved.read_array(source, "path")
        self.images, self.columns = [] if paths is None else paths.tolist(), saved.read_columns(source)
        names = list(self.columns)
        self._caption_column = next((names[place] for place in text_column(reading.text_column).find(names)), None)

        def compute() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            vectors = saved.read_array(source, "image")
            if vectors is None or vectors.ndim != 2 or vectors.shape[1] != self.model.dim:
                raise UserError(f"{source} has no `image` array of this model's {self.model.dim} columns")
            if paths is not None and len(paths) != len(vectors):
                raise UserError(f"{source} has {len(self.images)} paths for {len(vectors)} vectors")
            rows = np.arange(len(vectors)) if paths is None else np.unique(paths, return_index=True)[1]
            lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float32))
            rows = np.sort(rows[lengths[rows] > 0])  # NaN fails this too
            if not len(rows):
                raise UserError(f"{source} has no usable vector")
            vectors = (vectors if len(rows) == len(vectors) else vectors[rows]).astype(np.float32, copy=False)
            vectors /= lengths[rows, None]
            self._check_model(source, vectors, rows)
            return vectors, rows, np.empty(0, "V16")

        self._refresh(_mark(_state_of(source)), compute)

    def _check_model(self, source: Path, vectors: np.ndarray, rows: np.ndarray) -> None:
        """By the model that the file records; without that, by a few of its images, if they are still there."""
        recorded = saved.model_of(source)
        if recorded:
            is_same = recorded == saved.model_fingerprint(self.model)
        else:
            paths = [str(self.images[row]) for row in rows[:5]] if self.images else []
            likeness = (self.model.encode_images(paths, lambda *_: None).numpy() * vectors[: len(paths)]).sum(1)
            if not np.isfinite(likeness).any():
                log.warning(
                    "%s does not record its model, and has no image to check it by: embed again to be sure", source
                )
                return
            is_same = np.nanmax(likeness) >= SAME_MODEL
        if not is_same:
            raise UserError(f"{source} was embedded by another model: run `embed` again with this one")


def check_query(text: str | None, image: Any, top: int) -> None:
    if (text is None) == (image is None) or (text is not None and not text.strip()) or top < 1:
        raise UserError("search takes either a text that is not blank or an image, and a top of at least 1")


def _fit_for_json(cell: object) -> Any:
    """Dates, decimals and the like become text. NaN, which data frames use for a blank, becomes None."""
    match cell:
        case np.generic() | np.ndarray():
            return _fit_for_json(cell.tolist())
        case float():
            return cell if math.isfinite(cell) else None
        case None | str() | int():
            return cell
        case Mapping():
            return {str(key): _fit_for_json(value) for key, value in cell.items()}
        case list() | tuple():
            return [_fit_for_json(item) for item in cell]
        case bytes():
            return f"({len(cell)} bytes)"
    return str(cell)


def _state_of(file: ImageFile | Path) -> Sequence[object]:
    """Changes whenever the content may have."""
    match file:
        case ShardMember(shard=path) | ParquetCell(group=RowGroup(location=path)):
            if remote.is_url(path):
                return [file.fingerprint()]
        case str() | Path():
            path = str(file)
        case _:
            return [exact_fingerprint(file)]
    try:
        paths = list(map(str, find_images(path))) if os.path.isdir(path) else [path]
        return [(state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in map(os.stat, paths)]
    except OSError:
        return []


def _mark(*parts: Any) -> bytes:
    return hashlib.blake2b(repr(parts).encode(errors="backslashreplace"), digest_size=16).digest()
