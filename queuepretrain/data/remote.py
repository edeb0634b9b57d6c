"""Files behind http(s) and object-store URLs: fetched whole, with retries, into a small cache on disk."""

import atexit
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from filelock import FileLock

from queuepretrain.errors import UserError

ATTEMPTS, FIRST_WAIT = 6, 0.5
STALLED_SECONDS = 60
FILES_KEPT = 16
CACHE_VARIABLE = "QUEUEPRETRAIN_SHARD_CACHE"

Result = TypeVar("Result")


class AccessError(UserError):
    pass


def is_url(location: object) -> bool:
    return isinstance(location, str) and "://" in location


def shown(location: str) -> str:
    """Without a URL's query, which may be a signature."""
    return location.partition("?")[0] if is_url(location) else location


def with_retries(url: str, action: Callable[[Any, str], Result]) -> Result:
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
            if error.__cause__ is None or getattr(error.__cause__, "status", None) == 404:
                raise
            failure: BaseException = error.__cause__
        except Exception as error:  # each store's client has its own types
            failure = error
        if isinstance(failure, PermissionError) or getattr(failure, "status", None) in (401, 403):
            raise AccessError(f"access to {shown(url)} was refused")
    reason = getattr(failure, "status", None) or type(failure).__name__
    raise UserError(f"cannot fetch {shown(url)} after {ATTEMPTS} attempts ({reason}); the same command resumes")


def read_small(location: str) -> bytes | None:
    """A file that may not be there. Buckets answer "forbidden" for a missing key."""
    with suppress(FileNotFoundError, NotADirectoryError, AccessError):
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
        os.environ[CACHE_VARIABLE] = tempfile.mkdtemp(prefix="queuepretrain-shards-")
        atexit.register(shutil.rmtree, os.environ[CACHE_VARIABLE], ignore_errors=True)
    return Path(os.environ[CACHE_VARIABLE])


def open_file(location: str) -> BinaryIO:
    if not is_url(location):
        return open(location, "rb")
    copy = cache_folder() / f"{hashlib.sha256(location.encode()).hexdigest()}.copy"
    with suppress(FileNotFoundError):
        os.utime(copy)
        return copy.open("rb")
    with FileLock(copy.with_suffix(".lock")):  # one worker fetches it for all
        if not copy.exists():
            with_retries(location, lambda filesystem, path: filesystem.get_file(path, str(copy.with_suffix(".part"))))
            copy.with_suffix(".part").replace(copy)
        file = copy.open("rb")
    with suppress(OSError):  # another worker may be clearing up too
        for old in sorted(copy.parent.glob("*.copy"), key=os.path.getmtime)[:-FILES_KEPT]:
            old.unlink()
    return file
