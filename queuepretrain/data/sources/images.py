"""Image files, each with its caption in a .txt file beside it, or in a folder named after its class."""

import os
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path

from queuepretrain.data import tables
from queuepretrain.data.annotations.layouts.lists import split_by_lists
from queuepretrain.data.layout.parts import Split, split_by_own_name, split_files, split_folders
from queuepretrain.data.sources.base import Reading, Rows, Source
from queuepretrain.errors import UserError

IMAGE_FOLDERS = {"images", "image", "img", "imgs", "jpegimages"}
MASK_FOLDERS = {"masks", "mask", "labels", "annotations", "segmentationclass"}
YOLO_LINES = re.compile(r"\d+( [-\d.e]+){4,}")
CAPTION_SUFFIXES = (".txt", ".TXT", ".caption")


def caption_files(images: list[str], files: Collection[str]) -> dict[str, str]:
    """The caption file of each image that has one among `files`."""
    found = {}
    for image in images:
        stem = image.rpartition(".")[0]
        for name in (*(stem + suffix for suffix in CAPTION_SUFFIXES), f"{image}.txt"):
            if name in files:
                found[image] = name
                break
    return found


class ImageFiles(Source):
    def __init__(self, root: Path, images: list[str], captions: Mapping[str, str], reading: Reading) -> None:
        super().__init__(root, reading)
        self.root, self.images, self.captions = root, images, captions
        self.layout = "images with caption files" if captions else "a folder of images"
        if reading.wants("label"):
            self.layout = "class folders"

    def splits(self) -> Mapping[Split | None, Source]:
        parts = split_files(self.images, self.root, self.reading.wants("label"))
        if set(parts) == {None}:
            parts = split_by_lists(self.root, self.images, self.reading.config.encoding)
        if set(parts) == {None}:
            parts = split_by_own_name(self.images)
        return {split: _Part(self, images) for split, images in parts.items()}

    def rows(self) -> Rows:
        return self.rows_of(self.images)

    def has_only_labels(self) -> bool:
        return True

    def rows_of(self, images: list[str]) -> Rows:
        cells: tables.Table = {"image": list(images)}
        if self.reading.wants("text"):
            texts = [self._caption(image) for image in images]
            if any(texts) and self.reading.needs("text") and all(map(YOLO_LINES.fullmatch, filter(None, texts))):
                raise UserError(f"{self.root} holds YOLO's label files, and no captions: use task=detection")
            if any(texts):
                cells["text"] = texts
        if self.reading.wants("label"):
            cells["label"] = [self._labels[os.path.dirname(image)] for image in images]
        return Rows(cells)

    def _caption(self, image: str) -> str:
        if image not in self.captions:
            return ""
        return " ".join(tables.read_text(Path(self.captions[image]), self.reading.config.encoding).split())

    @cached_property
    def _labels(self) -> dict[str, str]:
        """By folder: the first name in its path that is not a part's, nor one that every image's path has."""
        parts = split_folders(self.images, self.root, classes=True)
        paths = {folder: Path(folder).relative_to(self.root).parts for folder in set(map(os.path.dirname, self.images))}
        skipped = {Path(part).relative_to(self.root).parts for part in parts}
        for part in list(skipped):  # an archive that was unpacked into its own name: seg_train/seg_train/forest
            inner = {path[: len(part) + 1] for path in paths.values() if path[: len(part)] == part}
            skipped |= inner if inner == {(*part, part[-1])} else set()
        names = {
            folder: [name for depth, name in enumerate(path, 1) if path[:depth] not in skipped]
            for folder, path in paths.items()
        }
        while any(steps[1:] for steps in names.values()) and len({steps[0] for steps in names.values() if steps}) == 1:
            names = {folder: steps[1:] for folder, steps in names.items()}
        labels = {folder: steps[0] if steps else "" for folder, steps in names.items()}
        found = {label.lower() for label in labels.values()}
        if found & IMAGE_FOLDERS and found & MASK_FOLDERS:
            raise UserError(f"{self.root} holds images and their masks, and no class folders: use task=segmentation")
        return labels


class _Part(Source):
    def __init__(self, whole: ImageFiles, images: list[str]) -> None:
        super().__init__(whole, whole.reading)
        self.whole, self.images, self.layout = whole, images, whole.layout

    def rows(self) -> Rows:
        return self.whole.rows_of(self.images)

    def has_only_labels(self) -> bool:
        return True

    def extent(self) -> str:
        return f"{len(self.images)} images"
