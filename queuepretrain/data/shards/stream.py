"""A set of shards too large or too far away to index whole. Only a few shards' indexes are in memory at a time."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from queuepretrain.data import remote
from queuepretrain.data.fingerprints import Fingerprints
from queuepretrain.data.holdout import MAX_HELD_OUT_IMAGES, MIN_HELD_OUT_IMAGES, warn_of_nothing_unseen
from queuepretrain.data.pairs import Pairs
from queuepretrain.data.refs import HEAD_BYTES, ImageFile, fingerprint_of_bytes
from queuepretrain.data.shards.finding import FINGERPRINTS
from queuepretrain.data.shards.index import Shard, ShardIndex, index_shard, is_parquet
from queuepretrain.data.skips import Problem, Skips
from queuepretrain.data.tables import Column, parquet
from queuepretrain.data.tables.text import clean_caption
from queuepretrain.errors import UserError

WINDOW = 4  # shards whose samples are shuffled together
HEAD_SAMPLES = 8192
MAX_UNPACKED_BYTES = 20 * 2**30
MAX_LISTED_SAMPLES = 5_000_000  # a model's record lists a larger stream's shards, and not their images

Seen = Callable[[Sequence[ImageFile], np.ndarray], np.ndarray]  # images and their fingerprints -> flags


def shard_mark(location: str, size: int | None) -> int:
    """A shard's fingerprint, from its size and its start."""
    with suppress(FileNotFoundError):
        return fingerprint_of_bytes(f"{size}:".encode() + remote.read_start(location, HEAD_BYTES - 32))
    return 0


def worth_streaming(shards: list[Shard]) -> list[Shard]:
    """Parquet files with their counts, if they hold more images than should be unpacked at once. Tar shards pass."""
    if not any(map(is_parquet, shards)):
        return shards
    locations = [shard.location for shard in shards]
    if len(shards) <= 2 * WINDOW or not all(map(is_parquet, shards)) or locations[0].startswith("http"):
        return []
    with ThreadPoolExecutor(16) as pool:
        if sum(size or 0 for size in pool.map(remote.size_of, locations)) <= MAX_UNPACKED_BYTES:
            return []
        footers = list(pool.map(parquet.footer, locations))
    if not any(parquet.holds_bytes(field.type) for field in footers[0][0]):
        return []
    return [Shard(location, rows) for location, (_, rows) in zip(locations, footers, strict=True)]


