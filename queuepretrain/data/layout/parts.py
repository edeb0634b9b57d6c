"""The names and places of a set's own training, validation and test parts."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from queuepretrain.errors import UserError

Split = Literal["train", "val", "test"]

SPLITS: tuple[Split, ...] = ("train", "val", "test")
SPLIT_TITLES = {"train": "training", "val": "validation", "test": "test"}
NAMES: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training", "trn", "trainval", "restval"),
    "val": ("val", "valid", "validation", "validate", "dev", "eval", "evaluation"),
    "test": ("test", "testing", "tst", "holdout"),
}
ENDINGS = ("", "set", "data", "dataset", "images", "imgs")  # written on without a gap, as in `trainingset`
SPLIT_WORDS = {name + ending: split for split, names in NAMES.items() for name in names for ending in ENDINGS}
WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+")
SHARD_NUMBER = re.compile(r"-\d+-of-\d+.*")  # the hub adds a hash after it
NEVER_A_CLASS = ("val", "validation")
RARELY_A_TOPIC = (*NEVER_A_CLASS, "test", "testing")


class NoTrainingPartError(UserError):
    """A set that is only for scoring."""


def _parsed(name: str) -> tuple[Split | None, tuple[str, ...]]:
    """The split that a name holds, and its other words."""
    words = [word.lower() for word in WORD.findall(SHARD_NUMBER.sub("", name))]
    if name.lower() in SPLIT_WORDS:
        words = [name.lower()]
    named = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    if named == {"test", "val"} and "dev" in words:  # COCO's test-dev
        named = {"test"}
    if named == {"train", "val"}:  # train_val
        named = {"train"}
    others = tuple(word for word in words if word not in SPLIT_WORDS)
    return named.pop() if len(named) == 1 else None, others


def split_of(name: str, alone: bool = False) -> Split | None:
    """`Training`, `val2017` and `captions_test` each name a split. With `alone`, no other word may be there."""
    split, others = _parsed(name)
    return None if alone and others else split


def splits_among(names: Collection[str]) -> dict[str, Split]:
    """Which of these folders or values are parts of a set, and not things such as a `train` or a `test_tube`.

    They are if two splits are named alike, as `seg_train` and `seg_test` are, or if there are split names alone.
    """
    alike: dict[tuple[str, ...], dict[str, Split]] = defaultdict(dict)
    for name in names:
        split, others = _parsed(name)
        if split:
            alike[others][name] = split
    found: dict[str, Split] = {}
    for others, group in alike.items():
        if len(set(group.values())) > 1 or (not others and len(group) == len(names)):
            found |= group
    if found:  # `val` beside `train_images` and `test_images`
        found |= alike[()]
    return _without_unions(found)


def _without_unions(found: dict[str, Split]) -> dict[str, Split]:
    """`trainval` repeats the validation part, so it is the training part only where there is no `train`."""
    unions = {name for name in found if re.search(r"train[\W_]?val", name, re.IGNORECASE)}
    if "train" not in {split for name, split in found.items() if name not in unions}:
        return {name: split for name, split in found.items() if not unions or split != "val"}
    return {name: split for name, split in found.items() if name not in unions}


def split_named_files(files: Sequence[str]) -> dict[Split | None, list[str]]:
    """Tables, lists or shards by their own names, such as `train.csv`. Those that name no split are under None."""
    stems = {file: os.path.basename(file).partition(".")[0] for file in files}
    stems = {file: stem if split_of(stem) else Path(file).stem for file, stem in stems.items()}  # pairs.train.csv
    named = _without_unions({stem: split for stem in stems.values() if (split := split_of(stem))})
    parts: dict[Split | None, list[str]] = defaultdict(list)
    for file, stem in stems.items():
        if stem in named or not split_of(stem):
            parts[named.get(stem)].append(file)
    return dict(parts)


def split_folders(files: Iterable[str], root: Path | str, classes: bool = False) -> dict[str, Split]:
    """The folders under `root` that are parts, at any depth: `train/`, `images/val/`, `cat/test/`.

    `files` are absolute, and only folders that hold one count. With `classes`, folders may be named after classes.
    """
    root = os.path.abspath(root)
    holders = {os.path.dirname(file) for file in files}
    children: dict[str, set[str]] = defaultdict(set)
    for folder in holders:
        while folder.startswith(root) and folder != root:
            folder, name = os.path.split(folder)
            children[folder].add(name)
    found: dict[str, Split] = {}
    waiting = [root]
    while waiting:
        parent = waiting.pop()
        inner = {name: children[os.path.join(parent, name)] for name in sorted(children[parent])}
        bare = {name for name in inner if os.path.join(parent, name) not in holders}
        named = splits_among(inner) or _lone_part(parent, inner, bare, classes)
        found |= {os.path.join(parent, name): split for name, split in named.items()}
        waiting += [os.path.join(parent, name) for name in inner if not (named and split_of(name))]
    return found


def _lone_part(parent: str, inner: Mapping[str, set[str]], bare: set[str], classes: bool) -> dict[str, Split]:
    """One split's name among other folders. `bare` ones hold subfolders and no file of their own."""
    for name in inner:
        split = split_of(name, alone=True)
        if split is None:
            continue
        if name.lower() in (NEVER_A_CLASS if classes else RARELY_A_TOPIC):
            return {name: split}
        if name in bare and (bare == {name} or split != "train"):
            return {name: split}
        if classes and name in bare and any(inner[name] & inner[other] for other in bare - {name}):
            listed = ", ".join(list(inner)[:5])
            raise UserError(f"{parent} holds {listed}: '{name}' may be a class or a part. Name the part's own folder")
    return {}


