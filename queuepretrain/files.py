"""Writes that a crash cannot leave half done."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from queuepretrain.errors import UserError


@contextmanager
def atomic(target: Path, keep_old_as: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path; the file or folder made there becomes `target` once it is whole and on disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    staging = target.with_name(f".{target.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        fresh = staging / target.name
        yield fresh
        for path in staging.rglob("*"):
            if path.is_file():
                path.chmod(staging.stat().st_mode & 0o666)  # safetensors ignores the umask
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        if keep_old_as and target.exists():
            target.replace(keep_old_as)
        elif fresh.is_dir() and target.is_dir():  # a rename cannot replace a folder that has files
            target.rename(staging / f"{target.name}.old")
        fresh.replace(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def require_empty(folder: Path) -> Path:
    folder = folder.resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} already holds something: choose another folder")
    return folder


def write_text(target: Path, text: str) -> None:
    with atomic(target) as path:
        path.write_text(text, encoding="utf-8")