class ShardStream:
    """Rows are numbered through the shards in order, so that any rank or worker can find any step's samples."""

    def __init__(self, shards: list[Shard], columns: Sequence[Column], encoding: str, skips: Skips) -> None:
        self.columns, self.encoding = columns, encoding
        self.unseen: frozenset[int] = frozenset()  # fingerprints of validation images, whose copies are passed over
        with ThreadPoolExecutor(16) as pool:
            sizes = list(pool.map(remote.size_of, (shard.location for shard in shards)))
        if not any(size != 0 for size in sizes):
            raise UserError(f"{remote.shown(shards[0].location)} does not exist")
        counts = [self._count(shard, size, skips) for shard, size in zip(shards, sizes, strict=True)]
        self.shards = [shard for shard, count in zip(shards, counts, strict=True) if count]
        self.starts = np.cumsum([0, *filter(None, counts)])
        self._sizes = {shard.location: size for shard, size in zip(shards, sizes, strict=True)}

    def _count(self, shard: Shard, size: int | None, skips: Skips) -> int:
        """The recorded count, unless there is none or the file is not as it was written."""
        if shard.samples is not None and size != 0 and (size is None or shard.size in (None, size)):
            return shard.samples
        index = index_shard(shard, self.columns, self.encoding)
        if index.problem:
            skips.add(*index.problem)
        return len(index.images)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def digest(self) -> str:
        return hashlib.sha256(self.starts.tobytes()).hexdigest()

    @cached_property
    def marks(self) -> np.ndarray:
        """Of the shards that are left once validation has taken its share."""
        locations = [shard.location for shard in self.shards]
        with ThreadPoolExecutor(16) as pool:
            return np.array(list(pool.map(shard_mark, locations, map(self._sizes.get, locations))), np.uint64)

    def listed_marks(self) -> np.ndarray:
        """The images' fingerprints, where `data pack` listed them."""
        names = [
            shard.location.removesuffix(".tar") + FINGERPRINTS
            for shard in self.shards
            if shard.location.endswith(".tar")
        ]
        if not names or len(self) > MAX_LISTED_SAMPLES or remote.read_small(names[0]) is None:
            return np.empty(0, np.uint64)
        with ThreadPoolExecutor(16) as pool:
            lists = [content or b"" for content in pool.map(remote.read_small, names)]
        return np.concatenate([np.frombuffer(content, "<u8", len(content) // 8) for content in lists])

    def head(self) -> Pairs:
        """The first samples, for what is fitted before step 1."""
        return self._pairs(range(min(HEAD_SAMPLES, int(self.starts[min(WINDOW, len(self.shards))]))))

    def hold_out(self, share: float, seen: Seen | None = None) -> Pairs | None:
        """Take the shard that `data pack` set aside, or else the end of the last one, out of the stream.

        The images that `seen` flags are no part of the result.
        """
        last = int(self.starts[-1] - self.starts[-2])
        count = last if self.shards[-1].held_out else min(int(len(self) * share), MAX_HELD_OUT_IMAGES, last)
        if not share or not MIN_HELD_OUT_IMAGES <= count < len(self):
            return None
        held = self._pairs(range(len(self) - count, len(self)))
        marks = Fingerprints.of(held.images, Skips(quiet=True)).marks
        held = replace(held, marks=marks)
        if seen and (flags := seen(held.images, marks)).any():
            held = held.select(~flags[held.rows[:, 0]])
            if len(held.images) < MIN_HELD_OUT_IMAGES:
                warn_of_nothing_unseen()
                return None
        self.starts[-1] -= count
        if count == last:
            self.shards, self.starts = self.shards[:-1], self.starts[:-1]
        return held

    def _pairs(self, rows: range) -> Pairs:
        samples = [sample for sample in (self.sample(row, []) for row in rows) if sample[1]]
        return Pairs.of([image for image, _ in samples], [text for _, text in samples])

    def shuffled(self, place: int, seed: int, epoch: int) -> int:
        """The row at `place` of an epoch: shards in a random order, and a window of them mixed at a time."""
        ends = _windows(self, seed, epoch)[1]
        number = int(np.searchsorted(ends, place, "right"))
        start = int(ends[number - 1]) if number else 0
        return int(_window_rows(self, seed, epoch, number)[place - start])

    def sample(self, row: int, problems: list[Problem], turn: int = 0) -> tuple[ImageFile, str]:
        """`turn` picks among a sample's captions."""
        image, cells = self._cells(row, problems)
        return image, clean_caption(cells[turn % len(cells)])

    def whole_sample(self, row: int) -> tuple[ImageFile, list[str]]:
        """With every caption."""
        image, cells = self._cells(row, [])
        return image, list(filter(None, map(clean_caption, cells)))

    def _cells(self, row: int, problems: list[Problem]) -> tuple[ImageFile, list[str]]:
        """Where a shard holds less than was recorded, others stand in."""
        number = int(np.searchsorted(self.starts, row, "right")) - 1
        for shard in (self.shards[(number + later) % len(self.shards)] for later in range(len(self.shards))):
            index = _cached_index(self, shard)
            if index.problem and index.problem not in problems:
                problems.append(index.problem)
            if index.images:
                place = int(row - self.starts[number]) % len(index.images)
                cell = index.table["text"][place] if "text" in index.table else ""
                cells, image = list(map(str, cell)) if isinstance(cell, list) else [cell], index.images[place]
                return image, [""] if isinstance(image, str) or not cells else cells  # a str: a cell with no bytes
        raise UserError(f"no shard can be read. {problems[0][0] if problems else ''}")


@lru_cache(maxsize=2 * WINDOW + 1)
def _cached_index(stream: ShardStream, shard: Shard) -> ShardIndex:
    return index_shard(shard, stream.columns, stream.encoding)


@lru_cache(maxsize=2)
def _windows(stream: ShardStream, seed: int, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Each window's shards, and the place in the epoch where it ends."""
    order = np.random.default_rng([seed, epoch]).permutation(len(stream.shards))
    windows, counts = np.split(order, range(WINDOW, len(order), WINDOW)), np.diff(stream.starts)
    sizes = [counts[window].sum() for window in windows]
    return windows, np.cumsum(sizes)


@lru_cache(maxsize=2)
def _window_rows(stream: ShardStream, seed: int, epoch: int, number: int) -> np.ndarray:
    windows = _windows(stream, seed, epoch)[0]
    coming = [stream.shards[shard].location for window in windows[number + 1 : number + 2] for shard in window]
    if any(map(remote.is_url, coming)):
        threading.Thread(target=_fetch_ahead, args=(coming,), daemon=True).start()
    ranges = [np.arange(*stream.starts[shard : shard + 2]) for shard in windows[number]]
    rows = np.concatenate(ranges)
    return np.random.default_rng([seed, epoch, number]).permutation(rows)


def _fetch_ahead(urls: list[str]) -> None:
    for url in urls:
        with suppress(OSError, UserError):  # the read that needs it will report it
            remote.open_file(url).close()