def split_files(files: Sequence[str], root: Path | str, classes: bool = False) -> dict[Split | None, list[str]]:
    """`files` by the part whose folder holds them. Those in no such folder are under None."""
    folders = split_folders(files, root, classes)
    if not folders:
        return {None: list(files)}
    split_at: dict[str, Split | None] = {}
    parts: dict[Split | None, list[str]] = defaultdict(list)
    for file in files:
        holder = os.path.dirname(file)
        if holder not in split_at:
            above = (str(folder) for folder in Path(file).parents)
            split_at[holder] = next((folders[folder] for folder in above if folder in folders), None)
        parts[split_at[holder]].append(file)
    return dict(parts)


def split_by_own_name(files: Sequence[str]) -> dict[Split | None, list[str]]:
    """Images such as train_1.jpg and test_1.jpg. All must be named so, since `train_1.jpg` may show a train."""
    if not all(split_of(Path(file).stem) for file in files):
        return {None: list(files)}
    named = splits_among({Path(file).stem for file in files})
    parts: dict[Split | None, list[str]] = defaultdict(list)
    for file in files:
        parts[named.get(Path(file).stem)].append(file)
    return {None: list(files)} if None in parts or len(parts) < 2 else dict(parts)


def mixed_parts(images: Iterable[object]) -> str | None:
    """A remark, if images that are read as one part lie in a folder such as train/ and outside it too."""
    folders = {image.rpartition(os.sep)[0] for image in images if image and isinstance(image, str)}
    if len(folders) < 2 or len({os.path.splitdrive(folder)[0].lower() for folder in folders}) > 1:
        return None
    root = os.path.commonpath([folder or os.sep for folder in folders])
    steps = {step for folder in folders for step in folder[len(root) :].split(os.sep)}
    named = sorted(step for step in steps if split_of(step, alone=True))
    if not named or all(split_of(step) == "train" for step in steps if step):
        return None
    return f"the images in {root} are read as one part, though some lie under {'/, '.join(named[:5])}/"


def split_by_place(files: Sequence[str], root: str) -> dict[Split | None, list[str]]:
    """Tables or shards, which may be URLs, by the part that their folder or else their own name stands for."""
    top = os.path.abspath(os.sep)  # on Windows, with a drive
    local = {top + file.removeprefix(root).replace("/", os.sep).lstrip(os.sep): file for file in files}
    parts = split_files(list(local), top)
    for split, named in split_named_files(parts.pop(None, [])).items():
        parts[split] = parts.get(split, []) + named
    return {split: [local[file] for file in own] for split, own in parts.items()}


def training_part[Part](parts: Mapping[Split | None, Part]) -> Part | None:
    """What lies in no part is the training part, unless the set names one."""
    return parts["train"] if "train" in parts else parts.get(None)


def validation_part[Part](parts: Mapping[Split | None, Part]) -> Part | None:
    """A test part serves only where there is no validation part."""
    return parts["val"] if "val" in parts else parts.get("test")
