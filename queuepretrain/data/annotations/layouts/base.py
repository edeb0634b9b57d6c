"""What a layout is: a function that recognises a path, and gives a reader for each part of the set there."""

import os
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from queuepretrain.config.data import IMAGE_SUFFIXES, ReadConfig
from queuepretrain.data.annotations.marks import Listing
from queuepretrain.data.layout.boundary import is_allowed
from queuepretrain.data.layout.parts import Split, split_of
from queuepretrain.data.layout.walk import SYSTEM_FOLDERS, is_run_folder, walk, with_suffix
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError

MAX_DEPTH_IN_A_SET = 3


class NoAnnotationsError(UserError):
    """A part that is absent or was published without its answers, as test parts often are."""


class Reading(NamedTuple):
    config: ReadConfig
    skips: Skips
    masks: bool  # whether masks are wanted, or boxes
    classes: list[str] | None = None  # for a layout that has numbers and no names
    tags: bool = False  # whether the labels of a whole image count too, as objects with no extent
    fields: bool = False  # whether what else the set says of each image is wanted


Part = Callable[[Skips], Listing]
Parts = dict[Split | None, Part]  # None: images that are in no part. It may repeat those of the others


class Found(NamedTuple):
    layout: str
    place: Path  # names this layout alone, in a folder that holds several
    parts: Parts
    is_piece: bool = False  # the path is a list or a folder inside a larger set, which may have other parts


Layout = Callable[[Path, Reading], Found | None]


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    """Not those of its subfolders. Suffixes match in any case."""
    entries = (entry for entry in _entries(folder) if not suffixes or entry.name.lower().endswith(suffixes))
    return [Path(entry.path) for entry in entries if entry.is_file()]


def folders_in(folder: Path) -> list[Path]:
    entries = (entry for entry in _entries(folder) if entry.is_dir() and entry.name.lower() not in SYSTEM_FOLDERS)
    return [Path(entry.path) for entry in entries if not is_run_folder(entry.path)]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    if not (is_allowed(folder) and os.path.isdir(folder) and os.access(folder, os.R_OK | os.X_OK)):
        return []
    with os.scandir(folder) as entries:
        return sorted((entry for entry in entries if not entry.name.startswith(".")), key=lambda entry: entry.name)


def subfolder(folder: Path, *names: str) -> Path | None:
    """The first of these lower-case names that it holds, in any case."""
    by_name = {path.name.lower(): path for path in folders_in(folder)}
    return next((by_name[name] for name in names if name in by_name), None)


def folder_within(root: Path, inner: Path) -> Path:
    """`root / inner`, whose folders may be spelt in another case."""
    for step in inner.parts:
        root = root / step if (root / step).is_dir() else subfolder(root, step.lower()) or root / step
    return root


def images_under(folder: Path) -> list[str]:
    return with_suffix(walk(folder), IMAGE_SUFFIXES)


def stem_of(file: str | Path) -> str:
    """In one Unicode form, since macOS writes file names in another than most programs write text."""
    return unicodedata.normalize("NFC", os.path.splitext(os.path.basename(file))[0])


def enclosing(folder: Path, inner_names: Iterable[str]) -> list[Path]:
    """`folder`, then each folder above it up to its set's root, which holds `images/train` or `valid/`."""
    chain = [folder, *folder.parents][: MAX_DEPTH_IN_A_SET + 1]
    names = set(inner_names)
    top = max((depth + 1 for depth, inner in enumerate(chain[:2]) if inner.name.lower() in names), default=0)
    while top < len(chain) - 1 and split_of(chain[top].name, alone=True):
        top += 1
    return [inner for inner in chain[: top + 1] if is_allowed(inner)]
