"""Files behind http(s) and object-store URLs: fetched whole, with retries, into a small cache on disk."""

import atexit
import errno
import hashlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from queuepretrain.errors import UserError

log = logging.getLogger(__name__)

SPARE_DISK = 2**30
ON_DISK = "/var/tmp"  # /tmp may be held in memory
ATTEMPTS, FIRST_WAIT = 6, 0.5
STALLED_SECONDS = 60
FILES_KEPT = 16
CACHE_VARIABLE = "QUEUEPRETRAIN_SHARD_CACHE"


class AccessError(UserError):
    pass


def is_url(location: object) -> bool:
    return isinstance(location, str) and "://" in location


def shown(location: str) -> str:
    """Without a URL's query, which may be a signature."""
    return location.partition("?")[0] if is_url(location) else location


def with_retries[Result](url: str, action: Callable[[Any, str], Result]) -> Result:
    """`action(filesystem, path)`. Only "not found" and "forbidden" are believed at once."""
    import aiohttp
    import fsspec

    timeout = aiohttp.ClientTimeout(sock_connect=STALLED_SECONDS, sock_read=STALLED_SECONDS)
    options = {"client_kwargs": {"timeout": timeout, "trust_env": True}} if url.startswith("http") else {}
    try:
        filesystem, path = fsspec.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise UserError(f"cannot read {shown(url)}: {error}") from None
    for attempt in range(ATTEMPTS):
        time.sleep(attempt and FIRST_WAIT * 2 ** (attempt - 1))
        try:
            return action(filesystem, path)
        except FileNotFoundError as error:
            # fsspec's `info` reports every failure as "not found", with the true one as its cause.
            if error.__cause__ is None or _status(error.__cause__) == 404 or not url.startswith("http"):
                raise
            failure: BaseException = error.__cause__
        except Exception as error:  # each store's client has its own types
            failure = error
        if isinstance(failure, PermissionError) or _status(failure) in (401, 403):
            raise AccessError(f"access to {shown(url)} was refused")
    reason = _status(failure) or type(failure).__name__
    raise UserError(f"cannot fetch {shown(url)} after {ATTEMPTS} attempts ({reason}); the same command resumes")


def _status(error: BaseException) -> int | None:
    """As aiohttp or the hub's client gives it."""
    return getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)


def read_small(location: str) -> bytes | None:
    """A file that may not be there. Buckets answer "forbidden" for a missing key."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, AccessError):
        if not is_url(location):
            return Path(location).read_bytes()
        return with_retries(location, lambda filesystem, path: filesystem.cat_file(path))
    return None


def size_of(location: str) -> int | None:
    """0 if the file is missing, and None if its server does not say."""
    with suppress(FileNotFoundError):
        if not is_url(location):
            return os.path.getsize(location)
        return with_retries(location, lambda filesystem, path: filesystem.size(path))
    return 0


def cache_folder() -> Path:
    """Made by the first process that needs it and shared with its children. It ends with them, so is never stale."""
    if CACHE_VARIABLE not in os.environ:
        parent = ON_DISK if "TMPDIR" not in os.environ and os.access(ON_DISK, os.W_OK) else None
        os.environ[CACHE_VARIABLE] = tempfile.mkdtemp(prefix="queuepretrain-shards-", dir=parent)
        atexit.register(shutil.rmtree, os.environ[CACHE_VARIABLE], ignore_errors=True)
    folder = Path(os.environ[CACHE_VARIABLE])
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def open_cached(key: str, suffix: str, make: Callable[[Path], object]) -> BinaryIO:
    """The file that `make` writes. One worker makes it for all."""
    copy = cache_folder() / (hashlib.sha256(os.fsencode(key)).hexdigest() + suffix)
    with suppress(FileNotFoundError):
        os.utime(copy)
        return copy.open("rb")
    with FileLock(copy.with_suffix(".lock")):
        if not copy.exists():
            _make_room(copy.parent)
            try:
                make(copy.with_suffix(".part"))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                raise UserError(f"{copy.parent} is full: set {CACHE_VARIABLE} to a folder on a larger disk") from None
            with FileLock(copy.parent / "room.lock"):  # several files may arrive at once
                _drop_oldest_copies(copy.parent)
                copy.with_suffix(".part").replace(copy)
        return copy.open("rb")


def _drop_oldest_copies(folder: Path) -> None:
    """Few fetched files are kept."""
    for old in sorted(folder.glob("*.copy"), key=os.path.getmtime)[: 1 - FILES_KEPT]:
        with suppress(OSError):  # on Windows, a file in use cannot be removed
            old.unlink()


def _make_room(folder: Path) -> None:
    """Unpacked files stay until the disk runs short."""
    with suppress(OSError):  # another worker may be clearing up too
        if shutil.disk_usage(folder).free < SPARE_DISK:
            _warn_of_short_disk(folder)
            for old in sorted(folder.glob("*.cells"), key=os.path.getmtime)[:-FILES_KEPT]:
                old.unlink()
                if shutil.disk_usage(folder).free >= SPARE_DISK:
                    break


@cache
def _warn_of_short_disk(folder: Path) -> None:
    log.warning("%s is nearly full, which may slow reading: set %s to a larger disk", folder, CACHE_VARIABLE)


def open_file(location: str) -> BinaryIO:
    if not is_url(location):
        return open(location, "rb")

    def fetch(target: Path) -> None:
        with_retries(location, lambda filesystem, path: filesystem.get_file(path, str(target)))

    return open_cached(location, ".copy", fetch)


def read_start(location: str, count: int) -> bytes:
    """Without fetching the rest."""
    if not is_url(location):
        with open(location, "rb") as file:
            return file.read(count)

    def read(filesystem: Any, path: str) -> bytes:
        options = {"block_size": 0} if location.startswith("http") else {"cache_type": "none"}
        start = b""
        with filesystem.open(path, "rb", **options) as stream:
            while len(start) < count and (piece := stream.read(count - len(start))):
                start += piece
        return start

    return with_retries(location, read)
