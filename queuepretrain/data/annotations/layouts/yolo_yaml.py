"""The YAML file that describes a YOLO set: where its parts are, and what its numbers mean."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from queuepretrain.config.yaml_text import parse_yaml
from queuepretrain.data import tables
from queuepretrain.data.annotations.layouts.base import files_in
from queuepretrain.data.annotations.legends import VOID, Legend
from queuepretrain.data.layout.boundary import is_allowed
from queuepretrain.data.layout.parts import Split, split_of
from queuepretrain.errors import UserError

YAML_SUFFIXES = (".yaml", ".yml")
NOTHING = ("", "~", "null", "None")


@dataclass(frozen=True)
class YoloYaml:
    file: Path
    path: str  # of the set's root
    parts: dict[Split, list[str]]  # folders and lists
    names: dict[int, str]
    has_keypoints: bool
    masks_dir: str  # takes the place of `images` in a mask's path
    label_mapping: dict[int, int]

    @classmethod
    def read(cls, file: Path, encoding: str) -> "YoloYaml":
        tree = parse_yaml(tables.read_text(file, encoding), file)
        if not isinstance(tree, dict):
            raise UserError(f"{file} must hold `names`, `train` and `val`")
        tree = {str(key).lower(): value for key, value in tree.items() if value not in NOTHING}
        parts: dict[Split, list[str]] = {}
        for key in sorted(tree, key=len):  # `train` before `trainval`
            places = tree[key] if isinstance(tree[key], list) else [tree[key]]
            if (split := split_of(key, alone=True)) and places and all(isinstance(place, str) for place in places):
                parts.setdefault(split, places)
        try:
            names = _names(tree.get("names", []))
            mapping = {int(old): _mapped(new) for old, new in tree.get("label_mapping", {}).items() if int(old) >= 0}
            if not all(0 <= value < 2**16 for value in (*names, *mapping, *mapping.values())):
                raise ValueError
        except ValueError, TypeError, AttributeError:
            raise UserError(f"{file}: `names` must list the classes, and `label_mapping` must map numbers") from None
        masks_dir = str(tree.get("masks_dir", ""))
        return cls(file, str(tree.get("path", "")), parts, names, "kpt_shape" in tree, masks_dir, mapping)

    @property
    def legend(self) -> Legend | None:
        return Legend(self.names, renumbering=self.label_mapping) if self.names else None

    def locate(self, name: str) -> Path | None:
        """A folder or a list that the file names."""
        folder, root = self.file.parent, self.path.replace("\\", "/")
        bases = [folder / root, folder.parent / root, folder / Path(root).name, folder / "datasets" / root, folder]
        return locate(name, bases if root else [folder])

    def places(self) -> list[Path]:
        return [place for names in self.parts.values() for name in names if (place := self.locate(name))]


def _names(listed: Any) -> dict[int, str]:
    if isinstance(listed, str):
        raise ValueError
    numbered = listed.items() if isinstance(listed, dict) else enumerate(listed)
    return {int(number): name.strip() for number, name in numbered}


def _mapped(value: str) -> int:
    return VOID if value == "ignore_label" else int(value)


def locate(name: str, bases: list[Path]) -> Path | None:
    """A set's files often name the folders of the machine that wrote them, so leading folders are dropped in turn.

    One that names a part is never dropped, or `train/images` and `valid/images` could become one folder.
    """
    steps = Path(name.strip().replace("\\", "/")).parts
    last_start = max((depth for depth, step in enumerate(steps) if split_of(step, alone=True)), default=len(steps) - 1)
    for start in range(max(last_start, 0) + 1):
        for base in bases:
            path = os.path.normpath(base.joinpath(*steps[start:]))
            if is_allowed(path) and os.path.exists(path):
                return Path(path)
    return None


def yamls_in(folder: Path, encoding: str, is_in_the_set: bool = True) -> list[YoloYaml]:
    """Those that describe a set. Others hold a trainer's settings, or have nothing to do with it."""
    found = []
    for file in files_in(folder, *YAML_SUFFIXES):
        if is_in_the_set and file.stem.lower() in ("data", "dataset"):
            found.append(YoloYaml.read(file, encoding))
        else:
            with suppress(UserError):
                found.append(YoloYaml.read(file, encoding))
    return [yaml for yaml in found if yaml.names or yaml.places()]
