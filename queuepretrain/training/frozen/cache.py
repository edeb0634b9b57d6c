"""Frozen features on disk, shared between runs.

A file is named by everything that went into the network, and a row by its item's content, so neither can go stale.
"""

import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import DTypeLike

from queuepretrain.config.pretraining import CacheConfig
from queuepretrain.errors import UserError
from queuepretrain.files import user_cache

VERSION = 1  # raise it when the same weights and item would give other features
SUFFIX = ".features"
OVERHEAD = 1.15  # of SQLite's pages and index
SHARE_OF_FREE_DISK = 0.8


class Room(NamedTuple):
    folder: Path
    used: int  # bytes
    budget: int


def cache_room(config: CacheConfig) -> Room:
    folder = config.folder or user_cache("features")
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    used = sum(path.stat().st_size for path in folder.glob(f"*{SUFFIX}"))
    return Room(folder, used, int(min(config.gb * 2**30, used + SHARE_OF_FREE_DISK * shutil.disk_usage(folder).free)))


def network_mark(weights: Iterable[torch.Tensor], *facts: object) -> str:
    """`facts` are whatever else shapes the features: architecture, preprocessing, tokenizer, precision."""
    digest = xxhash.xxh3_128(repr((VERSION, *facts)).encode())
    for tensor in weights:
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


class FeatureFile:
    """Arrays [rows, width] by key. Each `put` is a transaction, so a killed pass keeps what it had finished."""

    def __init__(self, folder: Path, mark: str, width: int, dtype: DTypeLike) -> None:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.path, self.width, self.dtype = folder / f"{mark}{SUFFIX}", width, np.dtype(dtype)
        self._open()

    def _open(self) -> None:
        with self._errors():
            self._database = sqlite3.connect(self.path, timeout=600)
            self._database.execute("PRAGMA page_size = 16384")
            self._database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB NOT NULL)")
        self.path.touch()  # the files used longest ago are the first to go

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot use the feature cache {self.path}: {error}") from None
        except sqlite3.DatabaseError as error:
            self.close()  # Windows cannot delete an open file
            self.path.unlink(missing_ok=True)
            raise UserError(f"{self.path} was damaged ({error}) and is now deleted: run the command again") from None

    def has(self, keys: Iterable[bytes]) -> np.ndarray:
        with self._errors():
            found = (self._database.execute("SELECT 1 FROM features WHERE key = ?", [key]).fetchone() for key in keys)
            return np.fromiter(map(bool, found), bool)

    def get(self, keys: Iterable[bytes]) -> list[np.ndarray]:
        """An array with no rows for a key that is not there."""
        with self._errors():
            rows = [
                self._database.execute("SELECT value FROM features WHERE key = ?", [key]).fetchone() for key in keys
            ]
        return [np.frombuffer(row[0] if row else b"", self.dtype).reshape(-1, self.width) for row in rows]

    def put(self, keys: Sequence[bytes], arrays: Iterable[np.ndarray]) -> None:
        values = (array.astype(self.dtype).tobytes() for array in arrays)
        with self._errors(), self._database:
            self._database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", zip(keys, values, strict=True))

    def start_afresh(self) -> None:
        """Another run that has the old file open keeps reading it."""
        self.close()
        self.path.unlink(missing_ok=True)
        self._open()

    def close(self) -> None:
        self._database.close()


def make_room(files: Sequence[FeatureFile], added: int, budget: int) -> None:
    """So that the folder stays within `budget` bytes when `added` more are written to `files`."""
    own = {file.path for file in files}
    others = sorted(set(files[0].path.parent.glob(f"*{SUFFIX}")) - own, key=os.path.getmtime)
    excess = sum(map(os.path.getsize, [*own, *others])) + added - budget
    for path in others:
        if excess > 0:
            with suppress(OSError):  # another run removed it, or on Windows has it open
                size = path.stat().st_size
                path.unlink()
                excess -= size
    if excess > 0:  # they are full of other data sets' items
        for file in files:
            file.start_afresh()
