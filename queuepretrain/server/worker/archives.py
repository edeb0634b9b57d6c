"""Uploaded files into a data folder. Only plain files are written, and only inside it."""

import json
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

from queuepretrain.config.loader import Settings
from queuepretrain.data.annotations.needs import NEEDS, PRETRAINING_ROLES
from queuepretrain.data.sources.shards import is_shard
from queuepretrain.errors import UserError
from queuepretrain.server.limits import GB, SPARE_DISK, Limits, past_limit
from queuepretrain.server.store import READING, stored_name

ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz")
BUNDLE = ".files.tar"  # how the page sends a folder; it is never a shard
UNPACKED, DECODED = "unpacked.json", "decoded.json"  # beside `data`: what it was made of, and its sound images

Member = tuple[str, int, Callable[[], Any]]  # its name, its size, and what opens it


def lay_out(upload: Path, settings: Settings, limits: Limits) -> bool:
    """Fills `data` in the current folder. True if the upload's last reading had already unpacked these very files."""
    uploads, earlier = sorted(upload.glob("[!.]*")), upload / READING
    shards = _shards(settings, uploads)
    states = [(path.name, path.stat().st_size, path.stat().st_mtime_ns, path.name in shards) for path in uploads]
    if (earlier / UNPACKED).exists() and (earlier / UNPACKED).read_text() == json.dumps(states):
        if not earlier.samefile("."):
            shutil.copytree(earlier / "data", "data", copy_function=os.link)
        return True
    for record in (UNPACKED, DECODED):
        Path(record).unlink(missing_ok=True)
    shutil.rmtree("data", ignore_errors=True)
    _unpack(uploads, Path("data"), shards, limits)
    Path(UNPACKED).write_text(json.dumps(states))
    return False


def _shards(settings: Settings, uploads: list[Path]) -> set[str]:
    """The .tar files that stay whole: those that a setting names, or with no data.train, those that are shards."""
    tars = [path for path in uploads if path.suffix == ".tar" and not path.name.endswith(BUNDLE)]
    if not settings.get("data.train"):
        roles = NEEDS[settings["task"]].shard_roles if settings.get("task") else PRETRAINING_ROLES
        return {path.name for path in tars if roles and is_shard(path, roles)}
    named = [str(value).removeprefix("data/") for value in settings.values() if str(value).endswith(".tar")]
    has_pattern = any(set(name) & set("*{") for name in named)
    return {path.name for path in tars if has_pattern or path.name in named}


def _unpack(uploads: list[Path], folder: Path, kept_whole: set[str], limits: Limits) -> None:
    """Archives are unpacked, but for `kept_whole`, which are shards. Other files are linked in under their names."""
    folder.mkdir()
    files = size = 0
    free = shutil.disk_usage(folder).free - SPARE_DISK
    for upload in filter(Path.is_file, uploads):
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
    for reused in filter(Path.is_dir, uploads):  # an earlier job's data, where a new file has not replaced it
        shutil.copytree(reused, folder, copy_function=_link_if_absent, dirs_exist_ok=True)


def _link_if_absent(source: str, target: str) -> None:
    if not os.path.exists(target):
        os.link(source, target)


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
    place = folder.joinpath(*map(stored_name, relative.parts))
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
