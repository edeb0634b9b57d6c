"""Files that wait to become a job: taken in within the limits, read on request, and removed when abandoned."""

import json
import os
import secrets
import shutil
import threading
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import anyio

from queuepretrain.config.loader import Settings
from queuepretrain.server.limits import GB, SPARE_DISK, Limits, RefusalError, past_limit
from queuepretrain.server.runner import Worker
from queuepretrain.server.store import READING, stored_name

LIFETIME = 24 * 3600
REUSED = "job"  # a folder in an upload, with links to an earlier job's data


class Uploads:
    def __init__(self, folder: Path, limits: Limits) -> None:
        self.root, self.limits = folder, limits
        self._bytes: dict[str, int] = {}  # of the uploads that files are arriving in, with what has come so far
        self._arriving: Counter[str] = Counter()
        self._newest: dict[Path, Path] = {}  # for each file that is arriving, the last copy to begin
        self._turns: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._readers: dict[str, Worker] = {}
        for partial in folder.glob("*/.*"):  # a kill leaves them
            if partial.is_file():
                partial.unlink()
        self._expire()

    def new(self, data: Path | None = None) -> str:
        """Empty, or with a job's `data`."""
        self._expire()
        upload = secrets.token_hex(8)
        (self.root / upload).mkdir()
        if data:
            shutil.copytree(data, self.root / upload / REUSED, copy_function=os.link)
            os.utime(self.root / upload / REUSED)
        return upload

    def folder(self, upload: str) -> Path:
        if not (upload.isascii() and upload.isalnum() and len(upload) < 50 and (self.root / upload).is_dir()):
            raise RefusalError(404, "there is no such upload: it may have expired, or become a job")
        return self.root / upload

    def describe(self, upload: str) -> dict[str, Any]:
        folder = self.folder(upload)
        changed = max(entry.stat().st_mtime for entry in [folder, *folder.iterdir()])
        return {"upload": upload, "files": _sizes(folder), "expires": changed + LIFETIME}

    def all(self) -> list[dict[str, Any]]:
        found = []
        for folder in self.root.iterdir():
            with suppress(RefusalError, FileNotFoundError):  # it has just become a job
                found.append(self.describe(folder.name))
        return sorted(found, key=lambda upload: -upload["expires"])

    def _expire(self) -> None:
        for upload in self.all():
            if upload["expires"] < time.time():
                shutil.rmtree(self.root / upload["upload"], ignore_errors=True)

    def remove(self, upload: str) -> None:
        with self.held(upload) as folder:
            shutil.rmtree(folder, ignore_errors=True)

    def remove_file(self, upload: str, name: str) -> None:
        with self.held(upload) as folder:
            _remove(folder / stored_name(name))

    async def receive(self, upload: str, name: str, chunks: AsyncIterator[bytes]) -> int:
        """An older file of that name goes first, so that a failed upload cannot leave it to be trained on."""
        folder, size = self.folder(upload), 0
        target, partial = folder / stored_name(name), folder / f".{secrets.token_hex(8)}"
        # Nothing is awaited between reading a count and changing it, so parallel calls share one limit.
        if not self._arriving[upload]:
            self._bytes[upload] = sum(_sizes(folder).values())
        self._bytes[upload] -= _remove(target)
        self._arriving[upload] += 1
        self._newest[target] = partial
        try:
            async with await anyio.open_file(partial, "wb") as file:
                async for chunk in chunks:
                    size += len(chunk)
                    self._bytes[upload] += len(chunk)
                    if self._bytes[upload] > self.limits.upload_gb * GB:
                        raise past_limit("the upload is", "upload_gb", self.limits)
                    if shutil.disk_usage(self.root).free < SPARE_DISK:
                        raise RefusalError(507, "the server's disk is full")
                    await file.write(chunk)
            self.folder(upload)  # it may have been deleted meanwhile
            if self._newest.get(target) != partial:
                raise RefusalError(409, "a later file of this name has replaced it")
            partial.replace(target)
        except BaseException:
            self._bytes[upload] -= size
            partial.unlink(missing_ok=True)
            raise
        finally:
            self._arriving[upload] -= 1
            if self._newest.get(target) == partial:
                del self._newest[target]
        return size

    @contextmanager
    def held(self, upload: str) -> Iterator[Path]:
        """Its folder, for one user at a time. A reading under way is stopped, since it is out of date."""
        self.folder(upload)
        if reader := self._readers.get(upload):
            reader.stop()
        with self._turns[upload]:
            yield self.folder(upload)

    def read(self, upload: str, settings: Settings, turn: threading.Semaphore) -> dict[str, Any]:
        """What each kind of training finds in it."""
        with self.held(upload) as folder, turn:
            (folder / READING).mkdir(exist_ok=True)
            asked = json.dumps({"settings": settings, "limits": self.limits.model_dump()})
            (folder / READING / "asked.json").write_text(asked)
            reader = self._readers[upload] = Worker(folder / READING, "survey")
            try:
                return reader.result()
            finally:
                del self._readers[upload]

    def last_reading(self, upload: str) -> dict[str, Any]:
        try:
            return json.loads((self.folder(upload) / READING / "reading.json").read_bytes())
        except FileNotFoundError:
            raise RefusalError(409, "the upload has not been read yet: ask for its reading first") from None


def _sizes(folder: Path) -> dict[str, int]:
    """A job's data takes no room of its own."""
    return {path.name: path.stat().st_size if path.is_file() else 0 for path in sorted(folder.glob("[!.]*"))}


def _remove(path: Path) -> int:
    """Gives the bytes that it freed."""
    if path.is_dir():
        shutil.rmtree(path)
    size = path.stat().st_size if path.exists() else 0
    path.unlink(missing_ok=True)
    return size
