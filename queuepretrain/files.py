"""Writes that a crash or a full disk cannot leave half done."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from queuepretrain.errors import UserError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def atomic(target: Path, keep_old_as: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path; the file or folder made there becomes `target` once it is whole and on disk.

    An empty folder is filled, not replaced: it may be a mount point, or some shell's current folder.
    """
    target = Path(os.path.abspath(target))  # "." has no name
    fills = _is_empty_folder(target)
    staging = (target if fills else target.parent) / _staging_name(target)
    shutil.rmtree(staging, ignore_errors=True)
    try:
        with _naming_a_full_disk(target):
            staging.mkdir(parents=True)
            fresh = staging / target.name
            yield fresh
            _flush(staging)
            if target.is_dir() and not fresh.is_dir():
                raise UserError(f"{target} is a folder: give a file's name")
            if fills:
                _move_contents(fresh, target)
                return
            if keep_old_as and target.exists():
                target.replace(keep_old_as)
            elif target.is_dir():  # a rename cannot replace a folder that has files
                target.rename(staging / f"{target.name}.old")
            fresh.replace(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def require_empty(folder: Path) -> Path:
    folder = folder.expanduser().resolve()
    if folder.exists() and not _is_empty_folder(folder):
        raise UserError(f"{folder} already holds something: choose another folder")
    return folder


def write_text(target: Path, text: str) -> None:
    with atomic(target) as path:
        path.write_text(text, encoding="utf-8")


def _staging_name(target: Path) -> str:
    return f".{target.name}.partial"


def _is_empty_folder(path: Path) -> bool:
    """A new disk has lost+found, and a killed write leaves its scratch folder."""
    return path.is_dir() and set(os.listdir(path)) <= {"lost+found", _staging_name(path)}


def _flush(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def _move_contents(folder: Path, target: Path) -> None:
    """All of them or none."""
    moved = []
    try:
        for path in list(folder.iterdir()):
            moved.append(path.rename(target / path.name))
    except BaseException:
        for path in moved:
            path.rename(folder / path.name)
        raise


@contextmanager
def _naming_a_full_disk(target: Path) -> Iterator[None]:
    """safetensors, tokenizers and others raise types of their own, which share only the system's words."""
    try:
        yield
    except Exception as error:
        for reason in map(os.strerror, NO_ROOM):
            if reason in f"{error} {error.__context__}":
                raise OSError(f"cannot write {target}: {reason}") from error
        raise


def user_cache(name: str) -> Path:
    """The folder for one kind of thing that is kept between runs."""
    from platformdirs import user_cache_path

    return Path(os.environ.get("QUEUEPRETRAIN_CACHE") or user_cache_path("queuepretrain"), name)
