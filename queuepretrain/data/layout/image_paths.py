"""From the names that a table or an annotation file gives to the image files themselves."""

import itertools
import logging
import operator
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from queuepretrain.config.data import MEDIA_SUFFIXES
from queuepretrain.data.layout.boundary import check_name, is_allowed, is_bounded, leads_outside
from queuepretrain.data.layout.parts import split_of
from queuepretrain.data.layout.walk import walk, with_suffix
from queuepretrain.errors import UserError

log = logging.getLogger(__name__)

SAMPLE = 100
SEARCH_DEPTH = 3
TABLE_FOLDERS = ("annotations", "annotation", "labels", "captions", "meta", "splits")  # beside those of images
URLS_FIRST = "lists URLs: download the images first with img2dataset, and name the folder that it writes"


def resolve_images(names: Sequence[str], source: Path, image_root: Path | None) -> list[str]:
    """Absolute paths, all from one root; a blank name stays blank. A file that is not found keeps its plain path."""
    if not all(isinstance(name, str) for name in names):
        raise UserError(f"{source}: a row must name one image, not a list")
    paths = dict.fromkeys(names, "")
    sample = [name.replace("\\", "/") for name in itertools.islice(filter(None, paths), SAMPLE)]
    if sample and all(name.startswith(("http://", "https://")) for name in sample):
        raise UserError(f"{source} {URLS_FIRST}")
    root = str(image_root_of(sample, source, image_root))
    bounded, missing, outside = is_bounded(), [], []
    for name in filter(None, paths):
        forward = name.replace("\\", "/")
        if bounded and leads_outside(forward, root):  # a client's own path, which a server never looks at
            outside.append(name)
            continue
        is_absolute = forward.startswith("/") or (":" in forward and os.path.isabs(forward))  # C:/ on Windows
        path = paths[name] = os.path.normpath(forward if is_absolute else f"{root}/{forward}")
        if not _exists(path):
            missing.append(name)
    paths |= _respelt({name: paths[name] for name in missing})
    if (missing or outside) and not any(map(_exists, itertools.islice(filter(None, paths.values()), 10 * SAMPLE))):
        paths |= _found_by_name(missing + outside, source, image_root or source.parent)
    elif outside:  # among paths that lead to images, so it is not looked for by name
        check_name(outside[0].replace("\\", "/"), root)
    if lost := next((name for name in outside if not paths[name]), None):
        raise UserError(f"'{lost[:200]}' is outside the upload, and no uploaded image is surely the same by its name")
    # `images/` with its file name missing is a blank cell, not a clip made of every other row's image.
    folders = {path.rpartition(os.sep)[0] for path in paths.values()}
    return ["" if paths[name] in folders else paths[name] for name in names]


def _exists(path: str) -> bool:
    try:
        return os.access(path, os.F_OK)
    except ValueError:  # a NUL in its name
        return False


def image_root_of(sample: Sequence[str], source: Path, image_root: Path | None) -> Path:
    """The table's folder, or the usual place that holds more of the sample."""
    if image_root:
        return image_root.absolute()
    folder, stem = source.parent, source.name.partition(".")[0]
    split = source.stem.partition("_")[2]  # COCO's captions_train2017.json
    usual = [folder, folder / "images", folder / "Images", folder.parent / split, folder.parent / "images" / split]
    usual += [folder / split, folder.parent, Path.cwd()]
    if split_of(stem):  # train.csv beside train/ and test/, whose files may have the same names
        above = [folder.parent, folder.parent / "images"] if folder.name.lower() in TABLE_FOLDERS else []
        for parent in (folder, folder / "images", *above):
            usual += [path for path in sorted(parent.glob("*/")) if split_of(path.name) == split_of(stem)]

    def held(root: Path) -> int:
        return sum(_exists(os.path.join(root, name)) for name in sample if not leads_outside(name, root))

    return max(filter(is_allowed, usual), key=held, default=folder).absolute()


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _respelt(missing: dict[str, str]) -> dict[str, str]:
    """macOS and Windows open a file whatever the case and the Unicode form of its name, so tables made there vary."""

    @cache
    def spellings(folder: str) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []:
            found[_folded(name)].append(name)
        return found

    @cache
    def respelt(path: str) -> str:
        folder, name = os.path.split(path)
        if not name or _exists(path):
            return path
        folder = respelt(folder)
        alike = spellings(folder).get(_folded(name), [])
        return os.path.join(folder, alike[0]) if len(alike) == 1 else path

    return {name: respelt(path) for name, path in missing.items() if path.count(os.sep) < 100}


def _found_by_name(names: list[str], source: Path, folder: Path) -> dict[str, str]:
    """The paths are another machine's, or lack their folder: each is the file under `folder` that ends most like it."""
    by_name = defaultdict(list)
    can_search = is_allowed(folder) and folder.is_dir()
    for file in with_suffix(walk(folder, depth=SEARCH_DEPTH) if can_search else [], MEDIA_SUFFIXES):
        own = _folded(os.path.basename(file))
        for key in (own, own.rpartition(".")[0]):  # a column of ids has no suffixes
            by_name[key].append(file)
    found = {}
    for name in names:
        backwards = _folded(name).replace("\\", "/").split("/")[::-1]
        hints = backwards[1:2] or [source.stem]
        files = [file for file in by_name.get(backwards[0], []) if _may_be(hints, os.path.relpath(file, folder))]
        alike = {file: _shared_steps(backwards, _folded(file).split(os.sep)[::-1]) for file in files}
        best = [file for file, shared in alike.items() if shared == max(alike.values())]
        if len(best) > 1:
            raise UserError(f"{source}: '{name}' may be {best[0]} or {best[1]}. Set data.image_root or --image-root")
        if best:
            found[name] = best[0]
    uses = Counter(found.values())  # a/1.jpg and b/1.jpg cannot both be the one 1.jpg that is there
    found = {name: file for name, file in found.items() if uses[file] == 1}
    if found:
        name = next(iter(found))
        log.warning("%s: found %d images by their names alone, such as %s at %s", source, len(found), name, found[name])
    return found


def _may_be(hints: list[str], file: str) -> bool:
    """A missing val/1.jpg is not train/1.jpg."""
    wanted, found = (set(map(split_of, steps)) - {None} for steps in (hints, file.split(os.sep)[:-1]))
    return not wanted or not found or bool(wanted & found)


def _shared_steps(first: list[str], second: list[str]) -> int:
    return len(list(itertools.takewhile(bool, map(operator.eq, first, second, strict=False))))
