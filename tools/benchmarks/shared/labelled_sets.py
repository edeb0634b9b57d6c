"""The initialization track's sets as plain JSON Lines, which ours and the peers read alike."""

import json
import random
import shutil
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tools.benchmarks.shared.tracks import read_records

LABELS_A_CLASS, FEW_IMAGES = 10, 20
SLICE = 10  # one labelled image in this many chooses the step and the threshold
CAMVID_VOID = 11
TASKS = {"products": "classification", "flowers": "classification", "bccd": "detection", "camvid": "segmentation"}

Record = dict[str, Any]  # `image`, and its `label`, `objects` or `mask`


class Tables(NamedTuple):
    train: Path
    slice: Path
    val: Path


@dataclass(frozen=True)
class LabelledSet:
    task: str
    classes: list[str]
    train: list[Record]
    val: list[Record]
    photos: list[str]  # every training image, labelled or not

    @property
    def settings(self) -> list[str]:
        void = [f"data.ignore_index={CAMVID_VOID}"] if self.task == "segmentation" else []
        return [f"task={self.task}", f"data.classes={','.join(self.classes)}", *void]

    def tables(self, labels: str, folder: Path) -> Tables:
        """The slice comes out of the labels that the budget allows."""
        records = self._few() if labels == "few" else self.train
        shuffled = random.Random(0).sample(records, len(records))
        if self.task == "classification":
            shuffled.sort(key=lambda record: record["label"])  # so that each class gives its share
        train = [record for place, record in enumerate(shuffled) if place % SLICE]
        parts = {"train": train, "slice": shuffled[::SLICE], "val": self.val}
        return Tables(*(write_records(folder / f"{name}.jsonl", part) for name, part in parts.items()))

    def _few(self) -> list[Record]:
        if self.task != "classification":
            return at_most(self.train, FEW_IMAGES)
        return [record for own in _by_label(self.train).values() for record in at_most(own, LABELS_A_CLASS)]

    def photo_folder(self, folder: Path) -> Path:
        """The training images with no trace of their labels."""
        folder.mkdir(parents=True, exist_ok=True)
        for number, photo in enumerate(self.photos):
            shutil.copyfile(photo, folder / f"{number:06}{Path(photo).suffix}")
        return folder


def read_set(name: str, data: Path, limit: int | None) -> LabelledSet:
    """Of products, the types that have ten training images. `limit` cuts each part down, for a trial."""
    task, folder = TASKS[name], data / name
    if name == "products":
        train, val = (
            [{"image": row["image"], "label": row["articleType"]} for row in read_records(folder / f"{part}.csv")]
            for part in ("train", "val")
        )
        classes = sorted(label for label, own in _by_label(train).items() if label and len(own) >= LABELS_A_CLASS)
        photos = [record["image"] for record in train]
        train, val = ([record for record in part if record["label"] in classes] for part in (train, val))
    else:
        classes, train, val = _annotated(task, folder)
        photos = [record["image"] for record in train]
    return LabelledSet(task, classes, *(at_most(part, limit) for part in (train, val, photos)))


def _annotated(task: str, folder: Path) -> tuple[list[str], list[Record], list[Record]]:
    import queuepretrain as qp
    from queuepretrain.tasks.splits import read_annotated_splits

    data = {"train": folder, "ignore_index": CAMVID_VOID if task == "segmentation" else None}
    splits = read_annotated_splits(qp.finetune_config(task=task, init="random", data=data))
    if splits.val is None or splits.held_out:
        raise SystemExit(f"{folder} has no validation part")
    classes = splits.train.classes

    def record(image: str, target: Any) -> Record:
        if task == "classification":
            return {"image": image, "label": classes[target]}
        if task == "segmentation":
            return {"image": image, "mask": target.drawing.file}
        boxes = [[left, top, right - left, bottom - top] for left, top, right, bottom in target.boxes.tolist()]
        return {"image": image, "objects": {"bbox": boxes, "category": [classes[label] for label in target.labels]}}

    return classes, *(list(map(record, part.images, part.targets, strict=True)) for part in (splits.train, splits.val))


def _by_label(records: list[Record]) -> dict[str, list[Record]]:
    found = defaultdict(list)
    for record in records:
        found[record["label"]].append(record)
    return found


def at_most(items: list[Any], count: int | None) -> list[Any]:
    return random.Random(0).sample(items, count) if count and count < len(items) else items


def write_records(file: Path, records: list[Record]) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return file
