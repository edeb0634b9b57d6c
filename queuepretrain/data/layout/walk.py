"""The one folder walker. It leaves out what systems and runs put beside a user's files."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from queuepretrain.config.data import IMAGE_SUFFIXES, MEDIA_SUFFIXES
from queuepretrain.data.skips import Skips

# Thumbnails, bins and snapshots of macOS, Windows, Synology, QNAP and Linux. Hidden names are left out as well.
SYSTEM_FOLDERS = {
    "__macosx", "__pycache__", "@eadir", "@recycle", "@recently-snapshot", "@sharebin", "@tmp", "@__thumb", "#recycle",
    "#snapshot", "$recycle.bin", "recycler", "system volume information", "lost+found",
}  # fmt: skip
SYSTEM_FILES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}
MAX_DEPTH = 100
RUN_CONTENTS = {"config.yaml", "checkpoints", "model"}


def walk(folder: Path | str, skips: Skips | None = None, depth: int = MAX_DEPTH) -> list[str]:
    """Every file under `folder`, as absolute paths, sorted folder by folder. Links are followed, but not back in."""
    root = os.path.abspath(folder)
    return list(_files_under(root, (os.path.realpath(root),), skips or Skips(), depth))


def _files_under(folder: str, entered: tuple[str, ...], skips: Skips, depth: int) -> Iterator[str]:
    """`entered`: the real paths of the root and of each link that led here."""
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if not _is_folder(entry):
            if entry.name.lower() not in SYSTEM_FILES:
                yield entry.path
        elif entry.name.lower() in SYSTEM_FOLDERS:
            skips.leave_out(f"system folders ({entry.name})")
        elif not depth:
            skips.leave_out("folders that lie too deep")
        elif is_run_folder(entry.path):
            skips.leave_out("run folders")
        elif not os.access(entry.path, os.R_OK | os.X_OK):
            skips.leave_out("folders that may not be read")
        elif not entry.is_symlink():
            yield from _files_under(entry.path, entered, skips, depth - 1)
        elif _leads_back(os.path.realpath(entry.path), entered):
            skips.leave_out("links back into the folder")
        else:
            yield from _files_under(entry.path, (*entered, os.path.realpath(entry.path)), skips, depth - 1)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _leads_back(target: str, entered: tuple[str, ...]) -> bool:
    """To a folder that holds the walk, or to one that the walk reaches anyway."""
    for folder in entered:
        if Path(folder).is_relative_to(target):
            return True
        if Path(target).is_relative_to(folder) and f"{os.sep}." not in target[len(folder) :]:
            return True
    return False


def is_run_folder(folder: Path | str) -> bool:
    if not os.path.exists(os.path.join(folder, "run.json")):
        return False
    return any(os.path.exists(os.path.join(folder, name)) for name in RUN_CONTENTS)


def with_suffix(files: Iterable[str], suffixes: tuple[str, ...]) -> list[str]:
    """In any letter case."""
    return [file for file in files if file.lower().endswith(suffixes)]


def find_images(folder: Path | str, videos: bool = False, skips: Skips | None = None) -> list[Path]:
    """With `skips`, the files of every other kind are counted as left out."""
    files = walk(folder, skips)
    found = with_suffix(files, MEDIA_SUFFIXES if videos else IMAGE_SUFFIXES)
    if skips:
        count_unread(files, set(found), skips)
    return [Path(file) for file in found]


def count_unread(files: Iterable[str], read: Collection[str], skips: Skips) -> None:
    """Record, by their suffixes, the files that are not in `read`."""
    kinds = Counter(os.path.splitext(file)[1].lower() for file in files if file not in read)
    for suffix, count in kinds.most_common():
        skips.leave_out(f"unread {suffix} files" if suffix else "unread files with no suffix", count)
