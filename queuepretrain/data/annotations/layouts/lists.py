"""Text files that list the images of each part, as train.txt and val.txt do."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path

from queuepretrain.config.data import IMAGE_SUFFIXES
from queuepretrain.data import tables
from queuepretrain.data.annotations.layouts.base import NoAnnotationsError, Parts, files_in, stem_of, subfolder
from queuepretrain.data.annotations.marks import Listing
from queuepretrain.data.layout.parts import SPLITS, Split, split_files, split_of
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError

SUFFIX = "|".join(map(re.escape, (*IMAGE_SUFFIXES, ".xml")))
FIRST_FILE = re.compile(rf"(.*?(?:{SUFFIX}))(?:\s.*)?", re.IGNORECASE)  # a line may go on to name the mask
VOC_FLAG = re.compile(r"\s+(-1|0|1)$")  # in the lists of one class
LIST_FOLDERS = ("imagesets", "splits", "meta")
LIST_WORDS = re.compile("autosplit|list|files|ids", re.IGNORECASE)

ReadFiles = Callable[[Sequence[str], Skips], Listing]


def split_lists(root: Path, *image_sets: str) -> dict[Split, Path]:
    """Those under ImageSets/ in the first of `image_sets` that has any, or else those in `root`."""
    sets = subfolder(root, *LIST_FOLDERS)
    folders = [subfolder(sets, name) for name in image_sets] if sets else []
    for folder in filter(None, [*folders, sets, root]):
        labels = {stem_of(image) for image in files_in(folder, *IMAGE_SUFFIXES)}
        lists: dict[Split, Path] = {}
        # Shortest first, so that train.txt comes before trainval.txt.
        for file in sorted(files_in(folder, ".txt"), key=lambda file: len(file.name)):
            split = split_of(LIST_WORDS.sub("", file.stem), alone=True)
            if split and stem_of(file) not in labels:
                lists.setdefault(split, file)
        if lists:
            return lists
    return {}


def root_of_list(file: Path) -> Path:
    for folder in file.parents[:2]:
        if folder.name.lower() in LIST_FOLDERS:
            return folder.parent
    return file.parent


def lines_of(file: Path, encoding: str) -> list[str]:
    lines = (line.strip().strip('"').replace("\\", "/") for line in tables.read_text(file, encoding).splitlines())
    named = (first[1] if (first := FIRST_FILE.fullmatch(line)) else line for line in lines)
    return list(dict.fromkeys(line for line in named if line and not line.startswith("#")))


class FileIndex:
    """Finds the file that a name stands for, whatever its suffix and whichever machine's folders come before it."""

    def __init__(self, files: Iterable[str]) -> None:
        self._by_stem = defaultdict(list)
        for file in files:
            self._by_stem[stem_of(file)].append(file)

    def find(self, name: str) -> str | None:
        """Of files with one stem, the one whose path ends most like `name`."""
        base = unicodedata.normalize("NFC", os.path.basename(name))
        alike = self._by_stem.get(base) or self._by_stem.get(stem_of(name)) or self._by_stem.get(VOC_FLAG.sub("", base))
        if not alike:
            return None
        if len(alike) == 1:
            return alike[0]
        likeness = {file: _likeness(file, name) for file in alike}
        best, second = sorted(alike, key=likeness.__getitem__, reverse=True)[:2]
        if likeness[best] == likeness[second]:
            raise UserError(f"'{name}' may be {best} or {second}")
        return best


def _likeness(file: str, name: str) -> tuple[int, bool, int]:
    """The folders that both end in, the same suffix, and then the file nearest the top."""
    ours, theirs = Path(file), Path(name)
    folders = zip(reversed(ours.parent.parts), reversed(theirs.parent.parts), strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], folders)))
    return shared, ours.suffix.lower() == theirs.suffix.lower(), -len(ours.parts)


def read_listed(file: Path, files: Sequence[str], read: ReadFiles, encoding: str, skips: Skips) -> Listing:
    """Those of `files` that the list names."""
    index, found = FileIndex(files), []
    for line in lines_of(file, encoding):
        if match := index.find(line):
            found.append(match)
        else:
            skips.total += 1
            skips.add(f"{file} lists '{line[:200]}', which is not in the set")
    if not found:
        raise NoAnnotationsError(f"{file} lists no image of the set")
    return read(list(dict.fromkeys(found)), skips)


def split_by_lists(root: Path, images: Sequence[str], encoding: str) -> dict[Split | None, list[str]]:
    """By the lists in `root` that name its images, as Food-101's do. An image that two lists name is not trained on."""
    lists = split_lists(root)
    if not lists:
        return {None: list(images)}
    index, split_at = FileIndex(images), dict[str, Split]()
    for split in sorted(lists, key=SPLITS.index):
        split_at |= dict.fromkeys(filter(None, map(index.find, lines_of(lists[split], encoding))), split)
    parts: dict[Split | None, list[str]] = defaultdict(list)
    for image in images:
        parts[split_at.get(image)].append(image)
    return dict(parts)


def parts_of(files: Sequence[str], folder: Path, lists: dict[Split, Path], read: ReadFiles, encoding: str) -> Parts:
    """`files`, which lie under `folder`, by the parts' folders that hold them, or else by the lists."""
    by_folder = split_files(files, folder)
    if len(by_folder) > 1 or not lists:
        return {split: partial(read, own) for split, own in by_folder.items()}
    parts: Parts = {split: partial(read_listed, file, files, read, encoding) for split, file in lists.items()}
    return parts | {None: partial(read, files)}
