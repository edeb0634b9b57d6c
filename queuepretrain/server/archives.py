"""Uploaded files into a job's data folder. Only plain files are written, and only inside it."""

import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from queuepretrain.errors import UserError
from queuepretrain.server.limits import GB, Limits, past_limit

ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz")
SPARE_DISK = GB

Member = tuple[str, int, Callable[[], Any]]  # its name, its size, and what opens it


def unpack(uploads: list[Path], folder: Path, kept_whole: set[str], limits: Limits) -> None:
    """Archives are unpacked, but for `kept_whole`, which are shards. Other files are linked in under their names."""
    folder.mkdir()
    files = size = 0
    free = shutil.disk_usage(folder).free - SPARE_DISK
    for upload in uploads:
        if upload.name in kept_whole or not upload.name.lower().endswith(ARCHIVES):
            os.link(upload, _place(folder, upload.name))
            continue
        try:
            for name, length, open_member in _members(upload):
                files, size = files + 1, size + length
                if files > limits.files:
                    raise past_limit(f"{upload.name} holds a number of files", "files", limits)
                if size > limits.unpacked_gb * GB:
                    raise past_limit(f"{upload.name} unpacks to a size", "unpacked_gb", limits)
                if size > free:
                    raise UserError(f"the server's disk has no room to unpack {upload.name}")
                with open_member() as source, _place(folder, name).open("xb") as target:
                    shutil.copyfileobj(source, target)  # both libraries stop at the stated length
        except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, NotImplementedError) as error:
            raise UserError(f"{upload.name} is not a whole, unencrypted archive: {error}") from None


def _members(archive: Path) -> Iterator[Member]:
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if stat.S_ISLNK(entry.external_attr >> 16):
                    raise UserError(f"{archive.name}: '{entry.filename}' is a link; archive the file itself")
                if not entry.is_dir():
                    yield _zip_name(entry), entry.file_size, partial(zipped.open, entry)
        return
    with tarfile.open(archive) as tarred:
        while member := tarred.next():
            tarred.members.clear()  # type: ignore[attr-defined]  # it would keep every header in memory
            if member.isfile():
                yield member.name, member.size, partial(tarred.extractfile, member)
            elif not member.isdir():
                raise UserError(f"{archive.name}: '{member.name}' is a link or a device; archive the file itself")


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without the flag that says so."""
    return entry.filename if entry.flag_bits & 0x800 else os.fsdecode(entry.filename.encode("cp437"))


def _place(folder: Path, name: str) -> Path:
    relative = PurePosixPath(name.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts or ":" in name[:2] or "\0" in name:
        raise UserError(f"the archive's '{name[:200]}' would lie outside the job's folder")
    place = folder / relative
    if place.exists():
        raise UserError(f"the upload has two files named '{name[:200]}'")
    place.parent.mkdir(parents=True, exist_ok=True)
    return place


def unwrapped(folder: Path) -> Path:
    """An archive usually holds one folder with the rest in it."""
    entries = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    if not entries:
        raise UserError("the upload is empty")
    only_wraps = len(entries) == 1 and entries[0].is_dir() and entries[0].name.lower() != "images"
    return unwrapped(entries[0]) if only_wraps else folder
