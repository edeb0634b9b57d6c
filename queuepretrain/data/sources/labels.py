"""Images with class labels, from any source."""

import os
from typing import NamedTuple

from queuepretrain.config.data import ReadConfig
from queuepretrain.data import tables
from queuepretrain.data.annotations.class_names import fold_labels, plainly, refuse_several_labels
from queuepretrain.data.layout.parts import SPLITS
from queuepretrain.data.pairs import Pairs
from queuepretrain.data.refs import ImageFile
from queuepretrain.data.sources.base import Source
from queuepretrain.errors import UserError


class Labelled(NamedTuple):
    images: list[ImageFile]
    labels: list[str]
    classes: list[str] | None  # as the set declares them


def labelled_columns(config: ReadConfig) -> list[tables.Column]:
    return [tables.image_column(config.image_column), tables.label_column(config.label_column)]


def question_columns(config: ReadConfig) -> list[tables.Column]:
    question = tables.Column("text", ("question", "questions", "query", "text"), config.text_column)
    return [
        tables.image_column(config.image_column),
        question,
        tables.Column("label", ("answer", "answers", "label"), config.label_column),
    ]


def labelled_rows(source: Source) -> Labelled:
    """Rows with a blank label are left out."""
    rows = source.rows()
    images, labels = rows.images or [], rows.cells.get("label", [])
    if not all(isinstance(label, str) for label in labels):
        raise UserError(f"{source}: its cells hold several labels, which needs `finetune task=multilabel`")
    kept = [row for row, label in enumerate(labels) if label and images[row]]
    if not kept:
        raise UserError(f"{source} has no labelled image: expected a folder for each class, or a label column")
    source.reading.skips.leave_out("images with no label", len(images) - len(kept))
    return Labelled([images[row] for row in kept], [labels[row] for row in kept], rows.classes)


def doubt_about_folders(part: Labelled) -> str | None:
    """A remark, if the few class folders each hold the same folders, as parts with names of their own would."""
    inner: dict[str, set[str]] = {label: set() for label in part.labels}
    if not 2 <= len(inner) <= len(SPLITS):
        return None
    for image, label in zip(part.images, part.labels, strict=True):
        steps = str(image).split(os.sep)
        if steps[-3:-2] != [label]:
            return None
        inner[label].add(steps[-2])
    shared = sorted(set.intersection(*inner.values()))
    if len(shared) < 2:
        return None
    return f"the folders {', '.join(inner)} each hold {', '.join(shared[:5])}, so they may be parts and not classes"


def _noting_doubt(source: Source) -> Labelled:
    labelled = labelled_rows(source)
    if doubt := doubt_about_folders(labelled):
        source.reading.skips.note(f"{doubt}: if so, name one of them")
    return labelled


def single_labels(source: Source) -> Labelled:
    """With each class in one spelling. A table whose cells each hold several labels is refused."""
    images, labels, classes = _noting_doubt(source)
    if not classes and not source.has_only_labels():
        refuse_several_labels(labels, source)
    return Labelled(images, labels if classes else list(map(plainly, fold_labels(labels))), classes)


def pairs_of_labels(source: Source, template: str) -> Pairs:
    """Each label becomes one text, so images of one class are never each other's negatives."""
    images, labels, _ = _noting_doubt(source)
    texts: dict[str, str] = {}
    folded = fold_labels(labels)
    for label, key in zip(labels, folded, strict=True):
        if key not in texts:
            texts[key] = template.replace("{}", label.replace("_", " "))
    source.reading.skips.note(f"the {len(texts)} labels of {source} become the text")
    pairs = Pairs.of(images, [texts[key] for key in folded])
    source.reading.skips.total += len(pairs.images)
    return pairs
