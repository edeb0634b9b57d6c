"""What a set holds, for people to look at: its counts, its classes, and a few pictures with their targets."""

import base64
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from queuepretrain.config.finetuning import FinetuneConfig
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.annotations.boxes import Objects
from queuepretrain.data.annotations.labels import Question
from queuepretrain.data.annotations.masks import ClassMask
from queuepretrain.data.refs import ImageFile
from queuepretrain.data.splits import Splits
from queuepretrain.errors import UserError
from queuepretrain.inference.drawing import segments_of
from queuepretrain.server.pictures import small_jpeg
from queuepretrain.tasks.splits import AnnotatedSplits

EXAMPLES, EXAMPLE_SIZE, LONGEST_TEXT = 8, 320, 300
CLASSES_LISTED, ROWS_MEASURED = 100, 500

Facts = dict[str, Any]


def about_pairs(splits: Splits, config: PretrainConfig) -> Facts:
    train, val, links = splits.train or splits.uncaptioned or splits.train, splits.val, splits.links
    images = [train.images[image] for image in _spread(train.rows[:, 0], ROWS_MEASURED)]
    texts = [train.texts[text] for text in _spread(train.rows[:, 1], ROWS_MEASURED)]
    if links and not images:
        images, texts = links.images[:EXAMPLES], [""] * EXAMPLES
    before, _, after = config.data.label_template.partition("{}")
    return {
        "kind": "clicks" if config.objective == "clicks" else "pairs" if splits.parts else "images",
        "samples": splits.samples,
        "images": None if splits.stream else len({*train.images, *(links.images if links else ())}),
        "val_images": len(val.images) if val else 0,
        "held_out": splits.val_origin == "held out",
        "from_labels": bool(before or after) and all(t.startswith(before) and t.endswith(after) for t in texts),
        "words": float(np.mean([len(text.split()) for text in texts])),
        "examples": _examples(images, lambda row: {"text": texts[row][:LONGEST_TEXT]}),
    }


def about_annotated(splits: AnnotatedSplits, config: FinetuneConfig) -> Facts:
    train, classes = splits.train, splits.train.classes
    counts = Counter(label for target in train.targets for label in _labels_in(target))
    sizes = [target.geometry.size for target in train.targets if isinstance(target, Objects | ClassMask)]
    if config.image.tile:
        sizes = [(config.image.tile, config.image.tile)]
    listed = enumerate(classes[:CLASSES_LISTED])
    return {
        "kind": config.task,
        "samples": len(train),
        "an_epoch": splits.task.samples(config.image, train),
        "images": train.image_count,
        "val_images": splits.val.image_count if splits.val else 0,
        "held_out": splits.held_out,
        "class_count": len(classes),
        "classes": [{"name": name, "count": counts[index] if counts else None} for index, name in listed],
        "size": np.median(sizes, axis=0).tolist() if sizes else None,
        "examples": _examples(train.images, lambda row: _shown(train.targets[row], classes)),
    }


def _spread(items: Any, count: int) -> list[Any]:
    """The same random few each time, in their order. Even steps would meet every second row's kind alone."""
    places = np.random.default_rng(0).choice(len(items), min(count, len(items)), replace=False)
    return [items[place] for place in sorted(places)]


def _examples(images: Sequence[ImageFile], target_of: Callable[[int], Facts]) -> list[Facts]:
    examples = []
    for row in _spread(range(len(images)), EXAMPLES):
        with suppress(UserError):  # it is among the problems
            picture = base64.b64encode(small_jpeg(images[row], EXAMPLE_SIZE)).decode()
            name = os.path.basename(str(images[row]))
            examples.append({"image": name, "picture": f"data:image/jpeg;base64,{picture}", **target_of(row)})
    return examples


def _labels_in(target: object) -> list[int]:
    """None for a mask, whose file would have to be read."""
    match target:
        case Objects():
            return target.labels.tolist()
        case Question():
            return [target.answer]
        case tuple():
            return list(target)
        case int():
            return [target]
    return []


def _shown(target: object, classes: list[str]) -> Facts:
    """In the form of a model's answer, so that one drawing serves both."""
    match target:
        case Objects():
            found = zip(target.labels.tolist(), target.boxes.tolist(), strict=True)
            objects = [{"label": classes[label], "box": box} for label, box in found]
            return {"objects": objects, "size": target.geometry.size}
        case ClassMask():
            mask = Image.fromarray(target.indices())
            mask.thumbnail((EXAMPLE_SIZE, EXAMPLE_SIZE), Image.Resampling.NEAREST, reducing_gap=None)
            return {"segments": segments_of(np.asarray(mask), classes, list(range(len(classes))))}
        case Question():
            return {"text": f"{target.text[:LONGEST_TEXT]} \N{EM DASH} {classes[target.answer]}"}
    return {"text": ", ".join(classes[label] for label in _labels_in(target)) or "(no label)"}
